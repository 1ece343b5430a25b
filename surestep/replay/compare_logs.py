"""Compares the metrics in a run's log with those from a replay, which has trained the same steps again."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..storage.history import MetricsByStep, is_training_line

# For each value of `mixed_precision`, this is the relative difference that rounding can explain, for example on another
# device or another number of ranks.
ROUNDING_TOLERANCE = {"no": 1e-3, "bf16": 5e-2, "fp16": 5e-2}

# The metrics that a replay must repeat. Times, memory use and the user's own training metrics are not compared.
_TRAINING_METRICS = re.compile(r"train/(loss|(lr|grad_norm)(/.*)?)")
# A user's eval metric is taken to be a timing if its name has one of these words. The dataset's name is ignored.
_TIMING_WORDS = {"time", "runtime", "walltime", "second", "seconds"}


@dataclass(frozen=True)
class MetricComparison:
    """One metric at one step, in the run's log and in the replay. A value is None if it is absent or not finite."""

    step: int
    metric: str
    logged: float | None
    replayed: float | None

    @property
    def relative_difference(self) -> float:
        """The difference as a share of the larger value. It is 0 only if the two are identical."""
        if self.logged == self.replayed:
            return 0.0
        if self.logged is None or self.replayed is None:
            return math.inf
        return abs(self.logged - self.replayed) / max(abs(self.logged), abs(self.replayed))

    def __str__(self) -> str:
        logged, replayed = ("none" if value is None else f"{value:.9g}" for value in (self.logged, self.replayed))
        return f"{self.metric} at step {self.step} is {logged} in the log, and {replayed} in the replay"


def compare_logs(logged: MetricsByStep, replayed: MetricsByStep) -> list[MetricComparison]:
    """Return a comparison for every metric that both logs should have, equal or not, in the order of the steps."""
    comparisons: list[MetricComparison] = []
    for step in sorted(logged.keys() & replayed.keys()):
        comparisons += _compare_step(step, logged, replayed)
    return comparisons


def _compare_step(step: int, logged: MetricsByStep, replayed: MetricsByStep) -> Iterator[MetricComparison]:
    logged_line = logged[step]
    replayed_line = replayed[step]
    both_log_training = is_training_line(logged_line) and is_training_line(replayed_line)
    for metric in replayed_line | logged_line:
        if _TRAINING_METRICS.fullmatch(metric):
            is_comparable = both_log_training  # If only one of them has the metric, that counts as a difference.
        else:
            is_comparable = _is_eval_score(metric) and metric in logged_line and metric in replayed_line
        if is_comparable:
            yield MetricComparison(step, metric, logged_line.get(metric), replayed_line.get(metric))


def _is_eval_score(metric: str) -> bool:
    """Return whether `metric` is an evaluation metric other than a timing, so that a replay must reproduce it."""
    words = re.findall("[a-z]+", metric.rpartition("/")[2])
    return metric.startswith("eval/") and _TIMING_WORDS.isdisjoint(words)


def find_largest_difference(comparisons: list[MetricComparison]) -> MetricComparison | None:
    """Return the comparison whose values are furthest apart, or None if there is nothing to compare."""
    return max(comparisons, key=lambda comparison: comparison.relative_difference, default=None)
