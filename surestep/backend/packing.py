"""Buckets: parameters of one type whose gradients travel together. Row r of a packed one is what rank r adds up."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch.nn import Parameter

from ..storage.shards import Span
from . import private
from .ranks import Ranks

BUCKET = 1 << 23  # Values in a bucket, unless one parameter has more.
NOTHING = -0.0  # Adding it changes no bit of any number. Adding 0.0 would change that of -0.0.
ALIGNED = 128  # A kernel's sum may depend on the address at which a tensor starts.


def room_of(shape: torch.Size, world: int) -> int:
    """The values that a rank has room for. They are whole rows, as FSDP cuts them."""
    return math.ceil(shape[0] / world) * math.prod(shape[1:])


def span_of(shape: torch.Size, ranks: Ranks) -> Span:
    room = room_of(shape, ranks.world)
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
        return torch.empty(self.ranks.world, self.width, dtype=self.dtype, device=self.ranks.device)

    def _all_rows(self, mine: torch.Tensor) -> torch.Tensor:
        rows = self._rows()
        rows[self.ranks.rank].copy_(mine)
        if self.ranks.world > 1:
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
        self.width = math.ceil(self._starts[-1] / ranks.world)
        if ranks.world > 1:
            self._kept = self._rows().zero_()
            self._places = self.parts(self._kept.view(-1))

    def parts(self, row: torch.Tensor) -> Sequence[torch.Tensor]:
        places = zip(self._starts, self.shapes, strict=False)
        return [row[start : start + shape.numel()].view(shape) for start, shape in places]

    def packed(self, wholes: Sequence[torch.Tensor | None]) -> torch.Tensor:
        pairs = list(zip(self._places, wholes, strict=True))
        for place in (place for place, whole in pairs if whole is None):
            place.fill_(NOTHING)
        private.copy([(place, whole) for place, whole in pairs if whole is not None])
        return self._kept

    def wholes(self, mine: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.parts(self._all_rows(mine).view(-1))


class ShardBucket(Bucket):
    """For FSDP's parameters. A rank's row holds its shard of each."""

    def __init__(self, parameters: Sequence[Parameter], ranks: Ranks) -> None:
        super().__init__(parameters, ranks)
        self.rooms = [room_of(shape, ranks.world) for shape in self.shapes]
        self.width = sum(self.rooms)

    def parts(self, row: torch.Tensor) -> Sequence[torch.Tensor]:
        return [part.view(shape) for part, shape in zip(row.split(self.rooms), self.shapes, strict=True)]

    def packed(self, wholes: Sequence[torch.Tensor | None]) -> torch.Tensor:
        world, rows = self.ranks.world, self._rows()
        for place, room, whole in zip(rows.split(self.rooms, 1), self.rooms, wholes, strict=True):
            if whole is None:
                place.fill_(NOTHING)
            elif missing := room * world - whole.numel():
                place.copy_(torch.nn.functional.pad(whole.reshape(-1), (0, missing)).view(world, room))
            else:
                place.copy_(whole.reshape(world, room))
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
    rows = math.ceil(len(whole) / ranks.world)
    return whole[ranks.rank * rows : (ranks.rank + 1) * rows]
