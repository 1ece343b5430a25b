"""Exports the weights every few steps. Rotation never removes them."""

from typing import TYPE_CHECKING

from .base import Bystander

if TYPE_CHECKING:
    from ..engine import Trainer


class Snapshots(Bystander):
    def __init__(self, every: int) -> None:
        self.every = every

    def on_step_end(self, trainer: "Trainer") -> None:
        if (step := trainer.train_state["step"]) % self.every == 0:
            trainer.export(trainer.work_dir / "snapshots" / f"step_{step}")
