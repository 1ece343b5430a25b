"""Sends a trainer's figures to all its loggers. One that fails is reported, and training goes on."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ..backend import Ranks
from ..config import Config
from ..errors import SurestepError, require
from ..messages import WrappedLogger
from ..state import Progress
from ..storage.files import METRICS, finite, read_json
from ..storage.run_directory import RUN
from .base import keyed
from .console import Console
from .files import MediaFiles, MetricsFile
from .tensorboard import TensorBoardLogger
from .wandb import WandbLogger

log = WrappedLogger(__name__)


class LoggerGroup:
    """Owns the console and the open loggers, which live on rank 0. `own` are the user's."""

    def __init__(self, config: Config, ranks: Ranks, progress: Progress, own: Sequence[Any]) -> None:
        for logger in own:
            if not callable(getattr(logger, "log", None)) or isinstance(logger, type):
                raise SurestepError(f"loggers holds {logger!r}, which is not an object with log(items, step, prefix).")
        self.config = config
        self.ranks = ranks
        self.progress = progress
        self.own = list(own)
        self.console = Console(config.progress, ranks.rank)
        self._record: Mapping[str, Any] = {}  # run.json, once the run has been launched.
        self.already_written: Mapping[str, Any] = {}  # A line of just these figures is not written again.
        self.all: list[Any] = []
        self.metrics: MetricsFile | None = None
        self._open = False
        self._reported: set[tuple[type, str]] = set()
        if "wandb" in config.log_to:
            require("wandb", "wandb")

    def _start(self, keep_to: int | None) -> None:
        config, work_dir = self.config, Path(self.config.work_dir)
        self.metrics = MetricsFile(work_dir / METRICS, keep_to)
        if "tensorboard" in config.log_to:
            folder = Path(config.tb_logdir) / work_dir.resolve().name if config.tb_logdir else work_dir / "tensorboard"
            self.all.append(TensorBoardLogger(folder, None if keep_to is None else keep_to + 1))
        if "wandb" in config.log_to:
            try:
                settings = {
                    key: getattr(config, f"wandb_{key}") for key in ("project", "entity", "name", "notes", "tags")
                }
                self.all.append(WandbLogger(work_dir, id=self._record["wandb_id"], **settings))
            except Exception as error:
                raise SurestepError(
                    f"W&B did not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline."
                ) from None
        self.all += [MediaFiles(work_dir / "media"), *self.own]

    @contextmanager
    def opened(self, keep_to: int, record: Mapping[str, Any], options: Mapping[str, Any]) -> Iterator[None]:
        """For the run whose run.json is `record`. What earlier launches wrote after step `keep_to` is withdrawn."""
        self._record = record
        try:
            self._open = True
            self.ranks.on_rank0(lambda: self._start(keep_to))
            self._each("log_config", json.loads(json.dumps(options, default=str)))
            yield
        except BaseException:
            self._each("mark_failed")
            raise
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
        if self.config.wandb_log_model and folder.exists():
            self._each("log_model", folder)

    def flush(self) -> None:
        self._each("flush")

    def log(self, items: Mapping[str, Any], prefix: str | None) -> dict[str, float]:
        """Returns the numbers among `items`, by their full names."""
        step, epoch = self.progress.step, self.progress.epoch
        items = keyed(items, None)
        numbers = {key: value for key, value in keyed(items, prefix).items() if isinstance(value, int | float)}
        self.progress.figures.update(numbers)
        self.progress.logged_at.update(dict.fromkeys(numbers, step))
        if self.ranks.rank == 0 and items and not (numbers and finite(numbers) == self.already_written):
            with self._reopened() if not self._open and self._is_still_our_run() else nullcontext():
                if numbers:
                    if prefix != "layers":  # Too many for a terminal.
                        self._call(self.console, "show", numbers, step, epoch, prefix)
                    self._call(self.metrics, "write", numbers, step, epoch)
                self._each("log", items, step, prefix)
        return numbers

    def _is_still_our_run(self) -> bool:
        """After train(), figures still belong to the run, unless another has taken its folder or its later steps."""
        there = read_json(Path(self.config.work_dir) / RUN) if self._record else {}
        return bool(there) and all(there.get(key) == self._record[key] for key in ("id", "rewinds"))

    @contextmanager
    def _reopened(self) -> Iterator[None]:
        try:
            self._start(None)
            yield
        finally:
            self._close()
