"""Calls `sample_fn` after each eval, and logs what it returns."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from .base import Bystander

if TYPE_CHECKING:
    from ..engine import Trainer


class Sampling(Bystander):
    def __init__(self, sample_fn: Callable[["Trainer"], Mapping[str, Any] | None]) -> None:
        self.sample_fn = sample_fn

    def on_eval_end(self, trainer: "Trainer") -> None:
        # Still inside evaluating(), which puts modes, weights and generators back.
        if trainer.train_state["step"] >= trainer.config.sample_from_step:
            trainer.log(self.sample_fn(trainer) or {}, "sample")
