"""Makes what users' hooks do to FSDP's DTensors mean what it does for whole tensors, or refuses it.

Left to itself, a DTensor drops `.data = ...` and writes to its rows, draws the same random numbers for each shard, and
gives one rank's share as its norm.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode

from ..data.devices import map_tensors
from ..errors import SurestepError
from ..storage.tensors import is_fsdp_shard, local_part
from .packing import rows_of, whole_of
from .ranks import Ranks

DRAWS = {"uniform_", "normal_", "bernoulli_", "exponential_", "random_", "cauchy_", "log_normal_", "geometric_"}
DRAWS |= {"rand_like", "randn_like", "randint_like", "bernoulli", "normal", "dropout", "poisson"}
IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow")} | {"__setitem__"}


def _memory(tensor: torch.Tensor) -> int:
    return local_part(tensor).untyped_storage().data_ptr()


def _by_rows(tensor: Any) -> bool:
    return is_fsdp_shard(tensor) and tensor.placements[0].is_shard(0)


def _is_a_share(value: Any) -> bool:
    return is_fsdp_shard(value) and value.placements[0].is_partial()


class Guard(TorchFunctionMode):
    def __init__(self, ranks: Ranks, is_bitwise: bool) -> None:
        super().__init__()
        self.ranks = ranks
        self.is_bitwise = is_bitwise
        self.is_on = False
        self._copies: dict[int, torch.Tensor] = {}  # What looks like a view of a sharded tensor, and is none.

    def switch(self, on: bool) -> None:
        """It is off while the model runs: any such mode costs time, and keeps attention from its fast path."""
        if on and not self.is_on:
            self.__enter__()
        elif self.is_on and not on:
            self.__exit__(None, None, None)
        self.is_on, self._copies = on, {}

    @contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        before = self.is_on
        self.switch(on)
        try:
            yield
        finally:
            self.switch(before)

    def _whole(self, tensor: Any) -> torch.Tensor:
        if _by_rows(tensor):
            return whole_of(tensor, local_part(tensor), self.ranks).to(local_part(tensor))
        return tensor.full_tensor() if is_fsdp_shard(tensor) else tensor

    def _write(self, tensor: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        local_part(tensor).copy_(rows_of(whole, self.ranks))
        return tensor

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None
    ) -> Any:
        keywords = keywords or {}
        first = arguments[0] if arguments else next(iter(keywords.values()), None)
        if not is_fsdp_shard(first[0] if isinstance(first, list | tuple) and first else first):
            return function(*arguments, **keywords)
        name = getattr(function, "__name__", "")
        if isinstance(first, list | tuple):
            result = function(*arguments, **keywords)
            if name == "_foreach_norm":
                return [
                    self._settled(function, [[each], *arguments[1:]], keywords, [share])[0]
                    for each, share in zip(first, result, strict=True)
                ]
            return result
        assert first is not None
        changes = name in IN_PLACE or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
        if changes and _memory(first) in self._copies:
            raise SurestepError(
                f"{name} was called on a part of a tensor that FSDP has sharded. That part is a copy, so the change "
                "would be lost. Assign to it instead, as in weight.grad[:3] = 0."
            )
        if name == "__set__" and function.__self__ is torch.Tensor.data:
            with torch.no_grad():
                first.copy_(arguments[1]) if is_fsdp_shard(arguments[1]) else self._write(first, arguments[1])
            return None
        if _by_rows(first) and (
            name in DRAWS or name == "__setitem__" or getattr(function, "__module__", "") == "torch.nn.init"
        ):
            whole = self._whole(first)
            given = map_tensors(
                lambda each: whole if each is first else self._whole(each), (tuple(arguments), keywords)
            )
            result = function(*given[0], **given[1])
            return (
                self._write(first, whole)
                if changes
                else self._write(torch.empty_like(first, dtype=result.dtype), result)
            )
        result = function(*arguments, **keywords)
        for each in result if isinstance(result, tuple) else [result]:
            if is_fsdp_shard(each) and _by_rows(first) and not _by_rows(each) and each._base is not None:
                self._copies[_memory(each)] = each
        return self._settled(function, arguments, keywords, result) if _is_a_share(result) else result

    def _settled(self, function: Callable[..., Any], arguments: Any, keywords: Any, share: Any) -> Any:
        """The result of a reduction, the same on every rank. Only that of whole tensors has one process's bits."""
        one = share[0] if isinstance(share, list) else share
        if not _is_a_share(one):
            return share
        if self.is_bitwise and not one.requires_grad:
            given = map_tensors(self._whole, (tuple(arguments), keywords))
            values = function(*given[0], **given[1])
            one = DTensor.from_local(values[0] if isinstance(share, list) else values, one.device_mesh, [Replicate()])
        else:
            one = one.redistribute(placements=[Replicate()])
        return [one] if isinstance(share, list) else one
