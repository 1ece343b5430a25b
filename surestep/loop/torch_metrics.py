"""Support for torchmetrics objects in `metrics`.

They are recognized by the names of their classes, so surestep does not depend on the package. Their states are merged
here, gathered in CPU memory: torchmetrics' own sync needs every rank to have had a batch, and goes through the GPUs.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import torch

from ..backend import Ranks
from ..data.containers import map_tensors
from ..errors import SurestepError
from ..user_types import StateDict

if TYPE_CHECKING:
    from torchmetrics import Metric, MetricCollection

TorchMetric: TypeAlias = "Metric | MetricCollection"

_MAX_LOGGED_VALUES = 1000  # The most values that one metric may log, such as one value for each class.


def is_torchmetric(value: object) -> TypeGuard[TorchMetric]:
    return _is_single_metric(value) or is_metric_collection(value)


def _is_single_metric(value: object) -> "TypeGuard[Metric]":
    return _is_instance(value, "Metric")


def is_metric_collection(value: object) -> "TypeGuard[MetricCollection]":
    return _is_instance(value, "MetricCollection")


def _is_instance(value: object, class_name: str) -> bool:
    """Return whether `value` is an instance of the torchmetrics class of that name."""
    return any(
        base.__name__ == class_name and base.__module__.startswith("torchmetrics") for base in type(value).__mro__
    )


def compute_over_ranks(name: str, metric: TorchMetric, ranks: Ranks, *, has_updates: bool) -> dict[str, float]:
    """Return the metric's values over all ranks' batches. Several values are named name_0, name_1 and so on.

    `has_updates` says whether this rank's `metric` has seen a batch. All ranks call this together.
    """
    if is_metric_collection(metric):
        # A collection updates only one of the members that share a state. items() passes the state to the others.
        metric.items()
    members = [module for module in metric.modules() if _is_single_metric(module)]
    local_states = None
    if has_updates:
        local_states = [_state_on_host(member) for member in members]
    states_by_rank = [states for states in ranks.gather(local_states) if states]

    def compute() -> dict[str, float]:
        for index, member in enumerate(members):
            _merge_states(member, [states[index] for states in states_by_rank])
            member._to_sync = member.sync_on_compute = False  # The states are merged, and only rank 0 computes.
        return dict(_flatten(name, metric.compute()))

    return ranks.on_rank0(compute)


def _state_on_host(metric: "Metric") -> StateDict:
    return map_tensors(torch.Tensor.cpu, {name: getattr(metric, name) for name in metric._reductions})


def _merge_states(metric: "Metric", states: Sequence[StateDict]) -> None:
    """Give `metric` the ranks' joint state, by the reductions that it has registered for its own sync."""
    for name, reduce in metric._reductions.items():
        values = [map_tensors(lambda tensor: tensor.to(metric.device), state[name]) for state in states]
        if isinstance(values[0], list):
            setattr(metric, name, list(chain.from_iterable(values)))
        elif len(values) > 1:
            stacked = torch.stack(values)
            setattr(metric, name, reduce(stacked) if callable(reduce) else stacked)


def _flatten(name: str, result: object) -> Iterator[tuple[str, float]]:
    """Yield a name and a number for each value in what a metric's `compute()` has returned."""
    if isinstance(result, Mapping):
        for key, value in result.items():
            yield from _flatten(f"{name}_{key}" if name else str(key), value)
    elif not isinstance(result, torch.Tensor) or result.numel() > _MAX_LOGGED_VALUES:
        raise SurestepError(
            f'The metric "{name}" gives a curve or more than {_MAX_LOGGED_VALUES} values, which cannot be logged. '
            "Compute it from trainer.predict() instead."
        )
    elif result.numel() == 1:
        yield name, float(result)
    else:
        for index, value in enumerate(result):
            yield from _flatten(f"{name}_{index}", value)
