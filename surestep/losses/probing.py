"""Probes: extra forward passes that find something out about the model, and must not change the run.

Every probe runs inside `probing()`. Its input is a few real examples from `sample_batch`, or for a language model the
fixed tokens of `sample_token_ids`.
"""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from .. import seeding
from ..backend.model import eval_mode
from ..data.dataset_state import restore_container
from ..data.stream import is_stream
from ..errors import SurestepError
from ..user_types import Batch, Dataset, Example

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# What a model may raise when it is given a probe's batch that it was not written for.
PROBE_ERRORS = (TypeError, ValueError, AttributeError, LookupError, RuntimeError, AssertionError, SurestepError)

_CONTAINERS = (list, dict, set, deque)
_PLAIN_TYPES = (int, float, str, type(None), torch.Tensor, *_CONTAINERS)
_MAX_RESTORED_NUMEL = 1 << 24  # A larger tensor is assumed to be a lookup table that is never written to.


@contextmanager
def probing(
    model: nn.Module, *, training: bool = False, grad: bool = False, restore: Iterable[object] = ()
) -> Iterator[None]:
    """Run forward passes of `model` that leave no trace in the random generators or in its modules' modes.

    By default the model is in eval mode, autograd is off unless `grad` is set, and `torch.compile` is bypassed, so that
    no graph is compiled for the probe's shapes.

    With `training`, the passes run as those of a training step do. Afterwards the model's gradients are cleared, and
    its buffers, such as BatchNorm's statistics, get their values back.

    The objects in `restore` get their attributes back too: see `restore_attributes`. Include a model only if it has run
    before. Some layers, such as lazy and 8-bit ones, initialize themselves in their first forward pass, and that must
    not be undone.
    """
    with ExitStack() as stack:
        stack.enter_context(restore_attributes(restore))
        stack.enter_context(torch.set_grad_enabled(grad or training))
        if training:
            stack.enter_context(_temporary_training(model))
        else:
            stack.enter_context(eval_mode(model))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def _temporary_training(model: nn.Module) -> Iterator[None]:
    """Put the model in training mode, and afterwards undo what training passes have done to it."""
    saved_buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with ExitStack() as stack:
        if not model.training:  # In a model that is in training mode already, some parts may be meant to stay in eval.
            stack.enter_context(eval_mode(model))  # On exit, this gives each module its mode back.
            model.train()
        try:
            yield
        finally:
            model.zero_grad()
            for buffer, values in saved_buffers:
                buffer.copy_(values)


def sample_batch(dataset: Dataset, collate_fn: Callable[[list[Example]], Batch], size: int = 2) -> Batch:
    """Collate the first `size` examples of a map-style or iterable dataset."""
    if is_stream(dataset):
        return collate_fn(list(islice(dataset, size)))
    return collate_fn([dataset[index] for index in range(min(size, len(dataset)))])


def sample_token_ids(model: "PreTrainedModel", first_id: int = 1) -> np.ndarray:
    """Return two different rows of eight token ids from `first_id` on, all within the model's vocabulary."""
    vocab_size = getattr(model.get_input_embeddings(), "num_embeddings", 4)
    return (np.array([[0, 1, 2, 0, 2, 1, 1, 0], [2, 0, 0, 1, 0, 2, 1, 2]], np.int64) + first_id) % vocab_size


def sees_later_tokens(get_logits: Callable[[np.ndarray], torch.Tensor], token_ids: np.ndarray, is_16_bit: bool) -> bool:
    """Return whether a language model's logits depend on the tokens that come after their position.

    In a mixture of experts, other tokens change the rounding a little. So the effect of the later tokens on the earlier
    logits is compared with the effect of the earlier tokens on the later logits.

    Args:
        get_logits: Runs the model on one row of token ids, and returns a vector of logits for each.
        token_ids: Two different rows.
        is_16_bit: Whether the model computes in 16 bits.
    """
    row, other = token_ids
    middle = len(row) // 2
    logits = get_logits(row).float()
    with_other_end = get_logits(np.concatenate([row[:middle], other[middle:]])).float()
    with_other_start = get_logits(np.concatenate([other[:middle], row[middle:]])).float()
    without_end = get_logits(row[:middle]).float()  # Padding would change a model for which even their number counts.
    effect_of_later = torch.maximum((with_other_end - logits)[:middle].norm(), (without_end - logits[:middle]).norm())
    effect_of_earlier = (with_other_start - logits)[middle:].norm()
    rounding = 1e-5 * logits[:middle].norm()
    return bool(effect_of_later > rounding + (0.25 if is_16_bit else 1e-3) * effect_of_earlier)


def objects_used_by(model: nn.Module, loss_fn: object) -> list[object]:
    """Return the model, the loss function, and the globals and closure variables that their code refers to."""
    objects = [model, loss_fn]
    for function in (getattr(loss_fn, "forward", loss_fn), type(model).forward):
        if inspect.isfunction(function) or inspect.ismethod(function):
            variables = inspect.getclosurevars(function)
            objects += [*variables.globals.values(), *variables.nonlocals.values()]
    return objects


@contextmanager
def restore_attributes(objects: Iterable[object]) -> Iterator[None]:
    """On exit, restore the random generators, and whatever a forward pass may have collected in `objects`.

    That covers lists of predictions, counters, buffers and objects like an AverageMeter. It leaves out parameters,
    modules' private attributes and more complex objects, where DeepSpeed keeps its own state.
    """
    undo_actions = [action for value in objects for action in _snapshot(value)]
    try:
        with seeding.preserved():
            yield
    finally:
        for undo in undo_actions:
            undo()


def _snapshot(value: object, depth: int = 2) -> Iterator[Callable[[], object]]:
    """Yield functions that put `value` back as it is now. Nested dicts are followed for `depth` levels."""
    if isinstance(value, torch.Tensor):
        is_small_and_dense = value.layout == torch.strided and value.numel() <= _MAX_RESTORED_NUMEL
        if is_small_and_dense and not isinstance(value, nn.Parameter):
            yield partial(_restore_tensor, value, value.detach().clone())
    elif isinstance(value, nn.Module):
        for module in value.modules():
            yield from _snapshot_module(module)
    elif isinstance(value, _CONTAINERS):
        yield partial(restore_container, value, copy.copy(value))
        if isinstance(value, dict) and depth:
            for item in list(value.values()):
                if isinstance(item, _CONTAINERS):
                    yield from _snapshot(item, depth - 1)
    elif _is_accumulator(value):
        yield from _snapshot(vars(value), depth)


def _snapshot_module(module: nn.Module) -> Iterator[Callable[[], object]]:
    """Yield functions that restore the public attributes and the buffers of one module, without its children."""
    # Names that start with "ds_" are DeepSpeed's.
    public = {name: value for name, value in vars(module).items() if not name.startswith(("_", "ds_"))}
    yield partial(vars(module).update, public)
    yield partial(module._buffers.update, dict(module._buffers))
    for value in (*public.values(), *module.buffers(recurse=False)):
        if not isinstance(value, nn.Module):
            yield from _snapshot(value, depth=1)


def _restore_tensor(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # An unchanged tensor is left alone, because an expanded one cannot be written to.
    if tensor.shape == values.shape and not torch.equal(tensor, values):
        tensor.data.copy_(values)


def _is_accumulator(value: object) -> bool:
    """Return whether `value` is an object that holds only numbers, tensors and containers, as an AverageMeter does."""
    if callable(value) or not hasattr(value, "__dict__"):
        return False
    return all(isinstance(attribute, _PLAIN_TYPES) for attribute in vars(value).values())
