"""Add parameters to an optimizer in the middle of a run.

That happens when the `unfreeze` option or a hook makes a parameter trainable that no optimizer holds, or when the user
calls `add_param_group`. Checkpoints list each addition, so that a resume can repeat them before it loads the optimizer.

The functions act on an `Updater`, which holds one optimizer with its scheduler and options. That optimizer may be a
`JointOptimizer`, which presents several optimizers, its `parts`, as one.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NotRequired, TypedDict

from torch import Tensor, nn

from ..errors import SurestepError
from ..user_types import StateDict
from .factory import make_optimizer
from .joint import JointOptimizer, optimizers_in
from .schedules import Schedule
from .selection import NamedParameters, select_parameters
from .settings import to_json_settings
from .updater import Updater


class ParameterAddition(TypedDict):
    """The record of some parameters that were added to an optimizer, as a checkpoint stores it."""

    optimizer: str  # The Updater's name, which is "" if the user has not named the optimizer.
    names: list[str]  # The parameters' names.
    group: NotRequired[StateDict]  # The settings of their group, if the user made it with add_param_group.


def plan_additions(
    updaters: Sequence[Updater], named: NamedParameters, new_names: Sequence[str]
) -> list[ParameterAddition]:
    """Decide which optimizer takes each newly trainable parameter. A parameter that fits no optimizer is left out."""
    additions: list[ParameterAddition] = []
    remaining = list(new_names)
    for updater in updaters:
        if not updater.is_user_made:
            accepted = select_parameters(updater.name, updater.options.params, named)
        elif len(updaters) == 1 and not isinstance(updater.optimizer, JointOptimizer):
            accepted = named
        else:  # Nothing says which of the user's several optimizers is meant.
            continue
        names = [name for name in remaining if name in accepted]
        if names:
            additions.append({"optimizer": updater.name, "names": names})
            remaining = [name for name in remaining if name not in accepted]
    return additions


def adopt_user_groups(updater: Updater, names: Mapping[Tensor, str]) -> list[ParameterAddition]:
    """Register the groups that the user's code has made with `add_param_group`, and return their records."""
    # `initial_settings` has one entry for each group that the Updater already knows.
    new_groups = updater.optimizer.param_groups[len(updater.initial_settings) :]
    if not new_groups:
        return []
    if isinstance(updater.optimizer, JointOptimizer):
        # The user has added a group to one of its parts. This call raises the error that explains why that cannot work.
        updater.optimizer.add_param_group(new_groups[0])
    additions: list[ParameterAddition] = []
    for group in new_groups:
        if any(parameter not in names for parameter in group["params"]):
            raise SurestepError(
                "add_param_group was given tensors that were not parameters of the model when the Trainer was created. "
                "Build every layer before that, frozen, and set requires_grad when it should start training."
            )
        group_names = [names[parameter] for parameter in group["params"]]
        additions.append({"optimizer": updater.name, "names": group_names, "group": to_json_settings(group)})
    _sync_with_groups(updater)
    return additions


def add_parameters(
    updater: Updater, model: nn.Module, named: NamedParameters, group_settings: Mapping[str, object] | None
) -> None:
    """Add the parameters `named` to the optimizer. If `group_settings` are given, they form one new group."""
    optimizer = updater.optimizer
    if group_settings is not None:
        # JSON has turned tuples, such as Adam's betas, into lists.
        group = {key: tuple(value) if isinstance(value, list) else value for key, value in group_settings.items()}
        optimizer.add_param_group(group | {"params": list(named.values())})
    elif updater.is_user_made:  # They join the first group, since a user's scheduler would not know of a new one.
        optimizer.param_groups[0]["params"].extend(named.values())
    else:
        device = next(iter(named.values())).device
        new_optimizer = make_optimizer(updater.options, model, named, device, mid_run=True)
        if isinstance(optimizer, JointOptimizer):
            optimizer.parts += optimizers_in(new_optimizer)
        else:
            for group in new_optimizer.param_groups:
                optimizer.add_param_group(group)
    _sync_with_groups(updater)


def remove_parameters(updater: Updater, parameters: Collection[Tensor]) -> None:
    """Undo the latest addition, which added `parameters`. This is needed to go back and replay an earlier step."""
    for part in optimizers_in(updater.optimizer):
        for group in part.param_groups:
            group["params"][:] = [parameter for parameter in group["params"] if parameter not in parameters]
        while part.param_groups and not part.param_groups[-1]["params"]:
            part.param_groups.pop()
        for parameter in parameters:
            part.state.pop(parameter, None)
    if isinstance(updater.optimizer, JointOptimizer):
        updater.optimizer.parts = [part for part in updater.optimizer.parts if part.param_groups]
    group_count = len(updater.optimizer.param_groups)
    del updater.initial_settings[group_count:]
    if isinstance(updater.scheduler, Schedule):
        del updater.scheduler.base_lrs[len(updater.initial_settings) :]
    _sync_with_groups(updater)


def _sync_with_groups(updater: Updater) -> None:
    """Update the Updater after its groups have changed, and give new groups the schedule's current learning rate."""
    schedule = updater.scheduler
    if isinstance(schedule, Schedule):
        new_groups = updater.optimizer.param_groups[len(schedule.base_lrs) :]
        schedule.base_lrs += [group["lr"] for group in new_groups]
        schedule.step(schedule.last_epoch)
    updater.record_groups()
