"""Logs each layer's parameter and gradient norm at every log step."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

from ..loop.meter import to_floats
from .base import Bystander

if TYPE_CHECKING:
    from ..engine import Trainer


class LayerNorms(Bystander):
    def __init__(self) -> None:
        self.squares: dict[str, float] = defaultdict(float)

    def on_before_update(self, trainer: "Trainer") -> None:
        if (trainer.train_state["step"] + 1) % trainer.config.log_step == 0:
            norms = trainer.backend.norms(trainer.stepper.updater)
            for (name, kind), norm in zip(norms, to_floats(list(norms.values())), strict=True):
                self.squares[f"{kind}/{name.rpartition('.')[0] or name}"] += norm * norm

    def on_step_end(self, trainer: "Trainer") -> None:
        if self.squares:
            trainer.log({name: math.sqrt(total) for name, total in self.squares.items()}, "layers")
            self.squares.clear()
