"""Two hooks that make a transformers model return a loss in chunks in place of its logits.

"In chunks" means a few tokens at a time, so that the logits of the whole batch never have to be in memory.

A pre-hook on the output layer (the "head") keeps the hidden states, and passes on only one token, so that the model
computes almost no logits. A hook on the model then computes the loss from those hidden states, and puts it into the
output. That happens inside the model's call, so DDP, FSDP and ZeRO see the loss as one of the model's results.

The hooks do nothing outside `requesting_loss`, so a model that is called in any other way still returns its logits.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from ..errors import SurestepError
from ..user_types import ModelOutput
from .chunked import head_losses, reduce_over_labels
from .linear import CrossEntropySpec, autocast_dtype

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class LossRequest:
    """The loss that the hooks are to add to the output of one call."""

    labels: torch.Tensor  # Already shifted: each position has the label that it predicts.
    label_indices: torch.Tensor | None  # Where the flattened labels are not -100, if the collator provides that.
    reduction: str
    spec: CrossEntropySpec  # The scale and soft cap of the logits, and the label smoothing.
    is_chunked: bool  # Otherwise the model computes its logits, and the loss is taken from those.
    skips_unlabelled: bool = False  # When not chunked: the head is given only the positions that have a label.
    packed_label_indices: torch.Tensor | None = None  # Where the labels lie, if the batch was packed into one row.


class _HeadInput(NamedTuple):
    """What the head was called with."""

    hidden: torch.Tensor
    autocast_dtype: torch.dtype | None


# These are globals because of torch.compile. It assumes a static shape for any tensor that it reaches through a module
# or its hooks, and would recompile for each new number of labels. A tensor in a global may have a dynamic shape.
_request: LossRequest | None = None
_head_indices: torch.Tensor | None = None  # The positions that the head is given, under `skips_unlabelled`.
_head_inputs: list[_HeadInput] | None = None  # Filled during a chunked call, and otherwise None.


def install_hooks(model: "PreTrainedModel") -> None:
    """Register both hooks, unless an earlier Trainer has left them on the model."""
    if _add_loss not in model._forward_hooks.values():
        model.register_forward_hook(_add_loss)
    head = model.get_output_embeddings()
    if head is not None and _intercept_head_input not in head._forward_pre_hooks.values():
        head.register_forward_pre_hook(_intercept_head_input)


@contextmanager
def requesting_loss(request: LossRequest) -> Iterator[None]:
    """Inside this context, the next call of the model returns the requested loss. Later calls do not."""
    global _request, _head_indices, _head_inputs
    _request = request
    _head_inputs = [] if request.is_chunked else None
    _head_indices = request.label_indices if request.skips_unlabelled else None
    try:
        yield
    finally:
        _request = _head_indices = _head_inputs = None


def _intercept_head_input(head: nn.Module, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """The pre-hook on the head, which returns the arguments that the head really gets."""
    hidden = arguments[0] if arguments else None
    if _head_inputs is not None and hidden is not None:
        _head_inputs.append(_HeadInput(hidden, autocast_dtype(hidden.device)))
        # The head gets one token of one row, because the rest of the forward pass needs some logits to work on.
        return hidden[:1, :1].detach(), *arguments[1:]
    if _head_indices is not None and hidden is not None:
        return hidden.flatten(0, 1)[_head_indices][None], *arguments[1:]
    return arguments


@torch.compiler.disable
def _add_loss(model: "PreTrainedModel", arguments: object, output: ModelOutput) -> ModelOutput:
    """The hook on the model, which returns its output with the requested loss."""
    global _request, _head_indices, _head_inputs
    request, head_inputs = _request, _head_inputs
    _request = _head_indices = _head_inputs = None  # The loss calls the head too, which must not be intercepted.
    if request is None:
        return output
    if head_inputs is None:
        return type(output)(**{**output, "loss": _loss_from_logits(output.logits, request)})
    return type(output)(**{**output, "loss": _loss_in_chunks(model, head_inputs, request), "logits": None})


def _loss_from_logits(logits: torch.Tensor, request: LossRequest) -> torch.Tensor:
    def row_losses(
        rows: torch.Tensor, labels: torch.Tensor, *, is_summed: bool, may_have_ignored: bool
    ) -> torch.Tensor:
        losses = request.spec.token_losses(rows, labels)
        return losses.sum() if is_summed else losses

    return reduce_over_labels(row_losses, logits, request.labels, request.label_indices, request.reduction)


def _loss_in_chunks(model: "PreTrainedModel", head_inputs: list[_HeadInput], request: LossRequest) -> torch.Tensor:
    is_packed = request.packed_label_indices is not None
    if len(head_inputs) != 1 or not (is_packed or head_inputs[0].hidden.shape[:-1] == request.labels.shape):
        shapes = [list(head_input.hidden.shape) for head_input in head_inputs]
        raise SurestepError(
            f"The labels have the shape {list(request.labels.shape)}, but the output layer was given {shapes}. "
            "Give a label for each token, or set chunked_loss to false."
        )
    hidden, dtype = head_inputs[0]
    if is_packed:
        hidden = hidden[:, request.packed_label_indices]
    row_losses = partial(head_losses, model.get_output_embeddings(), request.spec)
    # The head would have run under this autocast, which may have ended with the model's `forward`.
    with torch.autocast(hidden.device.type, dtype) if dtype else nullcontext():
        return reduce_over_labels(row_losses, hidden, request.labels, request.label_indices, request.reduction)
