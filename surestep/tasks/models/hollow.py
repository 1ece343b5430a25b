"""Under FSDP only rank 0 reads a model's weights. The other ranks get their shards from it."""

import numpy as np
import torch
from torch import nn


def _untouched_zeros(like: torch.Tensor) -> torch.Tensor:
    """The system gives such memory no pages until it is written to."""
    if not like.numel():
        return torch.zeros_like(like, device="cpu")
    return torch.from_numpy(np.zeros(like.nbytes, np.uint8)).view(like.dtype).view(like.shape)


def fill_with_zeros(model: nn.Module) -> None:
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
