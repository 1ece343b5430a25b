"""BatchNorm over all ranks' micro-batches. torch's SyncBatchNorm would count fillers, and has no CPU kernel.

A forward pass that reaches across the ranks, to the micro-batches that they run at the same moment.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ..errors import SurestepError
from .ranks import Ranks


class SyncContext:
    """Inside this, all ranks run a batch in step with each other."""

    now: "SyncContext | None" = None

    def __init__(self, ranks: Ranks, is_dummy: bool) -> None:
        self.ranks = ranks
        self.is_dummy = is_dummy
        self.has_gathered = False  # If so, the backward pass has collectives that this rank must join.

    def __enter__(self) -> Self:
        SyncContext.now = self if self.ranks.dp_size > 1 else None
        return self

    def __exit__(self, *_: Any) -> None:
        SyncContext.now = None


def all_rows(rows: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
    """The first so many rows of each rank, in the ranks' order."""
    padded = rows.new_zeros(max(counts), *rows.shape[1:])
    mine = counts[dist.get_rank()]
    padded[:mine] = rows[:mine]
    sent = padded.reshape(-1).view(torch.uint8)  # gloo does not know every dtype.
    received = [torch.empty_like(sent) for _ in counts]
    dist.all_gather(received, sent)
    return torch.cat([each.view(rows.dtype).view(padded.shape)[:n] for each, n in zip(received, counts, strict=True)])


class Gathered(torch.autograd.Function):
    """Each rank's rows get the gradient of every rank's loss."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        context.counts, context.shape = counts, rows.shape
        return all_rows(rows, counts)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True).contiguous()
        dist.all_reduce(total)
        mine, part = gradient.new_zeros(context.shape), total.split(list(context.counts))[dist.get_rank()]
        mine[: len(part)] = part
        return mine, None


def gather_rows(rows: torch.Tensor) -> tuple[torch.Tensor, int]:
    """All ranks' rows, with gradients, and the place among them at which this rank's start.

    The ranks may have unequal numbers of rows. On one process, and outside a step or an eval, it returns `rows` and 0.
    """
    if (now := SyncContext.now) is None:
        return rows, 0
    now.has_gathered = True
    shapes = now.ranks.gather((now.is_dummy, *rows.shape))
    if not rows.ndim or len({shape[2:] for shape in shapes}) > 1:
        raise SurestepError(
            f"gather_rows was given the shapes {[list(shape[1:]) for shape in shapes]}. It takes rows: every size "
            "but the first must be the same on all ranks. Pool or pad them."
        )
    counts = [0 if is_dummy else count for is_dummy, count, *_ in shapes]
    everyones = Gathered.apply(rows, counts)
    if now.is_dummy:  # No other rank sees its rows, but its own loss will look for them.
        return torch.cat([everyones, rows]), len(everyones)
    return everyones, sum(counts[: now.ranks.rank])


def _batch_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """Takes the arguments of torch's, under its names."""
    if not training or (now := SyncContext.now) is None:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    now.has_gathered = True
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    variance, mean = torch.var_mean(values, [0, *range(2, input.ndim)], correction=0)
    count = torch.full_like(mean, 0 if now.is_dummy else input.numel() // len(mean))
    means, variances, counts = Gathered.apply(
        torch.stack([mean, variance, count])[None], [1] * now.ranks.dp_size
    ).unbind(1)
    total = counts.sum(0)
    mean = (means * counts).sum(0) / total
    variance = ((variances + (means - mean) ** 2) * counts).sum(0) / total
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * total / (total - 1).clamp(min=1)).to(running_var), momentum)
    shape = (-1, *[1] * (input.ndim - 2))
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    output = (values - mean.view(shape)) * scale.view(shape)
    return (output if bias is None else output + bias.view(shape)).to(input.dtype)


class _Synced(TorchFunctionMode):
    """So that a subclass with a forward of its own, such as one that adds an activation, keeps it."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None
    ) -> Any:
        return (_batch_norm if function is F.batch_norm else function)(*arguments, **keywords or {})


def _forward(layer: nn.Module, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not layer.training:
        return forward(*arguments, **keywords)
    with _Synced():
        return forward(*arguments, **keywords)


def batchnorm_layers(model: nn.Module) -> list[nn.Module]:
    layers: list[nn.Module] = [each for each in model.modules() if isinstance(each, _BatchNorm)]
    if not layers:
        raise SurestepError("sync_batchnorm is true, but the model has no BatchNorm layer. Leave the option out.")
    if any(isinstance(each, nn.SyncBatchNorm) for each in layers):
        raise SurestepError("sync_batchnorm does what convert_sync_batchnorm has done to the model. Keep one.")
    return layers


@contextmanager
def synced(layers: Sequence[nn.Module]) -> Iterator[None]:
    own = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(torch.compiler.disable(_forward), layer, layer.forward)
    try:
        yield
    finally:
        for layer, forward in zip(layers, own, strict=True):
            del layer.forward
            if forward:
                layer.forward = forward
