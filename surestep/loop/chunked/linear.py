"""The arithmetic, for an output layer that is one matrix product.

Where it can, the forward pass takes a chunk's gradients while it has that chunk's logits, and the backward pass only
scales them. So no product is computed twice.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ...data.batches import IGNORED
from ...errors import SurestepError

# The logits in one chunk, and its fewest tokens. Fewer would wait for the weights' memory, on a GPU above all.
ON_A_CPU = 1 << 24, 256
ON_A_GPU = 1 << 27, 1024

Gradients = list[torch.Tensor | None]  # Of the hidden states, the weight and the bias.


def tokens_in_a_chunk(device: torch.device, vocabulary: int | None = None) -> int:
    logits, fewest = ON_A_CPU if device.type == "cpu" else ON_A_GPU
    return max(fewest, logits // vocabulary) if vocabulary else fewest


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@dataclass(frozen=True)
class Form:
    """What lies between the output layer and the loss."""

    scale: float = 1.0
    cap: float | None = None
    smoothing: float = 0.0
    added: torch.Tensor | None = None  # A bias outside the layer, which does not train.

    def logits(self, outputs: torch.Tensor) -> torch.Tensor:
        logits = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        logits = logits if self.added is None else logits + self.added
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits

    def losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The plain way, which `_losses_and_slopes` must equal."""
        return F.cross_entropy(self.logits(outputs), labels, reduction="none", label_smoothing=self.smoothing)


def _losses_and_slopes(
    logits: torch.Tensor, labels: torch.Tensor, form: Form, needs_slopes: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each token's loss, and its gradient by the layer's outputs. `logits` begin as those, and are overwritten."""
    if form.added is not None:
        logits.add_(form.added)
    squashed = None
    if form.cap:
        squashed = logits.mul_(form.scale / form.cap).tanh_()
        logits = squashed * form.cap
    elif form.scale != 1:
        logits.mul_(form.scale)
    # On a CPU, new memory of this size takes longer to map than to fill.
    logs = torch.log_softmax(logits, 1, out=logits) if logits.is_cpu else logits.log_softmax(1)
    of_labels = logs.gather(1, labels[:, None])
    losses = -of_labels[:, 0]
    if form.smoothing:
        losses = (1 - form.smoothing) * losses - form.smoothing * logs.mean(1)
    if not needs_slopes:
        return losses, None
    slopes = logs.exp_().scatter_(1, labels[:, None], of_labels.exp() - (1 - form.smoothing))
    if form.smoothing:
        slopes.sub_(form.smoothing / slopes.shape[1])
    if squashed is not None:
        slopes.addcmul_(slopes, squashed.square_(), value=-1)
    return losses, slopes if form.scale == 1 else slopes.mul_(form.scale)


def _over_chunks(
    inputs: tuple[Any, ...], form: Form, dtype: torch.dtype, wanted: tuple[bool, ...], factors: torch.Tensor | None
) -> tuple[torch.Tensor, Gradients]:
    """Each token's loss, and the `wanted` gradients of their sum, in which each has its factor.

    The products are in `dtype`. All else, and so the sum over the chunks, is in fp32 at least.
    """
    hidden, weight, bias = (None if each is None else each.to(dtype) for each in inputs[:3])
    assert hidden is not None and weight is not None
    labels, exact = inputs[3], torch.promote_types(dtype, torch.float32)
    size = tokens_in_a_chunk(hidden.device, len(weight))
    room = hidden.new_empty(min(size, len(hidden)), len(weight))
    losses = hidden.new_empty(len(hidden), dtype=exact)
    by_hidden, by_weight, by_bias = gradients = [
        each.new_zeros(each.shape, dtype=exact) if is_wanted and each is not None else None
        for each, is_wanted in zip((hidden, weight, bias), wanted, strict=True)
    ]
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        states = hidden[rows]
        outputs = room[: len(states)]
        if bias is None:
            torch.mm(states, weight.T, out=outputs)
        else:
            torch.addmm(bias, states, weight.T, out=outputs)
        losses[rows], slopes = _losses_and_slopes(outputs.to(exact), labels[rows], form, any(wanted))
        if slopes is None:
            continue
        if factors is not None:
            slopes.mul_(factors[rows, None])
        if by_bias is not None:
            by_bias += slopes.sum(0)
        slopes = slopes if dtype == exact else outputs.copy_(slopes)
        if by_hidden is not None:
            by_hidden[rows] = slopes @ weight
        if by_weight is not None and dtype == exact:
            by_weight.addmm_(slopes.T, states)
        elif by_weight is not None:
            by_weight += slopes.T @ states
    return losses, gradients


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> torch.Tensor:
        hidden, weight, bias, labels, counted, form, dtype, is_summed, wanted = arguments
        # Tokens with unequal factors cannot be added up before those are known. fp16 needs the loss's scale first.
        is_early = dtype != torch.float16 and (is_summed or not any(wanted[1:]))
        inputs = hidden, weight, bias, labels
        losses, gradients = _over_chunks(inputs, form, dtype, wanted if is_early else (False,) * 3, counted)
        context.save_for_backward(*inputs, counted)
        context.settings, context.early = (form, dtype, wanted), gradients if is_early else None
        losses = losses if counted is None else losses.where(counted, 0.0)
        return losses.sum() if is_summed else losses

    @staticmethod
    def backward(context: Any, factors: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise SurestepError(
                "create_graph is true, but the gradient of a loss in chunks cannot be differentiated again. Set "
                "chunked_loss to false, or compute this loss with F.cross_entropy."
            )
        gradients, context.early = context.early, None  # A second backward pass computes them again.
        if gradients is not None:
            factors = factors[:, None] if factors.ndim else factors
            gradients = [None if each is None else each.mul_(factors) for each in gradients]
        else:
            *inputs, counted = context.saved_tensors
            factors = factors.expand(len(inputs[0])) if counted is None else factors * counted
            form, dtype, wanted = context.settings
            with outside_autocast(factors.device):
                _, gradients = _over_chunks(tuple(inputs), form, dtype, wanted, factors)
        return (*gradients, *[None] * 6)


def outside_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def linear_losses(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    form: Form,
    is_summed: bool,
    may_ignore: bool,
) -> torch.Tensor:
    """The loss of each row of `hidden`, or their sum. Unless it `may_ignore`, no label is -100."""
    counted = labels != IGNORED if may_ignore else None
    labels = labels if counted is None else labels.where(counted, 0)
    if labels.is_cpu and len(strays := labels[(labels < 0) | (labels >= len(weight))]):  # A GPU asserts it itself.
        raise SurestepError(
            f"A label is {int(strays[0])}, but the output layer has the classes 0 to {len(weight) - 1:,}. Mark a token "
            f"without a label as {IGNORED}."
        )
    wanted = tuple(torch.is_grad_enabled() and getattr(each, "requires_grad", False) for each in (hidden, weight, bias))
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    dtype = dtype if dtype == torch.float64 else autocast_dtype(hidden.device) or dtype
    with outside_autocast(hidden.device):
        return _LinearLoss.apply(hidden, weight, bias, labels, counted, form, dtype, is_summed, wanted)
