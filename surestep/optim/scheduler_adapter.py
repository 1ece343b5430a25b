"""Makes a scheduler that is no torch `LRScheduler` into one, because Accelerate saves and loads no other kind.

Such a scheduler is one of timm's or DeepSpeed's, or any object of the user's with a `step` method. Its state is what
its `state_dict` returns. If it has none, its state is its attributes, which is how torch defines it too.
"""

import copy
import inspect
import logging
import re
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..errors import SurestepError
from ..user_types import StateDict

STATE_KEY = "adapted scheduler"  # The user's state lies under this key, beside the counts and the learning rates.
NUMPY_KEY = "was a NumPy value"  # An array is stored as {NUMPY_KEY: a tensor}, since checkpoints load no other class.
_COUNT_PARAMETER = re.compile(r".*(epoch|step|iter|update).*|[tin]")  # Such an argument of `step` takes a count.


class SchedulerAdapter(LRScheduler):
    """Steps, saves and loads the user's `scheduler`.

    Attributes:
        last_epoch: How often the scheduler's `step` has been called.
        counts_both: Whether it has timm's interface: `step` after each epoch, and `step_update` after each step. Such
            a scheduler knows itself which of the two it follows.
        is_missing_from_checkpoint: Whether the checkpoint that is being loaded has no state of this scheduler.
    """

    def __init__(self, scheduler: Any, optimizer: Optimizer) -> None:
        # The base class's __init__ is not called, because it would make a first step.
        self.scheduler = scheduler
        self.optimizer = optimizer
        self.last_epoch = 0
        self.counts_both = hasattr(scheduler, "step_update")
        self.is_missing_from_checkpoint = False
        if hasattr(scheduler, "base_lrs"):
            self.base_lrs = scheduler.base_lrs
        self._updates = 0
        self._name = type(scheduler).__name__
        self._has_state_dict = hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")
        self._takes_count = self._check_step_arguments()
        self._check_attributes()
        self.state_dict()  # A state that cannot be saved is refused now, and not at the first checkpoint.

    @classmethod
    def of(cls, scheduler: object, optimizer: Optimizer) -> Self:
        """Return the scheduler's adapter. A second Trainer gets the first one's, which knows how far it has come."""
        adapter = vars(optimizer).get("_surestep_adapter")
        if adapter is None or adapter.scheduler is not scheduler:
            adapter = vars(optimizer)["_surestep_adapter"] = cls(scheduler, optimizer)
        return adapter

    def _check_step_arguments(self) -> bool:
        """Return whether the scheduler's `step` needs a count. Raise if it needs anything else."""
        required = [
            parameter.name
            for parameter in inspect.signature(self.scheduler.step).parameters.values()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        needs_count = len(required) == 1 and bool(_COUNT_PARAMETER.fullmatch(required[0]))
        if required and (not needs_count or "loss" in required[0]):
            raise SurestepError(
                f"The {self._name}'s step() needs {', '.join(required)}, but a scheduler is given at most the number "
                "of the step or epoch. To follow a metric, leave it out and set lr_scheduler to reduce_on_plateau."
            )
        return needs_count

    def _check_attributes(self) -> None:
        if not self._has_state_dict and not hasattr(self.scheduler, "__dict__"):
            raise SurestepError(
                f"The {self._name} cannot be saved in a checkpoint. Give it state_dict and load_state_dict methods."
            )
        groups = self.optimizer.param_groups
        for name, value in getattr(self.scheduler, "__dict__", {}).items():
            if value is groups or any(value is group for group in groups):
                raise SurestepError(
                    f"The {self._name} keeps the optimizer's param_groups in {name}, but loading a checkpoint replaces "
                    "those. Keep the optimizer, and read its param_groups in step()."
                )

    # Stepping

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        if self._takes_count:
            self.scheduler.step(self.last_epoch)
        else:
            self.scheduler.step()

    def step_update(self) -> None:
        """Tell a scheduler with timm's interface that one more training step is done."""
        self._updates += 1
        self.scheduler.step_update(self._updates)

    def get_last_lr(self) -> list[float | torch.Tensor]:
        return [group["lr"] for group in self.optimizer.param_groups]

    # Saving and loading

    def user_state(self) -> Any:
        """Return the scheduler's own state, as it is."""
        return self.scheduler.state_dict() if self._has_state_dict else vars(self.scheduler)

    def state_dict(self) -> StateDict:
        state = self.user_state()
        if isinstance(state, Mapping):
            state = {
                key: value.state_dict() if isinstance(value, LRScheduler) else value
                for key, value in state.items()
                if not _is_made_by_the_program(value)
            }
        return {
            STATE_KEY: self._pack(state, "its state"),
            "last_epoch": self.last_epoch,
            "updates": self._updates,
            "learning_rates": copy.deepcopy(self.get_last_lr()),
        }

    def load_state_dict(self, state_dict: StateDict) -> None:
        self.is_missing_from_checkpoint = False
        if STATE_KEY not in state_dict:  # An earlier surestep has saved the scheduler's own state alone.
            self.scheduler.load_state_dict(state_dict)
            return
        state = _unpack(state_dict[STATE_KEY])
        current = self.user_state()
        if isinstance(current, Mapping):
            for key, value in current.items():
                if isinstance(value, LRScheduler):  # A warm-up may wrap one of torch's schedulers.
                    value.load_state_dict(state[key])
                if isinstance(value, LRScheduler) or _is_made_by_the_program(value):
                    state[key] = value
        if self._has_state_dict:
            self.scheduler.load_state_dict(state)
        else:
            vars(self.scheduler).update(state)
        self.last_epoch = state_dict["last_epoch"]
        self._updates = state_dict["updates"]
        for group, lr in zip(self.optimizer.param_groups, state_dict["learning_rates"], strict=False):
            group["lr"] = copy.deepcopy(lr)

    def _pack(self, value: object, place: str) -> object:
        """Return a copy of `value` that `torch.load` reads without running code. `place` names it in an error."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return {NUMPY_KEY: torch.from_numpy(np.array(value))}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        if isinstance(value, dict) and type(value) in (dict, OrderedDict, Counter):
            items = {self._pack(key, place): self._pack(item, f"{place}[{key!r}]") for key, item in value.items()}
            return type(value)(items)
        if isinstance(value, list | tuple | set) and type(value) in (list, tuple, set):
            return type(value)(self._pack(item, place) for item in value)
        raise SurestepError(
            f"The {self._name} cannot be saved in a checkpoint, because {place} has a {type(value).__name__}. Give it "
            "load_state_dict, and a state_dict that returns only numbers, strings, arrays, tensors, lists and dicts."
        )


def _is_made_by_the_program(value: object) -> bool:
    """Return whether `value` is no state, but something that the user's program makes anew at every launch."""
    return isinstance(value, Optimizer | torch.nn.Module | partial | Namespace | logging.Logger) or inspect.isroutine(
        value
    )


def _unpack(value: Any) -> Any:
    """Undo `_pack`. Tensors are copied, because they may be views of a checkpoint's file."""
    if isinstance(value, dict) and NUMPY_KEY in value:
        return value[NUMPY_KEY].numpy().copy()[()]
    if isinstance(value, dict):
        return type(value)({key: _unpack(item) for key, item in value.items()})
    if isinstance(value, list | tuple | set):
        return type(value)(map(_unpack, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def unwrap_scheduler(scheduler: LRScheduler) -> Any:
    """Return the object that the user has given, if `scheduler` is its adapter."""
    return scheduler.scheduler if isinstance(scheduler, SchedulerAdapter) else scheduler


def unwrap_numpy_numbers(scheduler: LRScheduler, optimizer: Optimizer) -> None:
    """Replace the NumPy numbers that a user's scheduler has computed, with which a checkpoint could not be loaded."""
    for group in optimizer.param_groups:
        for key, value in group.items():
            if isinstance(value, np.generic):
                group[key] = value.item()
    schedulers = [scheduler]
    for part in schedulers:
        schedulers += getattr(part, "_schedulers", [])
        if hasattr(part, "_last_lr"):
            part._last_lr = [lr.item() if isinstance(lr, np.generic) else lr for lr in part._last_lr]
