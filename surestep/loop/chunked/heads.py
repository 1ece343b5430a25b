"""From any output layer to its loss: by linear.py where it is one matrix product, and else by calling it on chunks."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from ...data.batches import IGNORED
from ...errors import SurestepError
from .linear import Form, autocast_dtype, linear_losses, tokens_in_a_chunk
from .trust import has_foreign_hooks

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
