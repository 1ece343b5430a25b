"""The interface of a logger."""

from collections.abc import Mapping
from typing import Any

from .media import loggable


def keyed(items: Mapping[str, Any], prefix: str | None) -> dict[str, Any]:
    """Names with their prefix, single numbers as Python's own, and figures as images."""
    start = f"{prefix.rstrip('/')}/" if prefix else ""
    return {f"{start}{key}": value if type(value) is float else loggable(key, value) for key, value in items.items()}


class Logger:
    """Only `log` is required. It is called on rank 0, with numbers, text, `Image`, `Audio` and `Histogram`."""

    def log(self, items: Mapping[str, Any], step: int, prefix: str | None = "train") -> None:
        raise NotImplementedError

    def log_config(self, config: Mapping[str, Any]) -> None:
        """Called at each launch."""

    def flush(self) -> None:
        """Called before each save, and when training ends."""

    def close(self) -> None:
        """Called for surestep's own loggers when training ends. One that you made is yours to close."""
