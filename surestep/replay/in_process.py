"""`trainer.explain()`: a replay with the user's own Trainer, which is put back as it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import seeding
from ..callbacks.ema import ScheduleFree
from ..callbacks.initial_state import MOST_BYTES
from ..data.hashing import preserve_dataset_state
from ..errors import SurestepError
from ..loop.meter import Meter
from ..loop.probing import restore_attributes, used_by
from ..messages import WrappedLogger, only_warnings
from ..storage.history import RunHistory
from ..storage.run_directory import RUN
from .examples import Explanation
from .explain import check_step, explain_step, list_examples
from .replay import Replay, Trainer, borrow_newest, scratch_beside, start_of

log = WrappedLogger(__name__)


@contextmanager
def _put_back_afterwards(replay: Replay) -> Iterator[None]:
    trainer, progress = replay.trainer, replay.trainer._progress
    before = copy.deepcopy(vars(progress))
    resting = [each for each in trainer.callbacks.all if isinstance(each, ScheduleFree) and not each.is_training]
    saved = replay.save("before")
    try:
        yield
    finally:
        trainer.backend.whole.zero_grad()
        replay.restore(saved)
        for switch in resting:
            switch.forget()
        for name, value in before.items():
            if name in ("train_state", "figures"):  # Users hold on to both.
                getattr(progress, name).clear()
                getattr(progress, name).update(value)
            else:
                setattr(progress, name, value)


@contextmanager
def _epoch_put_back(trainer: Trainer) -> Iterator[None]:
    """For a dataset that has set_epoch."""
    batch_loader = trainer.data_pipeline.batch_loader
    try:
        yield
    finally:
        with seeding.preserved():
            batch_loader.enter(max(0, batch_loader.epoch))


def _other_options(trainer: Trainer, history: RunHistory, start: int, step: int) -> list[str]:
    identity, legs = trainer._results.identity, history.legs_between(start, step)
    trained = ({**history.record, "config": leg.launch["config"]} for leg in legs)
    changes = [change for each in trained for change in identity.other_recipe(each)]
    lengths = {identity.length_in({"config": leg.launch["config"]}) for leg in legs} - {trainer.total_steps}
    changes += [f"the run's length was {each} and is now {trainer.total_steps}" for each in lengths]
    return list(dict.fromkeys(changes))


def _replayed(trainer: Trainer, history: RunHistory, step: int, source: Path | None, scratch: Path) -> Explanation:
    beginning = trainer._beginning
    if not source and beginning.is_past and not beginning.is_kept:
        raise SurestepError(
            f"No checkpoint comes before step {step}, and this Trainer no longer has its starting state. It keeps that "
            f"only for a model of up to {MOST_BYTES >> 20} MiB that is not sharded. Make the Trainer anew, and call "
            "explain() before train()."
        )
    start = start_of(source)
    with (
        restore_attributes([*used_by(trainer.model, trainer.objective.loss_fn), trainer.objective.loss_weights]),
        preserve_dataset_state(trainer.train_dataset),  # Schedules and hooks set attributes that no checkpoint holds.
        Replay(trainer, scratch, {}).entered() as replay,
        _put_back_afterwards(replay),
    ):
        if not source and beginning.is_past:
            beginning.go_back()
            trainer.step_runner.meter.load_state_dict(Meter(trainer.run.ranks, trainer.config).state_dict())
        replay.begin(source)
        causes = _other_options(trainer, history, start, step)
        return explain_step(replay, history, step, start, trainer.total_steps, causes)


def explain_with(trainer: Trainer, step: int, data_only: bool) -> Explanation:
    ranks = trainer.run.ranks
    if trainer.run.is_launched:
        raise SurestepError("explain() cannot be called while this Trainer trains. Call it from another process.")
    if trainer.train_dataset is None:
        raise SurestepError("explain() needs the run's training set. Make the Trainer as it was made for train().")
    path = trainer.run.path
    history = ranks.on_rank0(lambda: None if data_only and not (path / RUN).exists() else RunHistory(path))
    check_step(history, step, data_only)
    if step > trainer.total_steps:
        raise SurestepError(f"step is {step}, but this Trainer has {trainer.total_steps}. Give it the run's length.")
    with scratch_beside(path, ranks) as scratch, only_warnings(), _epoch_put_back(trainer):
        source = None
        if history and (not data_only or trainer.data_pipeline.data.is_stream):
            source = ranks.on_rank0(lambda: borrow_newest(history, step - 1, scratch / "run"))
        if data_only or not history:
            found = list_examples(trainer, history, step, source)
        else:
            found = _replayed(trainer, history, step, source, scratch)
    log.info(str(found))
    return found
