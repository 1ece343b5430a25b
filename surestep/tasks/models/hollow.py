"""Under FSDP only rank 0 reads a model's weights. The other ranks get their shards from it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from ...backend import Ranks


def _untouched_zeros(like: torch.Tensor) -> torch.Tensor:
    """The system gives such memory no pages until it is written to."""
    if not like.numel():
        return torch.zeros_like(like, device="cpu")
    return torch.from_numpy(np.zeros(like.nbytes, np.uint8)).view(like.dtype).view(like.shape)


def _fill_with_zeros(model: nn.Module) -> None:
    """For a model on the meta device, where it could be neither resized nor given a trained adapter."""
    made: dict[torch.Tensor, torch.Tensor] = {}  # Tied weights stay tied.
    for module in model.modules():
        vars(module).pop("hf_device_map", None)
        kinds = (module.named_parameters, module.named_buffers)
        for name, tensor in [pair for named in kinds for pair in named(recurse=False, remove_duplicate=False)]:
            if tensor.is_meta:
                if tensor not in made:
                    zeros = _untouched_zeros(tensor)
                    made[tensor] = (
                        nn.Parameter(zeros, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else zeros
                    )
                setattr(module, name, made[tensor])


def can_be_hollow(config: Any, model_kwargs: dict[str, Any] | None) -> bool:
    """Not with settings that depend on where the weights are."""
    settings = {"device_map", "kernel_config", "kernels_mode", "use_kernels", "quantization_config"}
    return not (getattr(config, "quantization_config", None) or settings.intersection(model_kwargs or ()))


def whole_on_first_rank(load: Callable[..., tuple[Any, list[str]]], ranks: Ranks) -> tuple[Any, list[str]]:
    """On the others, the model has the same shapes, and zeros that take no memory."""
    # transformers chooses kernels by the weights' device, so that has to wait until they are off the meta one.
    model, fresh = load(device_map="meta", use_kernels=False) if ranks.rank else load()
    uses_kernels = ranks.gather(getattr(model, "use_kernels", False))[0]
    if ranks.rank:
        _fill_with_zeros(model)
        if uses_kernels:
            model.eval().set_use_kernels(True)
    return model.train(), fresh
