"""Lowers an optimizer's rate when the monitored figure has stopped improving."""

from typing import TYPE_CHECKING

from ..messages import WrappedLogger
from ..optim.schedules import Schedule
from .early_stop import Stagnation
from .monitor import Monitor

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)


class Plateau(Stagnation):
    def __init__(
        self,
        monitor: Monitor,
        name: str,
        schedule: Schedule,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 0.0,
    ) -> None:
        super().__init__(monitor, threshold)
        self.name = name
        self.schedule = schedule
        self.factor = factor
        self.patience = patience

    def act(self, trainer: "Trainer") -> None:
        if self.bad > self.patience:  # As in torch's ReduceLROnPlateau.
            self.bad = 0
            self.schedule.scale = max(self.schedule.scale * self.factor, self.schedule.floor)
            self.schedule.step(self.schedule.last_epoch)
            log.info(f"{self.monitor.key} is on a plateau: the rate is now {self.schedule.get_last_lr()[0]:.3g}.")
