"""Detect a training stream (an iterable dataset) that gives different examples to different ranks.

By default, every rank reads all of a stream and keeps its own part of each step. A stream that also shards itself by
rank would then silently lose most of its data. So the ranks compare digests of their first step's examples. A digest
is a dict with one hash for each field of the examples.
"""

from contextlib import suppress
from typing import Protocol, TypeVar

from ..errors import SurestepError
from ..user_types import Example
from .generators import OwnGenerators
from .hashing import Digest, digest_examples
from .stream import StreamPlan

Value = TypeVar("Value")


class Gather(Protocol):
    """A collective that returns every rank's value, in the order of the ranks."""

    def __call__(self, value: Value, /) -> list[Value]: ...


class RankAgreementCheck:
    """Raises an error unless all ranks read the same first examples. All ranks make it, and call it, together.

    It is called with each step's examples as they are read. `plan` reads the stream and cuts it into steps.
    """

    def __init__(self, plan: StreamPlan, gather: Gather) -> None:
        self._gather = gather
        self._lost_share = 1 - 1 / plan.sizes.dp_size
        self._has_checked = False
        # The stream's own generators may be unseeded, and all ranks must draw alike.
        generators = OwnGenerators({"stream": plan.stream})
        generators.set_states(gather(generators.get_states())[0])

    def __call__(self, examples: list[Example]) -> None:
        if self._has_checked:
            return
        self._has_checked = True
        if not are_all_equal(self._gather(digest_examples(examples))):
            raise SurestepError(
                "The training stream gives each rank different examples. surestep has every rank read all of it and "
                f"keep its share of each step, so a stream that shards itself by rank loses {self._lost_share:.0%} of "
                "its data. For such a stream, set stream_sharding to own; in a Mix, leave the sharding out. If the "
                "stream is only random, have it draw from the global random number generators, or from one that it "
                "keeps as an attribute."
            )


def are_all_equal(digests: list[Digest]) -> bool:
    return all(digest == digests[0] for digest in digests)


def digest_first_step(plan: StreamPlan) -> Digest:
    """Read the stream's first step anew and return its digest, without changing `plan`."""
    fresh_plan = StreamPlan(plan.stream, None, plan.sizes, total_steps=1)
    with suppress(SurestepError):  # A stream too short for one step raises, but its digest is set by then.
        next(fresh_plan.steps([1]))
    return fresh_plan.first_examples
