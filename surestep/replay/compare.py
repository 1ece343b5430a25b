"""Compares every tensor of two checkpoints, of any layouts, or of two exports.

How far a replay's figures lie from those that the run has logged, and what may be the cause.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..messages import differences
from ..run.provenance import versions
from ..run.spec import COMPUTING, device_name
from ..storage.checkpoints import CALLBACKS
from ..storage.history import Lines, Segment, is_of_training
from ..storage.shards import SavedTensors, load_mapped
from .replay import Trainer

# Where a replay rounds otherwise than the run did, a logged figure may be off by this share, by the precision.
ROUNDING = {"no": 1e-3, "bf16": 5e-2, "fp16": 5e-2}
# Those that are a function of the run. Times and memory are not, nor need be what a user's code logs.
_OF_TRAINING = re.compile(r"train/(loss|(lr|grad_norm)(/.*)?)")
_OF_EVAL = re.compile(r"eval/(?!.*(time|second)).*")


@dataclass(frozen=True)
class Gap:
    """Of one figure. None stands for one that is not finite, or absent."""

    step: int
    figure: str
    logged: float | None
    replayed: float | None

    @property
    def share(self) -> float:
        if self.logged == self.replayed:
            return 0.0
        if self.logged is None or self.replayed is None:
            return math.inf
        return abs(self.logged - self.replayed) / max(abs(self.logged), abs(self.replayed))

    def __str__(self) -> str:
        logged, replayed = ("none" if each is None else f"{each:.9g}" for each in (self.logged, self.replayed))
        return f"{self.figure} at step {self.step} is {logged} in the log, and {replayed} in the replay"


def gaps(logged: Lines, replayed: Lines) -> Iterator[Gap]:
    """Of every figure that both should have, in the order of the steps. Those that agree are among them."""
    for step in sorted(logged.keys() & replayed.keys()):
        old, new = logged[step], replayed[step]
        both_train = is_of_training(old) and is_of_training(new)
        for figure in new | old:
            if both_train if _OF_TRAINING.fullmatch(figure) else _OF_EVAL.match(figure) and figure in old.keys() & new:
                yield Gap(step, figure, old.get(figure), new.get(figure))


def other_conditions(trainer: Trainer, legs: Sequence[Segment]) -> list[str]:
    """Why this Trainer may round otherwise than those launches did."""
    backend, found, here = trainer.backend, [], device_name(trainer.backend.ranks.device)
    for launch in (leg.launch for leg in legs):
        if launch["layout"] != backend.layout_in_words and not (
            backend.config.bitwise and launch["config"].get("bitwise")
        ):
            found.append(f"the run had {launch['layout']}, and the replay has {backend.layout_in_words}")
        theirs = {name: version for name, version in launch["versions"].items() if name in COMPUTING}
        found += differences(theirs, {name: versions().get(name) for name in theirs})
        if launch.get("device", here) != here:
            found.append(f"the run was on {launch['device']}, and the replay is on {here}")
    if backend.ranks.device_is_async and not (backend.config.deterministic or backend.config.bitwise):
        found.append("without `deterministic`, a GPU does not repeat its own bits")
    return list(dict.fromkeys(found))


def suspect(trainer: Trainer, start: int) -> list[str]:
    """What nothing records, for a replay from step `start` that is not the run."""
    source = trainer.config.init_from
    return [f"init_from {source} may not hold the weights that it held"] if source and not start else []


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
