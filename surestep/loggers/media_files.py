"""Pictures, sound, text and histograms as files: media/<name>/step_N.png and so on."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .base import Logger, keyed
from .media import Audio, Histogram, Image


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
