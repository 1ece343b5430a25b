"""Gives the buffers their earlier values back when a step's update is skipped.

A forward pass may change buffers, such as BatchNorm's statistics, before it is known that its loss is NaN. So they are
copied before a step's first forward pass. On a GPU the host does not know whether the update was skipped, and
`torch.where` chooses between the old and the new values.

Nothing tells cheaply whether a buffer was written to: neither batch_norm's kernel nor a write through `.data` raises a
tensor's version counter. So the smallest buffers are copied in every step, as many as can be copied at no real cost. A
larger one, such as a causal mask, is taken for a constant. It is copied once, to the host, and is compared with that
copy in its first step. From then on only its version counter and its address are watched. Once it is seen to change,
it too is copied in every step.

The parameters that a forward pass is known to change count as buffers here, and so do the companions' buffers.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from torch import nn

from ..data.containers import NON_BLOCKING_DEVICES
from .base import Backend
from .optimizer_step import foreach_copy

# The smallest buffers are always copied, up to one byte for every 8 of the model's parameters, within these bounds.
MIN_COPIED_BYTES = 256 << 10
MAX_COPIED_BYTES = 16 << 20
# Constants beyond this total, such as the weights of some quantized models, get no copy on the host.
MAX_HOST_BYTES = 1 << 30

BufferTable = dict[str, torch.Tensor | None]  # A module's `_buffers`.


class _Buffer:
    """One buffer of one module, and the memory that it had when this object was made."""

    def __init__(self, table: BufferTable, name: str, tensor: torch.Tensor) -> None:
        self.table = table
        self.name = name
        self.tensor = tensor
        self.key = id(table), name
        self.memory = tensor.data  # A write through this does not invalidate an autograd graph that holds the buffer.
        self.host_copy: torch.Tensor | None = None  # Only a buffer that is taken for a constant has one.
        self.is_in_first_step = True
        self._address = tensor.data_ptr()
        self._shape = tensor.shape
        self._version = tensor._version

    def has_moved(self) -> bool:
        """Return whether the buffer was assigned to or resized, so that it no longer lies in `memory`."""
        tensor = self.tensor
        if self.name not in self.table or self.table[self.name] is not tensor:
            return True
        return tensor.data_ptr() != self._address or tensor.shape != self._shape

    def was_touched(self) -> bool:
        """Return whether the host can tell, without reading the values, that they may have changed."""
        return self.tensor._version != self._version or self.has_moved()

    def differs_from_host_copy(self) -> bool:
        """Compare the values byte by byte, so that NaN equals NaN. This makes the host wait."""
        if self.host_copy is None:
            return False
        return not torch.equal(_as_bytes(self.memory.cpu()), _as_bytes(self.host_copy))

    def restore_moved(self, saved: torch.Tensor, is_skipped: torch.Tensor) -> None:
        """Restore a buffer that was assigned to. One of another shape is a cache that has grown, and stays as it is."""
        current = self.table[self.name] if self.name in self.table else None  # noqa: SIM401  # TorchScript has no get.
        if current is None or (current.shape, current.dtype, current.device) != (
            saved.shape,
            saved.dtype,
            saved.device,
        ):
            return
        # The new memory is not written to, because it may also be that of another tensor, such as the batch.
        chosen = torch.where(is_skipped, saved, current.detach())
        if current is self.tensor:
            current.data = chosen
        else:
            self.table[self.name] = chosen


class _Copies:
    """Copies of buffers of one dtype and device. They lie in one flat tensor, so that few kernels are launched."""

    def __init__(self, buffers: Sequence[_Buffer]) -> None:
        self.buffers = buffers
        self._memories = [buffer.memory for buffer in buffers]
        self._flat_saved, self.saved = self._allocate()
        self._saved_and_memories = list(zip(self.saved, self._memories, strict=True))

    def _allocate(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return new memory for all buffers: as bytes, and as one view in the shape of each."""
        sizes = [memory.numel() for memory in self._memories]
        flat = self._memories[0].new_empty(sum(sizes))
        views = [part.view(memory.shape) for part, memory in zip(flat.split(sizes), self._memories, strict=True)]
        return _as_bytes(flat), views

    @cached_property
    def _scratch(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        return self._allocate()

    def save(self) -> None:
        foreach_copy(self._saved_and_memories)

    def restore_if(self, is_skipped: bool | torch.Tensor) -> None:
        """Write the saved values back if `is_skipped` is true. The host does not read it."""
        flat, views = self._scratch
        condition = torch.as_tensor(is_skipped, device=flat.device)
        foreach_copy(list(zip(views, self._memories, strict=True)))
        torch.where(condition, self._flat_saved, flat, out=flat)
        foreach_copy(list(zip(self._memories, views, strict=True)))
        for buffer, saved in zip(self.buffers, self.saved, strict=True):
            if buffer.has_moved():
                buffer.restore_moved(saved, condition)


class BufferRollback:
    """Undoes what a step has done to a module's buffers, if any of the step's updates is skipped.

    With several optimizers, the forward passes of the others are undone too, since they have seen the same data. No
    method is collective: all ranks skip the same updates, and each restores its own buffers.
    """

    def __init__(
        self,
        model: nn.Module,
        parameter_count: int,
        companions: Sequence[nn.Module] = (),
        get_changed_weights: Callable[[], Mapping[str, torch.Tensor]] = dict,
    ) -> None:
        """`get_changed_weights` returns the parameters to restore too. It is called before the first step."""
        self._modules = [model, *companions]
        self._get_changed_weights = get_changed_weights
        self._free_bytes = min(max(parameter_count // 8, MIN_COPIED_BYTES), MAX_COPIED_BYTES)
        self._listed: list[torch.Tensor | None] = []  # All buffers, as they were when they were last sorted.
        self._copies: list[_Copies] = []
        self._constants: list[_Buffer] = []
        self._changing: set[tuple[int, str]] = set()  # The keys of the large buffers that were seen to change.
        self.has_saved = False  # Whether the buffers were saved in this step. It stays False if there are none.
        self._has_run_since_update = False
        self._is_skipped: bool | torch.Tensor = False

    @cached_property
    def _tables(self) -> list[BufferTable]:
        weights: BufferTable = dict(self._get_changed_weights())
        self._changing.update((id(weights), name) for name in weights)
        modules = dict.fromkeys(module for outermost in self._modules for module in outermost.modules())
        return [*(module._buffers for module in modules), weights]

    def before_forward_passes(self) -> None:
        """Save the buffers, unless that was done in this step already."""
        self._has_run_since_update = True
        if self.has_saved or not any(self._tables):
            return
        listed = [tensor for table in self._tables if table for tensor in table.values()]
        if self._is_out_of_date(listed):
            self._sort_buffers()
            self._listed = listed
        for copies in self._copies:
            copies.save()
        self.has_saved = True
        self._is_skipped = False

    def after_update(self, is_skipped: bool | torch.Tensor) -> None:
        """Restore the buffers if this update, or an earlier one of the step, was skipped. It needs `has_saved`."""
        self._has_run_since_update = False
        self._is_skipped = is_skipped if self._is_skipped is False else self._is_skipped | is_skipped
        self._find_changed_constants()
        if self._is_skipped is not False:
            for copies in self._copies:
                copies.restore_if(self._is_skipped)

    def end_step(self) -> None:
        """End a step of the run. A user's own step may have run forward passes after its last update."""
        if not self.has_saved:
            return
        if self._has_run_since_update:
            self.after_update(is_skipped=False)
        for buffer in self._constants:
            buffer.is_in_first_step = False
        self.has_saved = False

    def _is_out_of_date(self, listed: Sequence[torch.Tensor | None]) -> bool:
        if len(listed) != len(self._listed) or not all(map(operator.is_, listed, self._listed)):
            return True
        for copies in self._copies:
            if any(map(_Buffer.has_moved, copies.buffers)):
                return True
        return any(map(_Buffer.was_touched, self._constants))

    def _sort_buffers(self) -> None:
        """Decide which buffers are copied in every step, and which are taken for constants."""
        buffers = [
            _Buffer(table, name, tensor)
            for table in self._tables
            for name, tensor in table.items()
            if tensor is not None and _is_writable(tensor)
        ]
        known_constants = {buffer.key: buffer for buffer in self._constants}
        self._constants = []
        copied = defaultdict(list)
        total_bytes = 0
        for buffer in sorted(buffers, key=lambda buffer: buffer.memory.nbytes):
            total_bytes += buffer.memory.nbytes
            known = known_constants.get(buffer.key)
            if known:
                buffer.host_copy = known.host_copy
                buffer.is_in_first_step = known.is_in_first_step
                # Between steps, it may have been given the values that it had, as by loading a checkpoint.
                if known.has_moved() or (known.was_touched() and buffer.differs_from_host_copy()):
                    self._changing.add(buffer.key)
            if total_bytes <= self._free_bytes or buffer.key in self._changing:
                buffer.host_copy = None
                copied[buffer.memory.device, buffer.memory.dtype].append(buffer)
                continue
            if buffer.host_copy is None and total_bytes <= MAX_HOST_BYTES:
                buffer.host_copy = buffer.memory.to("cpu", copy=True)
            self._constants.append(buffer)
        self._copies = [_Copies(group) for group in copied.values()]

    def _find_changed_constants(self) -> None:
        """Stop taking a buffer for a constant if this step has changed it. Its host copy has its earlier values."""
        for buffer in list(self._constants):
            if buffer.was_touched() or (buffer.is_in_first_step and buffer.differs_from_host_copy()):
                self._constants.remove(buffer)
                self._changing.add(buffer.key)
                self._listed = []  # The next step sorts the buffers again.
                if buffer.host_copy is not None:
                    copies = _Copies([buffer])
                    is_safe = buffer.memory.device.type in NON_BLOCKING_DEVICES
                    copies.saved[0].copy_(buffer.host_copy, non_blocking=is_safe)
                    self._copies.append(copies)


def build_buffer_rollback(backend: Backend) -> BufferRollback:
    """Return the rollback for all that a run's forward passes may change."""

    def get_changed_weights() -> dict[str, torch.Tensor]:
        # With several optimizers, restoring a trained weight could undo an update that was not skipped.
        left_out = backend.trainable.in_optimizers() if len(backend.updaters) > 1 else set()
        return {name: weight for name, weight in backend.changed_by_forward.items() if weight not in left_out}

    parameter_count = backend.trainable.count_in_model(trained_only=False)
    companions = list(backend.trainable.model.companions.values())
    return BufferRollback(backend.model_with_loss, parameter_count, companions, get_changed_weights)


def _is_writable(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is a plain, dense tensor with values, each of which has memory of its own."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_inference():
        return False
    if type(tensor) not in (torch.Tensor, nn.Parameter) or not tensor.numel():
        return False
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
