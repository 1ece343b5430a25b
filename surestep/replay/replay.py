"""A Trainer's own loop, with all that it would write or send taken out."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from .. import seeding
from ..callbacks.base import Bystander
from ..callbacks.best import Best
from ..callbacks.dispatch import Callbacks
from ..callbacks.skip_spikes import SkipSpikes
from ..data.plan import Step
from ..errors import SurestepError
from ..loggers.hub import Loggers
from ..messages import terminal
from ..run.followers import Followers
from ..run.resume import Start
from ..storage.checkpoint import read_state
from ..storage.files import finite
from ..storage.history import Lines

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


class _Notes(Loggers):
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
            if not isinstance(each, Bystander) or (keeps_best and isinstance(each, Best))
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
                standing_in(trainer.run, path=self.scratch, followers=Followers(), is_launched=True),
                standing_in(trainer.run, last_checkpoint=None),
                standing_in(trainer.saver, last_step=-1),
                standing_in(trainer._results, is_trained=True, loaded=None),
                standing_in(trainer.export_writer, **({} if self.keeps_best else {"export": do_nothing})),
                standing_in(trainer.stepper.meter, how_to_explain="explain, for step {}".format),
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
        trainer.saver.restore(Start(trainer.run.lineage, source, state["step"]))

    @contextmanager
    def _with_its_callbacks(self) -> Iterator[None]:
        with standing_in(self.trainer, callbacks=Callbacks(self.trainer, self.callbacks)):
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
                closing(trainer.feed.train_steps(self.step, progress.stream_position, has_hooks)) as steps,
                trainer.eval_runner.console.counting("replay", last - self.step, "step") as advance,
            ):
                for step in steps:
                    before(step)
                    trainer.stepper.agree(step)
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
