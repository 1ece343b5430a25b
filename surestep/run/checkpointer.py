"""Saving a run's state, and bringing it back."""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..backend import Backend, Ranks, convert
from ..messages import WrappedLogger
from ..state import SAVE_FAILED, Requests
from ..storage import checkpoint, files
from ..storage.checkpoint import CALLBACKS, STATE
from ..storage.torch_files import check_loadable, without_crc
from .folder import RunFolder
from .resume import Start
from .staging import Stager

log = WrappedLogger(__name__)


class Part(NamedTuple):
    """One thing that a checkpoint holds. contents.py lists them."""

    file: str  # state.json, or callbacks.pt for what may hold tensors.
    name: str | None  # Its key there. Without one, it is a mapping whose own keys go there.
    save: Callable[[], Any]
    load: Callable[[Any], None] | None = None


def _write_all(contents: dict[str, Any], target: Path) -> None:
    """Each file's content is let go of once it is written."""
    with files.explaining_failure(target), without_crc():
        for name in list(contents):
            torch.save(contents.pop(name), files.draft_of(target) / name)


class Checkpointer:
    """Owns the one save that may be in flight."""

    def __init__(self, folder: RunFolder, backend: Backend, parts: list[Part], requests: Requests) -> None:
        self.folder = folder
        self.backend = backend
        self.parts = parts
        self.requests = requests
        self.last_step = -1  # Of the newest checkpoint in this folder.
        self._in_flight: Future[None] | None = None
        self._stager = Stager(backend.ranks)

    def save(self, name: str, is_awaited: bool) -> None:
        """Copy the live tensors, or else write them. All the rest runs behind the next steps, if there are any."""
        backend, ranks = self.backend, self.backend.ranks
        self.wait()
        contents: dict[str, dict[str, Any]] = {STATE: {}, CALLBACKS: {}}
        for part in self.parts:
            contents[part.file].update({part.name: part.save()} if part.name else part.save())
        state = json.loads(json.dumps(contents[STATE], default=str))  # The next steps may change what it refers to.
        own = {CALLBACKS: contents[CALLBACKS]} if ranks.rank == 0 else {}
        shards = ranks.gather(backend.describe_shards())
        target = self.folder.path / name
        draft = files.draft_of(target)
        large = backend.large_files()
        copies = None if large is None or is_awaited else self._stager.copy(large | own)

        def write() -> None:
            with files.explaining_failure(target), without_crc():
                backend.save_state(draft, large if copies is None else None)
                if ranks.rank == 0:
                    (draft / checkpoint.SHARDS).write_text(json.dumps(shards))
            _write_all(own if copies is None else {}, target)

        backend.write_together(write)
        self.folder.last_checkpoint = target
        self.last_step = int(state["step"])
        writers = ranks.in_thread("save") if copies is not None and backend.shards_model else None
        if ranks.rank == 0 or writers:
            thread = ThreadPoolExecutor(1, "surestep-save")
            self._in_flight = thread.submit(self._finish, target, copies or {}, writers, state)
            thread.shutdown(wait=False)

    def _finish(self, target: Path, copies: dict[str, Any], writers: Ranks | None, state: dict[str, Any]) -> None:
        """Rank 0 seals the folder, once any other `writers` are through."""
        try:
            if writers:
                writers.on_every_rank(partial(_write_all, copies, target))
            else:
                _write_all(copies, target)
            if self.backend.ranks.rank == 0:
                self._commit(target, state)
        except Exception:
            self.requests.mine.add(SAVE_FAILED)  # All ranks then come to wait(), which raises it.
            raise

    def _commit(self, target: Path, state: dict[str, Any]) -> None:
        draft = files.draft_of(target)
        with files.explaining_failure(target):
            check_loadable(draft / CALLBACKS)
            if (metrics := self.folder.path / files.METRICS).exists():
                files.sync(metrics)
            checkpoint.commit(draft, target, state)
            self.folder.followers.rotate_and_announce(target, self.backend.config.save_total_limit)

    def wait(self) -> None:
        """Wait for the save in flight. If it failed, every rank raises its error."""
        in_flight, self._in_flight = self._in_flight, None
        self.backend.ranks.on_every_rank(in_flight.result if in_flight else lambda: None)

    def drain(self) -> None:
        """Let the save in flight end, without the other ranks, so that a failing run still gets its checkpoint."""
        if self._in_flight and (error := self._in_flight.exception()):
            log.error(str(error))
        self._in_flight = None
        self.requests.mine.discard(SAVE_FAILED)
        self.folder.followers.finish()

    def restore(self, start: Start) -> None:
        self.folder.last_checkpoint, self.last_step = start.source, start.step if start.is_saved else -1
        if not (source := start.source):
            return
        state = checkpoint.read_state(source)
        self.backend.trained.load_state_dict(state.get("trained", {}), state["step"])
        convert.restore(self.backend, source, state["layout"])
        contents = {STATE: state, CALLBACKS: torch.load(source / CALLBACKS, "cpu", weights_only=True, mmap=True)}
        for part in self.parts:
            if part.load:
                part.load(contents[part.file][part.name] if part.name else contents[part.file])
