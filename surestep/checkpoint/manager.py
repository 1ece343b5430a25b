"""Saves and restores a run's checkpoints, and chooses their names.

A checkpoint holds the model and the optimizers, which the back end writes, and a list of smaller `CheckpointPart`s. A
save normally blocks training only while it "stages" the tensors, which means copying them to host memory (staging.py).
A thread then writes the copies into a temporary folder, and renames that to the checkpoint's name (background.py).
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, Protocol

import torch

from ..backend import Backend
from ..config import Config
from ..data.plan import Step
from ..state import SAVE, Progress, Requests, crosses_multiple
from ..storage import checkpoints, files
from ..storage.checkpoints import CALLBACKS_FILE, STATE_FILE
from ..storage.records import CheckpointState
from ..storage.weights import without_crc
from ..user_types import StateDict
from . import reshard
from .background import BackgroundSave, PostSaveJobs, write_files
from .staging import Stager


class CheckpointPart(NamedTuple):
    """One piece of state that a checkpoint holds beside the model and the optimizers."""

    file: str  # STATE_FILE for JSON values, or CALLBACKS_FILE for state that may hold tensors.
    name: str | None  # Its key in that file. With None, the state is a mapping whose own keys go into the file.
    save: Callable[[], Any]  # Returns the state. Each part has a type of its own.
    load: Callable[[Any], None] | None = None  # Takes the state back. It is None if the state is read elsewhere.


class CheckpointDirectory(Protocol):
    """The directory that receives the checkpoints."""

    path: Path
    last_checkpoint: Path | None  # The manager sets it to the checkpoint that it has last saved or restored.


class CheckpointManager:
    """Writes checkpoints into one directory, and loads them. All ranks call its methods together, except `drain`."""

    def __init__(
        self,
        directory: CheckpointDirectory,
        backend: Backend,
        parts: list[CheckpointPart],
        requests: Requests,
        post_save_jobs: PostSaveJobs,
    ) -> None:
        self.directory = directory
        self.backend = backend
        self.parts = parts
        self.requests = requests
        self.last_step = -1  # The step of the newest checkpoint in the directory.
        self.timed_save_at = math.inf  # When `save_minutes` call for the next checkpoint, by `time.monotonic`.
        self._background = BackgroundSave(backend, requests, post_save_jobs)
        self._stager = Stager(backend.ranks)

    def restart_clock(self) -> None:
        """Count the `save_minutes` from now."""
        minutes = self.backend.config.minutes_between_saves
        self.timed_save_at = monotonic() + 60 * minutes if minutes else math.inf

    def save(self, name: str, blocking: bool, is_timed: bool = False) -> None:
        """Start to save the current state under `name`. The checkpoint is complete once `wait()` returns.

        With `blocking` the caller is going to wait anyway, so the live tensors are written without a copy. `is_timed`
        says that only `save_minutes` call for this checkpoint.
        """
        backend = self.backend
        ranks = backend.ranks
        self.wait()

        state, callback_states = self._collect_parts()
        if is_timed and not backend.config.given("save_minutes"):  # Checkpoints that nobody asked for must not pile up.
            state["is_timed"] = True
        small_files: dict[str, object] = {CALLBACKS_FILE: callback_states} if ranks.rank == 0 else {}
        shards = ranks.gather(backend.describe_shards())
        checkpoint = self.directory.path / name
        temp_dir = files.temporary_path(checkpoint)
        # These are the weights and the optimizer state by file name, or None under DeepSpeed, which writes its own.
        tensor_files = backend.tensor_files()
        staged = None
        if tensor_files is not None and not blocking:
            staged = self._stager.copy(tensor_files | small_files)

        def write_unstaged_files() -> None:
            with files.explain_write_errors(checkpoint), without_crc():
                backend.save_state(temp_dir, tensor_files if staged is None else None)
                if ranks.rank == 0:
                    (temp_dir / checkpoints.SHARDS_FILE).write_text(json.dumps(shards))
            if staged is None:
                write_files(small_files, checkpoint)

        backend.write_on_all_ranks(write_unstaged_files)
        self.directory.last_checkpoint = checkpoint
        self.last_step = state["step"]
        self._background.start(checkpoint, staged, state)
        self.restart_clock()

    def _collect_parts(self) -> tuple[CheckpointState, StateDict]:
        """Return the contents of state.json and of callbacks.pt."""
        contents: dict[str, StateDict] = {STATE_FILE: {}, CALLBACKS_FILE: {}}
        for part in self.parts:
            if part.name:
                contents[part.file][part.name] = part.save()
            else:
                contents[part.file].update(part.save())
        # This makes a deep copy. The next steps may change the live objects before state.json is written.
        state = json.loads(json.dumps(contents[STATE_FILE], default=str))
        return state, contents[CALLBACKS_FILE]

    def wait(self) -> None:
        """Wait until the last save is complete. If it has failed, every rank raises its error."""
        self._background.wait()

    def drain(self) -> None:
        """Wait for all background work of this rank, without raising. It is safe to call while the run fails."""
        self._background.drain()

    def restore(self, checkpoint: Path | None, is_in_directory: bool = False) -> None:
        """Load `checkpoint`, from any parallel setup. With None, only forget the checkpoints that were saved so far.

        `is_in_directory` says that the checkpoint lies in `self.directory`, so its step need not be saved again.
        """
        self.directory.last_checkpoint = checkpoint
        self.last_step = -1
        if checkpoint is None:
            return
        state = checkpoints.read_state(checkpoint)
        if is_in_directory:
            self.last_step = state["step"]

        # The optimizers' state only fits once they hold the parameters that were added to them in mid-run.
        self.backend.trainable.load_state_dict(state.get("trained", {}), state["step"])
        reshard.restore(self.backend, checkpoint, state["layout"])
        callback_states = torch.load(checkpoint / CALLBACKS_FILE, "cpu", weights_only=True, mmap=True)
        contents = {STATE_FILE: state, CALLBACKS_FILE: callback_states}
        for part in self.parts:
            if part.load:
                content = contents[part.file]
                part.load(content[part.name] if part.name else content)


class CheckpointNamer:
    """Names a checkpoint epoch_N if it is saved because `save_strategy` is "epoch", and step_N in any other case.

    Inside the loop, `trainer.save()` returns its checkpoint's path before the step is over, and may be called on a
    single rank. So the name must be predictable, and the save must then keep to that prediction.
    """

    def __init__(self, config: Config, saver: CheckpointManager, progress: Progress, has_custom_schedule: bool) -> None:
        """`has_custom_schedule` says that a Trainer subclass overrides `maybe_save`, so a due save may not happen."""
        self.config = config
        self.saver = saver
        self.progress = progress
        self.has_custom_schedule = has_custom_schedule
        self._step: Step | None = None  # The step that is being run.
        self._epoch_before_step = 0.0

    def begin_step(self, step: Step) -> None:
        self._step = step
        self._epoch_before_step = self.progress.epoch

    def end_step(self) -> None:
        self._step = None

    def scheduled_name(self) -> str | None:
        """Return the name for the scheduled save that is due now, or None for step_N. Call it on all ranks."""
        name = self._epoch_name()
        if name and self.has_custom_schedule:
            # With a custom schedule, `predict_path` cannot know that this save will happen. So if any rank has called
            # `trainer.save()` in this step, it was told step_N, and the checkpoint must get that name.
            is_requested = SAVE in self.saver.requests.local
            if any(self.saver.backend.ranks.gather(is_requested)):
                return None
        return name

    def predict_path(self) -> Path:
        """Return the path of the checkpoint that a save which is requested now will write."""
        directory = self.saver.directory
        step = self._step.number if self._step else self.progress.step
        if directory.last_checkpoint and step == self.saver.last_step:
            return directory.last_checkpoint
        name = None if self.has_custom_schedule else self._epoch_name()
        return directory.path / (name or f"step_{step}")

    def _epoch_name(self) -> str | None:
        """Return epoch_N if `save_strategy` is "epoch" and a save is due at the end of the current step."""
        step = self._step
        if step is None or self.config.save_strategy != "epoch" or not step.ends_epoch:
            return None
        if not crosses_multiple(self._epoch_before_step, step.epoch, self.config.save_epoch):
            return None
        return f"epoch_{round(step.epoch)}"
