"""The option `skip_steps`, which names training steps to leave out, such as one whose batch caused a loss spike.

A skipped step is neither loaded nor run. It still uses up its number and its examples, so no other step changes.
"""

from collections.abc import Sequence

from ..config.types import parse_step_ranges


class SkippedSteps:
    """The set of step numbers that a value of `skip_steps`, such as ["800", "1200-1210"], names."""

    def __init__(self, steps: Sequence[str]) -> None:
        self.ranges = parse_step_ranges(steps)

    def __contains__(self, number: int) -> bool:
        return any(number in steps for steps in self.ranges)

    def first_not_in(self, other: "SkippedSteps", after: int = 0) -> int | None:
        """Return the first step later than `after` that is in this set and not in `other`, or None if there is none."""
        # Such a step comes right after `after`, or starts one of this set's ranges, or follows one of the other's.
        candidates = [after + 1]
        candidates += [steps.start for steps in self.ranges]
        candidates += [steps.stop for steps in other.ranges]
        missing = [number for number in candidates if number > after and number in self and number not in other]
        return min(missing, default=None)
