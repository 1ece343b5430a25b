"""Apply the options `freeze`, `train_only` and `unfreeze`, which keep parameters from training.

They work by setting `requires_grad`, but only while the Trainer is being built and while it trains. At any other time
the model has its own flags, so a user can hand the same model to another Trainer with other options.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import nn
from torch.nn import Parameter

from ..config import Config
from ..storage.tensors import matches_any, strip_compile_prefix
from .selection import ParameterReplacements, check_globs

Value = TypeVar("Value")


class Freezing:
    """Sets the `requires_grad` flags of the parameters that the options freeze, while `applied()` is active.

    The parameters in `always_frozen`, such as those of a teacher model in distillation, never train.
    """

    def __init__(self, model: nn.Module, config: Config, always_frozen: Collection[Parameter]) -> None:
        matched = _match_globs(model, config)
        self.always_frozen = set(always_frozen)
        frozen = self.always_frozen.union(*(matched[glob] for glob in config.freeze))
        if config.train_only:
            frozen |= set(model.parameters()).difference(*(matched[glob] for glob in config.train_only))

        # For each parameter that `unfreeze` names, this is the number of steps for which it stays frozen.
        self.unfreeze_steps = {
            parameter: step
            for parameter, step in _find_unfreeze_steps(config, matched).items()
            if parameter not in self.always_frozen
        }
        # These are frozen only because of `unfreeze`. In the model as it was given, they require gradients.
        self.frozen_only_until_unfreeze = {parameter for parameter in self.unfreeze_steps if parameter.requires_grad}
        self._milestones = sorted(set(self.unfreeze_steps.values()))  # The steps after which something is unfrozen.
        self._last_milestone = -1  # The last of them that the run has reached, or -1 before the first.

        newly_frozen = [parameter for parameter in frozen if parameter.requires_grad]
        # These are the flags that `applied()` sets, and the model's own flags that it restores afterwards.
        self._run_flags = dict.fromkeys([*newly_frozen, *self.unfreeze_steps], False)
        self._model_flags: dict[Parameter, bool] | None = None  # It is None outside `applied()`.

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the parameters the run's flags, and restore the model's own afterwards. Calls may be nested."""
        if self._model_flags is not None:
            yield
            return
        model_flags = {parameter: parameter.requires_grad for parameter in self._run_flags}
        self._model_flags = model_flags
        try:
            for parameter, flag in self._run_flags.items():
                parameter.requires_grad_(flag)
            yield
        finally:
            self._run_flags = {parameter: parameter.requires_grad for parameter in model_flags}
            self._model_flags = None
            for parameter, flag in model_flags.items():
                parameter.requires_grad_(flag)

    def freeze(self, parameters: Iterable[Parameter]) -> None:
        """Freeze further parameters for this run. Call it inside `applied()`."""
        assert self._model_flags is not None
        for parameter in parameters:
            self._model_flags.setdefault(parameter, parameter.requires_grad)
            parameter.requires_grad_(False)

    def replace_parameters(self, replacements: ParameterReplacements) -> None:
        """Track the parameters that have taken the place of the model's original ones, as FSDP's shards do."""
        self.frozen_only_until_unfreeze = {
            replacements.get(parameter, parameter) for parameter in self.frozen_only_until_unfreeze
        }
        _replace_keys(self.unfreeze_steps, replacements)
        _replace_keys(self._run_flags, replacements)
        if self._model_flags is not None:
            _replace_keys(self._model_flags, replacements)

    def advance_to(self, steps_done: float) -> list[Parameter]:
        """Set the flags that `unfreeze` prescribes after `steps_done` steps, and return the parameters that change."""
        previous = self._last_milestone
        current = max((milestone for milestone in self._milestones if milestone <= steps_done), default=-1)
        if current == previous:
            return []
        self._last_milestone = current
        # A parameter changes if it was unfrozen at one of the two milestones and not at the other.
        changed = [
            parameter for parameter, step in self.unfreeze_steps.items() if (step <= previous) != (step <= current)
        ]
        for parameter in changed:
            parameter.requires_grad_(self.unfreeze_steps[parameter] <= current)
        return changed

    def refreeze(self) -> None:
        """Freeze again what `unfreeze` has unfrozen so far."""
        self.advance_to(-1)  # That is before every milestone, even one at 0 steps.

    @contextmanager
    def all_unfrozen(self) -> Iterator[None]:
        """Inside the block, unfreeze every parameter that `unfreeze` names, as if all its steps had passed."""
        self.advance_to(math.inf)
        try:
            yield
        finally:
            self.refreeze()


def _match_globs(model: nn.Module, config: Config) -> dict[str, set[Parameter]]:
    """Return the parameters that each glob of the three options matches. Tied weights match by any name."""
    named = [
        (strip_compile_prefix(name), parameter) for name, parameter in model.named_parameters(remove_duplicate=False)
    ]
    matched = {}
    for option in ("freeze", "train_only", "unfreeze"):
        globs = getattr(config, option)
        check_globs(option, globs, dict(named))
        for glob in globs:
            matched[glob] = {parameter for name, parameter in named if matches_any(name, [glob])}
    return matched


def _find_unfreeze_steps(config: Config, matched: dict[str, set[Parameter]]) -> dict[Parameter, int]:
    """Return how many steps each parameter in `unfreeze` stays frozen. Where two globs overlap, the narrower wins."""
    steps: dict[Parameter, int] = {}
    widest_first = sorted(config.unfreeze, key=lambda glob: -len(matched[glob]))
    for glob in widest_first:
        trainable = {
            parameter for parameter in matched[glob] if parameter.is_floating_point() or parameter.is_complex()
        }
        # If the model has frozen only some of them, such as a table of positions, those are meant to stay frozen.
        unfrozen = {parameter for parameter in trainable if parameter.requires_grad} or trainable
        for freeze_glob in config.freeze:
            if matched[freeze_glob] < matched[glob]:  # A narrower `freeze` glob wins too.
                unfrozen = unfrozen - matched[freeze_glob]
        steps |= dict.fromkeys(unfrozen, config.unfreeze[glob])
    return steps


def _replace_keys(values: dict[Parameter, Value], replacements: ParameterReplacements) -> None:
    for old in [parameter for parameter in values if parameter in replacements]:
        values[replacements[old]] = values.pop(old)
