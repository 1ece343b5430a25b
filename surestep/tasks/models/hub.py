"""A frozen base in 4 bits, through bitsandbytes.

Under FSDP only rank 0 reads a model's weights. The other ranks get their shards from it.

Loading models and tokenizers from the Hub or a folder.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ...backend import Ranks
from ...config.types import arguments_as_meant
from ...errors import SurestepError, require
from ...storage.tensors import DTYPES
from ..context import TaskContext

_NAMES = ("revision", "subfolder", "cache_dir", "variant", "code_revision")


def loader_arguments(model_kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """As they are meant: "false" is no text, and the revision 1234567 is no number."""
    arguments = arguments_as_meant(model_kwargs, _NAMES)
    return arguments | {name: str(arguments[name]) for name in _NAMES if isinstance(arguments.get(name), int | float)}


def quiet_libraries() -> None:
    """One set of progress bars at most, and none in a log file."""
    from transformers.utils import logging

    if not sys.stderr.isatty() or int(os.environ.get("RANK", 0)):
        logging.disable_progress_bar()


@contextmanager
def without_reports() -> Iterator[None]:
    from transformers.utils import logging

    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)


def pretrained(loader: Any, name: str, **arguments: Any) -> Any:
    try:
        return loader.from_pretrained(str(Path(name).expanduser()) if name.startswith("~") else name, **arguments)
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        raise SurestepError(
            f'Cannot load model "{name}": {str(error).strip().splitlines()[0]}\n'
            "Give the name of a model on huggingface.co, or a folder that save_pretrained wrote."
        ) from None


def load_tokenizer(name: str, model_kwargs: dict[str, Any] | None, **more: Any) -> Any:
    from transformers import AutoTokenizer

    tokenizer = pretrained(AutoTokenizer, name, **where_from(model_kwargs), **more)
    if not tokenizer.is_fast:
        raise SurestepError(f'The tokenizer of "{name}" has no tokenizer.json. Use a model with a fast tokenizer.')
    return tokenizer


def where_from(model_kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Those of the loader's arguments that also find the model's tokenizer and config."""
    shared = ("revision", "subfolder", "cache_dir", "token", "trust_remote_code", "local_files_only")
    return {key: value for key, value in (model_kwargs or {}).items() if key in shared}


def for_another_model(model_kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Without those that pick a part of one repository."""
    return {key: value for key, value in (model_kwargs or {}).items() if key not in ("revision", "subfolder")}


def load_model(loader: Any, name: str, model_kwargs: dict[str, Any] | None, **more: Any) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that it had to initialize.

    In fp32 unless told otherwise: many models are stored in 16 bits, in which small updates are lost.
    """
    arguments = {"dtype": "float32"} | more | (model_kwargs or {})
    if "torch_dtype" in arguments:
        arguments["dtype"] = arguments.pop("torch_dtype")
    model, loading = pretrained(loader, name, output_loading_info=True, **arguments)
    # transformers 5 gives each name together with the two shapes, and 4 gives it alone.
    resized = (each if isinstance(each, str) else each[0] for each in loading["mismatched_keys"])
    return model.train(), [*loading["missing_keys"], *resized]


def usable_length(max_length: int | None, model: Any, tokenizer: Any, usual: int, option: str = "max_length") -> int:
    room = min(getattr(model.config, "max_position_embeddings", None) or 10**9, tokenizer.model_max_length)
    if max_length and max_length > room:
        raise SurestepError(f"{option} is {max_length}, but the model reads at most {room} tokens. Lower it.")
    return max_length or min(room, usual)


def _without(keys: tuple[str, ...], model: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, {key: value for key, value in keywords.items() if key not in keys}


def keep_from_model(model: Any, *keys: str) -> None:
    """These keys of a batch are for the loss or the metrics. transformers would hand them down to its kernels."""
    model.register_forward_pre_hook(partial(_without, keys), with_kwargs=True)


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


def four_bit_arguments(context: TaskContext, heads: Sequence[str]) -> dict[str, Any]:
    """For from_pretrained: QLoRA's NF4 with quantized scales, on this rank's device."""
    require("bitsandbytes", "quantize")
    from transformers import BitsAndBytesConfig

    if context.zero_stage == 3 or context.config.fsdp:
        name = "FSDP" if context.config.fsdp else "ZeRO-3"
        raise SurestepError(f"{name} cannot shard 4-bit weights. Drop quantize, or use zero2, or no sharding.")
    dtype = DTYPES.get(context.config.mixed_precision, torch.float32)
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    if heads:
        config.llm_int8_skip_modules = [*heads, *(f".*\\.{name}" for name in heads)]  # At the top, and further in.
    return {"quantization_config": config, "device_map": {"": context.device}}


def keep_packing(model: torch.nn.Module) -> None:
    """On some CPUs, the first eval would repack and round each weight, and training would go on with those."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
