"""Noticing a stream that gives the ranks other examples, where each was to read all of it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

from ..errors import SurestepError
from ..messages import WrappedLogger
from .hashing import Digest, agreed, digest_of, preserve_dataset_state
from .plan import DUMMY, BatchSizes, MicroBatch, Step, eval_steps
from .sharded_stream import Gather
from .stream import StreamPlan

log = WrappedLogger(__name__)


def _disagree(digests: list[Digest]) -> bool:
    return any(each != digests[0] for each in digests)


def first_examples_again(plan: StreamPlan) -> Digest:
    again = StreamPlan(plan.stream, None, plan.sizes, 1)
    with suppress(SurestepError):  # Of a pass that is shorter than a step.
        next(again.steps([1]))
    return again.first_examples


def _repeated(plan: StreamPlan, first: Digest) -> Digest:
    """What a second reading agrees on. An iterator has none to give."""
    if hasattr(plan.stream, "__next__"):
        return {}
    try:
        with preserve_dataset_state(plan.stream):
            return agreed(first, first_examples_again(plan))
    except Exception as error:
        log.debug(f"The stream cannot be read again: {type(error).__name__}: {error}")
        return {}


@dataclass
class SameOnAllRanks:
    """Looks at the first step's examples. A stream that is merely random may be sound, and gets a warning."""

    plan: StreamPlan
    is_new_run: bool
    gather: Gather
    has_warned: bool = False

    def __call__(self, examples: list[Any]) -> bool:
        """Returns whether it wants to see the next ones too."""
        gather = self.gather
        message = (
            "The training stream gives each rank other examples. surestep has every rank read all of it and keep its "
            f"share of each step, so a stream that shards itself by rank loses {1 - 1 / self.plan.sizes.dp_size:.0%}"
            " of "
            "its data. For such a stream, set stream_sharding to own. In a Mix, leave the sharding out."
        )
        if self.has_warned:  # If the ranks' passes end apart, they would wait for each other.
            if len(set(gather(len(examples)))) > 1:
                raise SurestepError(f"A pass has ended on only some of the ranks. {message}")
            return True
        if not _disagree(gather(mine := digest_of(examples))):
            return False
        repeated = gather(_repeated(self.plan, mine)) if self.is_new_run else [{}]
        if (all(repeated) and _disagree(repeated)) or len(set(gather(len(examples)))) > 1:
            raise SurestepError(message)
        log.warning(f"{message} If it only draws from a generator of its own, seed that alike on all ranks.")
        self.has_warned = True
        return True


def eval_rounds(
    batches: Iterator[list[Any]], sizes: BatchSizes, most: int | None, gather: Gather, warn: Callable[[], None]
) -> Iterator[Step]:
    """Where the ranks' first batches differ, each scores all of its own, and runs fillers until the last has ended."""
    first = next(batches, [])
    batches = chain([first] if first else [], batches)
    digests = gather(digest_of(first))
    if not _disagree(digests):
        yield from eval_steps(batches, sizes.rank, sizes.dp_size)
        return
    warn()
    spare = first[:1] if all(digests) else next(filter(None, gather(first[:1])))
    for index in count():
        place = index * sizes.dp_size + sizes.rank
        batch = next(batches, []) if most is None or place < most else []
        if not (examples := sum(gather(len(batch)))):
            return
        yield Step(0, 0.0, False, False, examples, [MicroBatch(place, batch) if batch else MicroBatch(DUMMY, spare)])
