"""The cross-entropy of a linear output layer, computed in chunks of tokens, with a hand-written gradient.

Only one chunk's logits exist at a time. Where it can, the forward pass computes a chunk's gradients while it has that
chunk's logits, and the backward pass only scales them. So no matrix product is computed twice.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..data.loss_weights import IGNORE_INDEX
from ..errors import SurestepError

# Each pair is (target number of logits in a chunk, minimum number of tokens in a chunk). With fewer tokens, the matrix
# product would be limited by memory bandwidth, especially on a GPU.
CPU_CHUNK_LIMITS = 1 << 24, 256
GPU_CHUNK_LIMITS = 1 << 27, 1024


def tokens_per_chunk(device: torch.device, vocab_size: int | None = None) -> int:
    """Return the number of tokens in a chunk. Without a `vocab_size`, return the device's minimum."""
    logit_count, min_tokens = CPU_CHUNK_LIMITS if device.type == "cpu" else GPU_CHUNK_LIMITS
    return max(min_tokens, logit_count // vocab_size) if vocab_size else min_tokens


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype that autocast uses on `device` at this moment, or None if it is off."""
    # torch 2.11 cannot compile a call of `is_autocast_available`, so the usual devices do without it.
    has_autocast = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    is_enabled = has_autocast and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_enabled else None


def _autocast_disabled(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


@dataclass(frozen=True)
class CrossEntropySpec:
    """What happens between the output layer and the loss.

    The logits are `soft_cap * tanh(scale * (outputs + extra_bias) / soft_cap)`, in at least fp32.
    """

    scale: float = 1.0
    soft_cap: float | None = None
    label_smoothing: float = 0.0
    extra_bias: torch.Tensor | None = None  # A bias outside the layer, which is not trained, such as BART's.

    def logits(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the logits for the output layer's `outputs`."""
        logits = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if self.extra_bias is not None:
            logits = logits + self.extra_bias
        if self.scale != 1:
            logits = logits * self.scale
        if self.soft_cap:
            logits = self.soft_cap * torch.tanh(logits / self.soft_cap)
        return logits

    def token_losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return each token's loss, through autograd. The hand-written code below must give the same."""
        return F.cross_entropy(self.logits(outputs), labels, reduction="none", label_smoothing=self.label_smoothing)


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    spec: CrossEntropySpec,
    *,
    is_summed: bool,
    may_have_ignored: bool,
) -> torch.Tensor:
    """Return the cross-entropy of `F.linear(hidden, weight, bias)` for each row of `hidden`, or the sum of those.

    If `may_have_ignored` is False, the caller promises that no label is -100.
    """
    loss_mask = None
    if may_have_ignored:
        loss_mask = labels != IGNORE_INDEX
        labels = labels.where(loss_mask, 0)
    if labels.is_cpu:  # A GPU's kernels assert this themselves, and checking here would force a device sync.
        out_of_range = labels[(labels < 0) | (labels >= len(weight))]
        if len(out_of_range):
            raise SurestepError(
                f"A label is {int(out_of_range[0])}, but the output layer has the classes 0 to {len(weight) - 1:,}. "
                f"Mark a token without a label as {IGNORE_INDEX}."
            )
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if dtype != torch.float64:  # Autocast leaves float64 alone.
        dtype = autocast_dtype(hidden.device) or dtype
    needs_grad = tuple(
        torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias)
    )
    settings = _Settings(spec, dtype, is_summed, needs_grad)
    with _autocast_disabled(hidden.device):
        return _LinearCrossEntropy.apply(hidden, weight, bias, labels, loss_mask, settings)


class _Settings(NamedTuple):
    """The arguments of `_LinearCrossEntropy` that are not tensors."""

    spec: CrossEntropySpec
    dtype: torch.dtype  # The dtype of the matrix products.
    is_summed: bool
    needs_grad: tuple[bool, ...]  # For the hidden states, the weight and the bias.


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass if it can, and else recomputes the chunks in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        labels: torch.Tensor,
        loss_mask: torch.Tensor | None,
        settings: _Settings,
    ) -> torch.Tensor:
        # Two cases leave the gradients to the backward pass. Those of the weight and the bias are sums over all tokens,
        # so unless the loss is summed, they need each token's incoming gradient first. And in fp16, any gradient would
        # underflow without the loss scale, which only arrives with the incoming gradient.
        _, weight_needs_grad, bias_needs_grad = settings.needs_grad
        layer_needs_grad = weight_needs_grad or bias_needs_grad
        computes_gradients = settings.dtype != torch.float16 and (settings.is_summed or not layer_needs_grad)
        forward_settings = settings if computes_gradients else settings._replace(needs_grad=(False, False, False))
        losses, gradients = _run_chunks(hidden, weight, bias, labels, loss_mask, forward_settings)
        ctx.save_for_backward(hidden, weight, bias, labels, loss_mask)
        ctx.settings = settings
        ctx.gradients = gradients if computes_gradients else None
        if loss_mask is not None:
            losses = losses.where(loss_mask, 0.0)
        return losses.sum() if settings.is_summed else losses

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise SurestepError(
                "create_graph is true, but the gradient of a chunked loss cannot be differentiated again. Set "
                "chunked_loss to false, or compute this loss with F.cross_entropy."
            )
        # The stored gradients are scaled in place, so a second backward pass has to compute them again.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is not None:
            factors = grad_output[:, None] if grad_output.ndim else grad_output
            gradients = [None if gradient is None else gradient.mul_(factors) for gradient in gradients]
        else:
            hidden, weight, bias, labels, loss_mask = ctx.saved_tensors
            factors = grad_output.expand(len(hidden)) if loss_mask is None else grad_output * loss_mask
            with _autocast_disabled(factors.device):
                _, gradients = _run_chunks(hidden, weight, bias, labels, factors, ctx.settings)
        return (*gradients, None, None, None)


def _run_chunks(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    token_factors: torch.Tensor | None,
    settings: _Settings,
) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
    """Return each token's loss, and the gradients of `sum(losses * token_factors)` for `hidden`, `weight` and `bias`.

    The matrix products are in `settings.dtype`. The rest, including the sum over chunks, is in at least fp32.
    """
    dtype = settings.dtype
    sum_dtype = torch.promote_types(dtype, torch.float32)
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    if bias is not None:
        bias = bias.to(dtype)
    chunk_size = tokens_per_chunk(hidden.device, len(weight))
    output_buffer = hidden.new_empty(min(chunk_size, len(hidden)), len(weight))
    losses = hidden.new_empty(len(hidden), dtype=sum_dtype)
    gradients = [
        tensor.new_zeros(tensor.shape, dtype=sum_dtype) if needs_grad and tensor is not None else None
        for tensor, needs_grad in zip((hidden, weight, bias), settings.needs_grad, strict=True)
    ]
    grad_hidden, grad_weight, grad_bias = gradients

    for start in range(0, len(hidden), chunk_size):
        rows = slice(start, start + chunk_size)
        chunk = hidden[rows]
        outputs = output_buffer[: len(chunk)]
        if bias is None:
            torch.mm(chunk, weight.T, out=outputs)
        else:
            torch.addmm(bias, chunk, weight.T, out=outputs)
        losses[rows], grad_outputs = _losses_and_gradient(
            outputs.to(sum_dtype), labels[rows], settings.spec, needs_grad=any(settings.needs_grad)
        )
        if grad_outputs is None:
            continue
        if token_factors is not None:
            grad_outputs.mul_(token_factors[rows, None])
        if grad_bias is not None:
            grad_bias += grad_outputs.sum(0)
        if dtype != sum_dtype:
            grad_outputs = outputs.copy_(grad_outputs)  # Casts it for the products, without new memory.
        if grad_hidden is not None:
            grad_hidden[rows] = grad_outputs @ weight
        if grad_weight is not None and dtype == sum_dtype:
            grad_weight.addmm_(grad_outputs.T, chunk)
        elif grad_weight is not None:
            grad_weight += grad_outputs.T @ chunk
    return losses, gradients


def _losses_and_gradient(
    outputs: torch.Tensor, labels: torch.Tensor, spec: CrossEntropySpec, *, needs_grad: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return each token's loss, and its gradient with respect to the layer's `outputs`, which are overwritten."""
    logits = outputs
    if spec.extra_bias is not None:
        logits.add_(spec.extra_bias)
    tanh = None
    if spec.soft_cap:
        tanh = logits.mul_(spec.scale / spec.soft_cap).tanh_()
        logits = tanh * spec.soft_cap
    elif spec.scale != 1:
        logits.mul_(spec.scale)

    # On a CPU this is done in place, because allocating a tensor of this size takes longer than filling it.
    log_probs = torch.log_softmax(logits, 1, out=logits) if logits.is_cpu else logits.log_softmax(1)
    label_log_probs = log_probs.gather(1, labels[:, None])
    losses = -label_log_probs[:, 0]
    smoothing = spec.label_smoothing
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probs.mean(1)
    if not needs_grad:
        return losses, None

    # The gradient for the logits is the softmax minus the smoothed one-hot labels.
    gradient = log_probs.exp_().scatter_(1, labels[:, None], label_log_probs.exp() - (1 - smoothing))
    if smoothing:
        gradient.sub_(smoothing / gradient.shape[1])
    if tanh is not None:
        gradient.addcmul_(gradient, tanh.square_(), value=-1)  # The derivative of tanh is 1 - tanh^2.
    if spec.scale != 1:
        gradient.mul_(spec.scale)
    return losses, gradient
