"""Keeps the best weights so far in best/."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..messages import WrappedLogger
from ..storage import files
from ..storage.checkpoint import RECORD
from ..storage.holdings import export_record
from .base import Bystander
from .monitor import Monitor

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)


class Best(Bystander):
    def __init__(self, monitor: Monitor) -> None:
        self.name = "best so far"
        self.monitor = monitor
        self.value: float | None = None  # Of best/.
        self.so_far: dict[str, Any] = {}  # The best as of the present step. After a kill, best/ may be ahead of it.

    def on_train_start(self, trainer: "Trainer") -> None:
        # best/ says itself what it scored. It may be newer than the checkpoint, and must not lose to a worse model.
        record = trainer.run.export_record("best")
        if self.so_far.get("monitor") != self.monitor.key or self.so_far["step"] > trainer.train_state["step"]:
            self.so_far = {}
        if self.so_far and not record:
            self._bring_back(trainer)
            record = trainer.run.export_record("best")
        best = record["best"] if record.get("best", {}).get("monitor") == self.monitor.key else {}
        self.value = best.get("value")
        if best and best["step"] <= trainer.train_state["step"]:
            self.so_far = best

    def _bring_back(self, trainer: "Trainer") -> None:
        """The run has gone back to a checkpoint, and its best/ was of a later step."""
        folder, step = trainer.work_dir / "best", self.so_far["step"]

        def copy() -> bool:
            homes = [trainer.work_dir, *([trainer.last_checkpoint.parent] if trainer.last_checkpoint else [])]
            names = (f"snapshots/best_{step}", "best", "set_aside_best*")
            for source in (each for home in homes for name in names for each in home.glob(name)):
                if (record := export_record(source)).get("best") == self.so_far:
                    _copy_export(source, folder, record | trainer.run.lineage.stamp())
                    return True
            return False

        if step == trainer.train_state["step"]:
            trainer.export_writer.export(folder, best=self.so_far)
        elif not trainer.run.ranks.on_rank0(copy):
            log.warning(
                f"The weights of step {step}, the best as of this checkpoint, are no longer kept. best/ will be chosen "
                "among the steps from here on. keep_every_best keeps them all."
            )

    def on_log(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        value, step = self.monitor.read(figures), trainer.train_state["step"]
        if value is None or step <= trainer.config.best_after_step:
            return
        best = {"monitor": self.monitor.key, "value": value, "step": step}
        if self.monitor.better(value, self.so_far.get("value")):
            self.so_far = best
        if not self.monitor.better(value, self.value):
            return
        self.value, self.so_far = value, best
        if trainer.config.keep_every_best:
            trainer.export_writer.export(trainer.work_dir / f"snapshots/best_{step}", best=best)
        # best/ comes last: once it is written, a resumed run does not come here again for this step.
        trainer.export_writer.export(trainer.work_dir / "best", best=best)

    def state_dict(self) -> dict[str, Any]:
        return self.so_far

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.so_far = dict(state)


def _copy_export(source: Path, folder: Path, record: Mapping[str, Any]) -> None:
    draft = files.draft_of(folder)
    with files.explaining_failure(folder):
        shutil.copytree(source, draft, dirs_exist_ok=True)
        files.write_json(draft / RECORD, record)
        files.sync_inside(draft)
        files.publish(draft, folder)
