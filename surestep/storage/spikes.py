"""Detects spikes of the training loss. Training checks every step's loss, and `surestep show` the logged losses."""

from collections import deque
from collections.abc import Iterable
from itertools import islice, pairwise

WINDOW = 40  # The number of recent losses that tell how much the loss normally varies.
MIN_LOSSES = 12  # With fewer than these, nothing counts as a spike.
BASELINE_WINDOW = 7  # The baseline is the median of only these last few, so that it follows a falling loss.


class LossSpikeDetector:
    """Compares each loss with the recent ones.

    A loss is a spike if it exceeds the baseline both by a tenth of the baseline, and by four times the 90th percentile
    of the changes between consecutive losses.
    """

    def __init__(self, losses: Iterable[float] = ()) -> None:
        self.losses = deque(losses, WINDOW)

    def add_loss(self, loss: float) -> float | None:
        """Add a finite loss to the window. If it is a spike, return the baseline that it exceeded, and else None."""
        baseline = self._find_exceeded_baseline(loss)
        self.losses.append(loss)
        return baseline

    def _find_exceeded_baseline(self, loss: float) -> float | None:
        if len(self.losses) < MIN_LOSSES or loss <= self.losses[-1]:
            return None
        baseline = sorted(islice(reversed(self.losses), BASELINE_WINDOW))[BASELINE_WINDOW // 2]
        excess = loss - baseline
        if excess <= 0.1 * abs(baseline):
            return None
        changes = sorted([abs(after - before) for before, after in pairwise(self.losses)])
        return baseline if excess > 4 * changes[len(changes) * 9 // 10] else None
