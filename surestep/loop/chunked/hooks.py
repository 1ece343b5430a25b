"""Takes a transformers model's output layer out of its forward pass, and puts the loss into its output.

The hooks do nothing outside `asking`, so a model that is called in any other way still returns its logits.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...errors import SurestepError
from .heads import head_losses, over_labels
from .linear import Form, autocast_dtype


@dataclass(frozen=True)
class Request:
    labels: torch.Tensor  # Shifted already.
    places: torch.Tensor | None  # Of the flat labels that are not -100.
    reduction: str
    form: Form
    is_chunked: bool
    selects: bool = False  # On the plain way: the output layer is given only the `places`.
    in_flat_row: torch.Tensor | None = None  # Where the `places` lie, if the model is given its rows as one.


# torch.compile takes the size of whatever it reaches through a module or its hooks as fixed, and would compile again
# for each number of labels. A global's size may vary.
_request: Request | None = None
_selected: torch.Tensor | None = None
_taken: list[tuple[torch.Tensor, torch.dtype | None]] | None = None  # The output layer's input, and autocast's type.


def _before_the_head(head: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    hidden = arguments[0] if arguments else None
    if _taken is not None and hidden is not None:
        _taken.append((hidden, autocast_dtype(hidden.device)))
        return hidden[:1, :1].detach(), *arguments[1:]  # The rest of the forward pass needs something to work on.
    if _selected is not None and hidden is not None:
        return hidden.flatten(0, 1)[_selected][None], *arguments[1:]
    return arguments


def _from_logits(logits: torch.Tensor, request: Request) -> torch.Tensor:
    def losses_of(rows: torch.Tensor, labels: torch.Tensor, may_ignore: bool) -> torch.Tensor:
        losses = request.form.losses(rows, labels)
        return losses if request.reduction == "none" else losses.sum()

    return over_labels(losses_of, logits, request.labels, request.places, request.reduction)


def _in_chunks(model: Any, taken: list[Any], request: Request) -> torch.Tensor:
    is_flat = request.in_flat_row is not None
    if len(taken) != 1 or not (is_flat or taken[0][0].shape[:-1] == request.labels.shape):
        raise SurestepError(
            f"The labels have the shape {list(request.labels.shape)}, but the output layer was given "
            f"{[list(hidden.shape) for hidden, _ in taken]}. Give a label for each token, or set chunked_loss to false."
        )
    ((hidden, dtype),) = taken
    hidden = hidden[:, request.in_flat_row] if is_flat else hidden
    head, is_summed = model.get_output_embeddings(), request.reduction != "none"
    losses_of = partial(head_losses, head, request.form, is_summed)
    with torch.autocast(hidden.device.type, dtype) if dtype else nullcontext():
        return over_labels(losses_of, hidden, request.labels, request.places, request.reduction)


@torch.compiler.disable
def _after_the_model(model: Any, arguments: Any, output: Any) -> Any:
    """Inside the model's call, where DDP, FSDP and ZeRO see the loss as one of its results."""
    global _request, _selected, _taken
    request, taken = _request, _taken
    _request = _selected = _taken = None
    if request is None:
        return output
    if taken is None:
        return type(output)(**{**output, "loss": _from_logits(output.logits, request)})
    return type(output)(**{**output, "loss": _in_chunks(model, taken, request), "logits": None})


def attach(model: Any) -> None:
    if _after_the_model not in model._forward_hooks.values():  # An earlier Trainer may have left them.
        model.register_forward_hook(_after_the_model)
    head = model.get_output_embeddings()
    if head is not None and _before_the_head not in head._forward_pre_hooks.values():
        head.register_forward_pre_hook(_before_the_head)


@contextmanager
def asking(request: Request) -> Iterator[None]:
    """Around one call of the model."""
    global _request, _selected, _taken
    _request = request
    _taken = [] if request.is_chunked else None
    _selected = request.places if request.selects else None
    try:
        yield
    finally:
        _request = _selected = _taken = None
