"""Compares every tensor of two checkpoints, of any layouts, or of two exports."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..storage.checkpoint import CALLBACKS
from ..storage.shards import SavedTensors, load_mapped

_OF_NO_STEP = "stream position"  # It depends on the workers.


@dataclass
class Compared:
    """So far. `gap` is the largest difference, as a share of the largest value in its tensor."""

    count: int = 0
    differing: int = 0
    gap: float = 0.0
    worst: str = ""

    def add(self, name: str, one: Any, other: Any) -> None:
        self.count += 1
        if gap := _gap(one, other):
            self.differing += 1
            self.gap, self.worst = max((self.gap, self.worst), (gap, name))

    def add_all(self, ones: Mapping[str, Any], others: Mapping[str, Any], of: str = "") -> None:
        for key in dict.fromkeys([*ones, *others]):
            one, other = ones.get(key), others.get(key)
            if torch.is_tensor(one) or torch.is_tensor(other):
                self.add(f"{key}{of}", one, other)


def _gap(one: Any, other: Any) -> float:
    if one is None or other is None or (one := torch.as_tensor(one)).shape != (other := torch.as_tensor(other)).shape:
        return math.inf
    one, other = (each.to_dense().to(torch.complex128 if each.is_complex() else torch.float64) for each in (one, other))
    if torch.equal(one.isnan(), other.isnan()) and torch.equal(one.nan_to_num(), other.nan_to_num()):
        return 0.0
    gap = ((one - other).abs().max() / torch.maximum(one.abs().max(), other.abs().max())).item()
    return gap if math.isfinite(gap) else math.inf


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flat(each, f"{name}/{key}".lstrip("/")) if key != _OF_NO_STEP else ()
    else:
        yield name, value


def compare_checkpoints(theirs: Path, ours: Path) -> tuple[Compared, Compared]:
    """The weights and buffers, and then the optimizers' and the callbacks' state. One tensor is in memory at a time."""
    weights, states, ones, others = Compared(), Compared(), SavedTensors(theirs), SavedTensors(ours)
    weights.add_all(ones, others)
    for name in ones.pieces:
        states.add_all(ones.moments(name), others.moments(name), f" of {name}")
    one, other = (dict(_flat(load_mapped(folder / CALLBACKS))) for folder in (theirs, ours))
    states.add_all(one, other, " of the callbacks")
    return weights, states


def compare_exports(theirs: Path, ours: Path) -> Compared:
    found = Compared()
    for name in sorted({path.relative_to(each) for each in (theirs, ours) for path in each.rglob("*.safetensors")}):
        try:
            found.add_all(load_file(theirs / name), load_file(ours / name))
        except (OSError, SafetensorError):
            found.add(str(name), None, None)
    return found
