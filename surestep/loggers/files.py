"""The logs that every run writes into its own folder.

Numbers go to metrics.jsonl, one line for each call of `log`. Images, audio, text and histograms go to files such as
media/<name>/step_N.png.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from ..messages import WrappedLogger
from ..storage.checkpoints import archive_copy
from ..storage.files import replace_non_finite, sync
from ..storage.history import describe_damaged_lines, parse_metrics_line
from .base import Logger, prepare_items
from .media import Audio, Histogram, Image

log = WrappedLogger(__name__)


def format_json_line(metrics: Mapping[str, float], step: int, epoch: float) -> str:
    """Return the metrics as one line of metrics.jsonl, without the newline."""
    return json.dumps({"step": step, "epoch": round(epoch, 6), **replace_non_finite(metrics)})


class MetricsFile:
    """Appends lines to metrics.jsonl.

    If `keep_up_to_step` is given, the lines of later steps are removed first. Those steps came after the checkpoint
    that the run resumes from, so they will be trained and logged again. Damaged lines are removed too, after a copy of
    the file has been set aside.
    """

    def __init__(self, path: Path, keep_up_to_step: int | None) -> None:
        if keep_up_to_step is not None and path.exists():
            _cut_back(path, keep_up_to_step)
        self._file = path.open("a", encoding="utf-8", buffering=1)

    def write(self, metrics: Mapping[str, float], step: int, epoch: float) -> None:
        self._file.write(format_json_line(metrics, step, epoch) + "\n")

    def close(self) -> None:
        self._file.close()


def _cut_back(path: Path, last_step: int) -> None:
    """Rewrite the metrics.jsonl at `path` with only the intact lines of the steps up to `last_step`."""
    temporary = path.with_name(f".{path.name}")
    damaged_lines = []
    with path.open("rb") as old_file, temporary.open("wb") as new_file:
        for number, text in enumerate(old_file, 1):
            line = parse_metrics_line(text)
            if line is None and text.strip():
                damaged_lines.append(number)
            elif line is not None and line.step <= last_step:
                new_file.write(text.rstrip() + b"\n")
    sync(temporary)
    if damaged_lines:
        kept = archive_copy(path)
        log.warning(f"{describe_damaged_lines(path, damaged_lines)} The original file is kept as {kept.name}.")
    temporary.replace(path)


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
