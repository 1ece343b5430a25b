"""`WeightTracker`, which notices the operations that write to parameters, also through `.data` or a view.

ZeRO keeps it on around the user's hooks, since it must learn of their edits: see zero_edits.py. Every back end uses it
for one extra forward pass at the start, to find the weights that the model or the loss changes by itself. It is never
on in a real forward pass, which it would slow down and keep from being compiled.
"""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..data.containers import map_tensors
from .parameter_guard import find_written_tensors, is_plain

_Span = tuple[int, int, torch.Tensor]  # A parameter's first address, the address after its last, and the parameter.


class WeightTracker(TorchDispatchMode):
    """Recognizes the parameters by their memory. Set `are_partitioned` if they are ZeRO-3's.

    Attributes:
        written: The parameters that an operation has written to.
        used_while_empty: The parameters that an operation has used while ZeRO-3 had not gathered them.
    """

    supports_higher_order_operators = True

    def __init__(self, parameters: Collection[torch.Tensor], are_partitioned: bool = False) -> None:
        super().__init__()
        self.written: set[torch.Tensor] = set()
        self.used_while_empty: set[torch.Tensor] = set()
        self._parameters = [parameter for parameter in parameters if is_plain(parameter)]
        self._are_partitioned = are_partitioned
        self._spans = self._list_spans()
        self._spans_are_stale = False
        self._addresses: list[int] = []  # Where each parameter's values were when this mode was entered.

    def __enter__(self) -> Self:
        self._addresses = [parameter.data_ptr() for parameter in self._parameters]
        self._spans_are_stale = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        pairs = zip(self._parameters, self._addresses, strict=True)
        self.note_moved([parameter for parameter, address in pairs if parameter.data_ptr() != address])

    def note_moved(self, parameters: Sequence[torch.Tensor]) -> None:
        """Record parameters that have new memory. An assignment to `.data` is no operation, and shows only so."""
        self.written.update(parameter for parameter in parameters if not hasattr(parameter, "ds_tensor"))

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not func.__name__.startswith(("detach", "alias", "new_", "record_stream")):  # These touch no values.
            self._note_writes(find_written_tensors(func, args, kwargs))
            if self._are_partitioned:
                map_tensors(self._note_if_empty, (args, kwargs))
            self.before_operation()
        # ZeRO-3 gives a parameter new memory each time that it gathers it, which takes other operations than these.
        if not (torch.Tag.pointwise in getattr(func, "tags", ()) or func.__name__.startswith(("detach", "copy_"))):
            self._spans_are_stale = True
        return func(*args, **kwargs)

    def before_operation(self) -> None:
        """Let a subclass refuse an operation, which has been recorded but has not run yet."""

    def _list_spans(self) -> list[_Span]:
        spans = [
            (parameter.data_ptr(), parameter.data_ptr() + parameter.nbytes, parameter)
            for parameter in self._parameters
            if is_gathered(parameter)
        ]
        return sorted(spans, key=lambda span: span[:2])

    def _note_writes(self, tensors: Sequence[torch.Tensor]) -> None:
        if tensors and self._are_partitioned and self._spans_are_stale:
            self._spans, self._spans_are_stale = self._list_spans(), False
        for tensor in tensors:
            address = tensor.data_ptr()
            index = bisect_right(self._spans, address, key=lambda span: span[0]) - 1
            if index >= 0 and address < self._spans[index][1]:
                self.written.add(self._spans[index][2])

    def _note_if_empty(self, tensor: torch.Tensor) -> None:
        if is_plain(tensor) and tensor.shape == (0,):
            storage = tensor.untyped_storage()
            for parameter in self._parameters:
                if not is_gathered(parameter) and parameter.untyped_storage() is storage:
                    self.used_while_empty.add(parameter)


def is_gathered(parameter: torch.Tensor) -> bool:
    """Return whether `parameter` has its values. Under ZeRO-3 it mostly has them only inside its module's `forward`."""
    status = getattr(parameter, "ds_status", None)
    return status is None or status.name == "AVAILABLE" or getattr(parameter, "ds_numel", None) == 0
