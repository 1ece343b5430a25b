"""Taking the tensors inside a batch to a device, whatever holds them."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.utils import send_to_device

# Where a copy that does not block keeps its source alive. On Apple's MPS it may read memory that was freed.
COPY_WITHOUT_BLOCKING = {"cuda", "xpu"}


def has_attributes(value: Any) -> bool:
    """Whether `value` is a plain holder of named parts."""
    return isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type | Mapping))


def attributes(holder: Any) -> dict[str, Any]:
    """Those that were set later too. A dataclass with slots has only its fields."""
    names = vars(holder) if hasattr(holder, "__dict__") else [each.name for each in fields(holder)]
    return {name: getattr(holder, name) for name in names}


def map_tensors(change: Callable[[Any], Any], value: Any, own_method: str = "") -> Any:
    """A copy of `value` with each tensor changed. An object that has `own_method` is changed whole."""
    if isinstance(value, torch.Tensor) or (own_method and hasattr(value, own_method)):
        return change(value)
    if isinstance(value, Mapping):
        items = {key: map_tensors(change, each, own_method) for key, each in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return items
        changed = copy.copy(value)
        for key, each in items.items():
            changed[key] = each
        return changed
    if isinstance(value, list | tuple):
        parts = [map_tensors(change, each, own_method) for each in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if has_attributes(value):
        holder = copy.copy(value)
        # Not through the constructor, which may compute things; and the class may be frozen.
        for name, each in attributes(value).items():
            object.__setattr__(holder, name, map_tensors(change, each, own_method))
        return holder
    return value


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    non_blocking = device.type in COPY_WITHOUT_BLOCKING
    return map_tensors(lambda each: send_to_device(each, device, non_blocking), batch, "to")


def pinned(batch: Any) -> Any:
    """What is on a device already, or sparse, cannot be pinned, and need not be."""

    def pin(each: Any) -> Any:
        can_pin = not torch.is_tensor(each) or (each.is_cpu and each.layout == torch.strided)
        return each.pin_memory() if can_pin else each

    return map_tensors(pin, batch, "pin_memory")


def holds_device_tensors(dataset: Any, depth: int = 4) -> bool:
    """It looks at attributes and first items, and loads no example."""
    if isinstance(dataset, torch.Tensor):
        return not dataset.is_cpu
    if isinstance(dataset, list | tuple):
        parts = list(dataset[:8])
    else:
        parts = list((dataset if type(dataset) is dict else getattr(dataset, "__dict__", {})).values())[:64]
    return depth > 0 and any(holds_device_tensors(part, depth - 1) for part in parts)
