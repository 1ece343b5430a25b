"""Sends whatever a Trainer logs to the console, to metrics.jsonl and to all of its loggers.

The loggers are open on rank 0 only. A logger that raises is reported with a warning, and training goes on.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ..backend import Ranks
from ..config import Config
from ..config.secrets import redact
from ..errors import SurestepError, is_pruned, require
from ..messages import WarnOnce, WrappedLogger, terminal
from ..state import Progress
from ..storage.files import METRICS_FILE, read_json, replace_non_finite
from ..storage.run_directory import RUN_FILE
from .base import prepare_items
from .console import Console
from .files import MediaFiles, MetricsFile
from .tensorboard import TensorBoardLogger
from .wandb import WandbLogger

log = WrappedLogger(__name__)


class LoggerGroup:
    """Owns the console, metrics.jsonl and the loggers that the options ask for, and also calls `user_loggers`.

    A user's logger need not subclass `Logger`: any of its methods other than `log` may be missing.
    """

    def __init__(self, config: Config, ranks: Ranks, progress: Progress, user_loggers: Sequence[object]) -> None:
        for logger in user_loggers:
            if not callable(getattr(logger, "log", None)) or isinstance(logger, type):
                raise SurestepError(
                    f"loggers contains {logger!r}, which is not an object with log(items, step, prefix)."
                )
        self.config = config
        self.ranks = ranks
        self.progress = progress
        self.console = self._create_console()
        self.open_loggers: list[object] = []
        # A caller sets this to metrics that an earlier launch has logged. `log` skips a call with exactly these.
        self.already_written: Mapping[str, object] = {}
        self._user_loggers = list(user_loggers)
        self._metrics_file: MetricsFile | None = None
        self._run_record: Mapping[str, object] = {}  # The content of run.json, once the run has been launched.
        self._is_open = False
        self._warn_once = WarnOnce(log)
        if "wandb" in config.log_to:
            require("wandb", "wandb")

    def _create_console(self) -> Console:
        # With `progress: json`, standard output must hold nothing but JSON lines, so messages go to standard error.
        terminal.all_to_stderr = self.config.progress == "json"
        return Console(self.config.progress, self.ranks.rank)

    @contextmanager
    def opened(
        self, keep_up_to_step: int, run_record: Mapping[str, object], options: Mapping[str, object]
    ) -> Iterator[None]:
        """Keep the loggers open for one call of `train()`. All ranks must enter this together.

        Args:
            keep_up_to_step: What was logged for later steps before a resume is removed, or hidden in TensorBoard.
            run_record: The content of the run's run.json.
            options: The run's options, which are passed to each logger's `log_config`.
        """
        self._run_record = run_record
        try:
            self._is_open = True
            self.ranks.on_rank0(lambda: self._open(keep_up_to_step))
            # The options are redacted again, since an object's text or a record of an older version may hold a secret.
            self._call_all("log_config", redact(json.loads(json.dumps(options, default=str))))
            yield
        except BaseException as error:
            if not is_pruned(error):
                self._call_all("mark_failed")
            raise
        finally:
            self._close()

    def log(self, items: Mapping[str, object], prefix: str | None) -> dict[str, float]:
        """Log `items` at the current step, and return those that are numbers, by their names with the prefix."""
        step, epoch = self.progress.step, self.progress.epoch
        items = prepare_items(items, None)
        prefixed_items = prepare_items(items, prefix)
        metrics = {name: value for name, value in prefixed_items.items() if isinstance(value, int | float)}
        self.progress.figures.update(metrics)
        self.progress.logged_at.update(dict.fromkeys(metrics, step))
        if self.ranks.rank != 0 or not items:
            return metrics
        if metrics and replace_non_finite(metrics) == self.already_written:
            return metrics

        must_reopen = not self._is_open and self._folder_still_holds_run()
        with self._reopened() if must_reopen else nullcontext():
            if metrics:
                if prefix != "layers":  # There are too many per-layer norms to show on a terminal.
                    self._call(self.console, "show", metrics, step, epoch, prefix)
                self._call(self._metrics_file, "write", metrics, step, epoch)
            self._call_all("log", items, step, prefix)
        return metrics

    def log_model(self, folder: Path) -> None:
        """Upload a saved model's folder as an artifact, if `wandb_log_model` asks for that."""
        if self.config.wandb_log_model and folder.exists():
            self._call_all("log_model", folder)

    def flush(self) -> None:
        self._call_all("flush")

    def _open(self, keep_up_to_step: int | None) -> None:
        config = self.config
        work_dir = Path(config.work_dir)
        self._metrics_file = MetricsFile(work_dir / METRICS_FILE, keep_up_to_step)
        if "tensorboard" in config.log_to:
            folder = Path(config.tb_logdir) / work_dir.resolve().name if config.tb_logdir else work_dir / "tensorboard"
            purge_step = None if keep_up_to_step is None else keep_up_to_step + 1
            self.open_loggers.append(TensorBoardLogger(folder, purge_step))
        if "wandb" in config.log_to:
            self.open_loggers.append(self._start_wandb(work_dir))
        self.open_loggers += [MediaFiles(work_dir / "media"), *self._user_loggers]

    def _start_wandb(self, work_dir: Path) -> WandbLogger:
        names = ("project", "entity", "name", "notes", "tags")
        settings = {name: getattr(self.config, f"wandb_{name}") for name in names}
        try:
            return WandbLogger(work_dir, id=self._run_record["wandb_id"], **settings)
        except Exception as error:
            raise SurestepError(f"W&B did not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline.") from None

    def _close(self) -> None:
        self._call_all("flush")
        for logger in self.open_loggers:
            if logger not in self._user_loggers:  # The user's loggers stay open for what is logged after train().
                self._call(logger, "close")
        self._call(self._metrics_file, "close")
        self.open_loggers = []
        self._metrics_file = None
        self._is_open = False

    def _folder_still_holds_run(self) -> bool:
        """Return whether metrics that are logged after train() may be added to the run's logs.

        They may not if another run has since taken over the folder, or the run was resumed from an older checkpoint.
        """
        if not self._run_record:
            return False
        on_disk = read_json(Path(self.config.work_dir) / RUN_FILE)
        return bool(on_disk) and all(on_disk.get(key) == self._run_record[key] for key in ("id", "rewinds"))

    @contextmanager
    def _reopened(self) -> Iterator[None]:
        """Open the loggers for a single call of `log` after train() has returned."""
        try:
            self._open(None)
            yield
        finally:
            self._close()

    def _call(self, logger: object, method: str, *arguments: object) -> None:
        """Call a logger's method if it has one, and turn any error into a warning."""
        try:
            if hasattr(logger, method):
                getattr(logger, method)(*arguments)
        except Exception as error:
            self._warn_once(
                f"{type(logger).__name__}.{method} failed, and training continues: {type(error).__name__}: {error}",
                key=f"{type(logger)}.{method}",
            )

    def _call_all(self, method: str, *arguments: object) -> None:
        for logger in self.open_loggers:
            self._call(logger, method, *arguments)


class RecordingLoggerGroup(LoggerGroup):
    """Collects the logged metrics in `metrics_by_step`, and neither shows nor writes anything.

    It is used when past steps are replayed. As in metrics.jsonl, a value that is not finite is recorded as None.
    """

    def __init__(
        self, config: Config, ranks: Ranks, progress: Progress, metrics_by_step: dict[int, dict[str, float | None]]
    ) -> None:
        super().__init__(config.changed({"log_to": "none"}), ranks, progress, ())
        self.metrics_by_step = metrics_by_step

    def _create_console(self) -> Console:
        return Console("none", self.ranks.rank)

    @contextmanager
    def opened(
        self, keep_up_to_step: int, run_record: Mapping[str, object], options: Mapping[str, object]
    ) -> Iterator[None]:
        yield

    def log(self, items: Mapping[str, object], prefix: str | None) -> dict[str, float]:
        metrics = super().log(items, prefix)
        self.metrics_by_step.setdefault(self.progress.step, {}).update(replace_non_finite(metrics))
        return metrics
