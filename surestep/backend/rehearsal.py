"""Trying a batch on one rank alone, before the model is wrapped, beside as much memory as training will add."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils.memory import should_reduce_batch_size

from ..errors import SurestepError
from ..storage.tensors import DTYPES
from .ranks import Ranks
from .reconcile import Reconciled

MARGIN = 0.08  # Of a GPU's memory, for the gaps that batches of changing size leave in its allocator.


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)


def added_bytes(trained: int, options: Reconciled, world: int, device: torch.device) -> int:
    """What training keeps on the device beside the weights and their gradients, with Adam."""
    moments_and_average = 4 * trained * (2 + options.config.enable_ema)
    if options.config.bitwise:  # The float64 sums, beside buckets like DDP's.
        return moments_and_average + 8 * trained // world + (4 * trained if world > 1 else 0)
    if not options.stage:
        ddps_buckets = 4 * trained if world > 1 else 0
        return moments_and_average + ddps_buckets
    zero = options.file["zero_optimization"]
    bucket = zero.get("reduce_bucket_size", 500_000_000)  # An "auto" one is as small as one matrix.
    buckets = 4 * bucket if isinstance(bucket, int) and options.stage > 1 and device.type != "cpu" else 0
    if zero.get("offload_optimizer", {}).get("device", "none") != "none" and device.type != "cpu":
        return buckets
    masters = 4 * trained
    return (masters + moments_and_average) // world + buckets


def _margin(device: torch.device) -> int:
    return int(MARGIN * torch.cuda.mem_get_info(device)[1]) if device.type == "cuda" else 0


@contextmanager
def rehearsal(model: torch.nn.Module, ranks: Ranks, options: Reconciled) -> Iterator[AbstractContextManager[Any]]:
    """Yields the context for the forward pass. Gradients and buffers are left as they were."""
    config = options.config
    if any(hasattr(parameter, "ds_tensor") for parameter in model.parameters()):
        raise SurestepError(
            "batch_size auto cannot try sizes on a model that ZeRO-3 has built in shards: a rank that runs out "
            "of memory would leave the others waiting in a collective. Give batch_size as a number."
        )
    if config.fsdp:
        raise SurestepError(
            "batch_size auto tries sizes on the whole model, which under FSDP no rank holds. Give it as a number."
        )
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    reserved = added_bytes(trained, options, ranks.world, ranks.device) + _margin(ranks.device)
    try:
        model.to(ranks.device)
        _ballast = torch.empty(reserved, dtype=torch.uint8, device=ranks.device)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SurestepError(
            f"batch_size auto: the model and {reserved / 2**30:.1f} GiB for its optimizer do not fit in memory, even "
            "without a batch. Try --deepspeed zero2_offload or LoRA, or zero3 with batch_size as a number."
        ) from None
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    dtype = DTYPES.get(config.mixed_precision)
    try:
        if not model.training:
            model.train()
        yield torch.autocast(ranks.device.type, dtype) if dtype else nullcontext()
    finally:
        model.zero_grad()
        for buffer, value in buffers:
            buffer.copy_(value)
