"""Keeps the best weights so far in best/."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from .base import Callback
from .monitor import Monitor

if TYPE_CHECKING:
    from ..engine import Trainer


class Best(Callback):
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.value: float | None = None

    def on_train_start(self, trainer: "Trainer") -> None:
        # best/ says itself what it scored. It may be newer than the checkpoint, and must not lose to a worse model.
        best = trainer.run.export_record("best").get("best") or {}
        self.value = best.get("value") if best.get("monitor") == self.monitor.key else None

    def on_log(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        value, step = self.monitor.read(figures), trainer.train_state["step"]
        if value is None or step <= trainer.config.best_after_step or not self.monitor.better(value, self.value):
            return
        self.value = value
        best = {"monitor": self.monitor.key, "value": value, "step": step}
        if trainer.config.keep_every_best:
            trainer.export_writer.export(trainer.work_dir / f"snapshots/best_{step}", best=best)
        # best/ comes last: once it is written, a resumed run does not come here again for this step.
        trainer.export_writer.export(trainer.work_dir / "best", best=best)
