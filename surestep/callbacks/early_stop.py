"""Ends the run when the monitored figure has stopped improving."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .base import Callback
from .monitor import Monitor

if TYPE_CHECKING:
    from ..engine import Trainer


class Stagnation(Callback):
    """Counts the monitored figures in a row that were no better than the best before them."""

    def __init__(self, monitor: Monitor, margin: float) -> None:
        self.monitor = monitor
        self.margin = margin
        self.best: float | None = None
        self.bad = 0

    def on_log(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        if (value := self.monitor.read(figures)) is not None:
            improved = self.monitor.better(value, self.best, self.margin)
            self.best, self.bad = (value, 0) if improved else (self.best, self.bad + 1)
            self.act(trainer)

    def act(self, trainer: "Trainer") -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor.key, "best": self.best, "bad": self.bad}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["monitor"] == self.monitor.key:
            self.best, self.bad = state["best"], state["bad"]


class EarlyStop(Stagnation):
    def act(self, trainer: "Trainer") -> None:
        if self.bad >= (trainer.config.patience or 1):
            trainer.stop(f"{self.monitor.key} has not improved {self.bad} times in a row", finished=True)

    def on_train_start(self, trainer: "Trainer") -> None:
        self.act(trainer)  # A run that ran out of patience stays stopped, unless its patience was raised.
