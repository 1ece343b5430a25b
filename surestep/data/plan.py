"""The one idea: step s is a fixed list of micro-batches, computed from the seed and s alone."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from .. import seeding
from ..errors import SurestepError
from .cuts import Budget, bounds_by_tokens, cheapest_bounds
from .devices import pinned

# What a micro-batch's loss averages over, by loss key. The key "" stands for every output.
Weights = dict[str, float]
BUCKET_STEPS = 50
FILLER = -1  # The place of a micro-batch that is run only so that its rank joins the collectives.


@dataclass(slots=True)
class MicroBatch:
    place: int  # In the step's list, over all ranks. It seeds the micro-batch's random draws.
    items: Sequence[Any]  # Indices into the dataset, or a stream's examples.
    padded: int = 0
    batch: Any = None
    weights: Weights = field(default_factory=dict)  # Empty for a filler.
    halves: Any = None  # For the trial of the loss at the first eval.
    examples: Any = None  # For `explain`.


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
    is_pause: bool = False  # No step, but the moment before an epoch, when nothing of it is loaded yet.
    is_left_out: bool = False  # By `skip_steps`.

    def pin_memory(self) -> "Step":
        """DataLoader calls this in its pinning thread."""
        for micro in self.micro_batches:
            micro.batch = pinned(micro.batch)
        return self


def _cost(micro: MicroBatch) -> int:
    return micro.padded or len(micro.items)


def cut(
    items: Sequence[Any], lengths: Sequence[int] | None, batch_size: int, budget: Budget | None = None
) -> list[MicroBatch]:
    """Cut a step's examples into as few micro-batches as their size allows, sorted by length where that is known."""
    if lengths is None:
        starts = range(0, len(items), batch_size)
        return [MicroBatch(place, items[start : start + batch_size]) for place, start in enumerate(starts)]
    order = sorted(range(len(items)), key=lengths.__getitem__, reverse=True)
    items, lengths = [items[i] for i in order], [lengths[i] for i in order]
    bounds = bounds_by_tokens(lengths, *budget) if budget else cheapest_bounds(lengths, batch_size)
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
        load, taker, taken = heapq.heappop(loads)
        if taker == rank:
            mine.append(micro)
        if taken + 1 < room:
            heapq.heappush(loads, (load + micro.padded, taker, taken + 1))
    return mine


@dataclass(frozen=True)
class Sizes:
    """What turns a step's examples into this rank's micro-batches."""

    global_batch: int
    batch_size: int
    seed: int
    drop_last: bool
    rank: int
    world: int
    in_turn: bool = False  # Deal by place alone, so that the ranks run the list from its start to its end.
    budget: Budget | None = None  # It stands in for `batch_size` wherever lengths are known.

    @property
    def accumulation(self) -> int:
        return math.ceil(self.global_batch / self.batch_size / self.world)

    def share(self, parts: list[MicroBatch], rank: int) -> list[MicroBatch]:
        return parts[rank :: self.world] if self.in_turn else deal(parts, rank, self.world)

    def step(
        self, number: int, epoch: float, starts: bool, ends: bool, items: list[Any], lengths: list[int] | None
    ) -> Step:
        parts = cut(items, lengths, self.batch_size, self.budget)
        mine = self.share(parts, self.rank)
        if len(mine) * self.world < len(parts):
            # This rank will need a filler. The model has to take the step's smallest micro-batch, so that size is safe.
            smallest = min(parts, key=_cost)
            if _cost(smallest) < _cost(mine[-1] if mine else parts[0]):
                mine.append(MicroBatch(FILLER, smallest.items))
        step = Step(number, epoch, starts, ends, len(items), mine)
        if lengths is not None:
            step.tokens, step.padded = sum(lengths), sum(part.padded for part in parts)
        return step


class Plan(Protocol):
    """Knows which examples each step holds."""

    steps_per_epoch: int  # 0 where that is not known.

    def steps(self, numbers: Iterable[int], position: Any = None) -> Iterator[Step]:
        """The steps of these consecutive numbers. `position` is that of the step before them."""


class ShuffledPlan:
    """The plan for a dataset with a length. The step number is the whole position: nothing before it is touched."""

    def __init__(
        self, size: int, lengths: np.ndarray | None, sizes: Sizes, grouped: bool = False, period: int | None = None
    ) -> None:
        self.size = size
        self.lengths = lengths
        self.sizes = sizes
        self.grouped = grouped
        self.period = period  # If given, the first so many examples come in order, again and again.
        self.steps_per_epoch = size // sizes.global_batch if sizes.drop_last else math.ceil(size / sizes.global_batch)
        if not self.steps_per_epoch:
            raise SurestepError(
                f"The training set has {size} examples, fewer than one step of {sizes.global_batch}. "
                + ("Lower batch_size or global_batch_size, or set drop_last to false." if size else "Check the data.")
            )

    def _drawn(self, epoch: int, random: np.random.RandomState) -> np.ndarray:
        return random.permutation(self.size)

    def _group(self, whole: np.ndarray, lengths: np.ndarray, epoch: int, random: np.random.RandomState) -> None:
        """Sort within buckets, then shuffle the steps. What is left over of an epoch was drawn before any sorting."""
        size = self.sizes.global_batch
        for start in range(0, len(whole), BUCKET_STEPS * size):
            bucket = whole[start : start + BUCKET_STEPS * size]
            bucket[:] = bucket[np.argsort(lengths[bucket], kind="stable")]
        whole[:] = whole.reshape(-1, size)[random.permutation(len(whole) // size)].ravel()

    def order(self, epoch: int) -> np.ndarray:
        if self.period:
            return np.arange(self.size) % self.period
        # RandomState's stream is frozen; Generator's may change between NumPy releases.
        random = np.random.RandomState([self.sizes.seed, seeding.ORDER, epoch])
        order, size = self._drawn(epoch, random), self.sizes.global_batch
        if self.grouped and self.lengths is not None:
            self._group(order[: self.size - self.size % size], self.lengths, epoch, random)
        return order

    def steps(self, numbers: Iterable[int], position: Any = None) -> Iterator[Step]:
        per_epoch, size = self.steps_per_epoch, self.sizes.global_batch
        order = None
        for number in numbers:
            epoch, index = divmod(number - 1, per_epoch)
            if order is None or index == 0:
                order = self.order(epoch)
            drawn = order[index * size : (index + 1) * size]
            lengths = None if self.lengths is None else self.lengths[drawn].tolist()
            yield self.sizes.step(
                number, number / per_epoch, index == 0, index == per_epoch - 1, drawn.tolist(), lengths
            )
