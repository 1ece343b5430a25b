"""Makes any other number follow a schedule: a loss weight, an attribute of the model, a setting of the optimizer."""

from bisect import bisect_right
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..config.options import ValueSchedule
from ..errors import SurestepError
from ..optim.schedules import DECAYS
from ..storage.tensors import plain_name
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer


def value_at(schedule: ValueSchedule, position: float) -> float:
    places, values = zip(*sorted(schedule.points.items()), strict=True)
    after = bisect_right(places, position + 1e-9)
    if after in (0, len(places)) or schedule.shape == "constant":
        return values[max(0, after - 1)]
    left = DECAYS[schedule.shape](max(0.0, position - places[after - 1]) / (places[after] - places[after - 1]))
    return values[after] + left * (values[after - 1] - values[after])


def _assign(owner: Any, attribute: str, value: float) -> None:
    if isinstance(current := getattr(owner, attribute), torch.Tensor):
        current.data.fill_(value)
    else:
        setattr(owner, attribute, value)


def _setters(trainer: "Trainer", target: str) -> list[Callable[[float], Any]]:
    kind, _, path = target.partition(".")
    owner, _, attribute = path.rpartition(".")
    owners: list[Any] = []
    if kind == "loss_weights" and path:
        return [partial(trainer.objective.loss_weights.__setitem__, path)]
    if kind == "optimizer" and path != "lr":
        # Groups are looked up each time, since loading a checkpoint replaces them. Those without decay stay so.
        return [
            partial(
                lambda optimizer, index, value: optimizer.param_groups[index].update({path: value}),
                updater.optimizer,
                index,
            )
            for updater in trainer.backend.updaters
            for index, group in enumerate(updater.settings)
            if isinstance(group.get(path), int | float) and not (path == "weight_decay" and group.get("undecayed"))
        ]
    if kind == "model":
        owners = [module for name, module in trainer.model.named_modules() if fnmatchcase(plain_name(name), owner)]
    elif kind == "callbacks":
        owners = [callback for callback in trainer.callbacks.all if callback.name == owner]
    numeric = int | float | torch.Tensor
    return [partial(_assign, each, attribute) for each in owners if isinstance(getattr(each, attribute, None), numeric)]


class ScheduledValues(Callback):
    setters: dict[str, list[Callable[[float], Any]]] | None = None

    def on_train_start(self, trainer: "Trainer") -> None:
        if self.setters is None:  # A group that joins an optimizer follows too.
            trainer.backend.trained.listeners.append(partial(self.on_train_start, trainer))
        self.setters = {target: _setters(trainer, target) for target in trainer.config.schedules}
        for target, setters in self.setters.items():
            if not setters:
                raise SurestepError(
                    f'schedules names "{target}", but there is no such number. '
                    "Write loss_weights.KEY, model.ATTRIBUTE, "
                    "model.MODULE_GLOB.ATTRIBUTE, optimizer.SETTING or callbacks.NAME.ATTRIBUTE."
                )
        self.on_step_start(trainer)

    def on_step_start(self, trainer: "Trainer") -> None:
        for target, setters in (self.setters or {}).items():
            schedule = trainer.config.schedules[target]
            value = trainer.step_runner.meter.extras[target] = value_at(schedule, trainer.train_state[schedule.by])
            for setter in setters:
                setter(value)
