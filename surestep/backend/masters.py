"""fp32 copies of 16-bit weights, which the optimizer steps. In 16 bits, most small updates would round to nothing.

The model keeps its own weights, so that it computes as it was built to. Under FSDP every trained parameter has a
stand-in of this kind: its shard as a plain tensor, which is a copy only where the type differs.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..optim.build import Updater
from ..optim.given import replace_parameters
from ..storage.tensors import DTYPES, is_fsdp_shard, local_part

HALVES = {dtype: name for name, dtype in DTYPES.items()}


def _replace(updaters: Sequence[Updater], others: Mapping[Any, Any]) -> None:
    for updater in updaters:
        replace_parameters(updater.optimizer, others)


class Masters(dict[Any, torch.Tensor]):
    """By the model's parameter."""

    def add(self, parameters: Iterable[torch.Tensor], widens: bool = True) -> None:
        for each in parameters:
            is_copy = widens and each.dtype in HALVES
            if (is_copy or is_fsdp_shard(each)) and each not in self:
                self[each] = torch.nn.Parameter(local_part(each).float() if is_copy else local_part(each))

    def keep_only(self, parameters: Collection[torch.Tensor]) -> None:
        """When a run goes back to before the others have trained."""
        for each in [each for each in self if each not in parameters]:
            del self[each]

    def copies(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each 16-bit weight that this rank holds, with its master."""
        return [(local_part(weight), master) for weight, master in self.items() if weight.dtype != master.dtype]

    @torch.no_grad()
    def take_edits(self) -> None:
        """Where the user's code has changed a weight, by clamping or pruning it, the master follows."""
        for weight, master in self.copies():
            master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))

    @contextmanager
    def changing(self) -> Iterator[None]:
        self.take_edits()
        try:
            yield
        finally:
            for weight, master in self.copies():
                weight.copy_(master.detach())

    @contextmanager
    def in_optimizers(self, updaters: Sequence[Updater]) -> Iterator[None]:
        """Outside of this, an optimizer holds the model's parameters, as the user's code expects."""
        if not self:
            yield
            return
        _replace(updaters, self)
        try:
            with self.changing():
                yield
        finally:
            _replace(updaters, {master: weight for weight, master in self.items()})

    def with_gradients(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """What stands in for each parameter, with its gradient."""
        for each in parameters:
            if each in self and each.grad is not None:
                self[each].grad, each.grad = local_part(each.grad).to(self[each].dtype), None
        return [self.get(each, each) for each in parameters]
