"""The `gradient_checkpointing` option: activations are recomputed in the backward pass, one block at a time.

Models of transformers and diffusers do this themselves. In any other model, the blocks are the items of the outermost
`nn.ModuleList` or `nn.Sequential`, and their `forward` is wrapped in place, so that no tensor's name changes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from .running_stats import find_layers_with_running_stats


def enable_gradient_checkpointing(module: nn.Module) -> bool:
    """Turn on checkpointing for the blocks in `module`, and return whether it has any."""
    if getattr(module, "supports_gradient_checkpointing", False):
        # Newer releases of transformers have renamed the method, and warn of the old name.
        enable = getattr(module, "activation_checkpointing_enable", None) or module.gradient_checkpointing_enable
        enable({"use_reentrant": False})  # type: ignore[operator]
        return True
    if getattr(module, "_supports_gradient_checkpointing", False):  # This is diffusers' name for the same thing.
        module.enable_gradient_checkpointing()  # type: ignore[operator]
        return True
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        children_have_blocks = [enable_gradient_checkpointing(child) for child in module.children()]
        return any(children_have_blocks)
    for block in module:
        # Recomputing a lone activation or BatchNorm layer would save no memory.
        saves_memory = next(block.parameters(), None) is not None and not isinstance(block, _BatchNorm)
        is_wrapped = getattr(block.forward, "func", None) is _checkpointed_forward
        if saves_memory and not is_wrapped:
            block.forward = partial(_checkpointed_forward, block.forward, find_layers_with_running_stats(block))
    return len(module) > 0


def _checkpointed_forward(
    forward: Callable[..., object], layers_with_stats: Sequence[nn.Module], /, *args: object, **kwargs: object
) -> object:
    """Call `forward` under `checkpoint`, without letting the recomputation update the running statistics again."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The compiler keeps updates of buffers out of the recomputation by itself.
    if not layers_with_stats or torch.compiler.is_compiling():
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

    has_run = False

    def run_block(*inputs: object) -> object:
        nonlocal has_run
        if has_run:
            with _using_buffer_copies(layers_with_stats):
                return forward(*inputs, **kwargs)
        has_run = True
        return forward(*inputs, **kwargs)

    return checkpoint(run_block, *args, use_reentrant=False)


@contextmanager
def _using_buffer_copies(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Inside this context the layers write to copies of their buffers, which are then thrown away."""
    originals = [(layer, name, buffer) for layer in layers for name, buffer in layer.named_buffers(recurse=False)]
    for layer, name, buffer in originals:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in originals:
            setattr(layer, name, buffer)
