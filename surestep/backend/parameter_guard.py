"""Undoes what a forward pass does to parameters and to other large tensors, for passes that must leave no trace.

Some models write to them in `forward`: an embedding with `max_norm` does, and so do a momentum encoder and a memory
bank. Copying them all beforehand would double the model's memory. So the operations are watched, and a tensor is copied
only just before one of them writes to it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class ParameterGuard(TorchDispatchMode):
    """Restores the tensors that operations write to, and notices collectives on the way."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.has_seen_collective = False
        self._unwritten: dict[int, list[torch.Tensor]] = {}  # The tensors' data, by the address of its storage.
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    @contextmanager
    def protecting(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """Watch the block, and afterwards give each of `tensors` the values that it had before."""
        # A subclass, such as a quantized weight, may repack itself in its first pass. That must not be undone.
        originals = [(tensor, tensor.data) for tensor in tensors if _is_plain(tensor)]
        for _, data in originals:
            self._unwritten.setdefault(data.untyped_storage().data_ptr(), []).append(data)
        try:
            with self:
                yield
        finally:
            for data, values in self._copies:
                data.copy_(values)
            for tensor, data in originals:  # The model may also have assigned to `tensor.data`.
                if tensor.data_ptr() != data.data_ptr():
                    tensor.data = data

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
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    )
