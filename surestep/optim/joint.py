"""Present several optimizers that share one loss as a single optimizer.

A run has such optimizers if the user gives a list of them, or if Muon or SparseAdam leaves some parameters to AdamW.
The rest of surestep sees one optimizer and one scheduler, and so does a checkpoint.
"""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..errors import SurestepError
from ..user_types import StateDict


class JointOptimizer(Optimizer):
    """An optimizer whose parameter groups are those of its `parts`, in order."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.parts = list(parts)
        self.__setstate__({"defaults": {}})  # This sets up the base class without giving it groups of its own.

    @property
    def param_groups(self) -> list[StateDict]:  # type: ignore[override]
        return [group for part in self.parts for group in part.param_groups]

    @property
    def state(self) -> "_JointState":  # type: ignore[override]
        return _JointState(self.parts)

    def add_param_group(self, param_group: StateDict) -> None:
        raise SurestepError(
            "add_param_group cannot tell which of the run's optimizers is meant. Give that optimizer the parameters "
            "from the start, frozen, and set requires_grad when they should start training."
        )

    def step(self, closure: object = None) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad(set_to_none)

    def state_dict(self) -> StateDict:
        """Return the state in torch's format, with the parameters numbered consecutively across the parts.

        Whatever else a part's state dict holds is kept in the list "beside", which has one entry for each part.
        """
        joint: StateDict = {"state": {}, "param_groups": [], "beside": []}
        offset = 0
        for part in self.parts:
            part_state = part.state_dict()
            renumbered = _renumber(part_state, part_state["param_groups"], offset)
            joint["state"] |= renumbered["state"]
            joint["param_groups"] += renumbered["param_groups"]
            joint["beside"].append({key: value for key, value in part_state.items() if key not in renumbered})
            offset += _count_parameters(part)
        return joint

    def load_state_dict(self, state_dict: StateDict) -> None:
        groups = iter(state_dict["param_groups"])
        extras = iter(state_dict.get("beside", []))
        offset = 0
        for part in self.parts:
            part_groups = [next(groups) for _ in part.param_groups]
            part.load_state_dict(_renumber(state_dict, part_groups, -offset) | next(extras, {}))
            offset += _count_parameters(part)


class _JointState(Mapping[Tensor, StateDict]):
    """A view of the parts' `state` mappings as one. Each parameter's state stays in its own optimizer."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._owners: dict[Tensor, Optimizer] = {}
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                self._owners |= dict.fromkeys(group["params"], optimizer)

    def __getitem__(self, parameter: Tensor) -> StateDict:
        return self._owners[parameter].state[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return iter([parameter for optimizer in self._optimizers for parameter in optimizer.state])

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)


def _renumber(state_dict: StateDict, groups: Sequence[StateDict], offset: int) -> StateDict:
    """Return the part of an optimizer's state dict that belongs to `groups`, with `offset` added to each index."""
    state = state_dict["state"]
    indices = [index for group in groups for index in group["params"]]
    return {
        "state": {index + offset: state[index] for index in indices if index in state},
        "param_groups": [{**group, "params": [index + offset for index in group["params"]]} for group in groups],
    }


def _count_parameters(optimizer: Optimizer) -> int:
    return sum(len(group["params"]) for group in optimizer.param_groups)


class JointSchedule(LRScheduler):
    """A scheduler that steps one scheduler for each part of a JointOptimizer. Checkpoints store this class's name."""

    def __init__(self, optimizer: JointOptimizer, schedulers: Sequence[LRScheduler]) -> None:
        self.optimizer = optimizer
        self._schedulers = list(schedulers)  # torch's SequentialLR and ChainedScheduler use the same attribute.

    def step(self, epoch: int | None = None) -> None:
        for scheduler in self._schedulers:
            scheduler.step()

    def get_last_lr(self) -> list[float | Tensor]:
        return [lr for scheduler in self._schedulers for lr in scheduler.get_last_lr()]

    def state_dict(self) -> StateDict:
        return {"_parts": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        for scheduler, state in zip(self._schedulers, state_dict["_parts"], strict=True):
            scheduler.load_state_dict(state)


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """Return the parts of a JointOptimizer, or a list of just `optimizer`."""
    return optimizer.parts if isinstance(optimizer, JointOptimizer) else [optimizer]


def schedulers_in(scheduler: LRScheduler) -> list[LRScheduler]:
    """Return the parts of a JointSchedule, or a list of just `scheduler`."""
    return scheduler._schedulers if isinstance(scheduler, JointSchedule) else [scheduler]
