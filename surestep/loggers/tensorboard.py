"""The logger that writes TensorBoard event files."""

import json
from collections.abc import Mapping
from pathlib import Path

from ..config.secrets import redact
from ..messages import rank
from .base import Logger, prepare_items
from .media import Audio, Histogram, Image


class TensorBoardLogger(Logger):
    """Writes TensorBoard event files on rank 0, and does nothing on the other ranks.

    A Trainer creates its own if the `log_to` option names tensorboard. You can also use one without a Trainer.

    Args:
        log_dir: The folder for the event files.
        purge_step: If given, TensorBoard hides what older event files have from this step on. A resumed run needs that,
            because it logs those steps again.

    Examples:
        ```python
        from surestep.loggers import TensorBoardLogger

        logger = TensorBoardLogger("runs/a/tensorboard")
        logger.log({"loss": 1.93}, step=10, prefix="eval")
        logger.close()
        ```
    """

    def __init__(self, log_dir: str | Path, purge_step: int | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer: SummaryWriter | None = None
        if rank() == 0:
            self.writer = SummaryWriter(str(log_dir), purge_step=purge_step, flush_secs=10, max_queue=1000)
        self._first_step = purge_step or 0

    def log(self, items: Mapping[str, object], step: int, prefix: str | None = "train") -> None:
        """Log values at a step.

        Args:
            items: Numbers, text, `Image`, `Audio` or `Histogram` objects, by name.
            step: The training step.
            prefix: The start of their logged names, as in `train/loss`. With None, the names are used as they are.
        """
        if self.writer is None:
            return
        for name, value in prepare_items(items, prefix).items():
            if isinstance(value, str):
                self.writer.add_text(name, _as_code_block(value), step)
            elif isinstance(value, Image):
                self.writer.add_image(name, value.pixels, step, dataformats="HWC")
            elif isinstance(value, Audio):
                self.writer.add_audio(name, value.samples, step, value.rate)
            elif isinstance(value, Histogram):
                self.writer.add_histogram(name, value.values, step)
            else:
                self.writer.add_scalar(name, value, step)

    def log_config(self, config: Mapping[str, object]) -> None:
        """Log a run's options as text, without any secrets in them."""
        self.log({"config": json.dumps(redact(config), indent=1, default=str)}, self._first_step, None)

    def flush(self) -> None:
        """Write the buffered events to disk."""
        if self.writer is not None:
            self.writer.flush()

    def close(self) -> None:
        """Write the buffered events, and close the file."""
        if self.writer is not None:
            self.writer.close()


def _as_code_block(text: str) -> str:
    """Indent the text, so that TensorBoard shows it as it is instead of rendering it as Markdown."""
    return "\n".join(f"    {line}" for line in text.splitlines())
