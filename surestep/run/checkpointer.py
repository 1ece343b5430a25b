"""Saving a run's state, and bringing it back."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import torch

from ..backend import Backend, convert
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..state import SAVE_FAILED, Requests
from ..storage import checkpoint, files
from ..storage.checkpoint import CALLBACKS, STATE
from .folder import RunFolder

log = WrappedLogger(__name__)


class Part(NamedTuple):
    """One thing that a checkpoint holds. contents.py lists them."""

    file: str  # state.json, or callbacks.pt for what may hold tensors.
    name: str | None  # Its key there. Without one, it is a mapping whose own keys go there.
    save: Callable[[], Any]
    load: Callable[[Any], None] | None = None


class Checkpointer:
    """Owns the one save that may be in flight."""

    def __init__(self, folder: RunFolder, backend: Backend, parts: list[Part], requests: Requests) -> None:
        self.folder = folder
        self.backend = backend
        self.parts = parts
        self.requests = requests
        self.last_step = -1  # Of the newest checkpoint in this folder.
        self._in_flight: Future[None] | None = None

    def save(self, name: str) -> None:
        """Write the live tensors, and leave checksums, syncing, renaming and rotation to run behind the next steps."""
        backend, ranks = self.backend, self.backend.ranks
        contents: dict[str, dict[str, Any]] = {STATE: {}, CALLBACKS: {}}
        for part in self.parts:
            contents[part.file].update({part.name: part.save()} if part.name else part.save())
        state = contents[STATE]
        shards = ranks.gather(backend.describe_shards())
        target = self.folder.path / name
        draft = files.draft_of(target)
        self.wait()

        def write() -> None:
            with files.explaining_failure(target), _without_crc():
                backend.save_state(draft)
                if ranks.rank == 0:
                    (draft / checkpoint.SHARDS).write_text(json.dumps(shards))
                    torch.save(contents.pop(CALLBACKS), draft / CALLBACKS)

        backend.write_together(write)
        self.folder.last_checkpoint = target
        self.last_step = int(state["step"])
        if ranks.rank == 0:
            thread = ThreadPoolExecutor(1, "surestep-save")
            self._in_flight = thread.submit(self._commit, draft, target, state)
            thread.shutdown(wait=False)

    def _commit(self, draft: Path, target: Path, state: dict[str, Any]) -> None:
        try:
            with files.explaining_failure(target):
                _check_loadable(draft / CALLBACKS)
                if (metrics := self.folder.path / files.METRICS).exists():
                    files.sync(metrics)
                checkpoint.commit(draft, target, state)
                self.folder.followers.rotate_and_announce(target, self.backend.config.save_total_limit)
        except Exception:
            self.requests.mine.add(SAVE_FAILED)  # All ranks then come to wait(), which raises it.
            raise

    def wait(self) -> None:
        """Wait for the save in flight. If it failed, every rank raises its error."""
        in_flight, self._in_flight = self._in_flight, None
        self.backend.ranks.on_rank0(in_flight.result if in_flight else lambda: None)

    def drain(self) -> None:
        """Let the save in flight end, without the other ranks, so that a failing run still gets its checkpoint."""
        if self._in_flight and (error := self._in_flight.exception()):
            log.error(str(error))
        self._in_flight = None
        self.requests.mine.discard(SAVE_FAILED)
        self.folder.followers.finish()

    def restore(self, source: Path) -> None:
        state = checkpoint.read_state(source)
        convert.restore(self.backend, source, state["layout"])
        contents = {STATE: state, CALLBACKS: torch.load(source / CALLBACKS, "cpu", weights_only=True, mmap=True)}
        for part in self.parts:
            if part.load:
                part.load(contents[part.file][part.name] if part.name else contents[part.file])
        self.folder.last_checkpoint = source
        self.last_step = state["step"] if source.resolve().parent == self.folder.path.resolve() else -1


@contextmanager
def _without_crc() -> Iterator[None]:
    """torch.save would compute a checksum of its own while training waits. Ours is computed behind the next steps."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def _check_loadable(path: Path) -> None:
    """Find out at the first save, not at the resume a week later."""
    try:
        torch.load(path, "cpu", weights_only=True, mmap=True)
    except UnpicklingError:
        kinds = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        raise SurestepError(
            f"A state_dict() of a callback or stream holds {kinds}, which cannot be loaded without running code. "
            "Return only tensors, numbers, text, lists and dicts."
        ) from None
