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
        originals = [(tensor, tensor.data) for tensor in tensors if is_plain(tensor)]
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
        for tensor in find_written_tensors(func, args, kwargs):
            for data in self._unwritten.pop(tensor.untyped_storage().data_ptr(), ()):
                self._copies.append((data, data.to("cpu", copy=True)))
        return func(*args, **kwargs)


def find_written_tensors(func: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[torch.Tensor]:
    """Return the plain tensors that an operator's schema says it writes to. The arguments are a dispatch mode's."""
    schema = getattr(func, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    targets: list[object] = []
    for index, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            target = args[index] if index < len(args) else kwargs.get(argument.name)
            targets += target if isinstance(target, list | tuple) else [target]
    return [target for target in targets if isinstance(target, torch.Tensor) and is_plain(target)]


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is dense, and of no subclass such as a DTensor or a quantized weight."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    )
