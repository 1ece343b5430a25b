"""Explains one step of a run, for both `surestep explain` and `trainer.explain()`.

`list_examples` only loads the step. `explain_step` trains the run's steps again up to that one (a "replay"), and
measures its examples. It then goes on to the next step whose metrics the run has logged, so that it can say whether the
replay has reproduced them. All ranks must call these two functions together.
"""

import math
from pathlib import Path

from ..engine import Trainer
from ..errors import SurestepError
from ..extension import Replay
from ..storage.history import RunHistory
from .causes import find_data_changes, find_environment_changes, guess_unrecorded_changes
from .compare_logs import ROUNDING_TOLERANCE, MetricComparison, compare_logs, find_largest_difference
from .examples import isolate_examples
from .explanation import Explanation
from .inspector import SKIPPED_BY_OPTION, StepInspector


def check_step(history: RunHistory | None, step: object, data_only: bool) -> None:
    """Refuse a step that the run does not have, or, unless `data_only` is set, has not reached yet."""
    if isinstance(step, bool) or not isinstance(step, int) or step < 1:
        raise SurestepError(f"step is {step!r}, but should be a step number, starting at 1.")
    if history is None:
        return
    total_steps = history.record.get("total_steps", math.inf)
    if step > total_steps:
        raise SurestepError(f"step is {step}, but {history.path} has {total_steps} steps.")
    # A run that was killed may have trained up to `log_step` more steps than its files show.
    log_step = history.record["config"]["log_step"]
    assert isinstance(log_step, int)
    unlogged_steps = 0 if history.record.get("finished") else log_step
    if step > history.last_step + unlogged_steps and not data_only:
        raise SurestepError(
            f"step is {step}, but {history.path} has only reached step {history.last_step}. To list the examples of a "
            "later step, give data_only."
        )


def list_examples(trainer: Trainer, history: RunHistory | None, step: int, checkpoint: Path | None) -> Explanation:
    """List the examples of `step` without a replay. A streaming dataset is read from `checkpoint`'s position."""
    explanation = Explanation(step)
    if history:
        explanation.notes += [f"Note: {change}." for change in find_data_changes(trainer, history, step)]
    if trainer.callbacks.has_epoch_hooks:
        explanation.notes.append(
            "No callback has run, so any change that your callbacks make to the dataset is missing here. To see it, "
            "leave out data_only."
        )
    loaded_step = trainer.runtime.data.load_step(step, checkpoint)
    explanation.examples = [example.report for example in isolate_examples(trainer, loaded_step)]
    if loaded_step.is_skipped:
        explanation.skipped = SKIPPED_BY_OPTION
    return explanation


def explain_step(
    replay: Replay, history: RunHistory, step: int, *, start: int, same_options_until: float, known_causes: list[str]
) -> Explanation:
    """Replay the run up to `step`, and return the losses and gradient norms of that step and of its examples.

    Args:
        replay: A replay that has begun, and is at an earlier step.
        history: What the run has stored, such as its options and its logged metrics.
        step: The step to explain.
        start: The step that the replay started after.
        same_options_until: The last step that the run trained with the options of the replay's Trainer.
        known_causes: The reasons why the replay may differ from the run, as far as the caller knows them.
    """
    trainer = replay.trainer
    if replay.step >= step:
        raise SurestepError(f"step is {step}, but the run began after step {replay.step}, because of init_step.")
    logged_step = history.first_logged_step_from(step)
    last_step = logged_step if logged_step and logged_step <= same_options_until else step
    causes = [
        *find_data_changes(trainer, history, step),
        *known_causes,
        *find_environment_changes(trainer, history.segments_between(start, last_step)),
    ]

    explanation = _inspect_step(replay, step, last_step)
    explanation.replayed_from = start
    if any(metric.startswith("skipped/") for metric in replay.metrics_by_step.get(step, {})):
        explanation.skipped = "skip_spikes found its gradient too large"

    comparisons = compare_logs(history.metrics_by_step, replay.metrics_by_step)
    if any(comparison.relative_difference for comparison in comparisons):
        causes += guess_unrecorded_changes(trainer, start)
    _report_exactness(explanation, comparisons, causes, ROUNDING_TOLERANCE[trainer.config.mixed_precision])
    _report_if_examples_do_not_add_up(explanation, trainer.runtime.loss_is_sum)
    explanation.sort()
    return explanation


def _inspect_step(replay: Replay, step: int, last_step: int) -> Explanation:
    """Run the replay to `last_step`, and return what the inspector has measured at `step`."""
    inspector = StepInspector(replay, step)
    try:
        replay.run_to(last_step, extra_callbacks=[inspector], inspector=inspector)
    except Exception as error:
        # The run may have died of this very error, and then the examples are what the user wants to see. But an error
        # that only one of several ranks has met must be raised, or the others would wait forever.
        is_raised_on_all_ranks = replay.trainer.runtime.dp_size == 1 or isinstance(error, SurestepError)
        if not (inspector.has_reached_step and is_raised_on_all_ranks):
            raise
        inspector.explanation.notes.append(f"The replay ended with an error: {type(error).__name__}: {error}")
    return inspector.explanation


def _report_exactness(
    explanation: Explanation, comparisons: list[MetricComparison], causes: list[str], tolerance: float
) -> None:
    """Record how closely the replay has repeated the run's log, and the likely cause of a difference."""
    notes = explanation.notes
    start = f"the checkpoint of step {explanation.replayed_from}" if explanation.replayed_from else "the start"
    worst = find_largest_difference(comparisons)
    if worst is None:
        notes.append(f"Replayed from {start}. No metrics were logged since then, so the replay cannot be checked.")
        if causes:
            notes.append(f"Note: {'; '.join(causes)}.")
        return

    explanation.gap = worst.relative_difference
    explanation.is_exact = explanation.gap == 0
    last_step = comparisons[-1].step
    if explanation.is_exact:
        last_line = {comparison.metric: comparison.logged for comparison in comparisons if comparison.step == last_step}
        loss = last_line.get("train/loss")
        of_loss = f" (loss {loss:.4g})" if loss else ""
        notes.append(
            f"Replayed from {start}. The metrics are bit-identical to the log up to step {last_step}{of_loss}."
        )
    else:
        verdict = "and THE REPLAY DIFFERS FROM THE LOGGED RUN"
        if explanation.gap < tolerance:
            verdict = f"within {explanation.gap:.1g} of the log"
        cause = "; ".join(causes) or (
            "the code has changed, or a random draw is not reproducible, which --check_resume can show"
        )
        notes.append(f"Replayed from {start}, {verdict}: {worst}. The likely cause: {cause}.")
    if last_step < explanation.step:
        notes.append(f"The log has no line for step {explanation.step} itself.")


def _report_if_examples_do_not_add_up(explanation: Explanation, loss_is_sum: bool) -> None:
    """Add a note if the examples' own losses are more than 5% away from the loss of the whole step."""
    losses = []
    weights = []
    for example in explanation.examples:
        if example.weight:
            if example.loss is None:
                return
            losses.append(example.loss)
            weights.append(example.weight)
    if not losses or explanation.loss is None:
        return

    if loss_is_sum:
        combined = sum(losses)
    else:
        combined = sum(loss * weight for loss, weight in zip(losses, weights, strict=True)) / sum(weights)
    if abs(combined - explanation.loss) > 0.05 * abs(explanation.loss):
        explanation.notes.append(
            f"Run one at a time, the examples give a loss of {combined:.4g}. The step's loss also depends on something "
            "else, such as dropout, BatchNorm, randomness in the collator, or a loss that compares examples."
        )
