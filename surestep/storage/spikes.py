"""What counts as a spike of the loss. A run judges each of its steps by it, and `show` each logged line."""

from collections import deque
from collections.abc import Iterable

RECENT, FEWEST = 40, 12


class RecentLosses:
    """Owns the losses that the next one is judged by."""

    def __init__(self, losses: Iterable[float] = ()) -> None:
        self.losses = deque(losses, RECENT)

    def usual_below(self, loss: float) -> float | None:
        """Take in a finite loss. If it is a spike, returns the median of those before it.

        A spike lies above that median by five times as much as their highest tenth does, and by a tenth of it.
        """
        usual = None
        if len(self.losses) >= FEWEST:
            ordered = sorted(self.losses)
            median, high = ordered[len(ordered) // 2], ordered[len(ordered) * 9 // 10 - 1]
            usual = median if loss - median > max(5 * (high - median), 0.1 * abs(median)) else None
        self.losses.append(loss)
        return usual
