"""The one idea: step s is a fixed list of micro-batches, computed from the seed and s alone."""

import heapq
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
BUCKET_STEPS = 50


@dataclass(slots=True)
class MicroBatch:
    place: int  # In the step's list, over all ranks. It seeds the micro-batch's random draws.
    items: Sequence[Any]  # Indices into the dataset, or a stream's examples.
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
    tokens: int = 0  # Over all ranks, where lengths are known.
    padded: int = 0
    position: Any = None  # Of a stream: where a resume after this step starts reading.
    totals: Weights = field(default_factory=dict)  # Over all ranks.

    def pin_memory(self) -> "Step":
        """DataLoader calls this in its pinning thread."""
        from torch.utils.data._utils.pin_memory import pin_memory

        for micro in self.micro_batches:
            micro.batch = pin_memory(micro.batch)
        return self


def _cheapest_bounds(lengths: list[int], batch_size: int) -> list[int]:
    """Where to cut descending `lengths` into the fewest parts of at most `batch_size`, with the least padding."""
    count = math.ceil(len(lengths) / batch_size)
    slack = count * batch_size - len(lengths)
    if not slack or count == 1:
        return [*range(0, len(lengths), batch_size), len(lengths)]
    # Part j ends `short[i]` before j * batch_size, and that shortfall can only grow. At most 64 values are tried.
    short = np.unique(np.linspace(0, slack, min(slack + 1, 64)).round().astype(int))
    sizes, widths = batch_size - (short[None] - short[:, None]), np.array(lengths, float)
    cost, choices = np.where(short == 0, 0.0, np.inf), []
    for part in range(count):
        padded = widths[np.maximum(0, part * batch_size - short), None] * sizes
        total = np.where(sizes <= batch_size, cost[:, None] + padded, np.inf)
        cost = total.min(0)
        choices.append(total.argmin(0))
    bounds, index = [len(lengths)], len(short) - 1
    for part in reversed(range(count)):
        index = choices[part][index]
        bounds.append(part * batch_size - int(short[index]))
    return bounds[::-1]


def cut(items: Sequence[Any], lengths: Sequence[int] | None, batch_size: int) -> list[MicroBatch]:
    """Cut a step's examples into as few micro-batches as `batch_size` allows, sorted by length where that is known."""
    if lengths is None:
        starts = range(0, len(items), batch_size)
        return [MicroBatch(place, items[start : start + batch_size]) for place, start in enumerate(starts)]
    order = sorted(range(len(items)), key=lengths.__getitem__, reverse=True)
    items, lengths = [items[i] for i in order], [lengths[i] for i in order]
    bounds = _cheapest_bounds(lengths, batch_size)
    return [
        MicroBatch(place, items[start:end], lengths[start] * (end - start))
        for place, (start, end) in enumerate(pairwise(bounds))
    ]


def deal(micro_batches: list[MicroBatch], rank: int, world: int) -> list[MicroBatch]:
    """This rank's share. With lengths, the largest micro-batch goes to the rank that has least work and still room."""
    if world == 1 or not micro_batches[0].padded:
        return micro_batches[rank::world]
    room, mine = math.ceil(len(micro_batches) / world), []
    loads = [(0, other, 0) for other in range(world)]
    for micro in sorted(micro_batches, key=lambda micro: -micro.padded):
        load, taker, count = heapq.heappop(loads)
        if taker == rank:
            mine.append(micro)
        if count + 1 < room:
            heapq.heappush(loads, (load + micro.padded, taker, count + 1))
    return mine


def as_lengths(lengths: Any, count: int) -> np.ndarray | None:
    if lengths is None:
        return None
    array = np.asarray(lengths)
    if array.shape != (count,) or array.dtype.kind not in "iuf":
        raise SurestepError(
            f"lengths has shape {array.shape}, but the dataset has {count} examples. Give one number for each."
        )
    return array


@dataclass
class Sizes:
    """What turns a step's examples into this rank's micro-batches."""

    global_batch: int
    batch_size: int
    seed: int
    drop_last: bool
    rank: int
    world: int

    def step(
        self, number: int, epoch: float, starts: bool, ends: bool, items: list[Any], lengths: list[int] | None
    ) -> Step:
        parts = cut(items, lengths, self.batch_size)
        step = Step(number, epoch, starts, ends, len(items), deal(parts, self.rank, self.world))
        if lengths is not None:
            step.tokens, step.padded = sum(lengths), sum(part.padded for part in parts)
        return step


class Plan:
    """The steps of a run over a dataset with a length."""

    position = None

    def __init__(
        self, size: int, lengths: np.ndarray | None, sizes: Sizes, grouped: bool = False, repeats: bool = False
    ) -> None:
        """With `repeats`, every step has the same first examples."""
        self.repeats = repeats
        self.size, self.lengths, self.sizes, self.grouped = size, lengths, sizes, grouped
        self.steps_per_epoch = size // sizes.global_batch if sizes.drop_last else math.ceil(size / sizes.global_batch)
        if not self.steps_per_epoch:
            raise SurestepError(
                f"The training set has {size} examples, fewer than one step of {sizes.global_batch}. "
                + ("Lower batch_size or global_batch_size, or set drop_last to false." if size else "Check the data.")
            )

    def order(self, epoch: int) -> np.ndarray:
        if self.repeats:
            return np.arange(self.size) % self.sizes.global_batch
        # RandomState's stream is frozen; Generator's may change between NumPy releases.
        random = np.random.RandomState([self.sizes.seed, seeding.ORDER, epoch])
        order, size = random.permutation(self.size), self.sizes.global_batch
        if self.grouped and self.lengths is not None:
            # Sort within buckets, then shuffle the steps. What is left over was drawn before any sorting.
            whole = order[: self.size - self.size % size]
            for start in range(0, len(whole), BUCKET_STEPS * size):
                bucket = whole[start : start + BUCKET_STEPS * size]
                bucket[:] = bucket[np.argsort(self.lengths[bucket], kind="stable")]
            whole[:] = whole.reshape(-1, size)[random.permutation(len(whole) // size)].ravel()
        return order

    def steps(self, done: int, total: int) -> Iterator[Step]:
        """Steps `done + 1` to `total`. The step number is the whole position: nothing before it is touched."""
        per_epoch, size = self.steps_per_epoch, self.sizes.global_batch
        for index in range(done, total):
            epoch, position = divmod(index, per_epoch)
            if position == 0 or index == done:
                order = self.order(epoch)
            drawn = order[position * size : (position + 1) * size]
            lengths = None if self.lengths is None else self.lengths[drawn].tolist()
            yield self.sizes.step(
                index + 1, (index + 1) / per_epoch, position == 0, position == per_epoch - 1, drawn.tolist(), lengths
            )


def eval_steps(size: int, lengths: Any, batch_size: int, rank: int, world: int) -> Iterator[Step]:
    """One pass in rounds of one batch per rank. Every example is in exactly one batch."""
    order = np.arange(size) if lengths is None else np.argsort(-np.asarray(lengths[:size], float), kind="stable")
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
