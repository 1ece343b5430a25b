"""Decides when a run has had so many bad steps that it fails.

A step is bad if its loss or gradient was NaN or infinite. The verdict depends only on the numbers of those steps, and
not on when the meter has read them from the device.
"""

from collections.abc import Iterable
from typing import NamedTuple

WINDOW = 100  # The share of bad steps is taken over this many consecutive steps, or over all steps of a shorter run.
MAX_PERCENT = 20  # A larger share fails the run. A higher `max_bad_steps` takes the place of this number.


class Failure(NamedTuple):
    """Why the run fails."""

    steps: str  # A phrase that says which steps were bad.
    first_step: int
    remedy: str  # A phrase that says how to accept them.


class BadSteps:
    """The latest bad steps of a run.

    Attributes:
        latest: The numbers of the bad steps within the `WINDOW` steps that end with the last bad one.
        in_a_row: How many bad steps there have been since the last update.
    """

    def __init__(self, max_bad_steps: int, latest: Iterable[int] = (), in_a_row: int = 0) -> None:
        self.max_bad_steps = max_bad_steps
        self.latest = list(latest)
        self.in_a_row = in_a_row

    def add(self, step: int) -> None:
        self.latest = [*(earlier for earlier in self.latest if step - WINDOW < earlier < step), step]
        self.in_a_row += 1

    def too_many_in_a_row(self) -> Failure | None:
        """Return a failure if there have been `max_bad_steps` bad steps since the last update."""
        if self.in_a_row < self.max_bad_steps or not self.latest:
            return None
        last = self.latest[-1]
        # Steps without an update, such as those of `skip_steps`, may lie between them.
        first = self.latest[-self.in_a_row] if self.in_a_row <= len(self.latest) else last - self.in_a_row + 1
        return Failure(f"{self.in_a_row} steps in a row, up to step {last}", first, "raise max_bad_steps")

    def too_large_a_share(self, run_length: int) -> Failure | None:
        """Return a failure if the bad steps so far are too many for a run of `run_length` steps."""
        window = min(WINDOW, run_length)
        percent = max(MAX_PERCENT, self.max_bad_steps)
        if 100 * len(self.latest) <= percent * window or percent >= 100:
            return None
        of_steps = f"{WINDOW} consecutive steps" if run_length > WINDOW else f"the run's {run_length} steps"
        return Failure(
            f"more than {percent}% of {of_steps}: in {len(self.latest)} of them, up to step {self.latest[-1]}",
            self.latest[0],
            "set max_bad_steps to the percentage that you accept",
        )
