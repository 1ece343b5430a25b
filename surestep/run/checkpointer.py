"""Saving a run's state, and bringing it back."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..backend import Backend, convert
from ..state import Requests
from ..storage import checkpoint, files
from ..storage.checkpoint import CALLBACKS, STATE
from ..storage.torch_files import without_crc
from .folder import RunFolder
from .in_flight import InFlight, write_all
from .resume import Start
from .staging import Stager


class Part(NamedTuple):
    """One thing that a checkpoint holds. contents.py lists them."""

    file: str  # state.json, or callbacks.pt for what may hold tensors.
    name: str | None  # Its key there. Without one, it is a mapping whose own keys go there.
    save: Callable[[], Any]
    load: Callable[[Any], None] | None = None


class Checkpointer:
    """Owns the named parts. in_flight.py does what a save leaves to run behind the next steps."""

    def __init__(self, folder: RunFolder, backend: Backend, parts: list[Part], requests: Requests) -> None:
        self.folder = folder
        self.backend = backend
        self.parts = parts
        self.requests = requests
        self.last_step = -1  # Of the newest checkpoint in this folder.
        self._in_flight = InFlight(folder, backend, requests)
        self.wait, self.drain = self._in_flight.wait, self._in_flight.drain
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
            write_all(own if copies is None else {}, target)

        backend.write_together(write)
        self.folder.last_checkpoint = target
        self.last_step = int(state["step"])
        self._in_flight.start(target, copies, state)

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
