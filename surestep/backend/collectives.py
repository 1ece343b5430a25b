"""Collectives on tensors: a differentiable all-gather for losses, and broadcasts of a module's state from rank 0.

`gather_rows` lets a loss see the micro-batches that the other ranks run at the same moment, as a contrastive loss must.
torch's differentiable gather needs equal sizes on all ranks, and would count the rows of dummy batches. A dummy batch
is what a rank runs when it has fewer micro-batches than another, only to take part in the collectives. Its loss does
not count.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn

from ..errors import SurestepError
from .ranks import Ranks


class SyncContext:
    """A context in which every rank runs exactly one batch, so that the model and the loss may use collectives.

    Attributes:
        current: The context that is open. It is None outside of one, and always on a single process.
        is_dummy: Whether this rank runs a dummy batch.
        has_gathered: Whether the forward pass has gathered from other ranks. If so, the backward pass has collectives
            too, so even for a dummy batch this rank must backpropagate through the model and the loss.
        gather_calls: How often `gather_rows` has been called in this process, inside of a context or not.
    """

    current: "SyncContext | None" = None
    gather_calls = 0

    def __init__(self, ranks: Ranks, is_dummy: bool) -> None:
        self.ranks = ranks
        self.is_dummy = is_dummy
        self.has_gathered = False

    def __enter__(self) -> Self:
        SyncContext.current = self if self.ranks.dp_size > 1 else None
        return self

    def __exit__(self, *_: object) -> None:
        SyncContext.current = None


def gather_rows(rows: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Concatenate `rows` from all ranks along the first dimension, with gradients. Every rank must call it.

    Call it in the model's `forward` or in `loss_fn`, equally often on every rank, as for in-batch negatives.

    Args:
        rows: This rank's tensor. Its number of rows may differ between the ranks, but its other sizes may not.

    Returns:
        All ranks' rows, and the index among them at which this rank's rows start. On one process, and outside a step
            or an evaluation, the result is `(rows, 0)`.
    """
    if not torch.compiler.is_compiling():  # A compiled function would be compiled anew for each value.
        SyncContext.gather_calls += 1
    context = SyncContext.current
    if context is None:
        return rows, 0
    context.has_gathered = True
    dummy_flags, shapes = zip(*context.ranks.gather((context.is_dummy, tuple(rows.shape))), strict=True)
    if rows.ndim == 0 or len({shape[1:] for shape in shapes}) > 1:
        raise SurestepError(
            f"gather_rows was given the shapes {[list(shape) for shape in shapes]}. It concatenates along the first "
            "dimension, so all other dimensions must have the same size on every rank. Pool or pad the tensors first."
        )
    counts = [0 if is_dummy else shape[0] for is_dummy, shape in zip(dummy_flags, shapes, strict=True)]
    gathered = AllGatherRows.apply(rows, counts, context.ranks)
    if context.is_dummy:  # No other rank sees a dummy batch's rows, but this rank's loss still indexes them.
        return torch.cat([gathered, rows]), len(gathered)
    return gathered, sum(counts[: context.ranks.dp_rank])


def all_gather_rows(rows: torch.Tensor, counts: Sequence[int], ranks: Ranks) -> torch.Tensor:
    """Concatenate the first `counts[r]` rows of each rank r, in the order of the ranks, without gradients."""
    local_count = counts[ranks.dp_rank]
    padded = rows.new_zeros(max(counts), *rows.shape[1:])
    padded[:local_count] = rows[:local_count]
    sent = padded.reshape(-1).view(torch.uint8)  # gloo does not support every dtype.
    received = [torch.empty_like(sent) for _ in counts]
    dist.all_gather(received, sent, group=ranks.dp_group)
    parts = [raw.view(rows.dtype).view(padded.shape)[:count] for raw, count in zip(received, counts, strict=True)]
    return torch.cat(parts)


class AllGatherRows(torch.autograd.Function):
    """`all_gather_rows` with a backward pass, in which each rank's rows get the gradient of every rank's loss."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, counts: Sequence[int], ranks: Ranks) -> torch.Tensor:
        ctx.counts = list(counts)
        ctx.input_shape = rows.shape
        ctx.ranks = ranks
        return all_gather_rows(rows, counts, ranks)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        total = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True).contiguous()
        dist.all_reduce(total, group=ctx.ranks.dp_group)
        local_part = total.split(ctx.counts)[ctx.ranks.dp_rank]
        input_gradient = gradient.new_zeros(ctx.input_shape)
        input_gradient[: len(local_part)] = local_part
        return input_gradient, None, None


# Broadcasts from rank 0. The tensors are sent as bytes, because gloo does not support every dtype.


def broadcast_module(module: nn.Module, ranks: Ranks) -> None:
    """Give all ranks rank 0's parameters and buffers, as DDP does for the model, since they may start out random."""
    if ranks.dp_size == 1:
        return
    for tensor in chain(module.parameters(), module.buffers()):
        if hasattr(tensor, "ds_tensor"):  # ZeRO-3 has already sharded it.
            continue
        values = tensor.detach().to(ranks.device).reshape(-1).clone()
        dist.broadcast(values.view(torch.uint8), group_src=0, group=ranks.dp_group)
        tensor.data.copy_(values.view(tensor.shape))


def persistent_buffer_names(model: nn.Module) -> list[str]:
    """Return the names of the buffers that are part of the state dict."""
    saved_names = model.state_dict(keep_vars=True).keys()
    return [name for name, _ in model.named_buffers() if name in saved_names]


def broadcast_buffers(model: nn.Module, names: Sequence[str], ranks: Ranks) -> None:
    """Give all ranks rank 0's values of the named buffers."""
    broadcast_tensors([model.get_buffer(name) for name in names], ranks)


def broadcast_tensors(tensors: Sequence[torch.Tensor], ranks: Ranks) -> None:
    """Give all ranks rank 0's values of `tensors`, in one collective for each dtype."""
    buffers_by_dtype = defaultdict(list)
    for buffer in tensors:
        buffers_by_dtype[buffer.dtype].append(buffer.data)
    for buffers in buffers_by_dtype.values():
        flat = torch.cat([buffer.reshape(-1) for buffer in buffers]).to(ranks.device)
        dist.broadcast(flat.view(torch.uint8), group_src=0, group=ranks.dp_group)
        parts = flat.split([buffer.numel() for buffer in buffers])
        for buffer, part in zip(buffers, parts, strict=True):
            buffer.copy_(part.view_as(buffer))
