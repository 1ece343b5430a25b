"""Pictures, sound, text and histograms as files: media/<name>/step_N.png and so on.

metrics.jsonl: one line for each log event.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..storage.files import finite, sync
from .base import Logger, keyed
from .media import Audio, Histogram, Image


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


class MediaFiles(Logger):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def log(self, items: Mapping[str, Any], step: int, prefix: str | None = "train") -> None:
        for key, value in keyed(items, prefix).items():
            if isinstance(value, int | float):
                continue
            # A name is the user's text, and must not lead out of the folder.
            path = self.folder.joinpath(
                *(re.sub(r"[^\w-]", "_", part)[:80] or "_" for part in key.split("/")), f"step_{step}"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(value, Image):
                import PIL.Image

                PIL.Image.fromarray(value.pixels).save(path.with_suffix(".png"))
            elif isinstance(value, Audio):
                path.with_suffix(".wav").write_bytes(value.wav())
            elif isinstance(value, Histogram):
                path.with_suffix(".json").write_text(
                    json.dumps({"counts": value.counts.tolist(), "edges": value.edges.tolist()})
                )
            else:
                path.with_suffix(".txt").write_text(value, "utf-8", "replace")
