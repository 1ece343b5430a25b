"""The `sync_batchnorm` option: BatchNorm whose statistics cover the micro-batches of all ranks.

torch's SyncBatchNorm has no CPU kernel, and would count the dummy batches that some ranks run only to join the
collectives. Here the layers keep their class, and their calls to `F.batch_norm` are redirected. So a subclass with its
own `forward`, such as one that adds an activation, still works.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ..errors import SurestepError
from .collectives import AllGatherRows, SyncContext


def find_batchnorm_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers to synchronize. Raise if there is none, or if the user has converted them already."""
    layers: list[nn.Module] = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    if not layers:
        raise SurestepError("sync_batchnorm is true, but the model has no BatchNorm layer. Leave the option out.")
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in layers):
        raise SurestepError(
            "sync_batchnorm is true, but the model has already been converted with convert_sync_batchnorm, which does "
            "the same. Use only one of the two."
        )
    return layers


@contextmanager
def syncing_batchnorm(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Inside this context, those of `layers` that are in training mode take their statistics over all ranks."""
    instance_forwards = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(torch.compiler.disable(_synced_forward), layer, layer.forward)
    try:
        yield
    finally:
        for layer, forward in zip(layers, instance_forwards, strict=True):
            del layer.forward
            if forward:
                layer.forward = forward


def _synced_forward(layer: nn.Module, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
    if not layer.training:
        return forward(*args, **kwargs)
    with _RedirectBatchNorm():
        return forward(*args, **kwargs)


class _RedirectBatchNorm(TorchFunctionMode):
    """Calls `_synced_batch_norm` in place of `F.batch_norm`."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is F.batch_norm:
            func = _synced_batch_norm
        return func(*args, **(kwargs or {}))


def _synced_batch_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """Compute `F.batch_norm` over all ranks' batches except dummy ones. The argument names must match torch's."""
    context = SyncContext.current
    if not training or context is None:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    context.has_gathered = True

    # Gather each rank's mean, variance and count for every channel.
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    local_variance, local_mean = torch.var_mean(values, [0, *range(2, input.ndim)], correction=0)
    values_per_channel = 0 if context.is_dummy else input.numel() // len(local_mean)
    local_count = torch.full_like(local_mean, values_per_channel)
    local_row = torch.stack([local_mean, local_variance, local_count])[None]
    means, variances, counts = AllGatherRows.apply(local_row, [1] * context.ranks.dp_size, context.ranks).unbind(1)

    # Combine them by the law of total variance.
    total_count = counts.sum(0)
    mean = (means * counts).sum(0) / total_count
    variance = ((variances + (means - mean) ** 2) * counts).sum(0) / total_count
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            unbiased_variance = variance * total_count / (total_count - 1).clamp(min=1)
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_(unbiased_variance.to(running_var), momentum)

    channel_shape = [-1] + [1] * (input.ndim - 2)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    output = (values - mean.view(channel_shape)) * scale.view(channel_shape)
    if bias is not None:
        output = output + bias.view(channel_shape)
    return output.to(input.dtype)
