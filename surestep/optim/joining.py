"""Parameters that join an optimizer during the run. Each joining is noted, so that a resume can repeat it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..errors import SurestepError
from .build import Updater
from .from_options import make_optimizer
from .joint import JointOptimizer, optimizers_in
from .parameters import Named, chosen_for
from .schedules import Schedule
from .settings import plain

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
