"""A Trainer's own loop, with all that it would write or send taken out.

The folder that a replay writes to, and the checkpoints that it borrows.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from .. import seeding
from ..backend import Ranks
from ..callbacks.base import CallbackList, Observer
from ..callbacks.monitor import BestModel
from ..callbacks.skip_spikes import SkipSpikes
from ..checkpoint.background import PostSaveJobs
from ..data.plan import Step
from ..errors import SurestepError
from ..loggers.group import LoggerGroup
from ..messages import WrappedLogger, terminal
from ..run.resume import ResumePlan
from ..storage import checkpoints, files
from ..storage.checkpoints import read_state
from ..storage.files import finite
from ..storage.history import Lines, RunHistory

log = WrappedLogger(__name__)


_SMALL = 1 << 20  # Such a file is copied. It may be written into later, as a model card is.


@contextmanager
def scratch_beside(work_dir: Path, ranks: Ranks) -> Iterator[Path]:
    """Beside a run, all ranks reach it, and it can link to the run's files. One that cannot be written beside is
    replayed in the system's temporary folder."""
    parent = work_dir.resolve().parent
    place = next(each for each in (parent, *parent.parents) if each.exists())
    folder = place if os.access(place, os.W_OK) else None
    scratch = Path(ranks.on_rank0(lambda: tempfile.mkdtemp(prefix=".surestep_scratch_", dir=folder)))
    try:
        yield scratch
        ranks.gather(None)
    finally:
        if ranks.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def _link_or_copy(source: str, target: str) -> None:
    if os.path.getsize(source) > _SMALL:
        with suppress(OSError):  # Another disk, or one without links.
            return os.link(os.path.realpath(source), target)
    shutil.copyfile(source, target)


def linked_copy(folder: Path, target: Path) -> None:
    """surestep never writes into a file of tensors, so two folders may share it."""
    files.delete(target)
    shutil.copytree(folder, target, copy_function=_link_or_copy)
    target.chmod(0o755)  # The run may be read-only.
    for each in filter(Path.is_dir, target.rglob("*")):
        each.chmod(0o755)


def borrow(folder: Path, into: Path) -> Path:
    """A checkpoint, verified, and safe from the rotation of a run that is still training."""
    target = into / folder.name
    try:
        linked_copy(folder, target)
        fault = checkpoints.fault(target)
    except OSError as error:
        fault = f"{folder} cannot be read: {error}"
    if fault:
        files.delete(target)
        raise SurestepError(fault.replace(str(target), str(folder)))
    return target


def start_of(source: Path | None) -> int:
    """The step of what `borrow_newest` has returned."""
    return checkpoints.read_state(source)["step"] if source else 0


def borrow_newest(history: RunHistory, up_to: int, into: Path) -> Path | None:
    """The newest whole checkpoint of that step or an earlier one. None stands for the run's beginning."""
    candidates = [folder for step, folder in history.checkpoints.items() if step <= up_to]
    first = history.legs[0]
    if first.start and isinstance(outside := first.launch["config"]["resume"], str) and first.start <= up_to:
        candidates.insert(0, Path(outside))
    for folder in reversed(candidates):
        try:
            return borrow(folder, into)
        except SurestepError as error:
            log.warning(f"{error}. The replay starts before it.")
    if first.start:
        raise SurestepError(
            f"{history.path} began at step {first.start}, from another run's checkpoint, and has none of step {up_to} "
            "or before. Look at that run, or at a later step."
        )
    return None


Trainer = Any  # engine.py imports this package.
After = Callable[["Replay"], bool | None]


@contextmanager
def standing_in(owner: Any, **attributes: Any) -> Iterator[None]:
    """The object has these attributes, or methods, inside."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


def do_nothing(*_: Any, **__: Any) -> None:
    pass


def _is_users(thing: Any) -> bool:
    return not type(thing).__module__.startswith("surestep.")


class _Notes(LoggerGroup):
    """Keeps the figures, and writes none."""

    def __init__(self, trainer: Trainer, lines: Lines) -> None:
        with standing_in(terminal, all_to_stderr=False):  # A console sets it.
            super().__init__(trainer.config.changed({"log_to": "none"}), trainer.run.ranks, trainer._progress, ())
        self.console.style = "none"
        self.lines = lines

    def log(self, items: Mapping[str, Any], prefix: str | None) -> dict[str, float]:
        numbers = super().log(items, prefix)
        self.lines.setdefault(self.progress.step, {}).update(finite(numbers))
        return numbers


class Replay:
    """Owns the Trainer while it is entered. All ranks use it together."""

    def __init__(
        self, trainer: Trainer, scratch: Path, lines: Lines, evaluates: bool = False, keeps_best: bool = False
    ) -> None:
        """What it logs goes into `lines`. Unless it `evaluates`, it does so only if the training may depend on that."""
        self.trainer = trainer
        self.scratch = scratch
        self.keeps_best = keeps_best
        self.callbacks = [
            each
            for each in trainer.callbacks.all
            if not isinstance(each, Observer) or (keeps_best and isinstance(each, BestModel))
        ]
        has_plateau = any(updater.plateau is not None for updater in trainer.backend.updaters)
        self.evaluates = evaluates or keeps_best or has_plateau or any(map(_is_users, [trainer, *self.callbacks]))
        self.export = trainer.export_writer.export
        self.lines = lines
        self._notes = _Notes(trainer, lines)

    @contextmanager
    def entered(self) -> Iterator["Replay"]:
        trainer = self.trainer
        trainer._results.identity.measure()
        config = trainer.config.changed({"work_dir": self.scratch}).frozen()
        with ExitStack() as stack:
            for context in (
                seeding.preserved(),
                standing_in(trainer, config=config, work_dir=self.scratch, loggers=self._notes, _save_once=do_nothing),
                standing_in(trainer, finished=False, **({} if self.evaluates else {"evaluate": self._pass_for_eval})),
                standing_in(trainer.run, path=self.scratch, followers=PostSaveJobs(), is_launched=True),
                standing_in(trainer.run, last_checkpoint=None),
                standing_in(trainer.saver, last_step=-1),
                standing_in(trainer._results, is_trained=True, loaded=None),
                standing_in(trainer.export_writer, **({} if self.keeps_best else {"export": do_nothing})),
                standing_in(trainer.step_runner.meter, how_to_explain="explain, for step {}".format),
                *(standing_in(each, say=do_nothing) for each in self.callbacks if isinstance(each, SkipSpikes)),
                trainer.backend.trained.training(),
            ):
                stack.enter_context(context)
            stack.callback(trainer._requests.clear)
            yield self

    def _pass_for_eval(self) -> dict[str, float]:
        self.trainer._progress.evaluated_at = self.step  # When a training line comes depends on it.
        return {}

    @property
    def step(self) -> int:
        return self.trainer._progress.step

    def restore(self, source: Path) -> None:
        trainer, state = self.trainer, read_state(source)
        if shapes := trainer._results.identity.misfits(state, of_weights_alone=True):
            raise SurestepError(
                f"The task no longer builds the model of the run's {source.name}: {'; '.join(shapes[:3])}. Put its "
                "code and data back as they were."
            )
        trainer.backend.trained.take_back_since(state.get("trained", {}))
        trainer.saver.restore(ResumePlan(trainer.run.lineage, source, state["step"]))

    @contextmanager
    def _with_its_callbacks(self) -> Iterator[None]:
        with standing_in(self.trainer, callbacks=CallbackList(self.trainer, self.callbacks)):
            yield

    def begin(self, source: Path | None) -> None:
        """As a launch does. Without a `source`, from what the Trainer holds."""
        trainer = self.trainer
        if source:
            self.restore(source)
        trainer.backend.whole.zero_grad()
        with self._with_its_callbacks():
            trainer.callbacks.fire("on_train_start")
            trainer.backend.trained.after_start(self.step)
            if trainer.config.eval_on_start and not source and trainer._has_eval:
                trainer.evaluate()

    def run_to(self, last: int, before: Callable[[Step], None] = do_nothing, after: After = do_nothing) -> None:
        """`before` is shown each step as it is loaded. `after` may end the replay, by returning True."""
        trainer, progress = self.trainer, self.trainer._progress
        if self.step >= last:
            return
        with self._with_its_callbacks(), trainer.backend.training():
            has_hooks = trainer.callbacks.has_epoch_hooks
            with (
                closing(trainer.data_pipeline.train_steps(self.step, progress.stream_position, has_hooks)) as steps,
                trainer.eval_runner.console.counting("replay", last - self.step, "step") as advance,
            ):
                for step in steps:
                    before(step)
                    trainer.step_runner.agree(step)
                    trainer._go_through(step)
                    advance(not step.is_pause)
                    if not step.is_pause and (after(self) or step.number == last):
                        return

    def save(self, name: str | None = None) -> Path:
        """A checkpoint of the present step, in the scratch folder."""
        trainer, name = self.trainer, name or f"step_{self.step}"
        trainer._save_as(name, is_awaited=True)
        trainer.saver.wait()
        return self.scratch / name
