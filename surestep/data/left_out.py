"""`skip_steps`: steps that keep their number and their place in the data, and are neither loaded nor run."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from ..config.types import stretches_in
from .plan import Step


class LeftOut:
    def __init__(self, steps: Sequence[str]) -> None:
        self.stretches = stretches_in(steps)
        self.spared = 0  # One that `explain` wants to see all the same.

    def __contains__(self, number: int) -> bool:
        return any(number in each for each in self.stretches)

    def first_not_in(self, other: "LeftOut", after: int = 0) -> int | None:
        """The first of these steps that `other` lacks."""
        edges = [after + 1, *(each.start for each in self.stretches), *(each.stop for each in other.stretches)]
        return min((each for each in edges if each > after and each in self and each not in other), default=None)

    def emptying(self, steps: Iterator[Step]) -> Iterator[Step]:
        return self._emptied(steps) if self.stretches else steps

    def _emptied(self, steps: Any) -> Generator[Step, None, None]:
        with closing(steps):
            for step in steps:
                if step.is_pause or step.number not in self:
                    yield step
                else:
                    kept = step.micro_batches if step.number == self.spared else []
                    yield replace(step, micro_batches=kept, examples=0, tokens=0, padded=0, is_left_out=True)
