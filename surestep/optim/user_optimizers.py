"""Check and adapt the optimizers and schedulers that the user has made and passed as the Trainer's `optimizers`.

That argument is an optimizer, an (optimizer, scheduler) pair, or a list of those. For a run with one loss for each
optimizer, it can also be a mapping from names to such values, or to dicts of optimizer options.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..config.options import OptimizationOptions
from ..errors import SurestepError
from ..storage.tensors import HALF_DTYPES
from .joint import JointOptimizer, JointSchedule, optimizers_in
from .scheduler_adapter import SchedulerAdapter
from .schedules import RunLength, Schedule, plateau_arguments
from .selection import ParameterReplacements


def resolve_optimizer(
    optimizers: object, options: OptimizationOptions, length: RunLength
) -> tuple[Optimizer, LRScheduler | None]:
    """Return `optimizers` as one optimizer and one scheduler. The scheduler is None if the user has given none.

    Several optimizers are wrapped in a JointOptimizer, and their schedulers in a JointSchedule.
    """
    schedulers = _pair_with_schedulers(optimizers)
    if len(schedulers) == 1:
        return next(iter(schedulers.items()))
    joint = JointOptimizer(list(schedulers))
    if not any(schedulers.values()):
        return joint, None
    if plateau_arguments(options) is not None:
        raise SurestepError(
            "reduce_on_plateau lowers the learning rates of all optimizers in a list. Remove their schedulers."
        )
    parts = [scheduler or make_schedule(optimizer, options, length) for optimizer, scheduler in schedulers.items()]
    return joint, JointSchedule(joint, parts)


def make_schedule(optimizer: Optimizer, options: OptimizationOptions, length: RunLength) -> Schedule:
    """Return the built-in schedule that the options describe, for an optimizer that has no scheduler of the user's."""
    return Schedule(optimizer, options, length, [part for part in optimizers_in(optimizer) if is_schedule_free(part)])


def _pair_with_schedulers(optimizers: object) -> dict[Optimizer, LRScheduler | None]:
    """Return the scheduler of each optimizer in `optimizers`, or None for one that has no scheduler."""
    items = list(_flatten(optimizers))
    schedulers: dict[Optimizer, LRScheduler | None] = {item: None for item in items if isinstance(item, Optimizer)}
    for item in items:
        if isinstance(item, Optimizer):
            continue
        if not schedulers or not hasattr(item, "step"):
            raise SurestepError(
                f"optimizers contains {item!r}. Give a torch.optim.Optimizer, (optimizer, scheduler), a list of those "
                "for one loss, or a mapping from names to their settings, for optimizers that each have their own loss."
            )
        attributes = getattr(item, "__dict__", {}).values()
        if any(isinstance(part, ReduceLROnPlateau) for part in (item, *attributes)):  # timm's wraps that of torch.
            raise SurestepError(
                "A ReduceLROnPlateau needs a metric. Leave it out, and set lr_scheduler to reduce_on_plateau."
            )
        class_name = type(item).__name__
        held_optimizers = [value for value in attributes if isinstance(value, Optimizer)]
        optimizer = getattr(item, "optimizer", (held_optimizers or list(schedulers))[0])
        if optimizer not in schedulers:
            raise SurestepError(
                f"The {class_name} was created for an optimizer that is not in optimizers. Pass that optimizer too, or "
                "create the scheduler for the one that you pass."
            )
        if schedulers[optimizer] is not None:
            raise SurestepError(
                f"The {class_name} is the second scheduler of one optimizer. Join them in torch's SequentialLR or "
                "ChainedScheduler."
            )
        schedulers[optimizer] = item if isinstance(item, LRScheduler) else SchedulerAdapter.of(item, optimizer)
    if not schedulers:
        raise SurestepError(
            f"optimizers is {optimizers!r}, which contains no optimizer. Give one, or leave the argument out."
        )
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in schedulers):
        raise SurestepError(
            "LBFGS repeats the forward pass inside its step, which surestep cannot do. Use another optimizer."
        )
    return schedulers


def _flatten(value: object) -> Iterator[object]:
    """Yield the items of nested lists and tuples, except for None."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flatten(item)
    elif value is not None:
        yield value


def is_schedule_free(optimizer: Optimizer) -> bool:
    """Whether the optimizer has train() and eval(), which switch between its weights for training and evaluation."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def apply_replacements(optimizers: object, replacements: ParameterReplacements) -> object:
    """Return the Trainer's `optimizers` for a model whose parameters have been sharded since the user chose them.

    `replacements` maps each original parameter to the one that has taken its place. Optimizer objects are changed in
    place. Mappings are copied.
    """
    if not replacements:
        return optimizers
    if not isinstance(optimizers, Mapping):
        for item in _flatten(optimizers):
            if isinstance(item, Optimizer):
                replace_parameters(item, replacements)
        return optimizers
    # The mapping holds either one optimizer's settings, whose "params" may list parameters, or optimizers by name.
    params = optimizers.get("params")
    if isinstance(params, Collection) and not isinstance(params, str | Mapping | torch.nn.Module):
        return {**optimizers, "params": [replacements.get(selector, selector) for selector in params]}
    return {name: apply_replacements(value, replacements) for name, value in optimizers.items()}


def replace_parameters(optimizer: Optimizer, replacements: Mapping[Any, torch.Tensor]) -> None:
    """Make `optimizer` step the replacements of its parameters, and move their state over."""
    for part in optimizers_in(optimizer):
        for group in part.param_groups:
            group["params"][:] = [replacements.get(parameter, parameter) for parameter in group["params"]]
        # Some optimizers, such as Adagrad, create their state before the first step.
        for old in [parameter for parameter in part.state if parameter in replacements]:
            new = replacements[old]
            state = part.state.pop(old)
            part.state[new] = state
            for key, value in state.items():
                # The 16-bit state of a 16-bit parameter takes the dtype of the fp32 copy that replaces it.
                if torch.is_tensor(value) and value.dtype == old.dtype and value.dtype in HALF_DTYPES.values():
                    state[key] = value.to(new.dtype)
