"""What a run folder says about itself: run.json and status.json."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from . import __version__, checkpoint, files
from .errors import SurestepError

if TYPE_CHECKING:
    from .engine import Trainer


class RunFolder:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.backend, self.path = trainer, trainer.backend, trainer.work_dir
        self.task: dict[str, Any] = {}  # The command line's task and its options.
        self.task_file: str | None = None
        self.record: dict[str, Any] = {}

    def config(self) -> dict[str, Any]:
        return {**self.task, **self.trainer.config.model_dump(mode="python")}

    def has_logs(self) -> bool:
        metrics = self.path / "metrics.jsonl"
        return metrics.exists() and metrics.stat().st_size > 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """Own the folder for as long as this job lives."""

        def take() -> None:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise SurestepError(f"Cannot use work_dir {self.path}: {error.strerror}. Give another.") from None
            checkpoint.check_format(files.read_json(self.path / "run.json"), self.path)
            files.tidy(self.path)

        self.backend.first(take)
        yield

    def begin(self, resumed_from: Any) -> None:
        """Add this launch to the record."""

        def write() -> dict[str, Any]:
            before = files.read_json(self.path / "run.json")
            launch = {
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
                "step": checkpoint.step_of(resumed_from) if resumed_from else 0,
                "command": sys.argv,
                "layout": self.backend.layout,
            }
            record = {
                "format": checkpoint.FORMAT,
                "config": self.config(),
                "versions": {"surestep": __version__},
                "wandb_id": before.get("wandb_id") or secrets.token_hex(4),
                "launches": [*before.get("launches", []), launch],
            }
            files.write_json(self.path / "run.json", record)
            return record

        self.record = self.backend.first(write)

    def set_status(self, status: str, **more: Any) -> None:
        trainer = self.trainer
        if self.backend.rank == 0:
            best = files.read_json(self.path / "best" / "surestep.json").get("best")
            content = {"status": status, **trainer.train_state, **more, "best": best, "last": trainer.figures}
            files.write_json(self.path / "status.json", content)
