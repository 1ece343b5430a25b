"""Logs each layer's parameter and gradient norm at every log step."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..loop.meter import to_floats
from .base import Bystander

if TYPE_CHECKING:
    from ..engine import Trainer


def squared_norms(trainer: "Trainer") -> Iterator[tuple[str, str, float]]:
    """Before an update, of each parameter and of its gradient: which of the two it is, its layer, and the square."""
    norms = trainer.backend.norms(trainer.stepper.updater)
    for (name, kind), norm in zip(norms, to_floats(list(norms.values())), strict=True):
        yield kind, name.rpartition(".")[0] or name, norm * norm


class LayerNorms(Bystander):
    def __init__(self) -> None:
        self.squares: dict[str, float] = defaultdict(float)

    def on_before_update(self, trainer: "Trainer") -> None:
        if (trainer.train_state["step"] + 1) % trainer.config.log_step == 0:
            for kind, layer, square in squared_norms(trainer):
                self.squares[f"{kind}/{layer}"] += square

    def on_step_end(self, trainer: "Trainer") -> None:
        if self.squares:
            trainer.log({name: math.sqrt(total) for name, total in self.squares.items()}, "layers")
            self.squares.clear()
