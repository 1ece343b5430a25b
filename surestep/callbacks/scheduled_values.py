"""The `schedules` option, which makes a number other than the learning rate follow a schedule.

The number may be a loss weight, an optimizer's setting, or an attribute of the model or of a callback. The option names
it by a "target" such as "optimizer.weight_decay". Each target is resolved to setter functions when training starts, and
those are called before every step.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING

import torch

from ..config.options import ValueSchedule
from ..errors import SurestepError
from ..optim.schedules import DECAYS
from ..storage.tensors import strip_compile_prefix
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer

Setter = Callable[[float], None]


class ScheduledValues(Callback):
    """Sets each scheduled number before every step, and adds its value to the training log."""

    def __init__(self) -> None:
        self._setters: dict[str, list[Setter]] = {}
        self._has_registered_listener = False

    def on_train_start(self, trainer: "Trainer") -> None:
        if not self._has_registered_listener:
            # A parameter group that is added to an optimizer in mid-run needs setters too.
            trainer.backend.trainable.listeners.append(partial(self._resolve_targets, trainer))
            self._has_registered_listener = True
        self._resolve_targets(trainer)

    def on_step_start(self, trainer: "Trainer") -> None:
        self._set_values(trainer)

    def _resolve_targets(self, trainer: "Trainer") -> None:
        self._setters = {target: _find_setters(trainer, target) for target in trainer.config.schedules}
        for target, setters in self._setters.items():
            if not setters:
                raise SurestepError(
                    f'schedules names "{target}", but no numeric setting or attribute has that name. Write '
                    "loss_weights.KEY, model.ATTRIBUTE, model.MODULE_GLOB.ATTRIBUTE, optimizer.SETTING or "
                    "callbacks.NAME.ATTRIBUTE."
                )
        self._set_values(trainer)

    def _set_values(self, trainer: "Trainer") -> None:
        for target, setters in self._setters.items():
            schedule = trainer.config.schedules[target]
            value = interpolate(schedule, trainer.train_state[schedule.by])
            trainer.step_runner.meter.extras[target] = value
            for setter in setters:
                setter(value)


def interpolate(schedule: ValueSchedule, position: float) -> float:
    """Return the schedule's value at `position`, a step or an epoch. It is constant outside the schedule's points."""
    positions, values = zip(*sorted(schedule.points.items()), strict=True)
    following = bisect_right(positions, position + 1e-9)  # The index of the first point after `position`.
    if following in (0, len(positions)) or schedule.shape == "constant":
        return values[max(0, following - 1)]
    previous = following - 1
    fraction = max(0.0, position - positions[previous]) / (positions[following] - positions[previous])
    remaining = DECAYS[schedule.shape](fraction)  # It falls from 1 to 0 between the two points.
    return values[following] + remaining * (values[previous] - values[following])


def _find_setters(trainer: "Trainer", target: str) -> list[Setter]:
    """Return a setter for each number that `target` names, such as "model.blocks.*.dropout.p"."""
    root, _, path = target.partition(".")
    owner_name, _, attribute = path.rpartition(".")
    if root == "loss_weights" and path:
        return [partial(trainer.objective.loss_weights.__setitem__, path)]
    if root == "optimizer" and path != "lr":
        return _find_optimizer_setters(trainer, path)
    if root == "model":
        named_modules = trainer.model.named_modules()
        modules = [module for name, module in named_modules if fnmatchcase(strip_compile_prefix(name), owner_name)]
        return _find_attribute_setters(modules, attribute)
    if root == "callbacks":
        callbacks = [callback for callback in trainer.callbacks.all if callback.name == owner_name]
        return _find_attribute_setters(callbacks, attribute)
    return []


def _find_optimizer_setters(trainer: "Trainer", setting: str) -> list[Setter]:
    setters: list[Setter] = []
    for updater in trainer.backend.updaters:  # Each is one optimizer with its learning rate scheduler.
        for index, group in enumerate(updater.initial_settings):
            is_exempt = setting == "weight_decay" and group.get("undecayed")  # Biases and norms stay without decay.
            if isinstance(group.get(setting), int | float) and not is_exempt:
                setters.append(partial(_set_group_setting, updater.optimizer, index, setting))
    return setters


def _set_group_setting(optimizer: torch.optim.Optimizer, index: int, setting: str, value: float) -> None:
    # The group is looked up each time, because loading a checkpoint replaces the groups' dicts.
    optimizer.param_groups[index][setting] = value


def _find_attribute_setters(owners: Iterable[object], attribute: str) -> list[Setter]:
    return [
        partial(_set_attribute, owner, attribute)
        for owner in owners
        if isinstance(getattr(owner, attribute, None), int | float | torch.Tensor)
    ]


def _set_attribute(owner: object, attribute: str, value: float) -> None:
    current = getattr(owner, attribute)
    if isinstance(current, torch.Tensor):
        current.data.fill_(value)
    else:
        setattr(owner, attribute, value)
