"""Adds up a step's micro-batch gradients, of which each rank keeps the sum of its own rows.

After each round of micro-batches, the ranks hand each other those rows. `in_order`, they arrive one micro-batch apart
and are added by place, in float64. Every value is then the same chain of additions on any number of ranks, whatever its
size, so nothing has to be scaled or rounded to a grid.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Parameter

from ..storage.shards import Span
from .ranks import Ranks

BUCKET = 1 << 23  # Values that travel together, unless one parameter has more.


def room_of(shape: torch.Size, world: int) -> int:
    """The values that a rank has room for. They are whole rows, as FSDP cuts them."""
    rows = shape[0] if shape else 1
    return math.ceil(rows / world) * math.prod(shape[1:])


def span_of(shape: torch.Size, ranks: Ranks) -> Span:
    room = room_of(shape, ranks.world)
    start = min(ranks.rank * room, shape.numel())
    return Span(0, start, min(room, shape.numel() - start))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Bucket:
    """Parameters of one type, side by side. Row r of a packed bucket is the part that rank r keeps."""

    def __init__(self, parameters: Sequence[Parameter], ranks: Ranks) -> None:
        self.parameters = parameters
        self.ranks = ranks
        self.dtype = _wide(parameters[0].dtype)
        self.shapes = [each.shape for each in parameters]
        self.rooms = [room_of(shape, ranks.world) for shape in self.shapes]
        self.width = sum(self.rooms)

    def packed(self, wholes: Sequence[torch.Tensor | None]) -> torch.Tensor:
        world = self.ranks.world
        rows = torch.empty(world, self.width, dtype=self.dtype, device=self.ranks.device)
        for place, room, whole in zip(rows.split(self.rooms, 1), self.rooms, wholes, strict=True):
            if whole is None:
                place.zero_()
            elif missing := room * world - whole.numel():
                place.copy_(torch.nn.functional.pad(whole.reshape(-1), (0, missing)).view(world, room))
            else:
                place.copy_(whole.reshape(world, room))
        return rows

    def wholes(self, mine: torch.Tensor) -> list[torch.Tensor]:
        """From each rank's row. Every one is in memory of its own: a kernel's sum may depend on where it starts."""
        rows = mine[None]
        if self.ranks.world > 1:
            rows = torch.empty(self.ranks.world, self.width, dtype=self.dtype, device=self.ranks.device)
            dist.all_gather(list(rows), mine.to(rows))
        parts = [
            part.to(self.ranks.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
            for part in rows.split(self.rooms, 1)
        ]
        return [part.view(-1)[: shape.numel()].view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def row_of(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """This rank's row, from its part of each parameter."""
        row = torch.zeros(self.width, dtype=self.dtype, device=self.ranks.device)
        for place, part in zip(row.split(self.rooms), parts, strict=True):
            place[: part.numel()].copy_(part.reshape(-1))
        return row


def buckets_of(parameters: Iterable[Parameter], ranks: Ranks, most: float = BUCKET) -> list[Bucket]:
    lists: list[list[Parameter]] = []
    open_ones: dict[torch.dtype, tuple[list[Parameter], int]] = {}
    for parameter in parameters:
        members, size = open_ones.get(_wide(parameter.dtype), ([], 0))
        if not members or size + parameter.numel() > most:
            members, size = [], 0
            lists.append(members)
        members.append(parameter)
        open_ones[_wide(parameter.dtype)] = members, size + parameter.numel()
    return [Bucket(members, ranks) for members in lists]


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
        at_least = torch.float64 if in_order else torch.float32
        self.sums = {
            bucket: torch.empty(bucket.width, dtype=torch.promote_types(bucket.dtype, at_least), device=home)
            for bucket in buckets
        }
        self._parts = {bucket: total.split(bucket.rooms) for bucket, total in self.sums.items()}
        self.used: set[Parameter] = set()  # Those that a real micro-batch of this rank has reached.
        self.unsent: dict[Bucket, None] = {}  # In this round.
        self._is_filler = False
        self._in_flight: tuple[Bucket, Any, torch.Tensor, torch.Tensor] | None = None

    def begin_step(self) -> None:
        self.used, self._in_flight = set(), None
        for total in self.sums.values():
            total.zero_()

    def begin_round(self, is_filler: bool) -> None:
        self.unsent, self._is_filler = dict.fromkeys(self.sums), is_filler

    def take(self, parameter: Parameter) -> torch.Tensor | None:
        leaf = self.leaf_of(parameter)
        gradient, leaf.grad = leaf.grad, None
        if gradient is None or self._is_filler:
            return None
        self.used.add(parameter)
        return gradient.detach().to_dense() if gradient.is_sparse or gradient.requires_grad else gradient

    def send(self, bucket: Bucket) -> None:
        """Take the bucket's gradients from autograd. They travel while the backward pass goes on."""
        del self.unsent[bucket]
        gradients = [self.take(each) for each in bucket.parameters]
        if self.ranks.world == 1:
            for part, gradient in zip(self._parts[bucket], gradients, strict=True):
                if gradient is not None:
                    part.add_(gradient.reshape(-1).to(part.device))
            return
        sent = bucket.packed(gradients)
        received = torch.empty_like(sent if self.in_order else sent[:1])
        if self.in_order:
            work = dist.all_to_all_single(received, sent, async_op=True)
        else:
            reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            work = reduce_scatter(received.view(-1), sent.view(-1), async_op=True)
        self._land()
        self._in_flight = bucket, work, sent, received

    def _land(self) -> None:
        if self._in_flight:
            (bucket, work, _, received), self._in_flight = self._in_flight, None
            work.wait()
            total = self.sums[bucket]
            for row in received.to(total.device):  # By rank, which within a round is by place.
                total.add_(row)

    def end_round(self) -> None:
        for bucket in list(self.unsent):
            self.send(bucket)

    def totals(self) -> Iterator[tuple[Bucket, torch.Tensor]]:
        """This rank's row of each bucket."""
        self._land()
        return iter(self.sums.items())
