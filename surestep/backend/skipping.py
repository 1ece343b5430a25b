"""Updates that are dropped although their gradient is finite."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from .base import Backend


@contextmanager
def stepping_only_if(accepts: Callable[[float], bool], zero: Any) -> Iterator[None]:
    """ZeRO knows the norm only inside its step. An optimizer that is shown no gradient there changes nothing."""
    hidden: dict[torch.Tensor, Any] = {}

    @cache  # The optimizer is stepped once for each group.
    def is_accepted() -> bool:
        return accepts(float(zero._global_grad_norm))

    def hide(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in () if is_accepted() else optimizer.param_groups:
            for partition in group["params"]:
                hidden[partition], partition.grad = partition.grad, None

    def give_back(*_: Any) -> None:
        while hidden:  # With offload, ZeRO uses them again.
            partition, gradient = hidden.popitem()
            partition.grad = gradient

    with zero.optimizer.register_step_pre_hook(hide), zero.optimizer.register_step_post_hook(give_back):
        yield


@contextmanager
def loss_scale_kept(backend: Backend) -> Iterator[None]:
    """Around trial steps, which fp16's scaler would count."""
    of_zero = vars(backend.wrapped.optimizer.loss_scaler) if backend.zero_stage else {}
    before, state = dict(of_zero), backend.scaler and backend.scaler.state_dict()
    try:
        yield
    finally:
        of_zero.update(before)
        if backend.scaler and state:
            backend.scaler.load_state_dict(state)
