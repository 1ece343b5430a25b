"""From any output layer to its loss: by linear.py where it is one matrix product, and else by calling it on chunks.

The arithmetic, for an output layer that is one matrix product.

Where it can, the forward pass takes a chunk's gradients while it has that chunk's logits, and the backward pass only
scales them. So no product is computed twice.

What a trial on two short rows cannot show: code that acts on other tokens, and settings that change later.
"""

import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..data.batches import IGNORED
from ..errors import SurestepError

OF_LOGITS = "logit|cap(?!t)|scal|multipl"
OF_THE_LOSS = f"{OF_LOGITS}|loss|coef"
_LEAVE_A_CALL_ALONE = ("deepspeed.", "torch.distributed.", "surestep.", "peft.")  # The hooks of these packages.


def language_model_in(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model


def has_foreign_hooks(hooks: dict[int, Any]) -> bool:
    functions = (getattr(hook, "func", hook) for hook in hooks.values())
    return not all(str(getattr(each, "__module__", "")).startswith(_LEAVE_A_CALL_ALONE) for each in functions)


def own_code_in(model: Any) -> str | None:
    """Code that is not transformers' may mask or weigh some labels, and would no longer be given them."""
    inner = language_model_in(model)
    if not type(inner).forward.__module__.startswith("transformers.models.") or "forward" in vars(inner):
        return "its forward is not transformers' own"
    if not getattr(getattr(inner, "loss_function", None), "__module__", "").startswith("transformers."):
        return "its loss_function is not transformers' own"
    if any(has_foreign_hooks(each._forward_pre_hooks | each._forward_hooks) for each in (model, inner)):
        return "it has a hook, which may read its labels or logits"
    return None


@cache
def _is_about(words: str, name: str) -> bool:
    return bool(re.search(words, name))


def settings_of(model: Any, words: str) -> dict[str, Any]:
    """Those attributes of the model and its config that have one of the `words` in their names."""
    inner = language_model_in(model)
    owners = {"": inner, "config.": inner.config, "text config.": inner.config.get_text_config()}
    return {
        start + name: value
        for start, owner in owners.items()
        for name, value in vars(owner).items()
        if _is_about(words, name) and not torch.is_tensor(value)
    }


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


Weights = Callable[[], tuple[torch.Tensor, torch.Tensor | None]]


def _has_own_code(module: nn.Module) -> bool:
    """A replaced forward, or a hook that may read or change the logits."""
    return has_foreign_hooks(module._forward_hooks) or "forward" in vars(module)


def _is_gathered_by_calls(head: nn.Module) -> bool:
    """Under ZeRO-3, or where fsdp_wrap names it."""
    is_block = any(hasattr(each, "unshard") for each in head.modules())
    return is_block or any(hasattr(each, "ds_id") for each in head.parameters())


def _as_one_product(head: Any) -> tuple[nn.Module, Weights] | None:
    """The module inside whose call its weights are whole, and how to get them there."""
    if any(map(_has_own_code, head.modules())):
        return None
    if type(head).forward is nn.Linear.forward:
        return head, lambda: (head.weight, head.bias)
    if not type(head).__module__.startswith("peft."):
        return None
    if getattr(head, "disable_adapters", True) or len(names := head.active_adapters) != 1:
        return None
    if hasattr(head, "token_adapter") and not _is_gathered_by_calls(head):  # Some of its rows train.
        rows = head.token_adapter
        is_plain = type(rows.base_layer) is nn.Linear and not rows.merged
        return (head, lambda: (rows.get_merged_weights(names), rows.base_layer.bias)) if is_plain else None
    copies = getattr(head, "modules_to_save", None)
    return _as_one_product(copies[names[0]]) if copies and names[0] in copies else None


def _inside_a_call(module: nn.Module, work: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor) -> Any:
    """ZeRO-3 and FSDP gather weights around a module's call, and again when the backward pass reaches its result."""
    module.forward = work
    try:
        return module(hidden)
    finally:
        del module.forward


def _by_calls(hidden: torch.Tensor, head: nn.Module, labels: torch.Tensor, form: Form) -> torch.Tensor:
    """For a layer with LoRA, quantized weights or code of its own. The backward pass calls it again."""
    count = max(1, math.ceil(len(hidden) / tokens_in_a_chunk(hidden.device)))
    if dist.is_initialized() and dist.get_world_size() > 1 and _is_gathered_by_calls(head):
        most = torch.tensor(count, device=hidden.device)  # Every rank must join each call.
        dist.all_reduce(most, dist.ReduceOp.MAX)
        count = int(most)

    def of_chunk(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return form.losses(head(states.clone()), targets)  # It may change its input in place.

    chunks = zip(hidden.tensor_split(count), labels.tensor_split(count), strict=True)
    if not torch.is_grad_enabled():
        return torch.cat([of_chunk(*chunk) for chunk in chunks])
    # Through autocast's one cached copy of a weight, the chunks' gradients would be added up in 16 bits.
    dtype = autocast_dtype(hidden.device)
    with torch.autocast(hidden.device.type, dtype, cache_enabled=False) if dtype else nullcontext():
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def head_losses(
    head: nn.Module, form: Form, is_summed: bool, hidden: torch.Tensor, labels: torch.Tensor, may_ignore: bool
) -> torch.Tensor:
    if (product := _as_one_product(head)) is None:
        losses = _by_calls(hidden, head, labels, form)
        return losses.sum() if is_summed else losses
    module, weights = product
    return _inside_a_call(
        module, lambda states: linear_losses(states, *weights(), labels, form, is_summed, may_ignore), hidden
    )


def over_labels(
    losses_of: Callable[[torch.Tensor, torch.Tensor, bool], torch.Tensor],
    values: torch.Tensor,
    labels: torch.Tensor,
    places: torch.Tensor | None,
    reduction: str,
) -> torch.Tensor:
    """`losses_of(rows, their labels, whether some may be -100)` gives each one's loss, or else their sum.

    `places` are those of the flat labels that are not -100. Finding them would make the host wait for a GPU.
    `values` has a row for each label, or for each of the places alone.
    """
    rows, flat = values.flatten(0, -2), labels.flatten().long()
    if places is None and flat.is_cpu:
        places = (flat != IGNORED).nonzero()[:, 0]
    has_gaps = places is not None and len(places) < len(flat)
    if has_gaps:
        result = losses_of(rows[places] if len(rows) == len(flat) else rows, flat[places], False)
    else:
        result = losses_of(rows, flat, places is None)
    if reduction == "none":
        return (result.new_zeros(len(flat)).index_put((places,), result) if has_gaps else result).view(labels.shape)
    if reduction == "sum":
        return result
    return result / ((flat != IGNORED).sum() if places is None else len(places))


@torch.compiler.disable
def chunked_cross_entropy(
    hidden: torch.Tensor,
    head: nn.Module,
    labels: torch.Tensor,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    soft_cap: float | None = None,
) -> torch.Tensor:
    """The cross-entropy of `head(hidden)` in fp32, without holding all logits. Call it in the model's forward.

    `labels` has one class for each vector of `hidden`, or -100, and is not shifted here. The logits are multiplied by
    `scale`, and then become `soft_cap * tanh(logits / soft_cap)`.
    """
    if not isinstance(head, nn.Module):
        raise SurestepError(
            f"chunked_cross_entropy was given a {type(head).__name__} as its head. Give the layer itself, such as an "
            "nn.Linear. To tie it, set head.weight = embedding.weight."
        )
    if hidden.ndim < 2 or labels.shape != hidden.shape[:-1] or labels.is_floating_point():
        raise SurestepError(
            f"chunked_cross_entropy was given hidden states of shape {list(hidden.shape)}, and {labels.dtype} labels "
            f"of shape {list(labels.shape)}. Give one whole number for each hidden vector."
        )
    if reduction not in ("mean", "sum", "none"):
        raise SurestepError(f'chunked_cross_entropy has reduction {reduction!r}. Give "mean", "sum" or "none".')
    if any(map(torch.is_tensor, (scale, soft_cap, label_smoothing))):
        raise SurestepError(
            "chunked_cross_entropy takes plain numbers for scale, soft_cap and label_smoothing, and a tensor there "
            "would get no gradient. Apply one that trains inside the head's forward."
        )
    if not 0 <= label_smoothing <= 1:
        raise SurestepError(f"chunked_cross_entropy has label_smoothing {label_smoothing}. Give one from 0 to 1.")
    losses_of = partial(head_losses, head, Form(scale, soft_cap, label_smoothing), reduction != "none")
    return over_labels(losses_of, hidden, labels, None, reduction)
