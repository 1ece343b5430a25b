"""Fitting into memory: the search behind `batch_size: auto`, and gradient checkpointing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate.utils.memory import release_memory, should_reduce_batch_size
from torch.utils.checkpoint import checkpoint

from .errors import SurestepError


def largest_that_fits(attempt: Callable[[int], None], most: int) -> int:
    """The largest size up to `most` at which `attempt` does not run out of memory."""
    fits, fails, size = 0, most + 1, 1
    while fails - fits > 1:
        try:
            attempt(size)
            fits = size
        except (RuntimeError, MemoryError) as error:
            if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)):
                raise
            fails = size
        release_memory()
        # Upwards from 1, because a host that is asked for far too much may kill the process instead of refusing.
        size = min(2 * fits, most) if fails > most else (fits + fails) // 2
    if not fits:
        raise SurestepError(
            "Not even one example fits in memory. Try gradient_checkpointing, mixed_precision bf16, shorter examples, "
            "or --deepspeed zero3 with a batch_size of 1."
        )
    return fits


def _recomputed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)


def checkpoint_gradients(module: Any) -> bool:
    """Recompute activations block by block: a transformers model's layers, or the items of the outermost lists."""
    if getattr(module, "supports_gradient_checkpointing", False):
        module.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return True
    if not isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        return sum(checkpoint_gradients(child) for child in module.children()) > 0
    for block in module:
        if next(block.parameters(), None) is not None and getattr(block.forward, "func", None) is not _recomputed:
            block.forward = partial(_recomputed, block.forward)
    return len(module) > 0
