"""Gives lazy modules their shapes, which the optimizer and the ranks need before the first step.

Extra forward passes that leave no trace in what a model or a loss collects, such as its predictions.
"""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from .. import seeding
from ..backend.model import UserModel, eval_mode
from ..data import user_loader
from ..data.datasets import named_sets
from ..data.hashing import preserve_dataset_state, refill
from ..data.loader import BatchLoader
from ..data.pipeline import BatchToDevice
from ..data.stream import is_stream
from ..errors import SurestepError
from ..messages import some
from .objective import Objective

CONTAINERS = (list, dict, set, deque)
PLAIN = (int, float, str, type(None), torch.Tensor, *CONTAINERS)
MOST_VALUES = 1 << 24  # A larger tensor is a table, and collects nothing.


def used_by(model: nn.Module, loss_fn: Any) -> list[Any]:
    """Both, and what their code uses besides its arguments."""
    used = [model, loss_fn]
    for code in (getattr(loss_fn, "forward", loss_fn), type(model).forward):
        if inspect.isfunction(code) or inspect.ismethod(code):
            found = inspect.getclosurevars(code)
            used += [*found.globals.values(), *found.nonlocals.values()]
    return used


def _put_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if tensor.shape == values.shape and not torch.equal(tensor, values):  # An expanded one cannot be written to.
        tensor.data.copy_(values)


def _is_a_tally(value: Any) -> bool:
    """An object of numbers and lists, such as an AverageMeter."""
    has_attributes = hasattr(value, "__dict__") and not callable(value)
    return has_attributes and all(isinstance(each, PLAIN) for each in vars(value).values())


def _undoing(value: Any, depth: int = 2) -> Iterator[Callable[[], Any]]:
    """It keeps out of a module's private attributes and of larger objects, where DeepSpeed has its own state."""
    if isinstance(value, torch.Tensor):
        if not isinstance(value, nn.Parameter) and value.layout == torch.strided and value.numel() <= MOST_VALUES:
            yield partial(_put_back, value, value.detach().clone())
    elif isinstance(value, nn.Module):
        for module in value.modules():
            public = {key: each for key, each in vars(module).items() if not key.startswith(("_", "ds_"))}
            yield partial(vars(module).update, public)
            yield partial(module._buffers.update, dict(module._buffers))
            for part in (*public.values(), *module.buffers(recurse=False)):
                yield from () if isinstance(part, nn.Module) else _undoing(part, 1)
    elif isinstance(value, CONTAINERS):
        yield partial(refill, value, copy.copy(value))
        for part in list(value.values()) if isinstance(value, dict) and depth else ():
            yield from _undoing(part, depth - 1) if isinstance(part, CONTAINERS) else ()
    elif _is_a_tally(value):
        yield from _undoing(vars(value), depth)


@contextmanager
def restore_attributes(used: list[Any]) -> Iterator[None]:
    undo = [each for value in used for each in _undoing(value)]
    try:
        with seeding.preserved():
            yield
    finally:
        for put_back in undo:
            put_back()


def _lazy(model: torch.nn.Module) -> list[str]:
    tensors = chain(model.named_parameters(), model.named_buffers())
    return [name for name, tensor in tensors if torch.nn.parameter.is_lazy(tensor)]


def materialize(
    model: UserModel, objective: Objective, datasets: list[Any], batch_loader: BatchLoader, place: BatchToDevice
) -> None:
    """One pass over the first examples of the first dataset that there is. Its random numbers come from the seed."""
    dataset = next((each for given in datasets for each in named_sets(given).values()), None)
    if dataset is not None and _lazy(model.whole):
        collate_fn = batch_loader.collate_fn
        if isinstance(dataset, DataLoader):
            dataset, collate_fn, _ = user_loader.for_eval(dataset)
        for module in (model.whole, *model.companions.values()):
            module.to(place.device)
        with preserve_dataset_state(dataset), torch.set_grad_enabled(True), eval_mode(model.whole):
            seeding.reseed(batch_loader.seed, seeding.START, 1)
            examples = islice(dataset, 2) if is_stream(dataset) else (dataset[i] for i in range(min(2, len(dataset))))
            batch = place(collate_fn(list(examples)))
            output = objective.call(model.module, batch)
            if _lazy(model.whole):
                objective.scalars(output, batch)
    if left := _lazy(model.whole):
        raise SurestepError(
            f"{some(left)} is lazy, and has no shape yet: no pass over the data in eval mode reaches it. Call the "
            "model on one batch before you make the Trainer."
        )
