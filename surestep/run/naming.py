"""What a checkpoint is called. save() names one before it exists, and on any one rank."""

from dataclasses import dataclass
from pathlib import Path

from ..config import Config
from ..data.plan import Step
from ..state import SAVE, crosses
from .checkpointer import Checkpointer


@dataclass
class Naming:
    """A save that the epoch schedule makes is epoch_N. Any other is step_N."""

    config: Config
    saver: Checkpointer
    has_own_schedule: bool  # A subclass's maybe_save(), which may or may not call ours.
    in_hand: tuple[Step, float] | None = None  # The step that is being run, and the epoch before it.

    def _by_schedule(self) -> str | None:
        if self.in_hand and self.config.save_strategy == "epoch":
            step, epoch_before = self.in_hand
            if step.ends_epoch and crosses(epoch_before, step.epoch, self.config.save_epoch):
                return f"epoch_{round(step.epoch)}"
        return None

    def scheduled(self) -> str | None:
        """For the save that is due now, unless it is step_N. All ranks ask together."""
        name = self._by_schedule()
        if name and self.has_own_schedule and any(self.saver.backend.ranks.gather(SAVE in self.saver.requests.mine)):
            return None  # save() has promised step_N.
        return name

    def promised(self) -> Path:
        """Where a save that is asked for now will be."""
        folder = self.saver.folder
        step = self.in_hand[0].number if self.in_hand else folder.progress.step
        if folder.last_checkpoint and step == self.saver.last_step:
            return folder.last_checkpoint
        return folder.path / ((not self.has_own_schedule and self._by_schedule()) or f"step_{step}")
