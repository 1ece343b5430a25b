"""Mirrors a run to any fsspec URL, and brings it back on a machine that has nothing."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..run.mirror import EXPORTS, MirroredRun
from ..storage.remote import Remote
from ..storage.run_directory import RunDirectory
from .base import Observer

if TYPE_CHECKING:
    from ..engine import Trainer


class Mirror(Observer):
    """Tells the run of its copy at one URL, and has each checkpoint uploaded."""

    def __init__(self, url: str, attempts: int = 4, pause: float = 1.0, **storage_options: Any) -> None:
        """The pause between two attempts starts at `pause` seconds, and doubles."""
        self.remote = Remote(url, **storage_options)
        self.fs, self.attempts, self.pause = self.remote.fs, attempts, pause

    def on_setup(self, trainer: "Trainer") -> None:
        folder, config = trainer.run, trainer.config
        self.copy = MirroredRun(self.remote, config, self.attempts, self.pause)
        self.lineage = folder.lineage
        folder.mirrors.append(self.copy)
        folder.followers.listeners.append(self._after_save)
        if trainer.train_dataset is not None:
            folder.ranks.on_rank0(partial(self._check, folder.path, config.resume, folder.overwrites))

    def _check(self, work_dir: Path, resume: bool | str, overwrites: bool) -> None:
        self.copy.check(RunDirectory(work_dir), resume, overwrites)

    def on_train_start(self, trainer: "Trainer") -> None:
        self.lineage = trainer.run.lineage
        # At once, or another machine might go on with the steps that this launch has abandoned.
        if trainer.run.ranks.rank == 0 and self.copy.needs_clearing(self.lineage):
            self.copy.upload(self.lineage, None)

    def _after_save(self, checkpoint: Path) -> None:
        self.copy.upload(self.lineage, checkpoint, ("best",))

    def on_train_end(self, trainer: "Trainer") -> None:
        if trainer.run.ranks.rank == 0 and trainer.last_checkpoint:
            trainer.run.followers.finish()
            self.copy.upload(self.lineage, trainer.last_checkpoint, EXPORTS)
