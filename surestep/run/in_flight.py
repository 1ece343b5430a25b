"""The part of a save that runs behind the next steps: writing from a copy, sealing, and rotation."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..backend import Backend, Ranks
from ..messages import WrappedLogger
from ..state import SAVE_FAILED, Requests
from ..storage import checkpoint, files
from ..storage.torch_files import check_loadable, without_crc
from .folder import RunFolder

log = WrappedLogger(__name__)


def write_all(contents: dict[str, Any], target: Path) -> None:
    """Into the draft of `target`. Each file's content is let go of once it is written."""
    with files.explaining_failure(target), without_crc():
        for name in list(contents):
            torch.save(contents.pop(name), files.draft_of(target) / name)


class InFlight:
    """Owns the one save that may be in flight, and its thread."""

    def __init__(self, folder: RunFolder, backend: Backend, requests: Requests) -> None:
        self.folder = folder
        self.backend = backend
        self.requests = requests
        self._result: Future[None] | None = None

    def start(self, target: Path, copies: dict[str, Any] | None, state: dict[str, Any]) -> None:
        """On all ranks. Only where the model is sharded do others than rank 0 have anything left to write."""
        ranks = self.backend.ranks
        writers = ranks.in_thread("save") if copies is not None and self.backend.shards_model else None
        if ranks.rank == 0 or writers:
            thread = ThreadPoolExecutor(1, "surestep-save")
            self._result = thread.submit(self._finish, target, copies or {}, writers, state)
            thread.shutdown(wait=False)

    def _finish(self, target: Path, copies: dict[str, Any], writers: Ranks | None, state: dict[str, Any]) -> None:
        try:
            if writers:
                writers.on_every_rank(partial(write_all, copies, target))
            else:
                write_all(copies, target)
            if self.backend.ranks.rank == 0:
                self._commit(target, state)
        except Exception:
            self.requests.mine.add(SAVE_FAILED)  # All ranks then come to wait(), which raises it.
            raise

    def _commit(self, target: Path, state: dict[str, Any]) -> None:
        draft = files.draft_of(target)
        with files.explaining_failure(target):
            check_loadable(draft / checkpoint.CALLBACKS)
            if (metrics := self.folder.path / files.METRICS).exists():
                files.sync(metrics)
            checkpoint.commit(draft, target, state)
            self.folder.followers.rotate_and_announce(target, self.backend.config.save_total_limit)

    def wait(self) -> None:
        """If the save has failed, every rank raises its error."""
        result, self._result = self._result, None
        self.backend.ranks.on_every_rank(result.result if result else lambda: None)

    def drain(self) -> None:
        """Let it end, without the other ranks, so that a failing run still gets its checkpoint."""
        if self._result and (error := self._result.exception()):
            log.error(str(error))
        self._result = None
        self.requests.mine.discard(SAVE_FAILED)
        self.folder.followers.finish()
