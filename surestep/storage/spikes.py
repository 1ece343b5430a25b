"""What counts as a spike of the loss. A run judges each of its steps by it, and `show` each logged line."""

from collections import deque
from collections.abc import Iterable
from itertools import islice, pairwise

RECENT, FEWEST, LEVEL = 40, 12, 7  # The level is the median of the last few, so that it follows a loss that falls.


class RecentLosses:
    """Owns the losses that the next one is judged by."""

    def __init__(self, losses: Iterable[float] = ()) -> None:
        self.losses = deque(losses, RECENT)

    def usual_below(self, loss: float) -> float | None:
        """Take in a finite loss. If it is a spike, returns the level before it.

        A spike lies above that level by a tenth of it, and by four times the jump that nine in ten stay within.
        """
        usual = None
        if len(self.losses) >= FEWEST and loss > self.losses[-1]:
            level = sorted(islice(reversed(self.losses), LEVEL))[LEVEL // 2]
            if loss - level > 0.1 * abs(level):
                jumps = sorted([abs(after - before) for before, after in pairwise(self.losses)])
                usual = level if loss - level > 4 * jumps[len(jumps) * 9 // 10] else None
        self.losses.append(loss)
        return usual
