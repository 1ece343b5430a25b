"""Lets the user's code read and edit whole weights in the same way on every back end, for `trainer.full_weights()`.

Where a parameter is sharded, or DeepSpeed has cast it to 16 bits, the back end provides a *stand-in*: a plain tensor
with the full values, in the model's own dtype. A torch function mode passes the stand-in to every operation in the
parameter's place, so references that the user's code took earlier work too. At the end, the back end takes the values
back into its shards and master weights.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ..data.containers import map_tensors
from ..errors import SurestepError
from .base import Backend

# These attributes and methods are about a parameter's gradient, and not about its values.
_AUTOGRAD_NAMES = {"grad", "requires_grad", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"}


class FullWeights:
    """Opens the block in which weights are whole."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._open: set[torch.Tensor] = set()  # The parameters of the block, while it is open.

    @contextmanager
    def of(self, parts: Sequence[nn.Module | torch.Tensor]) -> Iterator[None]:
        """Make the parameters of `parts` whole inside the block, or all of them if there are no parts. Collective."""
        backend = self._backend
        if self._open:
            raise SurestepError("trainer.full_weights() cannot be nested. Give all the modules to one call.")
        parameters = self._select(parts)
        self._open.update(parameters)
        try:
            with (
                torch.no_grad(),
                register_module_forward_pre_hook(self._refuse_call),
                backend.standing_in_for(parameters) as stand_ins,
                _Substitution(stand_ins),
            ):
                yield
        finally:
            self._open.clear()

    def refuse_if_open(self, action: str) -> None:
        """Raise inside a block, where `action` would not see the edits that have been made so far."""
        if self._open:
            raise SurestepError(
                f"{action} inside trainer.full_weights(), whose edits reach the model only when the block ends. Do "
                "that after the with block."
            )

    def _select(self, parts: Sequence[nn.Module | torch.Tensor]) -> list[torch.Tensor]:
        """Return the run's parameters among `parts`, in the same order on every rank."""
        wanted: set[torch.Tensor] = set()
        for part in parts:
            if not isinstance(part, nn.Module | nn.Parameter):
                raise SurestepError(f"full_weights was given a {type(part).__name__}. Give it modules or parameters.")
            wanted.update(part.parameters() if isinstance(part, nn.Module) else [part])
        return [
            parameter
            for parameter in self._backend.trainable.names
            if not parts or parameter in wanted or self._backend.autograd_leaf(parameter) in wanted
        ]

    def _refuse_call(self, module: nn.Module, _: object) -> None:
        if not self._open.isdisjoint(module.parameters()):
            self.refuse_if_open(f"The model's {type(module).__name__} was called")


class _Substitution(TorchFunctionMode):
    """Replaces parameters by their stand-ins in the arguments of every call."""

    def __init__(self, stand_ins: Mapping[torch.Tensor, torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if self._stand_ins and name not in _AUTOGRAD_NAMES:
            args, kwargs = map_tensors(lambda tensor: self._stand_ins.get(tensor, tensor), (args, kwargs))
        return func(*args, **kwargs)
