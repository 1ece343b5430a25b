"""How far a replay's figures lie from those that the run has logged, and what may be the cause."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..messages import differences
from ..run.conditions import COMPUTING, device_name
from ..run.provenance import versions
from ..storage.history import Leg, Lines, is_of_training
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


def other_conditions(trainer: Trainer, legs: Sequence[Leg]) -> list[str]:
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
    if backend.ranks.device_lags and not (backend.config.deterministic or backend.config.bitwise):
        found.append("without `deterministic`, a GPU does not repeat its own bits")
    return list(dict.fromkeys(found))


def suspect(trainer: Trainer, start: int) -> list[str]:
    """What nothing records, for a replay from step `start` that is not the run."""
    source = trainer.config.init_from
    return [f"init_from {source} may not hold the weights that it held"] if source and not start else []
