"""What goes by the clock: a time limit, and a save every few minutes. Rank 0's clock decides for all."""

import math
import os
from contextlib import suppress
from time import monotonic, time
from typing import TYPE_CHECKING

import psutil

from .base import Bystander

if TYPE_CHECKING:
    from ..engine import Trainer


def _seconds_lost_to_restarts() -> float:
    """torch's launcher outlives the ranks that it restarts, so it is as old as the job."""
    with suppress(psutil.Error):
        me = psutil.Process()
        if launcher := me.parent():
            return me.create_time() - launcher.create_time()
    return 0.0


def _seconds_left_in_slurm() -> float:
    """Up to five minutes before the job's end, or a tenth of a short job, to leave time for the save."""
    try:
        start, end = (int(os.environ[f"SLURM_JOB_{which}_TIME"]) for which in ("START", "END"))
    except (KeyError, ValueError):
        return math.inf
    return end - min(300, (end - start) / 10) - time() if end > start else math.inf


class Clock(Bystander):
    def on_train_start(self, trainer: "Trainer") -> None:
        self.saved_at, self.saved = monotonic(), trainer.last_checkpoint
        self.deadline = math.inf
        if limit := trainer.config.time_limit:
            # Only the launcher on the machine where a rank died counts the restart.
            if any(trainer.run.ranks.gather(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))):
                limit -= _seconds_lost_to_restarts()
            self.deadline = min(trainer.run.launch.started_at + limit, monotonic() + _seconds_left_in_slurm())

    def on_step_end(self, trainer: "Trainer") -> None:
        config, now = trainer.config, monotonic()
        if trainer.run.ranks.rank:
            return
        if trainer.last_checkpoint != self.saved:
            self.saved_at, self.saved = now, trainer.last_checkpoint
        if now >= self.deadline:
            trainer.stop("time_limit")
        elif config.save_minutes and now - self.saved_at >= 60 * config.save_minutes:
            trainer.save()
