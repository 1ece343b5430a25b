"""The one idea: step s is a fixed list of micro-batches, computed from the seed and s alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from . import seeding
from .errors import SurestepError

# What a micro-batch's loss averages over, by loss key. The key "" stands for every output.
Weights = dict[str, float]


@dataclass(slots=True)
class MicroBatch:
    place: int  # In the step's list, over all ranks. It seeds the micro-batch's random draws.
    items: Sequence[Any]  # Indices into the dataset, or a stream's examples.
    tokens: int = 0
    padded: int = 0
    batch: Any = None
    weights: Weights = field(default_factory=dict)  # Empty for a filler.


@dataclass(slots=True)
class Step:
    """One optimizer step, with this rank's share of its micro-batches."""

    number: int  # From 1.
    epoch: float  # Once the step is done.
    starts_epoch: bool
    ends_epoch: bool
    examples: int  # Over all ranks.
    micro_batches: list[MicroBatch]
    totals: Weights = field(default_factory=dict)  # Over all ranks.

    def pin_memory(self) -> "Step":
        """DataLoader calls this in its pinning thread."""
        from torch.utils.data._utils.pin_memory import pin_memory

        for micro in self.micro_batches:
            micro.batch = pin_memory(micro.batch)
        return self


def cut(items: Sequence[Any], lengths: Sequence[int] | None, batch_size: int) -> list[MicroBatch]:
    """Cut a step's examples into as few micro-batches as `batch_size` allows, sorted by length where that is known."""
    starts = range(0, len(items), batch_size)
    if lengths is None:
        return [MicroBatch(place, items[start : start + batch_size]) for place, start in enumerate(starts)]
    order = sorted(range(len(items)), key=lengths.__getitem__, reverse=True)
    items, lengths = [items[i] for i in order], [lengths[i] for i in order]
    bounds = [*starts, len(items)]
    return [
        MicroBatch(place, items[start:end], sum(lengths[start:end]), lengths[start] * (end - start))
        for place, (start, end) in enumerate(pairwise(bounds))
    ]


def deal(micro_batches: list[MicroBatch], rank: int, world: int) -> list[MicroBatch]:
    """This rank's share."""
    return micro_batches[rank::world]


def as_lengths(lengths: Any, count: int) -> np.ndarray | None:
    if lengths is None:
        return None
    array = np.asarray(lengths)
    if array.shape != (count,) or array.dtype.kind not in "iuf":
        raise SurestepError(
            f"lengths has shape {array.shape}, but the dataset has {count} examples. Give one number for each."
        )
    return array


class Plan:
    """The steps of a run over a dataset with a length."""

    def __init__(
        self, size: int, lengths: Any, *, global_batch: int, batch_size: int, seed: int, drop_last: bool,
        rank: int, world: int,
    ) -> None:  # fmt: skip
        self.size, self.lengths = size, as_lengths(lengths, size)
        self.global_batch, self.batch_size, self.seed = global_batch, batch_size, seed
        self.rank, self.world = rank, world
        self.steps_per_epoch = size // global_batch if drop_last else math.ceil(size / global_batch)
        if not self.steps_per_epoch:
            raise SurestepError(
                f"The training set has {size} examples, fewer than one step of {global_batch}. "
                + ("Lower batch_size or global_batch_size, or set drop_last to false." if size else "Check the data.")
            )

    def order(self, epoch: int) -> np.ndarray:
        # RandomState's stream is frozen; Generator's may change between NumPy releases.
        return np.random.RandomState([self.seed, seeding.ORDER, epoch]).permutation(self.size)

    def steps(self, done: int, total: int) -> Iterator[Step]:
        """Steps `done + 1` to `total`. The step number is the whole position: nothing before it is touched."""
        per_epoch, size = self.steps_per_epoch, self.global_batch
        for index in range(done, total):
            epoch, position = divmod(index, per_epoch)
            if position == 0 or index == done:
                order = self.order(epoch)
            drawn = order[position * size : (position + 1) * size]
            lengths = None if self.lengths is None else self.lengths[drawn].tolist()
            mine = deal(cut(drawn.tolist(), lengths, self.batch_size), self.rank, self.world)
            yield Step(index + 1, (index + 1) / per_epoch, position == 0, position == per_epoch - 1, len(drawn), mine)


def eval_steps(size: int, lengths: Any, batch_size: int, rank: int, world: int) -> Iterator[Step]:
    """One pass in rounds of one batch per rank. Every example is in exactly one batch."""
    known = as_lengths(lengths, size)
    order = np.arange(size) if known is None else np.argsort(-known.astype(float), kind="stable")
    for start in range(0, size, batch_size * world):
        first = start // batch_size
        batches = [
            order[i : i + batch_size].tolist() for i in range(start, min(size, start + batch_size * world), batch_size)
        ]
        yield eval_round(batches, first, rank)


def eval_round(batches: Sequence[Sequence[Any]], first: int, rank: int) -> Step:
    """A rank without a batch repeats one example at place -1, because ZeRO-3 needs every rank in every forward."""
    mine = MicroBatch(first + rank, batches[rank]) if rank < len(batches) else MicroBatch(-1, batches[0][:1])
    return Step(0, 0.0, False, False, sum(map(len, batches)), [mine])
