"""Carry the optimizers' hyperparameters across a resume.

A setting that the user has changed since the checkpoint takes effect. Any other setting continues from the value that
training had given it, such as the momentum that OneCycleLR cycles. To tell the two apart, a checkpoint stores both the
initial and the current value of each setting that has changed during training.
"""

import copy
import json
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType

from torch.optim.lr_scheduler import LRScheduler

from ..user_types import StateDict
from .scheduler_adapter import SchedulerAdapter, unwrap_scheduler
from .schedules import Schedule
from .updater import Updater

# These choose a kernel or count steps, and do not affect what is trained.
IRRELEVANT_KEYS = {"fused", "foreach", "capturable", "verbose", "last_epoch", "param_names"}
# Of a scheduler's private attributes, only these hold what the user has set. They are SequentialLR's and OneCycleLR's.
RELEVANT_PRIVATE_KEYS = {"_milestones", "_schedule_phases"}
# A LambdaLR's functions are compared by their values at these steps.
SAMPLED_STEPS = (0, 1, 10, 100, 1000, 10_000, 100_000)


class OptimizerSettings:
    """Holds the optimizers' settings as they were when this Trainer was made, and saves how training has changed them.

    Each of the `updaters` holds one optimizer with its scheduler. `optimizers` is the Trainer's argument of that name.
    `scheduled` has the keys of the `schedules` option, which varies values such as "optimizer.momentum" over the run.
    """

    def __init__(self, updaters: Sequence[Updater], optimizers: object, scheduled: Collection[str]) -> None:
        self.updaters = updaters
        self.scheduled = scheduled  # These settings are set anew in every step, so they need not be saved.
        # This maps an Updater's name to its scheduler's state before the first step, if the user made the scheduler.
        self._initial_states = {
            updater.name: copy.deepcopy(updater.scheduler.state_dict())
            for updater in updaters
            if not isinstance(updater.scheduler, Schedule) and _is_unstepped(updater.scheduler)
        }
        # This is what the user has set through `optimizers`, with keys such as "optimizer, group 0: lr". Checkpoints
        # store it under "objects", and a resume compares it.
        self.description: dict[str, object] = {}
        if optimizers:
            for updater in updaters:
                entry = optimizers[updater.name] if isinstance(optimizers, Mapping) else optimizers
                if isinstance(entry, Mapping):
                    self.description[_title(updater)] = to_json_settings(entry)
                else:
                    self.description |= self._describe_user_objects(updater)

    def _describe_user_objects(self, updater: Updater) -> dict[str, object]:
        """Return the settings of an optimizer and a scheduler that the user has made, as a flat dict."""
        title = _title(updater)
        scheduler = updater.scheduler
        sections: dict[str, StateDict] = {}
        if isinstance(scheduler, Schedule):
            # The schedule has already replaced each group's learning rate with that of the first step.
            for index, (settings, peak_lr) in enumerate(zip(updater.initial_settings, scheduler.base_lrs, strict=True)):
                sections[f"{title}, group {index}"] = {**settings, "lr": peak_lr}
            # The user gave no scheduler, so the name of the option that chooses one stands in for its class. A resume
            # then notices if the user adds or drops a scheduler. Checkpoints store this text, so it must not change.
            sections[f"{title}, schedule"] = {"class": "lr_scheduler"}
        elif updater.name in self._initial_states:
            for index, settings in enumerate(updater.initial_settings):
                sections[f"{title}, group {index}"] = settings
            sections[f"{title}, schedule"] = _describe_scheduler(scheduler)
            for number, part in enumerate(getattr(scheduler, "_schedulers", []), 1):
                sections[f"{title}, schedule {number}"] = _describe_scheduler(part)
        else:  # An earlier Trainer has stepped the scheduler, so it no longer shows what the user had set.
            sections[f"{title}, schedule"] = {"class": type(unwrap_scheduler(scheduler)).__name__}

        description = {}
        for section, settings in sections.items():
            for key, value in to_json_settings(settings).items():
                is_public = not key.startswith("_")
                if (is_public and key not in IRRELEVANT_KEYS) or key in RELEVANT_PRIVATE_KEYS:
                    description[f"{section}: {key}"] = value
        return description

    def state_dict(self) -> StateDict:
        """Return, for each parameter group, the initial and the current value of each setting that has changed."""
        changes = []
        for updater, group, settings in self._iterate_groups():
            initial = to_json_settings(settings)
            current = to_json_settings({key: value for key, value in group.items() if key != "params"})
            if isinstance(updater.scheduler, Schedule):  # It computes the learning rate from the step.
                current.pop("lr", None)
            changes.append(
                {
                    key: [initial.get(key), value]
                    for key, value in current.items()
                    if value != initial.get(key) and f"optimizer.{key}" not in self.scheduled
                }
            )
        return {"moved_settings": changes}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the settings that training had changed, unless the user has changed them since.

        `state` is the checkpoint's whole state. Call this once the schedulers have loaded their state, and the groups
        again hold the settings that this Trainer was given.
        """
        groups = list(self._iterate_groups())
        changes = state.get("moved_settings", [])
        if len(changes) == len(groups):
            for (_, group, settings), group_changes in zip(groups, changes, strict=True):
                for key, (initial, current) in group_changes.items():
                    # An equal value is left alone, or a built-in schedule would take it for one that a hook has set.
                    if to_json_settings(settings).get(key) == initial and to_json_settings(group).get(key) != current:
                        group[key] = tuple(current) if isinstance(settings.get(key), tuple) else current

        for updater in self.updaters:
            # torch's schedulers warn of any call but the one that follows an optimizer step.
            with warnings.catch_warnings(action="ignore"):
                if self._has_schedule_changed(updater, state.get("objects", {})):
                    self._fast_forward(updater, state["step"], int(state["epoch"]))
                elif getattr(updater.scheduler, "cycle_momentum", False):
                    updater.scheduler.get_lr()  # This sets the momentum, also where the checkpoint does not list it.

    def _iterate_groups(self) -> Iterator[tuple[Updater, StateDict, StateDict]]:
        """Yield each parameter group of the run as its Updater, the group itself, and its initial settings."""
        for updater in self.updaters:
            for group, settings in zip(updater.optimizer.param_groups, updater.initial_settings, strict=True):
                yield updater, group, settings

    def _has_schedule_changed(self, updater: Updater, saved: Mapping[str, object]) -> bool:
        """Whether the user's optimizer or scheduler has other settings than those `saved` in the checkpoint.

        A scheduler of which the checkpoint has no state counts as changed.
        """
        if updater.name not in self._initial_states:  # A built-in Schedule keeps its state, such as a plateau's cuts.
            return False
        if isinstance(updater.scheduler, SchedulerAdapter) and updater.scheduler.is_missing_from_checkpoint:
            return True
        prefix = f"{_title(updater)}, "
        return any(saved.get(key, value) != value for key, value in self.description.items() if key.startswith(prefix))

    def _fast_forward(self, updater: Updater, steps: int, epochs: int) -> None:
        """Step the user's changed scheduler from its initial state to where the checkpoint is.

        Its saved state cannot be used: that holds the old learning rates and length, which would overrule the new ones.
        """
        updater.scheduler.load_state_dict(copy.deepcopy(self._initial_states[updater.name]))
        for group, settings in zip(updater.optimizer.param_groups, updater.initial_settings, strict=True):
            group["lr"] = settings["lr"]
        for step in range(steps):
            updater.advance(ends_epoch=step < epochs)  # Only the number of epochs matters, and not where they end.


def to_json_settings(settings: Mapping[str, object]) -> StateDict:
    """Return the settings that JSON can hold, as they would be read back from it."""
    return json.loads(json.dumps({key: value for key, value in settings.items() if _fits_json(value)}))


def _fits_json(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(key, int | str) and _fits_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_fits_json, value))
    return isinstance(value, int | float | str | None)


def _title(updater: Updater) -> str:
    """Return a text such as "optimizer critic", or just "optimizer" if the Updater has no name."""
    return f"optimizer {updater.name}".strip()


def _is_unstepped(scheduler: LRScheduler) -> bool:
    """Whether the scheduler is at its first step. A ChainedScheduler leaves the counting to its parts."""
    if hasattr(scheduler, "last_epoch"):
        return scheduler.last_epoch == 0
    first_part = getattr(scheduler, "_schedulers", [None])[0]
    return getattr(first_part, "last_epoch", None) == 0


def _describe_scheduler(scheduler: LRScheduler) -> StateDict:
    """Return the scheduler's class and state, and a few values of any function that its state leaves out."""
    state = scheduler.user_state() if isinstance(scheduler, SchedulerAdapter) else scheduler.state_dict()
    description = {str(key): value for key, value in state.items()} if isinstance(state, Mapping) else {}
    for key, value in list(description.items()):
        if isinstance(value, LRScheduler):  # The user's scheduler wraps one of torch's.
            description |= {f"{key}.{name}": item for name, item in _describe_scheduler(value).items()}
    description["class"] = type(unwrap_scheduler(scheduler)).__name__
    lr_lambdas = getattr(scheduler, "lr_lambdas", ())
    functions = [function for function in lr_lambdas if isinstance(function, FunctionType | partial)]
    if functions:
        for step in SAMPLED_STEPS:
            with suppress(Exception):  # A function may not be defined past the end of the run.
                description[f"factor at step {step}"] = [float(f"{function(step):.9g}") for function in functions]
    return description
