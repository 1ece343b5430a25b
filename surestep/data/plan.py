"""`skip_steps`: steps that keep their number and their place in the data, and are neither loaded nor run.

The plan for one pass over a set to evaluate.

The one idea: step s is a fixed list of micro-batches, computed from the seed and s alone.

Where to cut a step's sorted examples into micro-batches, so that they need the least padding.
"""

import heapq
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import count, islice, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from .. import seeding
from ..config.types import stretches_in
from ..errors import SurestepError
from .containers import pinned


class Budget(NamedTuple):
    """What a micro-batch may hold under `batch_tokens`."""

    tokens: int  # With padding.
    examples: int | None

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens" + (f" and {self.examples} examples" if self.examples else "")


def cheapest_bounds(lengths: list[int], batch_size: int) -> list[int]:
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


def bounds_by_tokens(lengths: Sequence[float], tokens: int, most: int | None) -> list[int]:
    """Where to cut descending `lengths` into the fewest parts of at most `tokens` when padded, with the least padding.

    A part has at most `most` examples. One that is longer than `tokens` is a part of its own.
    """
    widths = np.maximum(np.asarray(lengths, float), 1)
    count = len(widths)
    rooms = np.clip(tokens // widths, 1, most or count).astype(int).tolist()
    per_part = count * widths[0] + 1  # More than all padding.
    # From the end: the cost of all from each place on, and where its first part then ends.
    cost, ends, places = np.zeros(count + 1), [count] * count, np.arange(1, count + 1)
    for start in reversed(range(count)):
        room = min(rooms[start], count - start)
        totals = cost[start + 1 : start + 1 + room] + widths[start] * places[:room]
        best = int(totals.argmin())
        cost[start], ends[start] = totals[best] + per_part, start + 1 + best
    bounds = [0]
    while bounds[-1] < count:
        bounds.append(ends[bounds[-1]])
    return bounds


def filled_bounds(lengths: Sequence[float], tokens: int, most: int | None) -> list[int]:
    """The same for a whole sorted set, where little padding is left to save: each part takes all that fits."""
    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        room = max(1, int(tokens // max(1, lengths[start])))
        bounds.append(min(start + min(room, most or room), len(lengths)))
    return bounds


# What a micro-batch's loss averages over, by loss key. The key "" stands for every output.
Weights = dict[str, float]
BUCKET_STEPS = 50
DUMMY = -1  # The place of a micro-batch that is run only so that its rank joins the collectives.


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


def distribute(micro_batches: list[MicroBatch], rank: int, dp_size: int) -> list[MicroBatch]:
    """This rank's share. With lengths, the largest micro-batch goes to the rank that has least work and still room."""
    if dp_size == 1 or not micro_batches[0].padded:
        return micro_batches[rank::dp_size]
    room, mine = math.ceil(len(micro_batches) / dp_size), []
    loads = [(0, other, 0) for other in range(dp_size)]
    for micro in sorted(micro_batches, key=lambda micro: -micro.padded):
        load, taker, taken = heapq.heappop(loads)
        if taker == rank:
            mine.append(micro)
        if taken + 1 < room:
            heapq.heappush(loads, (load + micro.padded, taker, taken + 1))
    return mine


@dataclass(frozen=True)
class BatchSizes:
    """What turns a step's examples into this rank's micro-batches."""

    global_batch: int
    batch_size: int
    seed: int
    drop_last: bool
    rank: int
    dp_size: int
    in_turn: bool = False  # Deal by place alone, so that the ranks run the list from its start to its end.
    budget: Budget | None = None  # It stands in for `batch_size` wherever lengths are known.

    @property
    def accumulation(self) -> int:
        return math.ceil(self.global_batch / self.batch_size / self.dp_size)

    def share(self, parts: list[MicroBatch], rank: int) -> list[MicroBatch]:
        return parts[rank :: self.dp_size] if self.in_turn else distribute(parts, rank, self.dp_size)

    def step(
        self, number: int, epoch: float, starts: bool, ends: bool, items: list[Any], lengths: list[int] | None
    ) -> Step:
        parts = cut(items, lengths, self.batch_size, self.budget)
        mine = self.share(parts, self.rank)
        if len(mine) * self.dp_size < len(parts):
            # This rank will need a filler. The model has to take the step's smallest micro-batch, so that size is safe.
            smallest = min(parts, key=_cost)
            if _cost(smallest) < _cost(mine[-1] if mine else parts[0]):
                mine.append(MicroBatch(DUMMY, smallest.items))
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
        self, size: int, lengths: np.ndarray | None, sizes: BatchSizes, grouped: bool = False, period: int | None = None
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


def eval_batches(size: int, lengths: Any, batch_size: int, budget: Budget | None) -> Iterator[list[int]]:
    """The first `size` examples, each in exactly one batch, and from long to short where that is known."""
    order = np.arange(size) if lengths is None else np.argsort(-np.asarray(lengths[:size], float), kind="stable")
    if budget and lengths is not None:
        bounds = filled_bounds(np.asarray(lengths)[order].tolist(), *budget)
    else:
        bounds = [*range(0, size, batch_size), size]
    return (order[start:end].tolist() for start, end in pairwise(bounds))


def eval_steps(batches: Iterator[Sequence[Any]], rank: int, dp_size: int) -> Iterator[Step]:
    """One pass in rounds of one batch per rank."""
    for first in count(0, dp_size):
        if not (one_each := list(islice(batches, dp_size))):
            return
        yield eval_round(one_each, first, rank)


def eval_round(batches: Sequence[Sequence[Any]], first: int, rank: int) -> Step:
    """A rank without a batch repeats one example as a filler, because ZeRO-3 needs every rank in every forward."""
    mine = MicroBatch(first + rank, batches[rank]) if rank < len(batches) else MicroBatch(DUMMY, batches[0][:1])
    return Step(0, 0.0, False, False, sum(map(len, batches)), [mine])


class SkippedSteps:
    def __init__(self, steps: Sequence[str]) -> None:
        self.stretches = stretches_in(steps)
        self.spared = 0  # One that `explain` wants to see all the same.

    def __contains__(self, number: int) -> bool:
        return any(number in each for each in self.stretches)

    def first_not_in(self, other: "SkippedSteps", after: int = 0) -> int | None:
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
