"""TensorBoard event files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..messages import rank
from .base import Logger, keyed
from .media import Audio, Histogram, Image


def _verbatim(text: str) -> str:
    """TensorBoard renders Markdown. As an indented block, text stays text."""
    return "\n".join(f"    {line}" for line in text.splitlines())


class TensorBoardLogger(Logger):
    def __init__(self, log_dir: str | Path, purge_step: int | None = None) -> None:
        """From `purge_step` on, TensorBoard hides what earlier launches wrote."""
        from torch.utils.tensorboard import SummaryWriter

        self.writer = (
            SummaryWriter(str(log_dir), purge_step=purge_step, flush_secs=10, max_queue=1000) if rank() == 0 else None
        )
        self._step = purge_step or 0

    def log(self, items: Mapping[str, Any], step: int, prefix: str | None = "train") -> None:
        if self.writer is None:
            return
        for key, value in keyed(items, prefix).items():
            if isinstance(value, str):
                self.writer.add_text(key, _verbatim(value), step)
            elif isinstance(value, Image):
                self.writer.add_image(key, value.pixels, step, dataformats="HWC")
            elif isinstance(value, Audio):
                self.writer.add_audio(key, value.samples, step, value.rate)
            elif isinstance(value, Histogram):
                self.writer.add_histogram(key, value.values, step)
            else:
                self.writer.add_scalar(key, value, step)

    def log_config(self, config: Mapping[str, Any]) -> None:
        self.log({"config": json.dumps(config, indent=1, default=str)}, self._step, None)

    def flush(self) -> None:
        if self.writer is not None:
            self.writer.flush()

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
