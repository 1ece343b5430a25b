"""The plan for one pass over a set to evaluate."""

from collections.abc import Iterator, Sequence
from itertools import count, islice, pairwise
from typing import Any

import numpy as np

from .cuts import Budget, filled_bounds
from .plan import FILLER, MicroBatch, Step


def eval_batches(size: int, lengths: Any, batch_size: int, budget: Budget | None) -> Iterator[list[int]]:
    """The first `size` examples, each in exactly one batch, and from long to short where that is known."""
    order = np.arange(size) if lengths is None else np.argsort(-np.asarray(lengths[:size], float), kind="stable")
    if budget and lengths is not None:
        bounds = filled_bounds(np.asarray(lengths)[order].tolist(), *budget)
    else:
        bounds = [*range(0, size, batch_size), size]
    return (order[start:end].tolist() for start, end in pairwise(bounds))


def eval_steps(batches: Iterator[Sequence[Any]], rank: int, world: int) -> Iterator[Step]:
    """One pass in rounds of one batch per rank."""
    for first in count(0, world):
        if not (one_each := list(islice(batches, world))):
            return
        yield eval_round(one_each, first, rank)


def eval_round(batches: Sequence[Sequence[Any]], first: int, rank: int) -> Step:
    """A rank without a batch repeats one example as a filler, because ZeRO-3 needs every rank in every forward."""
    mine = MicroBatch(first + rank, batches[rank]) if rank < len(batches) else MicroBatch(FILLER, batches[0][:1])
    return Step(0, 0.0, False, False, sum(map(len, batches)), [mine])
