"""Sends a trainer's figures to all its loggers. One that fails is reported, and training goes on."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import SurestepError, require
from .base import keyed
from .jsonl import METRICS, MetricsFile
from .media_files import MediaFiles
from .messages import WrappedLogger
from .tensorboard import TensorBoardLogger
from .wandb import WandbLogger

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)


class Loggers:
    def __init__(self, trainer: "Trainer", own: Sequence[Any]) -> None:
        self.trainer, self.own = trainer, list(own)
        if wrong := [
            logger for logger in own if not callable(getattr(logger, "log", None)) or isinstance(logger, type)
        ]:
            raise SurestepError(f"loggers holds {wrong[0]!r}, which is not an object with log(items, step, prefix).")
        self.all: list[Any] = []
        self.metrics: MetricsFile | None = None
        self._open = False
        self._reported: set[tuple[type, str]] = set()
        if "wandb" in trainer.config.log_to:
            require("wandb", "wandb")

    def _start(self, keep_to: int | None) -> None:
        trainer, config, work_dir = self.trainer, self.trainer.config, self.trainer.work_dir
        self.metrics = MetricsFile(work_dir / METRICS, keep_to)
        if "tensorboard" in config.log_to:
            folder = Path(config.tb_logdir) / work_dir.resolve().name if config.tb_logdir else work_dir / "tensorboard"
            self.all.append(TensorBoardLogger(folder, None if keep_to is None else keep_to + 1))
        if "wandb" in config.log_to:
            try:
                settings = {
                    key: getattr(config, f"wandb_{key}") for key in ("project", "entity", "name", "notes", "tags")
                }
                self.all.append(WandbLogger(work_dir, id=trainer.run.record["wandb_id"], **settings))
            except Exception as error:
                raise SurestepError(
                    f"W&B did not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline."
                ) from None
        self.all += [MediaFiles(work_dir / "media"), *self.own]
        if keep_to is not None:
            self._each("log_config", json.loads(json.dumps(trainer.run.config(), default=str)))

    @contextmanager
    def opened(self, keep_to: int | None) -> Iterator[None]:
        """Loggers live on rank 0. What earlier launches wrote after step `keep_to` is withdrawn."""
        try:
            self._open = True
            self.trainer.backend.first(lambda: self._start(keep_to))
            yield
        finally:
            self._close()

    def _close(self) -> None:
        self._each("flush")
        for logger in self.all:
            if logger not in self.own:  # The user's own stay open, for what is logged after train().
                self._call(logger, "close")
        self._call(self.metrics, "close")
        self.all, self.metrics, self._open = [], None, False

    def _call(self, logger: Any, method: str, *arguments: Any) -> None:
        try:
            if hasattr(logger, method):
                getattr(logger, method)(*arguments)
        except Exception as error:
            if (type(logger), method) not in self._reported:
                self._reported.add((type(logger), method))
                log.warning(
                    f"{type(logger).__name__}.{method} failed, and training goes on: {type(error).__name__}: {error}"
                )

    def _each(self, method: str, *arguments: Any) -> None:
        for logger in self.all:
            self._call(logger, method, *arguments)

    def log_model(self, folder: Path) -> None:
        if self.trainer.config.wandb_log_model and folder.exists():
            self._each("log_model", folder)

    def flush(self) -> None:
        self._each("flush")

    def log(self, items: Mapping[str, Any], prefix: str | None) -> dict[str, float]:
        """Returns the numbers among `items`, by their full names."""
        trainer = self.trainer
        step, epoch = trainer.train_state["step"], trainer.train_state["epoch"]
        items = keyed(items, None)
        numbers = {key: value for key, value in keyed(items, prefix).items() if isinstance(value, int | float)}
        trainer.figures |= numbers
        if trainer.backend.rank == 0 and items:
            # After train(), figures still belong to the run. Before it, the folder is not ours to write to.
            with self._reopened() if trainer.run.record and not self._open else nullcontext():
                if numbers:
                    if prefix != "layers":  # Too many for a terminal.
                        self._call(trainer.console, "show", numbers, step, epoch, prefix)
                    self._call(self.metrics, "write", numbers, step, epoch)
                self._each("log", items, step, prefix)
        return numbers

    @contextmanager
    def _reopened(self) -> Iterator[None]:
        try:
            self._start(None)
            yield
        finally:
            self._close()
