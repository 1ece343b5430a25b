"""Gets a tensor's plain name, full shape and local values, even if its model is wrapped, compiled or sharded."""

import math
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, TypeGuard

import torch

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

LOSS_PREFIX = "loss_fn"  # The tensors of a loss module are saved as "loss_fn.NAME", beside the model's.
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # By the value of the `mixed_precision` option.


def is_loss_tensor(name: str) -> bool:
    """Return whether `name` is that of a loss module's tensor, and not of the model's."""
    return name.startswith(f"{LOSS_PREFIX}.")


def strip_compile_prefix(name: str) -> str:
    """Return a tensor's name without what torch.compile adds to it."""
    return name.replace("_orig_mod.", "")


def strip_wrappers(name: str) -> str:
    """Return a tensor's name without what DDP, torch.compile and peft add to it."""
    name = re.sub(r"^(module\.)?(base_model\.model\.)?", "", strip_compile_prefix(name))
    name = name.replace(".token_adapter.base_layer", "")
    name = re.sub(r"(lora_magnitude_vector)(\.default)?\.weight$", r"\1", name)
    # "base_layer" is kept in the names of LoRA's own tensors. When peft adapts several parameters of one module, it
    # nests the adapters, and only the number of "base_layer"s in their names tells them apart.
    return re.sub(r"\.(base_layer(?!.*\.lora_)|modules_to_save|default)(?=\.|$)", "", name)


def matches_any(name: str, globs: Iterable[str]) -> bool:
    """Return whether one of `globs` matches a tensor's name, or the name of a module that contains it."""
    return any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for glob in globs)


def full_shape(tensor: torch.Tensor) -> torch.Size:
    """Return the unsharded shape. Under ZeRO-3 a parameter is empty, and has its shape in an attribute."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


def is_fsdp_shard(tensor: object) -> TypeGuard["DTensor"]:
    """Return whether this is a DTensor. It checks an attribute, since importing the class takes half a second."""
    return hasattr(tensor, "device_mesh")


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of `tensor`. The result is detached, and shares its memory."""
    if is_fsdp_shard(tensor):
        with torch.no_grad():
            return tensor.to_local().detach()
    return getattr(tensor, "ds_tensor", tensor).detach()


def count_parameters(parameters: Iterable[torch.Tensor]) -> int:
    """Return the number of values in these parameters, even if they are sharded or quantized."""
    count = 0
    for parameter in parameters:
        # A 4-bit weight packs two values into each byte, and has its real shape in its quantization state.
        quant_state = getattr(parameter, "quant_state", None)
        count += math.prod(getattr(quant_state, "shape", None) or full_shape(parameter))
    return count
