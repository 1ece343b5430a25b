"""Saving a trainer's state, and bringing it back."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

import torch

from . import checkpoint, files
from .checkpoint import CALLBACKS
from .errors import SurestepError
from .evaluation import named_sets
from .files import explained
from .loggers import WrappedLogger
from .loggers.jsonl import METRICS
from .optim import full_shape
from .stepper import SAVE

if TYPE_CHECKING:
    from .engine import Trainer

log = WrappedLogger(__name__)

STREAM = "stream position"  # Kept among the callbacks' states, since it too can hold tensors.


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return [f"{key} was {old.get(key, 'absent')} and is now {new.get(key, 'absent')}" for key in keys]


class Saver:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.backend, self.work_dir = trainer, trainer.backend, trainer.work_dir
        self.last: Path | None = None
        self.last_step = -1
        self.after_commit: list[Callable[[Path], None]] = []  # Run on rank 0, behind the next steps.
        self.in_flight: Future[None] | None = None
        self._pool = ThreadPoolExecutor(1, "surestep-save")

    def stored(self) -> dict[str, Any]:
        """The state that a resume would start from, without reading the large files. Empty for a new run."""
        resume = self.trainer.config.resume

        def peek() -> dict[str, Any]:
            folders = [Path(resume)] if isinstance(resume, str) else checkpoint.listed(self.work_dir) if resume else []
            return next((state for folder in reversed(folders) if (state := checkpoint.read_state(folder))), {})

        return self.backend.first(peek)

    def identity(self) -> dict[str, Any]:
        """What must not change in a run."""
        tensors = self.backend.state(self.backend.saves_frozen)
        optimizers = {f"optimizer {u.name}".strip(): type(u.optimizer).__name__ for u in self.trainer.updaters}
        shapes = {f"the shape of {name}": list(full_shape(t)) for name, t in tensors.items() if torch.is_tensor(t)}
        return self.trainer.feed.identity() | optimizers | shapes

    def _eval_data(self) -> dict[str, str]:
        return {
            name: str(getattr(dataset, "fingerprint", ""))
            for name, dataset in named_sets(self.trainer.val_dataset).items()
        }

    # Saving

    def save_once(self, by_epoch: bool = False) -> None:
        """Save the current step, unless that is done."""
        trainer, step, epoch = self.trainer, self.trainer.train_state["step"], self.trainer.train_state["epoch"]
        trainer.stepper.requests.discard(SAVE)
        if self.last_step != step:
            with trainer.speedometer.paused():
                self.save(f"epoch_{round(epoch)}" if by_epoch else f"step_{step}")
                if trainer.callbacks.listening("on_save"):
                    self.wait()  # The hook finds a whole checkpoint.
                    trainer.callbacks.fire("on_save")

    def save(self, name: str) -> None:
        """Write the live tensors, and leave checksums, syncing, renaming and rotation to run behind the next steps."""
        trainer, backend = self.trainer, self.backend
        trainer.stepper.settle()
        state = {
            **trainer.train_state,
            "layout": backend.describe(),
            "adopted": backend.settled.record(),
            "batch_size": trainer.feed.batch_size,
            "config": trainer.run.config(),
            "meter": trainer.meter.state_dict(),
            "figures": dict(trainer.figures),
            "evaluated_at": trainer.evaluated_at,
            "identity": self.identity(),
            "eval_data": self._eval_data(),
        }
        callbacks = trainer.callbacks.state_dict() | {STREAM: trainer.position}
        shards = backend.gather(backend.describe_shards())
        folder = self.work_dir / name
        draft = files.draft_of(folder)
        trainer.loggers.flush()
        self.wait()

        def write() -> None:
            with explained(folder), _without_crc():
                backend.save_state(draft)
                if backend.rank == 0:
                    (draft / checkpoint.SHARDS).write_text(json.dumps(shards))
                    torch.save(callbacks, draft / CALLBACKS)

        def commit() -> None:
            with explained(folder):
                _check_loadable(draft / CALLBACKS)
                if (metrics := self.work_dir / METRICS).exists():
                    files.sync(metrics)
                checkpoint.commit(draft, folder, state, trainer.config.save_total_limit)
            for work in self.after_commit:
                work(folder)

        backend.saving(write)
        self.last, self.last_step = folder, int(state["step"])
        if backend.rank == 0:
            self.in_flight = self._pool.submit(commit)

    def failed(self) -> bool:
        return self.in_flight is not None and self.in_flight.done() and self.in_flight.exception() is not None

    def drain(self) -> None:
        """Let the save in flight end, without the other ranks, so that a failing run still gets its checkpoint."""
        if self.in_flight and (error := self.in_flight.exception()):
            log.error(str(error))
        self.in_flight = None

    def wait(self) -> None:
        """Wait for the save in flight. If it failed, every rank raises its error."""
        in_flight, self.in_flight = self.in_flight, None
        self.backend.first(in_flight.result if in_flight else lambda: None)

    # Resuming

    def find(self) -> Path | None:
        """The checkpoint to resume from, verified. It changes nothing on disk."""
        resume, own = self.trainer.config.resume, checkpoint.listed(self.work_dir)
        if isinstance(resume, str):
            folder = Path(resume)
            if (fault := checkpoint.fault(folder)) is not None:
                raise SurestepError(
                    f'resume is "{resume}", but {fault}. '
                    "Give a step_N or epoch_N folder, or true for the newest in work_dir."
                )
            if own and folder.resolve().parent != self.work_dir.resolve():
                raise SurestepError(
                    f"resume is {resume}, but {self.work_dir} has checkpoints of its own. "
                    "Drop the resume option to carry on from those, or give another work_dir."
                )
            return folder
        has_result = (self.work_dir / "run.json").exists() and (self.work_dir / "final").exists()
        if not resume and (own or has_result or self.trainer.run.has_logs()):
            raise SurestepError(
                f"resume is false, but {self.work_dir} already holds a run. "
                "Give another work_dir, or set resume to true to carry on."
            )
        if has_result and not own:
            raise SurestepError(
                f"{self.work_dir} holds a finished run, but no checkpoint to carry on from. "
                f"Give another work_dir, with init_from {self.work_dir / 'final'} to start from its weights."
            )
        return checkpoint.newest_whole(own)

    def check(self, folder: Path) -> None:
        if changes := _differences(checkpoint.read_state(folder)["identity"], self.identity()):
            more = [f"and {len(changes) - 8} more"] if len(changes) > 8 else []
            raise SurestepError(
                f"Cannot resume from {folder}:\n  " + "\n  ".join(changes[:8] + more)
                + "\nPut the old values back, or start a new run from its weights: another work_dir, with "
                f"init_from {folder}."
            )  # fmt: skip

    def restore(self, folder: Path) -> None:
        trainer, backend, state = self.trainer, self.backend, checkpoint.read_state(folder)
        inside = folder.resolve().parent == self.work_dir.resolve()

        def clear_the_way() -> None:
            for later in checkpoint.listed(self.work_dir):
                if checkpoint.step_of(later) > state["step"]:
                    checkpoint.set_aside(later)
            if files.read_json(self.work_dir / "final" / checkpoint.RECORD).get("step", 0) > state["step"]:
                checkpoint.set_aside(self.work_dir / "final")

        backend.first(clear_the_way)
        backend.restore(folder, state["layout"])
        trainer.train_state.update(step=state["step"], epoch=state["epoch"])
        trainer.figures.update(state["figures"])
        trainer.evaluated_at = state["evaluated_at"]
        trainer.meter.load_state_dict(state["meter"])
        callbacks = torch.load(folder / CALLBACKS, "cpu", weights_only=True, mmap=True)
        trainer.callbacks.load_state_dict(callbacks)
        trainer.position = callbacks[STREAM]
        if state["eval_data"] != self._eval_data():
            log.warning(
                "The validation data has changed since the checkpoint. best/ and patience compare with old figures."
            )
        self.last, self.last_step = folder, state["step"] if inside else -1
        now = json.loads(json.dumps(trainer.run.config(), default=str))
        known = {
            key: value for key, value in state["config"].items() if key in now and key not in ("resume", "work_dir")
        }
        if changes := _differences(known, {key: now[key] for key in known}):
            log.info(f"Changed since the checkpoint: {'; '.join(changes)}.")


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
