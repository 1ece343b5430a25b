"""The parameters that a run keeps from training, for good or until a step. The model gets its own flags back."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Parameter

from ..config import Config
from ..storage.tensors import matches, plain_name
from .parameters import Replaced, check_globs


def _late(config: Config, matched: dict[str, set[Parameter]]) -> dict[Parameter, int]:
    """For each parameter in `unfreeze`, the steps that pass without it. The narrower of two globs counts."""
    late: dict[Parameter, int] = {}
    for glob in sorted(config.unfreeze, key=lambda glob: -len(matched[glob])):
        found = {each for each in matched[glob] if each.is_floating_point() or each.is_complex()}
        # One that is frozen among others that are not, such as a table of positions, is meant to be.
        found = {each for each in found if each.requires_grad} or found
        stay = [matched[each] for each in config.freeze if matched[each] < matched[glob]]
        late |= dict.fromkeys(found.difference(*stay), config.unfreeze[glob])
    return late


class Freezing:
    """Owns `requires_grad` of those parameters, inside `applied()`."""

    def __init__(self, model: torch.nn.Module, config: Config, never: Collection[Parameter]) -> None:
        named = [(plain_name(name), each) for name, each in model.named_parameters(remove_duplicate=False)]
        matched: dict[str, set[Parameter]] = {}
        for option in ("freeze", "train_only", "unfreeze"):
            globs = getattr(config, option)
            check_globs(option, globs, dict(named))
            matched |= {glob: {each for name, each in named if matches(name, [glob])} for glob in globs}
        frozen = set(never).union(*(matched[glob] for glob in config.freeze))
        if config.train_only:
            frozen |= {each for _, each in named}.difference(*(matched[glob] for glob in config.train_only))
        self.never = set(never)
        self.late = {each: step for each, step in _late(config, matched).items() if each not in self.never}
        self.only_late = {each for each in self.late if each.requires_grad}  # The model itself has not frozen them.
        self._flags = dict.fromkeys([*(each for each in frozen if each.requires_grad), *self.late], False)
        self._given: dict[Parameter, bool] | None = None  # The model's own flags, while ours are in their place.
        self._last_turn = -1  # The last of the steps in `late` that has come.
        self._turns = sorted(set(self.late.values()))

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self._given is not None:
            yield
            return
        self._given = given = {each: each.requires_grad for each in self._flags}
        try:
            for each, flag in self._flags.items():
                each.requires_grad_(flag)
            yield
        finally:
            self._flags = {each: each.requires_grad for each in given}
            self._given = None
            for each, flag in given.items():
                each.requires_grad_(flag)

    def follow(self, replaced: Replaced) -> None:
        self.only_late = {replaced.get(each, each) for each in self.only_late}
        kept: list[dict[Parameter, Any]] = [self.late, self._flags, self._given or {}]
        for values in kept:
            for old in [each for each in values if each in replaced]:
                values[replaced[old]] = values.pop(old)

    def freeze(self, parameters: Iterable[Parameter]) -> None:
        assert self._given is not None
        for each in parameters:
            self._given.setdefault(each, each.requires_grad)
            each.requires_grad_(False)

    @contextmanager
    def all_thawed(self) -> Iterator[None]:
        self.move_to(math.inf)
        yield
        self.forget_turns()

    def forget_turns(self) -> None:
        self.move_to(-1)

    def move_to(self, done: float) -> list[Parameter]:
        """Set what `unfreeze` says for the step after `done`. Returns the parameters that this changes."""
        before, now = self._last_turn, max((turn for turn in self._turns if turn <= done), default=-1)
        if before == now:
            return []
        self._last_turn = now
        turned = [each for each, step in self.late.items() if (step <= before) != (step <= now)]
        for each in turned:
            each.requires_grad_(self.late[each] <= now)
        return turned
