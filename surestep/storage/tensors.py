"""A tensor's name and shape, whatever has wrapped or sharded its model."""

import math
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

LOSS = "loss_fn"  # The name that a loss module's own tensors are saved under.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # By the name that mixed_precision gives them.


def is_of_loss(name: str) -> bool:
    return name.startswith(f"{LOSS}.")


def plain_name(name: str) -> str:
    """A tensor's name without what torch.compile adds."""
    return name.replace("_orig_mod.", "")


def bare_name(name: str) -> str:
    """A tensor's name without what DDP, torch.compile and peft add."""
    name = re.sub(r"^(module\.)?(base_model\.model\.)?", "", plain_name(name))
    name = name.replace(".token_adapter.base_layer", "")
    name = re.sub(r"(lora_magnitude_vector)(\.default)?\.weight$", r"\1", name)
    # The adapters of one module's several parameters lie inside each other, and only base_layer tells them apart.
    return re.sub(r"\.(base_layer(?!.*\.lora_)|modules_to_save|default)(?=\.|$)", "", name)


def matches(name: str, globs: Iterable[str]) -> bool:
    """A glob matches a tensor's name, or the name of a module around it."""
    return any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for glob in globs)


def full_shape(tensor: torch.Tensor) -> torch.Size:
    """Under ZeRO-3 a parameter is empty, and carries its shape beside it."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


def is_fsdp_shard(tensor: object) -> bool:
    """By its attribute, because importing torch's DTensor takes half a second."""
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> torch.Tensor:
    """What this rank holds of it, in the same memory and without autograd."""
    if is_fsdp_shard(tensor):
        with torch.no_grad():
            return tensor.to_local().detach()
    return getattr(tensor, "ds_tensor", tensor).detach()


def count_parameters(parameters: Iterable[torch.Tensor]) -> int:
    """A 4-bit weight holds two in each of its bytes, and knows its real shape."""
    shapes = (getattr(getattr(each, "quant_state", None), "shape", None) or full_shape(each) for each in parameters)
    return sum(map(math.prod, shapes))
