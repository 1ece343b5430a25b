"""The work of a save that runs in background threads while training goes on.

`BackgroundSave` writes the "staged" tensors, which are copies in host memory, into a temporary folder. It then commits
the checkpoint by renaming that folder. The next save waits for that. `PostSaveJobs` then deletes old checkpoints, and
runs slow work, such as an upload to remote storage, in a second thread. No save waits for that thread.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from ..backend import Backend, Ranks
from ..messages import WrappedLogger
from ..state import SAVE_FAILED, Requests
from ..storage import checkpoints, files
from ..storage.checkpoints import CheckpointRotation
from ..storage.records import CheckpointState
from ..storage.weights import check_loadable, without_crc

log = WrappedLogger(__name__)


def write_files(contents: dict[str, object], checkpoint: Path) -> None:
    """Write each of `contents` under its name, into the temporary folder that will become `checkpoint`.

    `contents` is emptied on the way, so that each file's memory is freed as soon as it is written.
    """
    with files.explain_write_errors(checkpoint), without_crc():
        for name in list(contents):
            torch.save(contents.pop(name), files.temporary_path(checkpoint) / name)


class BackgroundSave:
    """Completes one checkpoint at a time in a thread: it writes the staged files, and commits the folder."""

    def __init__(self, backend: Backend, requests: Requests, post_save_jobs: "PostSaveJobs") -> None:
        self.backend = backend
        self.requests = requests
        self.post_save_jobs = post_save_jobs
        self._pending: Future[None] | None = None

    def start(self, checkpoint: Path, staged: dict[str, object] | None, state: CheckpointState) -> None:
        """Start the thread that writes and commits `checkpoint`. All ranks must call this together.

        `staged` holds the content of each file by name, or is None if all tensors are written already. `state` becomes
        the checkpoint's state.json.
        """
        ranks = self.backend.ranks
        # Only with a sharded model does every rank have files to write. The writing threads then need their own
        # process group, because the training loop goes on using the default one.
        writers = None
        if staged is not None and self.backend.shards_model:
            writers = ranks.for_thread("save")
        if ranks.rank == 0 or writers:
            executor = ThreadPoolExecutor(1, "surestep-save")
            self._pending = executor.submit(self._write_and_commit, checkpoint, staged or {}, writers, state)
            executor.shutdown(wait=False)

    def _write_and_commit(
        self, checkpoint: Path, staged: dict[str, object], writers: Ranks | None, state: CheckpointState
    ) -> None:
        try:
            if writers:
                writers.on_every_rank(partial(write_files, staged, checkpoint))
            else:
                write_files(staged, checkpoint)
            if self.backend.ranks.rank == 0:
                self._commit(checkpoint, state)
        except Exception:
            # The training loop shares this flag with all ranks. They then call `wait()`, which raises the error.
            self.requests.local.add(SAVE_FAILED)
            raise

    def _commit(self, checkpoint: Path, state: CheckpointState) -> None:
        temp_dir = files.temporary_path(checkpoint)
        with files.explain_write_errors(checkpoint):
            check_loadable(temp_dir / checkpoints.CALLBACKS_FILE)
            # After a power cut, the log must hold every step that the checkpoint holds.
            metrics_file = checkpoint.parent / files.METRICS_FILE
            if metrics_file.exists():
                files.sync(metrics_file)
            checkpoints.commit(temp_dir, checkpoint, state)
            self.post_save_jobs.start(checkpoint, self.backend.config.save_total_limit)

    def wait(self) -> None:
        """Wait until the pending save is committed. All ranks call this, and all raise if the save has failed."""
        pending = self._pending
        self._pending = None
        self.backend.ranks.on_every_rank(pending.result if pending else lambda: None)

    def drain(self) -> None:
        """Wait for the pending save and the jobs after it, and log any error instead of raising it.

        This does not communicate with other ranks, so that a run that is failing still gets its checkpoint.
        """
        if self._pending:
            error = self._pending.exception()
            if error:
                log.error(str(error))
        self._pending = None
        self.requests.local.discard(SAVE_FAILED)
        self.post_save_jobs.finish()


class PostSaveJobs:
    """Deletes old checkpoints after each save, and calls the `listeners` with the new one in a thread.

    The checkpoint that a listener is reading is not deleted until the listener is done.
    """

    def __init__(self) -> None:
        self.listeners: list[Callable[[Path], None]] = []
        self._executor: ThreadPoolExecutor | None = None
        self._rotation = CheckpointRotation()
        self._lock = threading.Lock()  # It guards the rotation and the two attributes below.
        self._in_use: Path | None = None
        self._newest_and_limit: tuple[Path, int | None] | None = None

    def start(self, newest: Path, limit: int | None) -> None:
        """Delete old checkpoints so that `limit` remain, and queue the listeners for `newest`."""
        with self._lock:
            self._newest_and_limit = newest, limit
            self._rotation.rotate(newest, limit, self._in_use)
        if self.listeners:
            if self._executor is None:
                self._executor = ThreadPoolExecutor(1, "surestep-upload")
            self._executor.submit(self._call_listeners, newest)

    def _call_listeners(self, checkpoint: Path) -> None:
        with self._lock:
            if not checkpoint.exists():  # It was deleted while it waited in the queue.
                return
            self._in_use = checkpoint
        try:
            try:
                for listener in self.listeners:
                    listener(checkpoint)
            finally:
                self._release_checkpoint()
        except Exception as error:  # Nobody waits for this thread's result, so the error would be lost.
            log.error(f"After saving {checkpoint}: {type(error).__name__}: {error}")

    def _release_checkpoint(self) -> None:
        """Mark the checkpoint as no longer in use, and delete it if it was only kept for the listeners."""
        with self._lock:
            self._in_use = None
            if self._newest_and_limit:
                self._rotation.rotate(*self._newest_and_limit)

    def finish(self) -> None:
        """Wait until the listeners have handled every queued checkpoint."""
        if self._executor:
            self._executor.shutdown()
        self._executor = None
        # The directory may change before the next `train()`, so drop what the rotation remembers of its contents.
        self._rotation = CheckpointRotation()
