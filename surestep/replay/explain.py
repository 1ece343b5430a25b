"""`explain`: a step's examples, with or without a replay, and how that compares with the log.

Whether a step can be looked at: that the run has had it, and that its data is what it was.
"""

import math
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from .. import seeding
from ..data.hashing import differ
from ..data.sharded_stream import ShardedPlan
from ..errors import SurestepError
from ..run.spec import TRAINING_DATA, is_other_base
from ..storage import checkpoints
from ..storage.history import Lines, RunHistory
from .compare import ROUNDING, gaps, other_conditions, suspect
from .examples import Explanation, keeping_examples, singles_of
from .probe import StepInspector
from .replay import Replay, Trainer, standing_in, start_of


def check_step(history: RunHistory | None, step: Any, data_only: bool) -> None:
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


def changed_data(trainer: Trainer, history: RunHistory, step: int, refuses: bool = True) -> list[str]:
    """What has changed about the data since the run trained `step`. It `refuses` if its examples are lost."""
    identity, data_pipeline = trainer._results.identity, trainer.data_pipeline
    identity.measure()
    launch = history.launch_of(step)
    if isinstance(data_pipeline.plan, ShardedPlan) and not launch["layout"].startswith(
        f"{data_pipeline.sizes.dp_size} process"
    ):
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


def list_examples(trainer: Trainer, history: RunHistory | None, number: int, source: Path | None) -> Explanation:
    """Without a replay. A stream is read from its place in the checkpoint `source`."""
    data_pipeline, found = trainer.data_pipeline, Explanation(number)
    found.notes += [f"Beware: {each}." for each in (changed_data(trainer, history, number) if history else ())]
    done, position = number - 1, None
    if source and data_pipeline.data.is_stream:
        position = torch.load(source / checkpoints.CALLBACKS, "cpu", weights_only=True, mmap=True)["stream position"]
    if isinstance(data_pipeline.plan, ShardedPlan):  # It cannot pass over a step.
        done = start_of(source)
    if trainer.callbacks.has_epoch_hooks:
        found.notes.append("No hook has run. What yours change in the dataset shows only in a replay.")
    with (
        seeding.preserved(),
        keeping_examples(trainer, number),
        closing(data_pipeline.train_steps(done, position, False)) as steps,
    ):
        step = next(each for each in steps if each.number == number and not each.is_pause)
        found.examples = [single.example for single in singles_of(trainer, step)]
    found.skipped = "skip_steps leaves it out" if step.is_left_out else None
    return found


def _compare_with_the_log(
    found: Explanation, history: RunHistory, lines: Lines, causes: list[str], close: float
) -> None:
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
        how = f"within {worst.share:.1g} of the log" if worst.share < close else "and IT IS NOT THE RUN THAT WAS LOGGED"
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
    replay: Replay, history: RunHistory, number: int, start: int, last: float, causes: list[str]
) -> Explanation:
    """`replay` has begun, and came from step `start`. Its options hold up to step `last`."""
    trainer = replay.trainer
    if replay.step >= number:
        raise SurestepError(f"step is {number}, but by init_step the run began after step {replay.step}.")
    inside = StepInspector(trainer, number)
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
        if not inside.has_run or (trainer.run.ranks.dp_size > 1 and not isinstance(error, SurestepError)):
            raise
        found.notes.append(f"The replay has ended with an error: {type(error).__name__}: {error}")
    found.replayed_from = start
    if any(key.startswith("skipped/") for key in replay.lines.get(number, {})):
        found.skipped = "skip_spikes has found its gradient too large"
    if any(gap.share for gap in gaps(history.lines, replay.lines)):
        causes += suspect(trainer, start)
    _compare_with_the_log(found, history, replay.lines, causes, ROUNDING[trainer.config.mixed_precision])
    _note_examples_that_differ(found, trainer.objective.sums)
    found.sort()
    return found
