"""The training metrics since the last log line: weighted means of the losses, and the gradient's norm.

A step only appends its values to a list, where they may still be tensors on the device. When a log line or a
checkpoint needs them, all ranks' values are read, gathered, and added up by step and micro-batch. So the sums are
bit-identical on any number of ranks, and do not depend on when they were read. NaNs and loss spikes are detected only
at that moment too.

A value's weight is the number of items that it is the mean of, such as the labels in its micro-batch.
"""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import itemgetter
from typing import TypeAlias

import torch

from ..backend import Ranks
from ..config import Config
from ..data.plan import LossWeights
from ..errors import SurestepError
from ..state import Progress
from ..storage.records import MeterState
from ..storage.spikes import LossSpikeDetector
from .bad_steps import WINDOW, BadSteps
from .objective import SKIP_UPDATE, LossTerms, Scalar, weight_for

# One value to log: (key, value, weight, factor). A key's mean is sum(value * factor * weight) / sum(weight).
# The factor is a loss term's coefficient, and otherwise 1. Each micro-batch makes several, and plain tuples are cheap.
Entry: TypeAlias = tuple[str, Scalar, float, float]
# One micro-batch's entries, not yet read from the device: (step, micro-batch's index, entries).
PendingEntries: TypeAlias = tuple[int, int, list[Entry]]
# An entry once it is read from the device: (key, value * factor * weight, weight).
WeightedValue: TypeAlias = tuple[str, float, float]

# Each term of the loss has its own weights, so each is averaged under a key with this prefix. "loss" is their sum.
TERM_PREFIX = "loss:"
GRAD_NORM = "grad_norm"
LOSS_SCALE = "fp16:loss scale"  # An entry with this key is not logged. It tells an overflow from a bad gradient.
MIN_LOSS_SCALE = 2.0**-14  # A gradient that is not finite even at this loss scale has not merely overflowed.
RECENT_NORMS = 50  # How many gradient norms are kept for the `skip_spikes` option, which skips updates with outliers.
AFTER_MICRO_BATCHES = 1 << 32  # As a micro-batch's index, this sorts an entry after all others of its step.


def is_log_step(config: Config, progress: Progress, has_eval: bool) -> bool:
    """Return whether the step that has just ended gets a training log line.

    There is one every `log_step` steps. If evaluations are scheduled by epoch, and are fewer than `log_step` steps
    apart, each step with an evaluation gets a line too.
    """
    if progress.step % config.log_step == 0:
        return True
    evaluates_now = has_eval and config.eval_strategy == "epoch" and progress.is_due("epoch", 1, config.eval_epoch)
    if not evaluates_now:
        return False
    # If early stopping monitors a training metric, each line counts towards `patience`, so none may be added.
    monitors_training = (config.monitor or "").startswith(("train/", "train_"))
    steps_since_eval = progress.step - max(progress.evaluated_at, 0)  # `evaluated_at` is -1 before the first one.
    return steps_since_eval < config.log_step and not monitors_training


def log_entries(ranks: Ranks, scalars: Mapping[str, Scalar], terms: LossTerms, weights: LossWeights) -> list[Entry]:
    """Return one micro-batch's entries: one for each term of the loss, and one for each other scalar output."""
    has_named_weights = len(weights) > 1  # There is always the default weight, under the key "".
    if has_named_weights and not any(key in weights for key, _ in terms):
        raise SurestepError(
            f"batch_weight gives weights for {[key for key in weights if key]}, but the loss is made of "
            f"{[key for key, _ in terms]}. Use the same keys, or return one number."
        )
    detach = ranks.detach_scalar
    entries = [(TERM_PREFIX + key, detach(scalars[key]), weight_for(weights, key), factor) for key, factor in terms]
    entries += [(key, detach(value), weight_for(weights, key), 1.0) for key, value in scalars.items() if key != "loss"]
    return entries


def to_floats(values: Sequence[Scalar]) -> list[float]:
    """Convert numbers and scalar tensors to Python numbers, with one transfer for each device and dtype."""
    numbers: list[float] = []
    tensor_groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = defaultdict(dict)
    for value in values:
        # Most values are floats, and that test is much cheaper than the one for a tensor.
        if type(value) is not float and isinstance(value, torch.Tensor):
            tensor_groups[value.device, value.dtype][len(numbers)] = value
            numbers.append(math.nan)  # Filled in below.
        else:
            numbers.append(value)
    for tensors in tensor_groups.values():
        for index, number in zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True):
            numbers[index] = number
    return numbers


def weighted_means(sums: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Turn each key's (weighted sum, weight) into its mean. The loss's terms are added up as "loss"."""
    means = {key: total / weight for key, (total, weight) in sums.items() if weight}
    term_means = [means.pop(key) for key in sorted(means) if key.startswith(TERM_PREFIX)]
    if not term_means:
        return means
    return {"loss": sum(term_means), **means}


class Meter:
    """Keeps the sums for the next log line, and counts the steps that were skipped or not finite.

    A method that reads the pending entries raises a SurestepError if too many steps were bad: see bad_steps.py.
    """

    def __init__(self, ranks: Ranks, config: Config, total_steps: int, from_cli: bool = False) -> None:
        self.ranks = ranks
        self.config = config
        self.extras: dict[str, float] = {}  # Callbacks put values here, which go into every training line.
        self._total_steps = total_steps
        self._from_cli = from_cli
        self._is_replaying = False
        self.reset()

    def reset(self) -> None:
        """Go back to the state before a run's first step."""
        self.pending: list[PendingEntries] = []
        self.sums: dict[str, list[float]] = {}  # [weighted sum, weight] by key.
        self.skipped = 0
        self.steps_run = 0  # Those before `init_step` do not count.
        # The latest gradient norms are kept even without `skip_spikes`, because a resumed run may turn that on.
        self.recent_norms: dict[str, list[float]] = {}
        self._bad_steps = BadSteps(self.config.max_bad_steps)
        self._recent_losses = LossSpikeDetector()
        # The next log line names any step with a NaN or a loss spike, which its means would hide.
        self._outliers: dict[str, float] = {}

    def add(self, step: int, entries: list[Entry], micro_batch_index: int) -> None:
        """Keep a micro-batch's entries for later, without reading them from the device."""
        self.pending.append((step, micro_batch_index, entries))

    def pop_metrics(self) -> dict[str, float]:
        """Return the metrics since the last call, and start anew. All ranks call it together."""
        self._flush()
        metrics = weighted_means(self.sums) | self._outliers
        if self.skipped:
            metrics["skipped_steps"] = self.skipped
        self.sums = {}
        self._outliers = {}
        return metrics

    def peek(self, step: int) -> dict[str, float]:
        """Return the means of one step that has not been logged yet, with any NaNs and infinities.

        The meter is left as it is. All ranks call it together.
        """
        pending = [item for item in self.pending if item[0] == step]
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for key, total, weight in self._gather(pending).get(step, []):
            sums[key][0] += total
            sums[key][1] += weight
        sums.pop(LOSS_SCALE, None)
        return weighted_means(sums)

    def check_finished_run(self) -> None:
        """Raise if too many steps were bad for a run that ends here, which may be early. All ranks call it together."""
        self._flush()
        self._check_bad_steps(min(self.steps_run, self._total_steps))

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Mark the block as a replay of past steps. Bad steps do not end a replay, and messages suggest no command."""
        self._is_replaying = True
        try:
            yield
        finally:
            self._is_replaying = False

    def explain_command(self, step: int) -> str:
        """Return the command or the call with which the user can look into `step`."""
        if self._is_replaying:
            return f"explain, for step {step}"
        if self._from_cli:
            return f"surestep explain {shlex.quote(self.config.work_dir)} --step {step}"
        return f"trainer.explain({step})"

    def state_dict(self) -> MeterState:
        """Return what a checkpoint stores of the meter. All ranks call it together."""
        self._flush()
        return {
            "sums": {key: list(pair) for key, pair in self.sums.items()},
            "skipped": self.skipped,
            "bad_in_a_row": self._bad_steps.in_a_row,
            "bad_steps": list(self._bad_steps.latest),
            "steps_run": self.steps_run,
            "recent": list(self._recent_losses.losses),
            "recent_norms": dict(self.recent_norms),
            "marks": dict(self._outliers),
        }

    def load_state_dict(self, state: MeterState) -> None:
        self.pending = []
        self.sums = state["sums"]
        self.skipped = state["skipped"]
        self._bad_steps = BadSteps(self.config.max_bad_steps, state.get("bad_steps", ()), state["bad_in_a_row"])
        self.steps_run = state.get("steps_run", WINDOW)
        self._recent_losses = LossSpikeDetector(state.get("recent", ()))
        self.recent_norms = dict(state.get("recent_norms", {}))
        self._outliers = dict(state.get("marks", {}))

    def _flush(self) -> None:
        """Add all ranks' pending entries to the sums."""
        pending, self.pending = self.pending, []
        self._check_bad_steps(self._total_steps)  # train() may have been called again after it has failed.
        for step, values in self._gather(pending).items():
            self._add_step(step, values)

    def _gather(self, pending: Sequence[PendingEntries]) -> dict[int, list[WeightedValue]]:
        """Read every rank's `pending` entries, and return them in the order of the steps and their micro-batches."""
        values = iter(to_floats([entry[1] for _, _, entries in pending for entry in entries]))
        local_rows = [
            (step, index, key, next(values) * factor * weight, weight)
            for step, index, entries in pending
            for key, _, weight, factor in entries
        ]
        rows = chain.from_iterable(self.ranks.gather(local_rows))
        values_by_step = defaultdict(list)
        for step, _, key, total, weight in sorted(rows, key=itemgetter(0, 1)):
            if weight:
                values_by_step[step].append((key, total, weight))
        return values_by_step

    def _add_step(self, step: int, values: Sequence[WeightedValue]) -> None:
        """Add one step's finite values to the sums, and look at whether the step went wrong."""
        has_bad_loss = has_bad_gradient = model_asked_to_skip = False
        may_overflow = self.config.mixed_precision == "fp16"
        terms: dict[str, tuple[float, float]] = {}
        for key, total, weight in values:
            if key == LOSS_SCALE:
                may_overflow = total > MIN_LOSS_SCALE
                continue
            if key.startswith(TERM_PREFIX):
                term_total, term_weight = terms.get(key, (0.0, 0.0))
                terms[key] = term_total + total, term_weight + weight
            model_asked_to_skip |= key == SKIP_UPDATE and total > 0
            if math.isfinite(total):
                pair = self.sums.setdefault(key, [0.0, 0.0])
                pair[0] += total
                pair[1] += weight
                if key.startswith(GRAD_NORM):
                    norms = [*self.recent_norms.get(key, ()), total]
                    self.recent_norms[key] = norms[-RECENT_NORMS:]
            else:
                has_bad_loss |= key.startswith(TERM_PREFIX)
                has_bad_gradient |= key.startswith(GRAD_NORM)

        self.skipped += has_bad_gradient
        # With fp16, a gradient that overflows while the loss is finite only means that the loss scale was too high.
        is_bad = has_bad_loss or (has_bad_gradient and not may_overflow)
        if is_bad and not model_asked_to_skip:
            self._bad_steps.add(step)
            self._outliers.setdefault("nan_step", step)
            self._check_bad_steps(self._total_steps)
        elif not has_bad_gradient:
            self._bad_steps.in_a_row = 0
        if terms and not has_bad_loss:
            self._record_spike(step, sum(total / weight for total, weight in terms.values()))

    def _check_bad_steps(self, run_length: int) -> None:
        """Raise if the bad steps so far are too many for a run of `run_length` steps."""
        failure = self._bad_steps.too_many_in_a_row() or self._bad_steps.too_large_a_share(run_length)
        if failure and not self._is_replaying:
            raise SurestepError(
                f"The loss or gradient was NaN or infinite in {failure.steps}. Those updates were skipped, and the "
                f"checkpoints are intact. Correct the data, lower lr, {failure.remedy}, or inspect the first of those "
                f"steps with: {self.explain_command(failure.first_step)}"
            )

    def _record_spike(self, step: int, loss: float) -> None:
        """Have the next log line name this step, if its loss is the highest spike since the last line."""
        is_spike = self._recent_losses.add_loss(loss) is not None
        if is_spike and self.config.log_step > 1 and loss > self._outliers.get("spike_loss", -math.inf):
            self._outliers |= {"spike_step": step, "spike_loss": loss}
