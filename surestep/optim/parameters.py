"""The parameters that a run keeps from training, for good or until a step. The model gets its own flags back.

Choosing parameters: by glob, and by what they are for.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Parameter

from ..config import Config
from ..errors import SurestepError, did_you_mean
from ..storage.tensors import full_shape, matches, plain_name

Named = dict[str, torch.nn.Parameter]
Replaced = Mapping[Any, Any]  # From a parameter to the one that now stands in its place.


def named_parameters(model: torch.nn.Module) -> Named:
    return {plain_name(name): parameter for name, parameter in model.named_parameters()}


def check_globs(option: str, globs: Iterable[str], names: Collection[str]) -> None:
    for glob in globs:
        if not any(matches(name, [glob]) for name in names):
            raise SurestepError(
                f'{option} has "{glob}", which matches no parameter. Their names are like {", ".join(list(names)[:4])}.'
                + did_you_mean(glob, names)
            )


def undecayed(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    """Biases and norm weights, known by their shape and their module's class, whatever they are called."""
    found = set()
    for module in model.modules():
        is_norm = isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm)  # These can span several dimensions.
        for name, parameter in module.named_parameters(recurse=False):
            shape = full_shape(parameter)
            # A bias or gain may be shaped for broadcasting, as (1, C, 1, 1). A layer with one output is neither.
            broadcasts = sum(size > 1 for size in shape) < 2 and not name.startswith("weight")
            if len(shape) < 2 or is_norm or broadcasts or name == "bias":
                found.add(parameter)
    return found


def _tables(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag)]


def sparse_tables(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    """Those whose gradient is sparse. That of a table which is tied to a dense layer is not."""
    uses = Counter(each for module in model.modules() for each in module.parameters(recurse=False))
    sparse_uses = Counter(table.weight for table in _tables(model) if table.sparse)
    return {weight for weight, count in sparse_uses.items() if count == uses[weight]}


def vocabulary_tables(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    """Embeddings, and a transformers model's output layer."""
    owners: list[Any] = [each for each in model.modules() if hasattr(each, "get_output_embeddings")]
    heads = [each.get_output_embeddings() for each in owners]
    return {layer.weight for layer in (*_tables(model), *heads) if hasattr(layer, "weight")}


def chosen_for(optimizer: str, params: Any, named: Named) -> Named:
    """Those of `named` that an optimizer's `params` setting means: globs, modules or parameters."""
    if params is None:
        return named
    globs = []
    listed: set[torch.Tensor] = set()
    for each in [params] if isinstance(params, str | torch.nn.Module) else params:
        if isinstance(each, str):
            globs.append(each)
        else:
            listed.update(each.parameters() if isinstance(each, torch.nn.Module) else [each])
    check_globs(f'The optimizer "{optimizer}"', globs, named)
    return {key: parameter for key, parameter in named.items() if parameter in listed or matches(key, globs)}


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
