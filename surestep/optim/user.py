"""Optimizers and schedulers that the user has made, and checks on any optimizer.

Several optimizers on one loss, which the rest of surestep takes for one. So does a checkpoint.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..config import Config
from ..config.options import Optimization
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage.tensors import DTYPES
from .parameters import Replaced, sparse_tables
from .schedules import RunLength, Schedule, plateau_arguments

log = WrappedLogger(__name__)


class _States(Mapping[torch.Tensor, Any]):
    """Each parameter's state, where its own optimizer keeps it."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.parts = parts
        self.owners = {each: part for part in parts for group in part.param_groups for each in group["params"]}

    def __getitem__(self, parameter: torch.Tensor) -> Any:
        return self.owners[parameter].state[parameter]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter([parameter for part in self.parts for parameter in part.state])

    def __len__(self) -> int:
        return sum(len(part.state) for part in self.parts)


def _shifted(state_dict: Mapping[str, Any], groups: Sequence[dict[str, Any]], by: int) -> dict[str, Any]:
    """The part of a state dict that belongs to `groups`, with other numbers for its parameters."""
    state = state_dict["state"]
    return {
        "state": {number + by: state[number] for group in groups for number in group["params"] if number in state},
        "param_groups": [{**group, "params": [number + by for number in group["params"]]} for group in groups],
    }


def _size(optimizer: Optimizer) -> int:
    return sum(len(group["params"]) for group in optimizer.param_groups)


class JointOptimizer(Optimizer):
    """Its groups are those of its parts, in order."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.parts = list(parts)
        self.__setstate__({"defaults": {}})  # The base class's set-up, without groups of its own.

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.parts for group in part.param_groups]

    @property
    def state(self) -> _States:  # type: ignore[override]
        return _States(self.parts)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise SurestepError(
            "add_param_group cannot tell which of the run's optimizers is meant. Give that optimizer the parameters "
            "from the start, frozen, and set requires_grad when they are to train."
        )

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        whole: dict[str, Any] = {"state": {}, "param_groups": [], "beside": []}
        first = 0
        for part in self.parts:
            own = part.state_dict()
            shifted = _shifted(own, own["param_groups"], first)
            whole["state"] |= shifted["state"]
            whole["param_groups"] += shifted["param_groups"]
            whole["beside"].append({key: value for key, value in own.items() if key not in shifted})
            first += _size(part)
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups, beside = iter(state_dict["param_groups"]), iter(state_dict.get("beside", []))
        first = 0
        for part in self.parts:
            its_groups = [next(groups) for _ in part.param_groups]
            part.load_state_dict(_shifted(state_dict, its_groups, -first) | next(beside, {}))
            first += _size(part)


class JointSchedule(LRScheduler):
    """One scheduler for each part of a JointOptimizer."""

    def __init__(self, optimizer: JointOptimizer, schedulers: Sequence[Any]) -> None:
        self.optimizer = optimizer
        self._schedulers = list(schedulers)  # The name that torch's own chains have for their parts.

    def step(self, epoch: int | None = None) -> None:
        for scheduler in self._schedulers:
            scheduler.step()

    def get_last_lr(self) -> list[Any]:
        return [rate for scheduler in self._schedulers for rate in scheduler.get_last_lr()]

    def state_dict(self) -> dict[str, Any]:
        return {"_parts": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for scheduler, state in zip(self._schedulers, state_dict["_parts"], strict=True):
            scheduler.load_state_dict(state)


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.parts if isinstance(optimizer, JointOptimizer) else [optimizer]


def schedulers_in(scheduler: Any) -> list[Any]:
    return scheduler._schedulers if isinstance(scheduler, JointSchedule) else [scheduler]


def kind_of(optimizer: Optimizer) -> str:
    return " + ".join(dict.fromkeys(type(part).__name__ for part in optimizers_in(optimizer)))


def has_modes(optimizer: Optimizer) -> bool:
    """A schedule-free optimizer trains at other weights than those to use, and has train() and eval() to switch."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


OF_THE_OPTIMIZER = ("optimizer", "optimizer_args", "lr", "weight_decay", "param_groups")
OF_THE_SCHEDULE = ("lr_scheduler", "lr_scheduler_args", "warmup_ratio", "warmup_steps", "final_lr")
TAKE_SPARSE = (torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad)


def _flat(given: Any) -> Iterator[Any]:
    if isinstance(given, list | tuple):
        for each in given:
            yield from _flat(each)
    elif given is not None:
        yield given


def _paired(given: Any) -> dict[Optimizer, Any]:
    """Each optimizer with its scheduler, or None."""
    items = list(_flat(given))
    pairs: dict[Optimizer, Any] = {each: None for each in items if isinstance(each, Optimizer)}
    for each in [each for each in items if not isinstance(each, Optimizer)]:
        if not pairs or not hasattr(each, "step"):
            raise SurestepError(
                f"optimizers holds {each!r}. Give a torch.optim.Optimizer, (optimizer, scheduler), a list of those "
                "for one loss, or a mapping from names to their settings for a loss each."
            )
        kind, its_own = type(each).__name__, getattr(each, "optimizer", next(iter(pairs)))
        if isinstance(each, ReduceLROnPlateau):
            raise SurestepError(
                "A ReduceLROnPlateau needs a figure. Leave it out, and set lr_scheduler to reduce_on_plateau."
            )
        if its_own not in pairs:
            raise SurestepError(f"The {kind} was made for an optimizer that is not in optimizers. Give that one.")
        if pairs[its_own] is not None:
            raise SurestepError(
                f"The {kind} is the second scheduler of one optimizer. Join them in torch's SequentialLR or "
                "ChainedScheduler."
            )
        if not isinstance(each, LRScheduler) and len(pairs) == 1:
            log.warning(f"The {kind} is no torch LRScheduler, so checkpoints leave it out and a resume restarts it.")
        pairs[its_own] = each
    if not pairs:
        raise SurestepError(f"optimizers holds {given!r}, and no optimizer. Give one, or leave it out.")
    if any(isinstance(each, torch.optim.LBFGS) for each in pairs):
        raise SurestepError("LBFGS repeats the forward pass inside its step, which surestep cannot do. Use another.")
    return pairs


def take_given(given: Any, options: Optimization, length: RunLength) -> tuple[Optimizer, Any]:
    """One optimizer, and its scheduler unless the options are to make that."""
    pairs = _paired(given)
    if len(pairs) == 1:
        return next(iter(pairs.items()))
    joint = JointOptimizer(list(pairs))
    if not any(pairs.values()):
        return joint, None
    if plateau_arguments(options) is not None:
        raise SurestepError("reduce_on_plateau lowers the rates of all optimizers in a list. Drop their schedulers.")
    return joint, JointSchedule(joint, [pairs[each] or Schedule.from_options(each, options, length) for each in pairs])


def replace_parameters(optimizer: Optimizer, replaced: Replaced) -> None:
    for part in optimizers_in(optimizer):
        for group in part.param_groups:
            group["params"][:] = [replaced.get(each, each) for each in group["params"]]
        for old in [each for each in part.state if each in replaced]:
            part.state[replaced[old]] = state = part.state.pop(old)
            for key, value in state.items():  # Some optimizers make their state before the first step.
                if torch.is_tensor(value) and value.dtype == old.dtype and value.dtype in DTYPES.values():
                    state[key] = value.to(replaced[old].dtype)


def with_replaced(given: Any, replaced: Replaced) -> Any:
    """The Trainer's `optimizers`, for a model whose parameters have been sharded since the user chose them."""
    if not replaced:
        return given
    if not isinstance(given, Mapping):
        for each in _flat(given):
            if isinstance(each, Optimizer):
                replace_parameters(each, replaced)
        return given
    if isinstance(listed := given.get("params"), Collection) and not isinstance(
        listed, str | Mapping | torch.nn.Module
    ):
        return {**given, "params": [replaced.get(each, each) for each in listed]}
    return {name: with_replaced(each, replaced) for name, each in given.items()}


def warn_of_unused_options(config: Config, makes_optimizer: bool, makes_schedule: bool) -> None:
    for names, is_used, owner in (
        (OF_THE_OPTIMIZER, makes_optimizer, "optimizer"),
        (OF_THE_SCHEDULE, makes_schedule, "scheduler"),
    ):
        if not is_used and (unused := [name for name in names if config.given(name)]):
            log.warning(f"Your own {owner} keeps its settings, so these options are not used: {', '.join(unused)}.")


def check_optimizers(model: torch.nn.Module, optimizers: Sequence[Optimizer], config: Config) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}
    held = [
        (part, parameter)
        for optimizer in optimizers
        for part in optimizers_in(optimizer)
        for group in part.param_groups
        for parameter in group["params"]
    ]
    for parameter, count in Counter(parameter for _, parameter in held).items():
        if parameter not in names:
            raise SurestepError(
                f"An optimizer holds a tensor of shape {list(parameter.shape)} that is no parameter of the model or of "
                "loss_fn. Make it part of one of them."
            )
        if count > 1:
            raise SurestepError(f"{names[parameter]} belongs to {count} optimizers. Give each parameter to one.")
    sparse = sparse_tables(model)
    for part, parameter in held:
        is_torchs = type(part).__module__.startswith("torch.optim.")
        if parameter in sparse and parameter.requires_grad and is_torchs and not isinstance(part, TAKE_SPARSE):
            raise SurestepError(
                f"{names[parameter]} has sparse gradients, which {type(part).__name__} cannot take. Set optimizer to "
                "sparseadam, which leaves the other parameters to AdamW, or build the embedding with sparse=False."
            )
    if any(has_modes(part) for part, _ in held) and not config.given("lr_scheduler"):
        log.warning(
            "A schedule-free optimizer needs no decay, but the default is linear. Set lr_scheduler to constant."
        )
