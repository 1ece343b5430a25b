"""Undoes what a forward pass does to the parameters, for passes that must leave no trace.

Some models write to their parameters in `forward`: an embedding with `max_norm` does, and so does a momentum encoder.
Copying every parameter beforehand would double the model's memory. So the operations are watched, and a parameter is
copied only just before one of them writes to it.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .base import Backend


class ParameterGuard(TorchDispatchMode):
    """Restores the parameters of a back end's model and companions, and notices collectives on the way.

    A sharded model is not watched. Its forward pass sees gathered copies of the parameters, and has collectives anyway.
    """

    supports_higher_order_operators = True

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self.has_seen_collective = False
        self._is_sharded = backend.shards_model
        modules = [backend.model_with_loss, *backend.trainable.model.companions.values()]
        self._parameters = [parameter for module in modules for parameter in module.parameters()]
        self._unwritten: dict[int, list[torch.Tensor]] = {}  # The parameters' data, by the address of its storage.
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        """Watch the block, and afterwards give each parameter the values that it had before."""
        if self._is_sharded:
            yield
            return
        # A subclass, such as a quantized weight, may repack itself in its first pass. That must not be undone.
        originals = [(parameter, parameter.data) for parameter in self._parameters if _is_plain(parameter)]
        for _, data in originals:
            self._unwritten.setdefault(data.untyped_storage().data_ptr(), []).append(data)
        try:
            with self:
                yield
        finally:
            for data, values in self._copies:
                data.copy_(values)
            for parameter, data in originals:  # The model may also have assigned to `parameter.data`.
                if parameter.data_ptr() != data.data_ptr():
                    parameter.data = data

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        self.has_seen_collective |= "c10d" in func.namespace
        schema = getattr(func, "_schema", None)
        if schema is not None and schema.is_mutable:
            for index, argument in enumerate(schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    self._copy_before_write(args[index] if index < len(args) else kwargs.get(argument.name))
        return func(*args, **kwargs)

    def _copy_before_write(self, target: object) -> None:
        for tensor in target if isinstance(target, list | tuple) else [target]:
            if isinstance(tensor, torch.Tensor) and _is_plain(tensor):
                for data in self._unwritten.pop(tensor.untyped_storage().data_ptr(), ()):
                    self._copies.append((data, data.to("cpu", copy=True)))


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
