"""Makes what users' hooks do to FSDP's DTensors mean what it does for whole tensors, or refuses it.

Left to itself, a DTensor drops `.data = ...` and writes to its rows, draws the same random numbers for each shard, and
gives one rank's share as its norm.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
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

    def _whole(self, tensor: Any, keeps_graph: bool = False) -> torch.Tensor:
        if _by_rows(tensor) and not (keeps_graph and tensor.requires_grad and torch.is_grad_enabled()):
            return whole_of(tensor, local_part(tensor), self.ranks).to(local_part(tensor))
        return tensor.full_tensor() if is_fsdp_shard(tensor) else tensor

    def _write(self, tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        rows = local_part(values) if _by_rows(values) else rows_of(self._whole(values).detach(), self.ranks)
        local_part(tensor).copy_(rows)
        return tensor

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None
    ) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        first: Any = arguments[0] if arguments else next(iter(keywords.values()), None)
        if name == "_foreach_norm" and any(map(is_fsdp_shard, first)):  # clip_grad_norm_ calls it.

            def norm_of(tensor: torch.Tensor) -> torch.Tensor:
                return function([tensor], *arguments[1:], **keywords)[0]

            return [self._reduced(norm_of, [each], {}) for each in first]
        if not is_fsdp_shard(first):
            return function(*arguments, **keywords)
        changes = name in IN_PLACE or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
        if changes and _memory(first) in self._copies:
            raise SurestepError(
                f"{name} was called on a part of a tensor that FSDP has sharded. That part is a copy, so the change "
                "would be lost. Assign to it instead, as in weight.grad[:3] = 0."
            )
        if not _by_rows(first):
            return self._reduced(function, arguments, keywords)
        if name == "__set__" and function.__self__ is torch.Tensor.data:
            self._write(first, arguments[1])
            return None
        if name in DRAWS or name == "__setitem__" or getattr(function, "__module__", "") == "torch.nn.init":
            whole = self._whole(first)
            given = map_tensors(lambda each: whole if each is first else self._whole(each), (arguments, keywords))
            made = function(*given[0], **given[1])
            return (
                self._write(first, whole) if changes else self._write(torch.empty_like(first, dtype=made.dtype), made)
            )
        result = self._reduced(function, arguments, keywords)
        for each in result if isinstance(result, tuple) else [result]:
            if is_fsdp_shard(each) and not _by_rows(each) and each._base is not None and each.numel():
                self._copies[_memory(each)] = each
        return result

    def _reduced(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        """The call's result. That of a sum or norm is the same on every rank, and not a share."""
        result = function(*arguments, **keywords)
        if not (is_fsdp_shard(result) and result.placements[0].is_partial()):
            return result
        if not self.is_bitwise:
            return result.redistribute(placements=[Replicate()])
        # Only whole tensors give the bits of one process.
        given = map_tensors(partial(self._whole, keeps_graph=True), (arguments, keywords))
        return DTensor.from_local(function(*given[0], **given[1]), result.device_mesh, [Replicate()])
