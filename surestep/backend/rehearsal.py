"""Trying a batch on one rank alone, before the model is wrapped, beside as much memory as training will add."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import SurestepError
from .ranks import Ranks
from .reconcile import Reconciled


@contextmanager
def rehearsal(model: torch.nn.Module, ranks: Ranks, options: Reconciled) -> Iterator[torch.autocast]:
    """Yields the context for the forward pass. Gradients and buffers are left as they were."""
    config = options.config
    if any(hasattr(parameter, "ds_tensor") for parameter in model.parameters()):
        raise SurestepError(
            "batch_size auto cannot try sizes on a model that ZeRO-3 has built in shards: a rank that runs out "
            "of memory would leave the others waiting in a collective. Give batch_size as a number."
        )
    model.to(ranks.device)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    # In fp32 copies of the trained weights: two moments and the EMA, which ZeRO shards; DDP's buckets.
    copies = (2 + config.enable_ema + bool(options.stage)) / (ranks.world if options.stage else 1) + (ranks.world > 1)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(config.mixed_precision)
    try:
        _ballast = torch.empty(int(trained * copies), device=ranks.device)
        if not model.training:
            model.train()
        yield torch.autocast(ranks.device.type, dtype, enabled=dtype is not None)
    finally:
        model.zero_grad()
        for buffer, value in buffers:
            buffer.copy_(value)
