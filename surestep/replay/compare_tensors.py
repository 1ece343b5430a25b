"""Compares every tensor of two checkpoints, or of two exported models such as a run's final/ folder.

The checkpoints may come from different parallel setups, such as DDP and ZeRO-3.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..storage.checkpoints import CALLBACKS_FILE
from ..storage.shards import CheckpointTensors, load_mapped

# A streaming dataset's saved position depends on the number of loader workers, so equal runs may differ in it.
_IGNORED_KEY = "stream position"


@dataclass
class TensorComparison:
    """A running summary of pairs of tensors that have been compared."""

    count: int = 0
    differing: int = 0  # The number of pairs that are not identical.
    largest_difference: float = 0.0  # Relative to the largest value in its tensor. It is infinite if one is missing.
    worst_name: str = ""  # The name of the tensor with that difference.

    def add(self, name: str, difference: float) -> None:
        self.count += 1
        if difference:
            self.differing += 1
            if (difference, name) > (self.largest_difference, self.worst_name):
                self.largest_difference = difference
                self.worst_name = name

    def add_all(self, first: Mapping[str, object], second: Mapping[str, object], suffix: str = "") -> None:
        """Compare the two mappings at each key where either has a tensor. `suffix` is appended to the names."""
        for key in dict.fromkeys([*first, *second]):
            first_value = first.get(key)
            second_value = second.get(key)
            if torch.is_tensor(first_value) or torch.is_tensor(second_value):
                self.add(f"{key}{suffix}", _relative_difference(first_value, second_value))


def _relative_difference(first_value: object, second_value: object) -> float:
    """Return the largest difference of two tensors, as a share of their largest value. NaNs in the same place agree."""
    if first_value is None or second_value is None:
        return math.inf
    first = _to_double(first_value)
    second = _to_double(second_value)
    if first.shape != second.shape:
        return math.inf
    if torch.equal(first.isnan(), second.isnan()) and torch.equal(first.nan_to_num(), second.nan_to_num()):
        return 0.0
    difference = ((first - second).abs().max() / torch.maximum(first.abs().max(), second.abs().max())).item()
    return difference if math.isfinite(difference) else math.inf


def _to_double(value: object) -> torch.Tensor:
    tensor = torch.as_tensor(value).to_dense()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def compare_checkpoints(first: Path, second: Path) -> tuple[TensorComparison, TensorComparison]:
    """Compare the weights and buffers, and separately the optimizers' and callbacks' states.

    The files are memory-mapped, so only one pair of tensors is in memory at a time.
    """
    first_tensors = CheckpointTensors(first)
    second_tensors = CheckpointTensors(second)
    weights = TensorComparison()
    weights.add_all(first_tensors, second_tensors)

    states = TensorComparison()
    for name in first_tensors.pieces:
        states.add_all(first_tensors.optimizer_state(name), second_tensors.optimizer_state(name), f" of {name}")
    first_states = dict(_flatten(load_mapped(first / CALLBACKS_FILE)))
    second_states = dict(_flatten(load_mapped(second / CALLBACKS_FILE)))
    states.add_all(first_states, second_states, " of the callbacks")
    return weights, states


def _flatten(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Yield the leaves of nested mappings and sequences, each with a path such as "EMA/head.weight"."""
    if not isinstance(value, Mapping | list | tuple):
        yield path, value
        return
    children = value.items() if isinstance(value, Mapping) else enumerate(value)
    for key, child in children:
        if key != _IGNORED_KEY:
            yield from _flatten(child, f"{path}/{key}".lstrip("/"))


def compare_exports(first: Path, second: Path) -> TensorComparison:
    """Compare all safetensors files of two exported models. A missing or unreadable file is one difference."""
    comparison = TensorComparison()
    names = {path.relative_to(folder) for folder in (first, second) for path in folder.rglob("*.safetensors")}
    for name in sorted(names):
        try:
            comparison.add_all(load_file(first / name), load_file(second / name))
        except (OSError, SafetensorError):
            comparison.add(str(name), math.inf)
    return comparison


def list_tensors(export: Path) -> dict[str, torch.dtype]:
    """Return the dtype of each tensor in an exported model's files, by the tensor's name."""
    dtypes: dict[str, torch.dtype] = {}
    for path in sorted(export.rglob("*.safetensors")):
        with suppress(OSError, SafetensorError):
            dtypes |= {name: tensor.dtype for name, tensor in load_file(path).items()}
    return dtypes
