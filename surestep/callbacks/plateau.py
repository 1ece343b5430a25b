"""Lowers an optimizer's rate when the monitored figure has stopped improving."""

from typing import TYPE_CHECKING

from ..loggers import WrappedLogger
from ..schedules import Schedule
from .early_stop import Stagnation

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)


class Plateau(Stagnation):
    def __init__(
        self,
        trainer: "Trainer",
        name: str,
        schedule: Schedule,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 0.0,
    ) -> None:
        super().__init__(trainer, threshold)
        self.name, self.schedule, self.factor, self.patience = name, schedule, factor, patience

    def act(self, trainer: "Trainer") -> None:
        if self.bad > self.patience:  # As in torch's ReduceLROnPlateau.
            self.bad = 0
            self.schedule.scale = max(self.schedule.scale * self.factor, self.schedule.floor)
            self.schedule.step(self.schedule.last_epoch)
            log.info(f"{self.monitor.key} is on a plateau: the rate is now {self.schedule.get_last_lr()[0]:.3g}.")
