"""What goes by the clock: a time limit, and a save every few minutes. Rank 0's clock decides for all."""

from time import monotonic
from typing import TYPE_CHECKING

from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer


class Clock(Callback):
    def on_train_start(self, trainer: "Trainer") -> None:
        self.saved_at, self.saved = monotonic(), trainer.last_checkpoint

    def on_step_end(self, trainer: "Trainer") -> None:
        config, now = trainer.config, monotonic()
        if trainer.ranks.rank:
            return
        if trainer.last_checkpoint != self.saved:
            self.saved_at, self.saved = now, trainer.last_checkpoint
        if config.time_limit and now - trainer.launch.started_at >= config.time_limit:
            trainer.stop("time_limit")
        elif config.save_minutes and now - self.saved_at >= 60 * config.save_minutes:
            trainer.save()
