"""The logs that every run writes into its own folder.

Numbers go to metrics.jsonl, one line for each call of `log`. Images, audio, text and histograms go to files such as
media/<name>/step_N.png.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path

from ..storage.files import replace_non_finite, sync
from .base import Logger, prepare_items
from .media import Audio, Histogram, Image


def format_json_line(metrics: Mapping[str, float], step: int, epoch: float) -> str:
    """Return the metrics as one line of metrics.jsonl, without the newline."""
    return json.dumps({"step": step, "epoch": round(epoch, 6), **replace_non_finite(metrics)})


class MetricsFile:
    """Appends lines to metrics.jsonl.

    If `keep_up_to_step` is given, the lines of later steps are removed first. Those steps came after the checkpoint
    that the run resumes from, so they will be trained and logged again.
    """

    def __init__(self, path: Path, keep_up_to_step: int | None) -> None:
        if keep_up_to_step is not None and path.exists():
            temporary = path.with_name(f".{path.name}")
            with path.open("rb") as old_file, temporary.open("wb") as new_file:
                new_file.writelines(line for line in old_file if _parse_step(line) <= keep_up_to_step)
            sync(temporary)
            temporary.replace(path)
        self._file = path.open("a", encoding="utf-8", buffering=1)

    def write(self, metrics: Mapping[str, float], step: int, epoch: float) -> None:
        self._file.write(format_json_line(metrics, step, epoch) + "\n")

    def close(self) -> None:
        self._file.close()


def _parse_step(line: bytes) -> float:
    """Return the step of a line of metrics.jsonl, or infinity if the process was killed while writing the line."""
    try:
        return int(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


class MediaFiles(Logger):
    """Writes everything that is not a number to a file of its own under `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def log(self, items: Mapping[str, object], step: int, prefix: str | None = "train") -> None:
        for name, value in prepare_items(items, prefix).items():
            if isinstance(value, int | float):
                continue
            # The name comes from the user, so a part such as ".." must not produce a path outside of the folder.
            subfolders = [re.sub(r"[^\w-]", "_", part)[:80] or "_" for part in name.split("/")]
            path = self.folder.joinpath(*subfolders, f"step_{step}")
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(value, Image):
                import PIL.Image

                PIL.Image.fromarray(value.pixels).save(path.with_suffix(".png"))
            elif isinstance(value, Audio):
                path.with_suffix(".wav").write_bytes(value.wav())
            elif isinstance(value, Histogram):
                histogram = {"counts": value.counts.tolist(), "edges": value.edges.tolist()}
                path.with_suffix(".json").write_text(json.dumps(histogram))
            else:
                path.with_suffix(".txt").write_text(value, "utf-8", "replace")
