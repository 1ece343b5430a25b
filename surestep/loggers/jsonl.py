"""metrics.jsonl: one line for each log event."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..storage.files import finite, sync


def line(numbers: Mapping[str, Any], step: int, epoch: float) -> str:
    return json.dumps({"step": step, "epoch": round(epoch, 6), **finite(numbers)})


class MetricsFile:
    """Owns the open metrics.jsonl."""

    def __init__(self, path: Path, keep_to: int | None) -> None:
        """With `keep_to`, lines of later steps go: those steps were lost, and will be trained again."""
        if keep_to is not None and path.exists():
            draft = path.with_name(f".{path.name}")
            with path.open("rb") as old, draft.open("wb") as new:
                new.writelines(text for text in old if _step(text) <= keep_to)
            sync(draft)
            draft.replace(path)
        self.file = path.open("a", encoding="utf-8", buffering=1)

    def write(self, numbers: Mapping[str, Any], step: int, epoch: float) -> None:
        self.file.write(line(numbers, step, epoch) + "\n")

    def close(self) -> None:
        self.file.close()


def _step(text: bytes) -> float:
    try:
        return int(json.loads(text)["step"]) if text.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf  # Cut by a kill.
