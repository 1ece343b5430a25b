"""Detect a training stream (an iterable dataset) that gives different examples to different ranks.

By default, every rank reads all of a stream and keeps its own part of each step. A stream that also shards itself by
rank would then silently lose most of its data. So the ranks compare digests of their first step's examples. A digest
is a dict with one hash for each field of the examples.
"""

from contextlib import suppress
from typing import Protocol, TypeVar

from .. import snapshot
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..user_types import Example
from .hashing import Digest, digest_examples, intersect_digests
from .stream import StreamPlan

log = WrappedLogger(__name__)

Value = TypeVar("Value")


class Gather(Protocol):
    """A collective that returns every rank's value, in the order of the ranks."""

    def __call__(self, value: Value, /) -> list[Value]: ...


class RankAgreementCheck:
    """Checks that all ranks have read the same first examples. It is called with each step's examples as they are read.

    If the examples differ and the stream is evidently sharded, a new run stops with an error. A stream that is merely
    random may be correct, and gets only a warning, as does a resumed run. It is always an error if the ranks read
    different numbers of examples for a step.

    `plan` is the object that reads the stream and cuts it into steps.
    """

    def __init__(self, plan: StreamPlan, gather: Gather, *, is_new_run: bool) -> None:
        self._plan = plan
        self._gather = gather
        self._is_new_run = is_new_run
        self._ranks_agree: bool | None = None  # It is None until the first step.
        lost_share = 1 - 1 / plan.sizes.dp_size
        self._message = (
            "The training stream gives each rank other examples. surestep has every rank read all of it and keep its "
            f"share of each step, so a stream that shards itself by rank loses {lost_share:.0%} of its data. For such "
            "a stream, set stream_sharding to own. In a Mix, leave the sharding out."
        )

    def __call__(self, examples: list[Example]) -> None:
        """Check one step's examples. All ranks call this together."""
        if self._ranks_agree is None:
            self._check_first_step(examples)
        elif not self._ranks_agree and self._counts_differ(examples):  # The ranks would wait for each other forever.
            raise SurestepError(f"A pass has ended on only some of the ranks. {self._message}")

    def _check_first_step(self, examples: list[Example]) -> None:
        digest = digest_examples(examples)
        self._ranks_agree = are_all_equal(self._gather(digest))
        if self._ranks_agree:
            return
        is_sharded = False
        if self._is_new_run:
            # Each rank reads the step again, and keeps the fields that come out the same. If even those differ between
            # the ranks, the stream is sharded, and not just random.
            repeatable = self._gather(self._find_repeatable_part(digest))
            is_sharded = all(repeatable) and not are_all_equal(repeatable)
        if is_sharded or self._counts_differ(examples):
            raise SurestepError(self._message)
        log.warning(f"{self._message} If it only draws from a generator of its own, seed that alike on all ranks.")

    def _counts_differ(self, examples: list[Example]) -> bool:
        return len(set(self._gather(len(examples)))) > 1

    def _find_repeatable_part(self, digest: Digest) -> Digest:
        """Return the entries of `digest` that a second reading confirms. An iterator cannot be read a second time."""
        stream = self._plan.stream
        if hasattr(stream, "__next__"):
            return {}
        try:
            with snapshot.preserved_data(stream):
                return intersect_digests(digest, digest_first_step(self._plan))
        except Exception as error:
            log.debug(f"The stream cannot be read again: {type(error).__name__}: {error}")
            return {}


def are_all_equal(digests: list[Digest]) -> bool:
    return all(digest == digests[0] for digest in digests)


def digest_first_step(plan: StreamPlan) -> Digest:
    """Read the stream's first step anew and return its digest, without changing `plan`."""
    fresh_plan = StreamPlan(plan.stream, None, plan.sizes, total_steps=1)
    with suppress(SurestepError):  # A stream too short for one step raises, but its digest is set by then.
        next(fresh_plan.steps([1]))
    return fresh_plan.first_examples
