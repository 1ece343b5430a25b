"""Looks inside one step of a replay."""

import math
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from .. import seeding
from ..backend.checksum import is_other_base
from ..callbacks import Callback
from ..data.digest import differ
from ..data.plan import Step
from ..data.sharded_stream import ShardedPlan
from ..errors import SurestepError
from ..loop.meter import NORM, to_floats
from ..loop.objective import SKIP
from ..messages import WrappedLogger
from ..run.identity import TRAINING_DATA
from ..storage import checkpoint
from ..storage.history import History, Lines
from .examples import Single, keeping_examples, singles_of
from .explanation import Explanation
from .gap import gaps, other_conditions
from .probe import Probe, Reading, joint_norm
from .replay import Replay, Trainer, standing_in

log = WrappedLogger(__name__)

CLOSE = 1e-2  # A gap up to this share may be rounding.


def check_step(history: History | None, step: Any, data_only: bool) -> None:
    if isinstance(step, bool) or not isinstance(step, int) or step < 1:
        raise SurestepError(f"step is {step!r}, but should be the number of a step, from 1 on.")
    if history is None:
        return
    if step > (total := history.record.get("total_steps", math.inf)):
        raise SurestepError(f"step is {step}, but {history.path} has {total} steps.")
    # What has been trained since the last line has left no trace, if the run was killed.
    unseen = 0 if history.record.get("finished") else history.record["config"]["log_step"]
    if step > history.reached + unseen and not data_only:
        raise SurestepError(
            f"step is {step}, but {history.path} has only come to step {history.reached}. With data_only, a later "
            "step's examples are listed."
        )


def changed_data(trainer: Trainer, history: History, step: int, refuses: bool = True) -> list[str]:
    """What has changed about the data since the run trained `step`. It `refuses` if its examples are lost."""
    identity, feed = trainer._results.identity, trainer.feed
    identity.measure()
    launch = history.launch_of(step)
    if isinstance(feed.plan, ShardedPlan) and not launch["layout"].startswith(f"{feed.sizes.world} process"):
        raise SurestepError(
            f"With stream_sharding own, a step's examples depend on the processes, and the run had {launch['layout']}. "
            "Launch this with as many."
        )
    state = next((each for at, each in history.states.items() if at >= step), history.newest_state)
    changes = identity.other_steps(state) if state else []
    moved = [each for each in changes if "fingerprint" not in each]
    if moved and refuses:
        raise SurestepError(
            f"The steps no longer hold the examples that the run had: {'; '.join(moved)}. Put the data and the options "
            "back as they were."
        )
    digests = (state or history.record).get("digests", {}).get(TRAINING_DATA, {})
    is_other = changes or differ(digests, identity.data[TRAINING_DATA])
    found = ["the training data has changed since the run read it", *moved] if is_other else []
    if is_other_base((state or history.record).get("base_weights"), identity.base):
        found.append("the frozen base weights are not those that the run had")
    return found


def list_examples(trainer: Trainer, history: History | None, number: int, source: Path | None) -> Explanation:
    """Without a replay. A stream is read from its place in the checkpoint `source`."""
    feed, found = trainer.feed, Explanation(number)
    found.notes += [f"Beware: {each}." for each in (changed_data(trainer, history, number) if history else ())]
    done, position = number - 1, None
    if source and feed.data.is_stream:
        position = torch.load(source / checkpoint.CALLBACKS, "cpu", weights_only=True, mmap=True)["stream position"]
    if isinstance(feed.plan, ShardedPlan):  # It cannot pass over a step.
        done = checkpoint.read_state(source)["step"] if source else 0
    if any(map(trainer.callbacks.listening, ("on_epoch_start", "on_epoch_end"))):
        found.notes.append("No hook has run. What yours change in the dataset shows only in a replay.")
    with (
        seeding.preserved(),
        keeping_examples(trainer, number),
        closing(feed.train_steps(done, position, False)) as steps,
    ):
        step = next(each for each in steps if each.number == number and not each.is_pause)
        found.examples = [single.example for single in singles_of(trainer, step)]
    found.skipped = "skip_steps leaves it out" if step.is_left_out else None
    return found


class _Inside(Callback):
    """Owns the explanation while its step is run."""

    def __init__(self, trainer: Trainer, number: int) -> None:
        self.trainer = trainer
        self.found = Explanation(number)
        self.train_step = trainer.train_step
        self.has_run = False
        self._singles: list[Single] = []
        self._squares: dict[str, float] = defaultdict(float)
        self._is_in_the_step = False

    def take_apart(self, step: Step) -> None:
        if step.number == self.found.step and not step.is_pause:
            self._singles = singles_of(self.trainer, step)
            self.found.examples = [single.example for single in self._singles]
            self.found.skipped = "skip_steps leaves it out" if step.is_left_out else None
            step.is_left_out = False  # Its examples are measured all the same.

    def run(self, step: Step) -> None:
        """In place of the Trainer's train_step."""
        if step.number != self.found.step:
            return self.train_step(step)
        self.has_run = True
        probe = Probe(self.trainer, step, self.train_step)
        for single in self._singles:
            if single.weights:
                probe.measure(single, len(self._singles))
        if not self.found.skipped:
            self._run_whole(step, probe)

    def _run_whole(self, step: Step, probe: Probe) -> None:
        """As the run did."""
        found, meter = self.found, self.trainer.stepper.meter
        reading, before = Reading(meter.ranks, meter.config), len(meter.pending)
        self._is_in_the_step = True
        self.train_step(step)
        self._is_in_the_step = False
        reading.pending = meter.pending[before:]
        whole = reading.take()
        found.loss, found.grad_norm = whole.get("loss"), joint_norm(whole)
        found.layers = {name: math.sqrt(square) for name, square in self._squares.items()}
        if found.loss is None:
            found.skipped = "none of its examples has a label"
        elif whole.get(SKIP):
            found.skipped = "the model has asked for that"
        elif not math.isfinite(found.loss + found.grad_norm):
            found.skipped = f"its loss or gradient was not finite. {self._cause(probe)}"
        else:
            self._forget_faults()

    def _cause(self, probe: Probe) -> str:
        found = self.found
        measured = [each for each in found.examples if each.weight]
        if len(measured) > 1 and all(each.fault for each in measured):
            # The weights are spoilt, or the model needs several examples. Only one that stands out tells anything.
            usual, count = Counter(each.fault for each in measured).most_common(1)[0]
            for example in (each for each in measured if each.fault == usual and count > 1):
                example.loss = example.grad_norm = example.fault = None
            found.notes += [f"Alone, {count} of the examples fail alike, and have no figures: {usual}."] * (count > 1)
        if culprit := next((each for each in measured if each.fault), None):
            return f"In {culprit.place}, {culprit.fault}"
        if self.trainer.config.mixed_precision == "fp16" and math.isfinite(found.loss or 0):
            return "With fp16 that happens now and then, when the loss scale has grown too high"
        return f"No single example causes that. In the whole step, {probe.first_nan_of_the_step()}"

    def _forget_faults(self) -> None:
        """The step is sound, so they come from running the examples alone."""
        if faulty := [each for each in self.found.examples if each.fault]:
            self.found.notes.append(
                f"{len(faulty)} of the examples cannot be run alone, and have no figures: {faulty[0].fault}."
            )
        for example in faulty:
            example.loss = example.grad_norm = example.fault = None

    def on_before_update(self, trainer: Trainer) -> None:
        if self._is_in_the_step:
            norms = trainer.backend.norms(trainer.stepper.updater)
            for (name, kind), norm in zip(norms, to_floats(list(norms.values())), strict=True):
                if kind == NORM:
                    self._squares[name.rpartition(".")[0] or name] += norm * norm


def _compare_with_the_log(found: Explanation, history: History, lines: Lines, causes: list[str]) -> None:
    compared = list(gaps(history.lines, lines))
    start = f"the checkpoint of step {found.replayed_from}" if found.replayed_from else "the start"
    if not compared:
        found.notes.append(f"Replayed from {start}. The log has no line since then to confirm that.")
        found.notes += [f"Beware: {'; '.join(causes)}."] if causes else []
        return
    worst, last = max(compared, key=lambda gap: gap.share), compared[-1].step
    found.gap, found.is_exact = worst.share, not worst.share
    line = next((gap for gap in compared if gap.step == last and gap.figure == "train/loss" and gap.logged), None)
    if found.is_exact:
        loss = f", whose loss is {line.logged:.4g}" if line else ""
        found.notes.append(f"Replayed from {start}, with the log's figures to the bit up to step {last}{loss}.")
    else:
        why = "; ".join(causes) or "the code or a random draw is not what it was, which --check_resume can show"
        how = f"within {worst.share:.1g} of the log" if worst.share < CLOSE else "and IT IS NOT THE RUN THAT WAS LOGGED"
        found.notes.append(f"Replayed from {start}, {how}: {worst}. The likely cause: {why}.")
    if last < found.step:
        found.notes.append(f"The log has no line for step {found.step} itself.")


def _note_examples_that_differ(found: Explanation, sums: bool) -> None:
    measured = [(each.loss, each.weight or 0) for each in found.examples if each.loss is not None]
    if measured and len(measured) == sum(bool(each.weight) for each in found.examples) and found.loss is not None:
        weights = sum(weight for _, weight in measured)
        alone = sum(loss if sums else loss * weight / weights for loss, weight in measured)
        if abs(alone - found.loss) > 0.05 * abs(found.loss):
            found.notes.append(
                f"One by one, the examples come to a loss of {alone:.4g}. In the step there is more at work, such as "
                "dropout, BatchNorm, a collator's draws, or a loss that compares examples."
            )


def explain_step(
    replay: Replay, history: History, number: int, start: int, last: float, causes: list[str]
) -> Explanation:
    """`replay` has begun, and came from step `start`. Its options hold up to step `last`."""
    trainer = replay.trainer
    if replay.step >= number:
        raise SurestepError(f"step is {number}, but by init_step the run began after step {replay.step}.")
    inside = _Inside(trainer, number)
    found, line = inside.found, history.line_that_covers(number)
    through = line if line and line <= last else number
    causes = [*changed_data(trainer, history, number), *causes]
    causes += other_conditions(trainer, history.legs_between(start, through))
    replay.callbacks.append(inside)
    try:
        with keeping_examples(trainer, number), standing_in(trainer, train_step=inside.run):
            replay.run_to(through, inside.take_apart)
    except Exception as error:
        # The run may have ended with this very error. Among several ranks, the others would wait in vain.
        if not inside.has_run or (trainer.run.ranks.world > 1 and not isinstance(error, SurestepError)):
            raise
        found.notes.append(f"The replay has ended with an error: {type(error).__name__}: {error}")
    found.replayed_from = start
    if any(key.startswith("skipped/") for key in replay.lines.get(number, {})):
        found.skipped = "skip_spikes has found its gradient too large"
    _compare_with_the_log(found, history, replay.lines, causes)
    _note_examples_that_differ(found, trainer.objective.sums)
    found.sort()
    return found
