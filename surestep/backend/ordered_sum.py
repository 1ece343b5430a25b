"""The reduction under `bitwise` and FSDP: it takes each round's gradients from autograd, and sums them.

Adds up a step's micro-batch gradients, of which each rank keeps the sum of its own part.

After each round of micro-batches, the ranks hand each other those parts. `in_order`, each micro-batch's part arrives by
itself, and they are added by place, in float64. Every value is then the same chain of additions on any number of ranks,
whatever its size, so nothing has to be scaled or rounded to a grid.

Buckets: parameters of one type whose gradients travel together. Row r of a packed one is what rank r adds up.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import Parameter

from ..optim.build import Updater
from ..storage.shards import Span
from .optimizer_step import foreach_copy
from .ranks import Ranks
from .trainable import TrainableParameters

BUCKET = 1 << 23  # Values in a bucket, unless one parameter has more.
NOTHING = -0.0  # Adding it changes no bit of any number. Adding 0.0 would change that of -0.0.
ALIGNED = 128  # A kernel's sum may depend on the address at which a tensor starts.


def room_of(shape: torch.Size, dp_size: int) -> int:
    """The values that a rank has room for. They are whole rows, as FSDP cuts them."""
    return math.ceil(shape[0] / dp_size) * math.prod(shape[1:])


def span_of(shape: torch.Size, ranks: Ranks) -> Span:
    room = room_of(shape, ranks.dp_size)
    start = min(ranks.rank * room, shape.numel())
    return Span(0, start, min(room, shape.numel() - start))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def grouped(parameters: Iterable[Parameter], most: float | None = None) -> list[list[Parameter]]:
    """The members of each bucket, in the order given."""
    lists: list[list[Parameter]] = []
    open_ones: dict[torch.dtype, tuple[list[Parameter], int]] = {}
    for parameter in parameters:
        members, size = open_ones.get(_wide(parameter.dtype), ([], 0))
        if not members or size + parameter.numel() > (most or BUCKET):
            members, size = [], 0
            lists.append(members)
        members.append(parameter)
        open_ones[_wide(parameter.dtype)] = members, size + parameter.numel()
    return lists


class Bucket(ABC):
    width: int  # Of a row.

    def __init__(self, parameters: Sequence[Parameter], ranks: Ranks) -> None:
        self.parameters = parameters
        self.ranks = ranks
        self.dtype = _wide(parameters[0].dtype)
        self.shapes = [each.shape for each in parameters]

    def _rows(self) -> torch.Tensor:
        return torch.empty(self.ranks.dp_size, self.width, dtype=self.dtype, device=self.ranks.device)

    def _all_rows(self, mine: torch.Tensor) -> torch.Tensor:
        rows = self._rows()
        rows[self.ranks.rank].copy_(mine)
        if self.ranks.dp_size > 1:
            dist.all_gather(list(rows), rows[self.ranks.rank])
        return rows

    @abstractmethod
    def parts(self, row: torch.Tensor) -> Sequence[torch.Tensor]:
        """Each parameter's place in the whole bucket, which on one process is one row."""

    @abstractmethod
    def packed(self, wholes: Sequence[torch.Tensor | None]) -> torch.Tensor: ...

    @abstractmethod
    def wholes(self, mine: torch.Tensor) -> Sequence[torch.Tensor]:
        """From all ranks' rows."""


class FlatBucket(Bucket):
    """For parameters that every rank holds whole. They lie end to end, and the rows are cut anywhere."""

    def __init__(self, parameters: Sequence[Parameter], ranks: Ranks) -> None:
        super().__init__(parameters, ranks)
        self._starts = [0, *accumulate(math.ceil(shape.numel() / ALIGNED) * ALIGNED for shape in self.shapes)]
        self.width = math.ceil(self._starts[-1] / ranks.dp_size)
        if ranks.dp_size > 1:
            self._kept = self._rows().zero_()
            self._places = self.parts(self._kept.view(-1))

    def parts(self, row: torch.Tensor) -> Sequence[torch.Tensor]:
        places = zip(self._starts, self.shapes, strict=False)
        return [row[start : start + shape.numel()].view(shape) for start, shape in places]

    def packed(self, wholes: Sequence[torch.Tensor | None]) -> torch.Tensor:
        pairs = list(zip(self._places, wholes, strict=True))
        for place in (place for place, whole in pairs if whole is None):
            place.fill_(NOTHING)
        foreach_copy([(place, whole) for place, whole in pairs if whole is not None])
        return self._kept

    def wholes(self, mine: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.parts(self._all_rows(mine).view(-1))


class ShardBucket(Bucket):
    """For FSDP's parameters. A rank's row holds its shard of each."""

    def __init__(self, parameters: Sequence[Parameter], ranks: Ranks) -> None:
        super().__init__(parameters, ranks)
        self.rooms = [room_of(shape, ranks.dp_size) for shape in self.shapes]
        self.width = sum(self.rooms)

    def parts(self, row: torch.Tensor) -> Sequence[torch.Tensor]:
        return [part.view(shape) for part, shape in zip(row.split(self.rooms), self.shapes, strict=True)]

    def packed(self, wholes: Sequence[torch.Tensor | None]) -> torch.Tensor:
        dp_size, rows = self.ranks.dp_size, self._rows()
        for place, room, whole in zip(rows.split(self.rooms, 1), self.rooms, wholes, strict=True):
            if whole is None:
                place.fill_(NOTHING)
            elif missing := room * dp_size - whole.numel():
                place.copy_(torch.nn.functional.pad(whole.reshape(-1), (0, missing)).view(dp_size, room))
            else:
                place.copy_(whole.reshape(dp_size, room))
        return rows

    def row_of(self, shards: Sequence[torch.Tensor]) -> torch.Tensor:
        row = torch.zeros(self.width, dtype=self.dtype, device=self.ranks.device)
        for place, shard in zip(row.split(self.rooms), shards, strict=True):
            place[: shard.numel()].copy_(shard.reshape(-1))
        return row

    def wholes(self, mine: torch.Tensor) -> Sequence[torch.Tensor]:
        columns = self._all_rows(mine).split(self.rooms, 1)
        flats = (each.clone(memory_format=torch.contiguous_format).view(-1) for each in columns)
        return [flat[: shape.numel()].view(shape) for flat, shape in zip(flats, self.shapes, strict=True)]


def whole_of(like: torch.Tensor, mine: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """From all ranks' rows of something that is shaped and sharded as `like` is."""
    bucket = ShardBucket([like], ranks)  # type: ignore[list-item]
    bucket.dtype = mine.dtype if not mine.is_floating_point() and mine.itemsize >= 4 else bucket.dtype
    return bucket.wholes(bucket.row_of([mine]))[0].to(mine.dtype)


def rows_of(whole: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """This rank's."""
    rows = math.ceil(len(whole) / ranks.dp_size)
    return whole[ranks.rank * rows : (ranks.rank + 1) * rows]


def _add(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """On a CPU, torch would first make a wide copy of the second tensor, and take two or three times as long."""
    with np.errstate(all="ignore"):
        for total, values in pairs:
            if total.is_cpu and total.dtype == torch.float64 and values.dtype == torch.float32:
                np.add(in_place := total.numpy(), values.numpy(), out=in_place)
            else:
                total.add_(values)


class GradientSum:
    """Owns the sums of one optimizer. All ranks must send the same buckets in the same order."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        ranks: Ranks,
        leaf_of: Callable[[Parameter], torch.Tensor],
        in_order: bool,
        home: torch.device,
    ) -> None:
        """`home` is where the sums are kept."""
        self.ranks = ranks
        self.leaf_of = leaf_of
        self.in_order = in_order
        self._is_offloaded = home.type != ranks.device.type
        at_least = torch.float64 if in_order else torch.float32
        self.sums = {
            bucket: torch.empty(bucket.width, dtype=torch.promote_types(bucket.dtype, at_least), device=home)
            for bucket in buckets
        }
        self._parts = {bucket: bucket.parts(total) for bucket, total in self.sums.items() if ranks.dp_size == 1}
        self.used: set[Parameter] = set()  # Those that a real micro-batch of this rank has reached.
        self.unsent: dict[Bucket, None] = {}  # In this round.
        self._begun: set[Bucket] = set()  # Those whose sum is of this step, and not left from the last.
        self._is_filler = False
        self._in_flight: tuple[Bucket, Any, torch.Tensor, torch.Tensor] | None = None

    def begin_step(self) -> None:
        self._land()  # After a step that failed.
        self.used, self._begun = set(), set()

    def begin_round(self, is_dummy: bool) -> None:
        self.unsent, self._is_filler = dict.fromkeys(self.sums), is_dummy

    def take(self, parameter: Parameter) -> torch.Tensor | None:
        leaf = self.leaf_of(parameter)
        if (gradient := leaf.grad) is None:
            return None
        leaf.grad = None
        if self._is_filler:
            return None
        self.used.add(parameter)
        return gradient.detach().to_dense() if gradient.is_sparse or gradient.requires_grad else gradient

    def send(self, bucket: Bucket) -> None:
        """Take the bucket's gradients from autograd. They travel while the next ones are computed."""
        del self.unsent[bucket]
        gradients = [self.take(each) for each in bucket.parameters]
        if self.ranks.dp_size == 1:
            self._add_alone(bucket, gradients)
            return
        self._land()
        sent = bucket.packed(gradients)
        received = torch.empty_like(sent if self.in_order else sent[:1])
        if self.in_order:
            work = dist.all_to_all_single(received, sent, async_op=True)
        else:
            reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            work = reduce_scatter(received.view(-1), sent.view(-1), async_op=True)
        self._in_flight = bucket, work, sent, received

    def _add_alone(self, bucket: Bucket, gradients: Sequence[torch.Tensor | None]) -> None:
        pairs = [
            (part, gradient.cpu() if self._is_offloaded else gradient)
            for part, gradient in zip(self._parts[bucket], gradients, strict=True)
            if gradient is not None
        ]
        if bucket not in self._begun and len(pairs) < len(gradients):
            self.sums[bucket].fill_(NOTHING)
        (_add if bucket in self._begun else foreach_copy)(pairs)
        self._begun.add(bucket)

    def _land(self) -> None:
        if self._in_flight:
            (bucket, work, _, received), self._in_flight = self._in_flight, None
            work.wait()
            total = self.sums[bucket]
            for row in received.to(total.device):  # By rank, which within a round is by place.
                (_add if bucket in self._begun else foreach_copy)([(total, row)])
                self._begun.add(bucket)

    def end_round(self) -> None:
        for bucket in list(self.unsent):
            self.send(bucket)

    def totals(self) -> Iterator[tuple[Bucket, torch.Tensor]]:
        """This rank's row of each bucket."""
        self._land()
        return iter(self.sums.items())


class OrderedReducer:
    """Owns each optimizer's sums, and the pass that is being run. A parameter that no rank used gets no gradient."""

    def __init__(
        self, ranks: Ranks, trained: TrainableParameters, make_sum: Callable[[Sequence[Parameter]], GradientSum]
    ) -> None:
        self.ranks = ranks
        self.trained = trained
        self.make_sum = make_sum
        self._sums: dict[str, tuple[set[Parameter], GradientSum]] = {}
        self._updater: Updater | None = None  # Whose pass has begun.
        self.late: dict[Parameter, torch.Tensor] = {}  # What came after its bucket had left, or had no bucket.

    def follow_trained(self) -> None:
        """The next pass looks at what trains. A change within one leaves late gradients."""

    @property
    def is_between_passes(self) -> bool:
        return self._updater is None

    def forget_pass(self) -> None:
        self._updater = None

    def begin_round(self, updater: Updater, is_dummy: bool) -> None:
        if self._updater is updater:
            self._end_round(updater)
        else:
            training = [each for each in updater.parameters if each in self.trained.now]
            if updater.name not in self._sums or self._sums[updater.name][0] != set(training):
                self._sums.pop(updater.name, None)  # Or the old sums would stand beside the new.
                self._sums[updater.name] = set(training), self.make_sum(training)
            self._updater, self.late, self.sum = updater, {}, self._sums[updater.name][1]
            self._unheld = self.trained.names.keys() - self.trained.held()  # A forward pass may thaw one.
            self.sum.begin_step()
        self.sum.begin_round(is_dummy)

    def _end_round(self, updater: Updater) -> None:
        self.sum.end_round()
        for parameter in (*updater.parameters, *self._unheld):
            if (gradient := self.sum.take(parameter)) is not None:
                self.late[parameter] = self.late.get(parameter, 0) + gradient

    @contextmanager
    def sending_when_ready(self) -> Iterator[None]:
        """Around a backward pass: a bucket leaves once it is full and those before it have left."""
        waiting: Counter[Bucket] = Counter()

        def arrived(bucket: Bucket, _: torch.Tensor) -> None:
            waiting[bucket] -= 1
            while (first := next(iter(self.sum.unsent), None)) and waiting[first] <= 0:
                self.sum.send(first)

        with ExitStack() as hooks:
            for bucket in self.sum.unsent if self.ranks.dp_size > 1 and len(self.sum.unsent) > 1 else ():
                for parameter in (each for each in bucket.parameters if each.requires_grad):
                    waiting[bucket] += 1
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(arrived, bucket)))
            yield

    def finish(self, updater: Updater, note: float) -> tuple[set[Parameter], dict[Parameter, torch.Tensor], set[float]]:
        """The parameters that any rank has used, the late gradients over all ranks, and the ranks' notes."""
        self._end_round(updater)
        self._updater, parameters = None, updater.parameters
        if self.ranks.dp_size == 1:
            return self.sum.used, {each: self.late[each] for each in parameters if each in self.late}, {note}
        rows = self.ranks.exchange([note, *((each in self.sum.used) + (each in self.late) for each in parameters)])
        notes, *columns = zip(*rows, strict=True)
        marks = dict(zip(parameters, map(max, columns), strict=True))
        late = {}
        for each in (each for each in parameters if marks[each] > 1):
            zeros = torch.zeros(each.shape, dtype=each.dtype, device=self.ranks.device)
            late[each] = zeros.add_(self.late.get(each, 0))
            dist.all_reduce(late[each])
        return {each for each in parameters if marks[each]}, late, set(notes)
