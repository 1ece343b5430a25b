"""The callback that keeps a copy of the run at an fsspec URL. run/mirror.py does the uploading and the fetching."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..messages import WrappedLogger
from ..run.mirror import EXPORTS, MirroredRun
from ..storage.remote import RemoteDirectory
from ..storage.run_directory import RunDirectory
from .base import Observer

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)


class Mirror(Observer):
    """Uploads each checkpoint in the background, and lets a machine without the run fetch it and resume.

    The `mirror` option adds one. Create one yourself to pass settings to the file system, or to have several mirrors.

    Args:
        url: Where the copy is kept, such as "s3://bucket/run".
        attempts: How often a transfer is tried.
        pause: The seconds before the second attempt. The pause doubles with each further one.
        **storage_options: Passed to fsspec's file system.
    """

    def __init__(self, url: str, attempts: int = 4, pause: float = 1.0, **storage_options: object) -> None:
        self.remote = RemoteDirectory(url, **storage_options)
        self.fs = self.remote.fs
        self.attempts = attempts
        self.pause = pause

    def on_setup(self, trainer: "Trainer") -> None:
        folder = trainer.run
        config = trainer.config
        self._mirrored_run = MirroredRun(self.remote, config, self.attempts, self.pause)
        # The lineage is the run's id, with a record of each time that it went back to an earlier checkpoint.
        self._lineage = folder.lineage
        folder.mirrors.append(self._mirrored_run)
        folder.post_save_jobs.listeners.append(self._upload_checkpoint)

        def check_mirror() -> None:
            self._mirrored_run.check(RunDirectory(folder.path), config.resume, folder.overwrites)

        if trainer.train_dataset is not None:
            folder.ranks.on_rank0(check_mirror)

    def on_train_start(self, trainer: "Trainer") -> None:
        self._lineage = trainer.run.lineage
        # If the run has gone back to an earlier checkpoint, the mirror must learn that now. Otherwise another machine
        # could resume from the steps that were abandoned.
        if trainer.run.ranks.on_rank0(lambda: self._mirrored_run.holds_abandoned_steps(self._lineage)):
            trainer.run.ranks.on_rank0_without_timeout(lambda: self._upload_or_log(None))

    def _upload_checkpoint(self, checkpoint: Path) -> None:
        """Upload a new checkpoint, and the best model so far (best/). This runs in a background thread of rank 0."""
        self._upload_or_log(checkpoint, ("best",))

    def _upload_or_log(self, checkpoint: Path | None, exports: tuple[str, ...] = ()) -> None:
        """Upload, and only log a failure, since a later upload makes up for it."""
        self._mirrored_run.upload(self._lineage, checkpoint, exports)
        if self._mirrored_run.failure:
            log.error(
                f"{self._mirrored_run.failure}\n"
                "The files that were not uploaded exist only on this machine. The upload is tried again at the next "
                "save, or when training ends or stops."
            )

    def on_train_end(self, trainer: "Trainer") -> None:
        # A failure is raised by `RunFinalizer.close`, so that the other mirrors and callbacks still get their turn.
        def upload_the_rest() -> None:
            trainer.run.post_save_jobs.finish()
            # `EXPORTS` names the folders of saved models, such as best/ and final/.
            self._mirrored_run.upload(self._lineage, trainer.last_checkpoint, EXPORTS)

        trainer.run.ranks.on_rank0_without_timeout(upload_the_rest)
