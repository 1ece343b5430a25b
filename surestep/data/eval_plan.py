"""Plan one pass over a validation or test set.

The pass goes in rounds, in each of which every rank runs one batch. A round is represented as a `Step`, so that the
code that loads training steps can load it too. A rank that has no batch in a round runs a dummy batch, whose result is
dropped, because a sharded model needs every rank in every forward pass. Each example is scored exactly once.

A "stream" is a dataset without a length, and a "digest" is a dict of hashes of a few examples.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice

from .. import seeding
from ..user_types import Dataset, Example
from .generators import OwnGenerators
from .hashing import Digest, digest_examples
from .plan import DUMMY, BatchSizes, MicroBatch, Step, Steps
from .stream_checks import Gather, are_all_equal


def plan_eval_rounds(batches: Iterator[Sequence[Example]], dp_rank: int, dp_size: int) -> Steps:
    """Yield the rounds over `batches`, which are the same on all ranks, and hold indices or a stream's examples."""
    for first_index in count(0, dp_size):
        round_batches = list(islice(batches, dp_size))
        if not round_batches:
            return
        if dp_rank < len(round_batches):
            micro = MicroBatch(first_index + dp_rank, round_batches[dp_rank])
        else:
            micro = MicroBatch(DUMMY, round_batches[0][:1])  # One example is enough for a dummy batch.
        yield Step.unnumbered(sum(map(len, round_batches)), [micro])


def read_eval_batches(
    stream: Dataset, max_examples: int | None, batch_size: int, seed: int, first_digest: Digest
) -> Iterator[list[Example]]:
    """Yield a stream's examples in batches.

    If `first_digest` is empty, the first batch's hashes are written into it. A resume recognizes the stream by them.
    """
    seeding.reseed(seed, seeding.EVAL_DRAW)
    with OwnGenerators({"stream": stream}).preserved():  # Every evaluation gets the same draws.
        examples = islice(stream, max_examples)
        for index in count():
            seeding.reseed(seed, seeding.EVAL_DRAW, 1, index)
            batch = list(islice(examples, batch_size))
            if not batch:
                return
            if not first_digest:
                first_digest |= digest_examples(batch)
            yield batch


def plan_stream_eval_rounds(
    batches: Iterator[list[Example]],
    sizes: BatchSizes,
    max_batches: int | None,
    gather: Gather,
    on_sharded: Callable[[], None],
) -> Steps:
    """Yield the rounds over a stream's `batches`. All ranks must iterate over them together.

    If the ranks' first batches differ, the stream is assumed to shard itself by rank, and `on_sharded` is called. Each
    rank then scores all of its own batches, and runs dummy batches until every rank has run out.
    """
    first_batch = next(batches, [])
    if first_batch:
        batches = chain([first_batch], batches)
    digests = gather(digest_examples(first_batch))
    if are_all_equal(digests):
        yield from plan_eval_rounds(batches, sizes.rank, sizes.dp_size)
        return

    on_sharded()
    dummy_examples = first_batch[:1]
    if not all(digests):  # A rank has no example at all, so it borrows one for its dummy batches.
        dummy_examples = next(filter(None, gather(dummy_examples)))
    for index in count(sizes.rank, sizes.dp_size):
        is_wanted = max_batches is None or index < max_batches
        batch = next(batches, []) if is_wanted else []
        num_examples = sum(gather(len(batch)))
        if not num_examples:
            return
        micro = MicroBatch(index, batch) if batch else MicroBatch(DUMMY, dummy_examples)
        yield Step.unnumbered(num_examples, [micro])
