"""The run folder's lock, and what the folder says about itself: run.json and status.json."""

import errno
import fcntl
import os
import secrets
import socket
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from . import checkpoint, files
from .errors import SurestepError
from .loggers import WrappedLogger
from .loggers.jsonl import METRICS, finite
from .record import describe_launch, log_file, redacted

if TYPE_CHECKING:
    from .engine import Trainer

log = WrappedLogger(__name__)


class RunFolder:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.backend, self.path = trainer, trainer.backend, trainer.work_dir
        self.task: dict[str, Any] = {}  # The command line's task and its options.
        self.task_file: str | None = None
        self.record: dict[str, Any] = {}

    def config(self) -> dict[str, Any]:
        return redacted({**self.task, **self.trainer.config.model_dump()})

    def has_logs(self) -> bool:
        metrics = self.path / METRICS
        return metrics.exists() and metrics.stat().st_size > 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """Own the folder. A POSIX lock dies with its process, and loader workers do not inherit it."""

        def take() -> None:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self.path / ".lock").open("a"))
            except OSError as error:
                raise SurestepError(f"Cannot use work_dir {self.path}: {error.strerror}. Give another.") from None
            record = files.read_json(self.path / "run.json")
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    owner = record.get("launches", [{}])[-1].get("process", "unknown")
                    raise SurestepError(
                        f"Another live job (process {owner}) is using {self.path}. Stop it, or give another work_dir."
                    ) from None
                log.warning(f"{self.path} is on a disk without locks ({error.strerror}). Start only one job in it.")
            checkpoint.check_format(record, self.path)

        with ExitStack() as stack:
            self.backend.first(take)
            yield

    @contextmanager
    def recorded(self, source: Path | None) -> Iterator[None]:
        """Add this launch to the record, and keep its log and any failure."""

        def write() -> dict[str, Any]:
            files.tidy(self.path)
            before = files.read_json(self.path / "run.json")
            launches = before.get("launches", [])
            launch = describe_launch(self.path / "launches" / str(len(launches) + 1), self.task_file) | {
                "process": f"{os.getpid()} on {socket.gethostname()}",
                "layout": self.backend.layout,
                "threads": torch.get_num_threads(),
                "resumed_from": source and source.name,
                "step": checkpoint.step_of(source) if source else 0,
                "config": self.config(),
            }
            record = {"format": checkpoint.FORMAT, **{key: launch[key] for key in ("config", "versions", "git_commit")}}
            record |= {
                "wandb_id": self.trainer.config.wandb_id or before.get("wandb_id") or secrets.token_hex(4),
                "launches": [*launches, launch],
            }
            files.write_json(self.path / "run.json", record)
            return record

        self.record = self.backend.first(write)
        with log_file(self.path / "logs" / f"rank_{self.backend.rank}.log"):
            try:
                yield
            except Exception as error:
                self._report(error)
                raise

    def _report(self, error: Exception) -> None:
        """The first rank to fail says why. The others then fail for want of it, and repeat its error, not theirs."""
        rank, status = self.backend.rank, files.read_json(self.path / "status.json")
        log.debug("".join(traceback.format_exception(error)))
        if status.get("status") == "failed" and status.get("launch") == len(self.record["launches"]):
            if isinstance(error, RuntimeError):
                raise SurestepError(
                    f"rank {status['rank']} failed: {status['error']}\nSee {self.path / status['log']}"
                ) from error
            return
        if (
            timed_out := isinstance(error, RuntimeError)
            and self.backend.world > 1
            and "timed out" in str(error).lower()
        ):
            message = (
                f"Rank {rank} waited {self.trainer.config.timeout:g} s for the others at step "
                f"{self.trainer.train_state['step']}. "
                f"Look for the one that hangs in {self.path / 'logs'}, or raise timeout."
            )
        else:
            message = str(error) if isinstance(error, SurestepError) else f"{type(error).__name__}: {error}"
        with suppress(OSError):
            self._write_status("failed", rank=rank, error=redacted(message), log=f"logs/rank_{rank}.log")
        if timed_out:
            raise SurestepError(message) from error

    def _write_status(self, status: str, **more: Any) -> None:
        best = files.read_json(self.path / "best" / checkpoint.RECORD).get("best")
        content = {"status": status, **self.trainer.train_state, **more, "launch": len(self.record["launches"])}
        files.write_json(self.path / "status.json", content | {"best": best, "last": finite(self.trainer.figures)})

    def set_status(self, status: str, **more: Any) -> None:
        self.backend.first(lambda: self._write_status(status, **more))
