"""The interface of a logger."""

import os
from collections.abc import Mapping
from typing import Any


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def keyed(items: Mapping[str, Any], prefix: str | None) -> dict[str, Any]:
    """Names with their prefix, and single numbers as Python's own."""
    start = f"{prefix.rstrip('/')}/" if prefix else ""
    return {f"{start}{key}": value.item() if _is_single(value) else value for key, value in items.items()}


def _is_single(value: Any) -> bool:
    return hasattr(value, "item") and all(size == 1 for size in value.shape)


class Logger:
    def log(self, items: Mapping[str, Any], step: int, prefix: str | None = "train") -> None:
        raise NotImplementedError

    def log_config(self, config: Mapping[str, Any]) -> None:
        """Called at each launch."""

    def flush(self) -> None:
        """Called before each save."""

    def close(self) -> None:
        """Called when training ends."""
