"""A frozen base in 4 bits, through bitsandbytes."""

from collections.abc import Sequence
from typing import Any

import torch

from ...errors import SurestepError, require
from ...storage.tensors import DTYPES
from ..surroundings import Surroundings


def four_bit_arguments(around: Surroundings, heads: Sequence[str]) -> dict[str, Any]:
    """For from_pretrained: QLoRA's NF4 with quantized scales, on this rank's device."""
    require("bitsandbytes", "quantize")
    from transformers import BitsAndBytesConfig

    if around.zero_stage == 3 or around.config.fsdp:
        name = "FSDP" if around.config.fsdp else "ZeRO-3"
        raise SurestepError(f"{name} cannot shard 4-bit weights. Drop quantize, or use zero2, or no sharding.")
    dtype = DTYPES.get(around.config.mixed_precision, torch.float32)
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    if heads:
        config.llm_int8_skip_modules = [*heads, *(f".*\\.{name}" for name in heads)]  # At the top, and further in.
    return {"quantization_config": config, "device_map": {"": around.device}}


def keep_packing(model: torch.nn.Module) -> None:
    """On some CPUs, the first eval would repack and round each weight, and training would go on with those."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
