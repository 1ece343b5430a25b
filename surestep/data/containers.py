"""Find, move and pin the tensors in a batch, which may be nested in mappings, sequences or dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace

import numpy as np
import torch
from accelerate.utils import send_to_device

from ..user_types import Batch, Dataset

# On these device types, a non-blocking copy keeps its source alive. On Apple's MPS it may read memory that was freed.
NON_BLOCKING_DEVICES = {"cuda", "xpu"}


def is_dataclass_like(value: object) -> bool:
    """Whether `value` is a SimpleNamespace, or an instance of a dataclass that is not also a mapping."""
    if isinstance(value, SimpleNamespace):
        return True
    return dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping)


def get_fields(value: Batch) -> dict[str, Batch]:
    """Return the attributes of a dataclass-like object by name, with any that were set after it was made."""
    has_slots = not hasattr(value, "__dict__")
    names = [field.name for field in dataclasses.fields(value)] if has_slots else vars(value)
    return {name: getattr(value, name) for name in names}


def map_tensors(function: Callable[[torch.Tensor], object], value: Batch, leaf_method: str = "") -> Batch:
    """Return a copy of `value` in which each tensor is replaced by `function(tensor)`.

    Mappings, lists, tuples and dataclass-like objects are searched at any depth. An object that has a method called
    `leaf_method`, such as "to", is passed to `function` whole. Anything else is left as it is.
    """
    if isinstance(value, torch.Tensor) or (leaf_method and hasattr(value, leaf_method)):
        return function(value)
    if isinstance(value, Mapping):
        items = {key: map_tensors(function, item, leaf_method) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return items
        mapping = copy.copy(value)  # This keeps its class and its attributes.
        for key, item in items.items():
            mapping[key] = item
        return mapping
    if isinstance(value, list | tuple):
        elements = [map_tensors(function, item, leaf_method) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*elements) if is_named_tuple else type(value)(elements)
    if is_dataclass_like(value):
        # Copying avoids the constructor, which may compute things. object.__setattr__ also works on a frozen class.
        instance = copy.copy(value)
        for name, item in get_fields(value).items():
            object.__setattr__(instance, name, map_tensors(function, item, leaf_method))
        return instance
    return value


def take_row(batch: Batch, single: Batch, row: int, count: int) -> Batch:
    """Return the part of a batch of `count` examples that belongs to the example `row`, as a batch of one.

    `single` is a batch of one example from the same collator. It shows which dimension runs over the examples, and
    which values belong to the whole batch. A ValueError is raised if a tensor has neither form.
    """
    if count == 1:
        return batch
    if isinstance(batch, torch.Tensor):
        for dim, sizes in enumerate(zip(batch.shape, single.shape, strict=True)):
            if sizes == (count, 1):
                return batch.narrow(dim, row, 1).clone()
        if batch.shape != single.shape:
            raise ValueError(
                f"A tensor of shape {list(batch.shape)} does not have one row for each of {count} examples."
            )
        return batch
    if isinstance(batch, Mapping):
        items = {key: take_row(item, single[key], row, count) for key, item in batch.items()}
        return items if type(batch) is dict else type(batch)(items)  # type: ignore[call-arg]
    if isinstance(batch, list | tuple):
        if (len(batch), len(single)) == (count, 1):
            return batch[row : row + 1]
        elements = [take_row(*pair, row, count) for pair in zip(batch, single, strict=True)]
        return type(batch)(*elements) if hasattr(batch, "_fields") else type(batch)(elements)
    if is_dataclass_like(batch):
        instance = copy.copy(batch)
        for name, item in take_row(get_fields(batch), get_fields(single), row, count).items():
            object.__setattr__(instance, name, item)
        return instance
    if not isinstance(batch, int | float | str | np.generic | None):
        raise ValueError(f"A {type(batch).__name__} cannot be split into rows.")
    return batch


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Return `batch` with its tensors on `device`. An object that has a `to` method is moved by that method."""
    if device.type == "cpu":
        return batch
    non_blocking = device.type in NON_BLOCKING_DEVICES
    return map_tensors(lambda leaf: send_to_device(leaf, device, non_blocking), batch, leaf_method="to")


def pin_batch(batch: Batch) -> Batch:
    """Return `batch` with its tensors in pinned memory, except for those that are sparse or on a device already."""

    def pin(leaf: Batch) -> Batch:
        can_pin = not torch.is_tensor(leaf) or (leaf.is_cpu and leaf.layout == torch.strided)
        return leaf.pin_memory() if can_pin else leaf

    return map_tensors(pin, batch, leaf_method="pin_memory")


def holds_device_tensors(dataset: Dataset, depth: int = 4) -> bool:
    """Whether the dataset holds a tensor that is not on the CPU.

    Only the first few attributes and items are searched, down to `depth` levels. No example is loaded.
    """
    if isinstance(dataset, torch.Tensor):
        return not dataset.is_cpu
    if isinstance(dataset, list | tuple):
        children = list(dataset[:8])
    else:
        members = dataset if type(dataset) is dict else getattr(dataset, "__dict__", {})
        children = list(members.values())[:64]
    return depth > 0 and any(holds_device_tensors(child, depth - 1) for child in children)
