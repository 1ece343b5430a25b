"""Probes: extra forward passes that find something out about the model, and must not change the run.

Every probe runs inside `probing()`. Its input is a few real examples from `sample_batch`, or for a language model the
fixed tokens of `sample_token_ids`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from .. import snapshot
from ..backend.model import eval_mode
from ..data.stream import is_stream
from ..errors import SurestepError
from ..user_types import Batch, Dataset, Example

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# What a model may raise when it is given a probe's batch that it was not written for.
PROBE_ERRORS = (TypeError, ValueError, AttributeError, LookupError, RuntimeError, AssertionError, SurestepError)


@contextmanager
def probing(
    model: nn.Module, *, training: bool = False, grad: bool = False, restore: Iterable[object] = ()
) -> Iterator[None]:
    """Run forward passes of `model` that leave no trace in the random generators or in its modules' modes.

    By default the model is in eval mode, autograd is off unless `grad` is set, and `torch.compile` is bypassed, so that
    no graph is compiled for the probe's shapes.

    With `training`, the passes run as those of a training step do. Afterwards the model's gradients are cleared, and
    its buffers, such as BatchNorm's statistics, get their values back.

    The objects in `restore` get their attributes back too: see snapshot.py. Include a model only if it has run
    before. Some layers, such as lazy and 8-bit ones, initialize themselves in their first forward pass, and that must
    not be undone.
    """
    with ExitStack() as stack:
        stack.enter_context(snapshot.preserved(restore))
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
