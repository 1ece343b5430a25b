"""Finds the options that have no effect, because the user has made the optimizer or the scheduler themselves."""

from collections.abc import Mapping, Sequence

from ..config import Config
from ..config.types import parse_arguments
from ..errors import SurestepError
from .factory import find_optimizer_class
from .joint import optimizers_in, schedulers_in
from .schedules import Schedule
from .settings import to_json_settings
from .updater import Updater

_OPTIMIZER_OPTIONS = ("optimizer", "optimizer_args", "lr", "weight_decay", "param_groups")
_SCHEDULER_OPTIONS = ("lr_scheduler", "lr_scheduler_args", "warmup_ratio", "warmup_steps", "final_lr")


def check_unused_options(updaters: Sequence[Updater], config: Config, origins: Mapping[str, str]) -> None:
    """Refuse an option that the user's own optimizer or scheduler would overrule.

    `origins` says where each option was set, as on the command line. An option that it lacks has gone to the user's
    task, which may have made those objects with it.
    """
    unused = {}
    if all(updater.is_user_made for updater in updaters):
        unused["optimizer"] = [
            name for name in _OPTIMIZER_OPTIONS if config.given(name) and not _agrees(name, config, updaters)
        ]
    schedulers = [part for updater in updaters for part in schedulers_in(updater.scheduler)]
    if not any(isinstance(scheduler, Schedule) for scheduler in schedulers):
        unused["scheduler"] = [name for name in _SCHEDULER_OPTIONS if config.given(name) and getattr(config, name)]

    conflicts = [
        f"{origins[name]} sets {name} to {getattr(config, name)}, but your own {what} keeps its settings"
        for what, names in unused.items()
        for name in names
        if name in origins
    ]
    if conflicts:
        lines = "\n  ".join(["These options would have no effect:", *conflicts])
        raise SurestepError(f"{lines}\nRemove them there, or create your optimizer or scheduler with those values.")


def _agrees(option: str, config: Config, updaters: Sequence[Updater]) -> bool:
    """Return whether the user's optimizers already have the option's value."""
    value = getattr(config, option)
    groups = [to_json_settings(group) for updater in updaters for group in updater.initial_settings]
    if option == "optimizer":
        wanted = find_optimizer_class(value)
        return all(isinstance(part, wanted) for updater in updaters for part in optimizers_in(updater.optimizer))
    if option == "optimizer_args":
        arguments = to_json_settings(parse_arguments(value))
        return all(group.get(key) == argument for group in groups for key, argument in arguments.items())
    if option == "lr":
        peaks = [peak for updater in updaters for peak in updater.peak_learning_rates()]
        return value in peaks or any(group.get("max_lr") == value for group in groups)  # OneCycleLR notes its peak.
    if option == "weight_decay":
        return any(group.get("weight_decay", 0) == value for group in groups)
    return not value
