"""The optimizers' settings across a resume.

A setting that the user has changed since the checkpoint applies. Any other goes on from where training had taken it, as
the momentum that OneCycleLR cycles does.

Parameters that join an optimizer during the run. Each joining is noted, so that a resume can repeat it.
"""

import copy
import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch

from ..errors import SurestepError
from .build import Updater, make_optimizer
from .parameters import Named, chosen_for
from .schedules import Schedule
from .user import JointOptimizer, optimizers_in

# "optimizer" is its name, "names" those of the parameters, and "group" the settings of a group that the user added.
Joining = dict[str, Any]


def planned(updaters: Sequence[Updater], named: Named, new: Sequence[str]) -> list[Joining]:
    """Which optimizer takes each of the `new` parameters. One that none takes is left out."""
    joinings, left = [], list(new)
    for updater in updaters:
        if updater.is_users:
            takes = named if len(updaters) == 1 and not isinstance(updater.optimizer, JointOptimizer) else {}
        else:
            takes = chosen_for(updater.name, updater.options.params, named)
        if names := [name for name in left if name in takes]:
            joinings.append({"optimizer": updater.name, "names": names})
            left = [name for name in left if name not in takes]
    return joinings


def added_by_user(updater: Updater, names: Mapping[torch.Tensor, str]) -> list[Joining]:
    """Take in the groups that add_param_group has made."""
    groups = updater.optimizer.param_groups[len(updater.settings) :]
    if not groups:
        return []
    if isinstance(updater.optimizer, JointOptimizer):
        updater.optimizer.add_param_group(groups[0])  # It says why not.
    if any(each not in names for group in groups for each in group["params"]):
        raise SurestepError(
            "add_param_group was given tensors that were not parameters of the model when the Trainer was made. "
            "Build every layer before that, frozen, and set requires_grad when it is to train."
        )
    joinings = [
        {"optimizer": updater.name, "names": [names[each] for each in group["params"]], "group": plain(group)}
        for group in groups
    ]
    _note(updater)
    return joinings


def join(updater: Updater, model: torch.nn.Module, named: Named, group: Mapping[str, Any] | None) -> None:
    optimizer = updater.optimizer
    if group is not None:
        settings = {key: tuple(value) if isinstance(value, list) else value for key, value in group.items()}
        optimizer.add_param_group(settings | {"params": list(named.values())})
    elif updater.is_users:  # The user's scheduler would not know a new group.
        optimizer.param_groups[0]["params"].extend(named.values())
    else:
        fresh = make_optimizer(updater.options, model, named, next(iter(named.values())).device, is_late=True)
        if isinstance(optimizer, JointOptimizer):
            optimizer.parts += optimizers_in(fresh)
        else:
            for each in fresh.param_groups:
                optimizer.add_param_group(each)
    _note(updater)


def take_back(updater: Updater, parameters: Collection[torch.Tensor]) -> None:
    """The last ones that have joined."""
    for part in optimizers_in(updater.optimizer):
        for group in part.param_groups:
            group["params"][:] = [each for each in group["params"] if each not in parameters]
        while part.param_groups and not part.param_groups[-1]["params"]:
            part.param_groups.pop()
        for parameter in parameters:
            part.state.pop(parameter, None)
    if isinstance(updater.optimizer, JointOptimizer):
        updater.optimizer.parts = [part for part in updater.optimizer.parts if part.param_groups]
    del updater.settings[len(updater.optimizer.param_groups) :]
    if isinstance(updater.scheduler, Schedule):
        del updater.scheduler.base_lrs[len(updater.settings) :]
    _note(updater)


def _note(updater: Updater) -> None:
    if isinstance(schedule := updater.scheduler, Schedule):
        schedule.base_lrs += [group["lr"] for group in updater.optimizer.param_groups[len(schedule.base_lrs) :]]
        schedule.step(schedule.last_epoch)
    updater.note_groups()


# They choose a kernel or count steps, and say nothing of what is trained.
_INCIDENTAL = {"fused", "foreach", "capturable", "verbose", "last_epoch", "param_names"}


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(key, int | str) and _is_plain(each) for key, each in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that JSON can hold, as it gives them back."""
    return json.loads(json.dumps({key: value for key, value in settings.items() if _is_plain(value)}))


def _is_fresh(scheduler: Any) -> bool:
    """ChainedScheduler leaves the counting to its parts."""
    counting = scheduler if hasattr(scheduler, "last_epoch") else getattr(scheduler, "_schedulers", [None])[0]
    return getattr(counting, "last_epoch", None) == 0


def _facts(scheduler: Any) -> dict[str, Any]:
    """Its state, which leaves out plain functions. Those show in a few of their values."""
    facts = {**scheduler.state_dict(), "class": type(scheduler).__name__}
    functions = [each for each in getattr(scheduler, "lr_lambdas", ()) if isinstance(each, FunctionType | partial)]
    for step in (0, 1, 10, 100, 1000, 10_000, 100_000) if functions else ():
        with suppress(Exception):  # It may not be defined past the run's end.
            facts[f"factor at step {step}"] = [float(f"{function(step):.9g}") for function in functions]
    return facts


class OptimizerSettings:
    """Owns the settings as this launch found them. `given` is the Trainer's `optimizers`."""

    def __init__(self, updaters: Sequence[Updater], given: Any, scheduled: Collection[str]) -> None:
        self.updaters = updaters
        self.scheduled = scheduled  # The `schedules` option sets these anew in every step.
        self._fresh = {
            updater.name: copy.deepcopy(updater.scheduler.state_dict())
            for updater in updaters
            if not isinstance(updater.scheduler, Schedule) and _is_fresh(updater.scheduler)
        }
        self.described: dict[str, Any] = {}  # What the user set here, and not through the options.
        for updater in updaters if given else ():
            own = given[updater.name] if isinstance(given, Mapping) else given
            self.described |= self._describe(updater, own)

    def _describe(self, updater: Updater, own: Any) -> dict[str, Any]:
        title = f"optimizer {updater.name}".strip()
        if isinstance(own, Mapping):
            return {title: plain(own)}
        scheduler = updater.scheduler
        kind = "lr_scheduler" if isinstance(scheduler, Schedule) else type(scheduler).__name__
        parts = {f"{title}, group {index}": group for index, group in enumerate(updater.settings)}
        if isinstance(scheduler, Schedule):  # It has set the first step's rate already.
            peaks = zip(parts.items(), scheduler.base_lrs, strict=True)
            parts = {part: {**group, "lr": peak} for (part, group), peak in peaks}
        elif updater.name in self._fresh:
            for index, each in enumerate([scheduler, *getattr(scheduler, "_schedulers", [])]):
                parts[f"{title}, schedule" + (f" {index}" if index else "")] = _facts(each)
        else:  # An earlier Trainer has stepped it, and it no longer shows what the user had set.
            parts = {}
        parts[f"{title}, schedule"] = parts.get(f"{title}, schedule", {}) | {"class": kind}
        return {
            f"{part}: {key}": value
            for part, settings in parts.items()
            for key, value in plain(settings).items()
            if key not in _INCIDENTAL and (not key.startswith("_") or key in ("_milestones", "_schedule_phases"))
        }

    def _groups(self) -> list[tuple[Updater, dict[str, Any], dict[str, Any]]]:
        return [
            (updater, group, settings)
            for updater in self.updaters
            for group, settings in zip(updater.optimizer.param_groups, updater.settings, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """For each group, the first and the present value of each setting that has moved."""
        moved = []
        for updater, group, settings in self._groups():
            first, now = plain(settings), plain({key: group[key] for key in group if key != "params"})
            if isinstance(updater.scheduler, Schedule):
                now.pop("lr", None)
            keys = [key for key in now if now[key] != first.get(key) and f"optimizer.{key}" not in self.scheduled]
            moved.append({key: [first.get(key), now[key]] for key in keys})
        return {"moved_settings": moved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The groups hold this launch's settings, and the schedulers the checkpoint's state."""
        groups, moved = self._groups(), state.get("moved_settings", [])
        for (_, group, settings), noted in zip(groups, moved if len(moved) == len(groups) else [], strict=False):
            for key, (first, now) in noted.items():
                if plain(settings).get(key) == first:
                    group[key] = tuple(now) if isinstance(settings.get(key), tuple) else now
        for updater in self.updaters:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch's schedulers warn of any call but the one after an update.
                if self._schedule_has_changed(updater, state.get("objects", {})):
                    self._replay(updater, state["step"], int(state["epoch"]))
                elif getattr(updater.scheduler, "cycle_momentum", False):
                    updater.scheduler.get_lr()  # It sets the momentum too, which older checkpoints did not note.

    def _schedule_has_changed(self, updater: Updater, saved: Mapping[str, Any]) -> bool:
        title = f"optimizer {updater.name}".strip()
        return updater.name in self._fresh and any(
            saved.get(key, value) != value for key, value in self.described.items() if key.startswith(f"{title}, ")
        )

    def _replay(self, updater: Updater, steps: int, epochs: int) -> None:
        """A scheduler's state holds its rates and its length too, and would overrule the new ones."""
        updater.scheduler.load_state_dict(copy.deepcopy(self._fresh[updater.name]))
        for group, settings in zip(updater.optimizer.param_groups, updater.settings, strict=True):
            group["lr"] = settings["lr"]
        for step in range(steps):
            updater.advance(step < epochs)
