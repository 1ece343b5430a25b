"""What a checkpoint is called. save() names one before it exists, and on any one rank.

Saving a run's state, and bringing it back.

The part of a save that runs behind the next steps: writing from a copy, sealing, and rotation.
"""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..backend import Backend, Ranks
from ..config import Config
from ..data.plan import Step
from ..messages import WrappedLogger
from ..run.folder import RunFolder
from ..run.resume import ResumePlan
from ..state import SAVE, SAVE_FAILED, Requests, crosses
from ..storage import checkpoints, files
from ..storage.checkpoints import CALLBACKS, STATE
from ..storage.weights import check_loadable, without_crc
from . import reshard
from .background import Stager

log = WrappedLogger(__name__)


def write_all(contents: dict[str, Any], target: Path) -> None:
    """Into the draft of `target`. Each file's content is let go of once it is written."""
    with files.explaining_failure(target), without_crc():
        for name in list(contents):
            torch.save(contents.pop(name), files.draft_of(target) / name)


class BackgroundSave:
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
            check_loadable(draft / checkpoints.CALLBACKS)
            if (metrics := self.folder.path / files.METRICS).exists():
                files.sync(metrics)
            checkpoints.commit(draft, target, state)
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


class CheckpointPart(NamedTuple):
    """One thing that a checkpoint holds. contents.py lists them."""

    file: str  # state.json, or callbacks.pt for what may hold tensors.
    name: str | None  # Its key there. Without one, it is a mapping whose own keys go there.
    save: Callable[[], Any]
    load: Callable[[Any], None] | None = None


class CheckpointManager:
    """Owns the named parts. in_flight.py does what a save leaves to run behind the next steps."""

    def __init__(self, folder: RunFolder, backend: Backend, parts: list[CheckpointPart], requests: Requests) -> None:
        self.folder = folder
        self.backend = backend
        self.parts = parts
        self.requests = requests
        self.last_step = -1  # Of the newest checkpoint in this folder.
        self._in_flight = BackgroundSave(folder, backend, requests)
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
                    (draft / checkpoints.SHARDS).write_text(json.dumps(shards))
            write_all(own if copies is None else {}, target)

        backend.write_together(write)
        self.folder.last_checkpoint = target
        self.last_step = int(state["step"])
        self._in_flight.start(target, copies, state)

    def restore(self, start: ResumePlan) -> None:
        self.folder.last_checkpoint, self.last_step = start.source, start.step if start.is_saved else -1
        if not (source := start.source):
            return
        state = checkpoints.read_state(source)
        self.backend.trained.load_state_dict(state.get("trained", {}), state["step"])
        reshard.restore(self.backend, source, state["layout"])
        contents = {STATE: state, CALLBACKS: torch.load(source / CALLBACKS, "cpu", weights_only=True, mmap=True)}
        for part in self.parts:
            if part.load:
                part.load(contents[part.file][part.name] if part.name else contents[part.file])


@dataclass
class CheckpointNamer:
    """A save that the epoch schedule makes is epoch_N. Any other is step_N."""

    config: Config
    saver: CheckpointManager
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
