"""Reads weights from a checkpoint, an export or a single file, without ever running code from them.

Two helpers for writing are here too, since they keep torch's files quick to write and safe to read.
"""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..errors import SurestepError
from ..user_types import StateDict
from . import checkpoints, exports, files
from .shards import CheckpointTensors, load_mapped

LOSS_FILE = "loss_fn.safetensors"  # In an export: the tensors of a loss module.
_BESIDE_ADAPTER_FILE = "beside_adapter.safetensors"  # In an export of format 1: trained tensors that peft leaves out.
ADAPTER_CONFIG = "adapter_config.json"
SCHEDULE_FREE = "schedule-free weights"  # The name under which callbacks.pt holds a schedule-free optimizer's average.

# The files in which peft, transformers and diffusers save weights, in the order of preference.
_WEIGHT_FILES = (
    "adapter_model.safetensors", "adapter_model.bin", "model.safetensors", "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin",
)  # fmt: skip
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module")  # Other trainers nest the weights under these.


def resolve_weights_path(source: Path) -> Path:
    """Return a run directory's newest intact checkpoint, and any other `source` itself. Either is verified."""
    exports.refuse_if_damaged(source)
    if (source / checkpoints.SHARDS_FILE).exists():
        candidates = [source]
    elif source.is_dir():
        candidates = checkpoints.list_checkpoints(source)
    else:
        candidates = []
    return checkpoints.find_newest_intact(candidates) or source


def read_weights(source: Path, adapter: bool = False, averaged: bool = False) -> Mapping[str, torch.Tensor]:
    """Return the tensors of a checkpoint, an export or a file, by name.

    With `averaged`, a checkpoint gives its averaged weights where it has some. With `adapter`, an export of a merged
    LoRA model gives the adapter that it keeps in adapter/.
    """
    if (source / checkpoints.SHARDS_FILE).exists():
        callback_states = load_mapped(source / checkpoints.CALLBACKS_FILE) if averaged else {}
        average = callback_states.get("EMA") or callback_states.get(SCHEDULE_FREE)
        return {**CheckpointTensors(source), **average} if average else CheckpointTensors(source)
    if source.is_file():
        return _read_file(source)

    folder = source / "adapter" if adapter and (source / "adapter").is_dir() else source
    names = _list_weight_files(folder)
    if not names:
        raise SurestepError(
            f"{source} holds no weights. Give a checkpoint, an exported model such as final/, or a .pt or .safetensors "
            "file."
        )
    weights: dict[str, torch.Tensor] = {}
    for path in (*(folder / name for name in names), *source.glob(LOSS_FILE), *folder.glob(_BESIDE_ADAPTER_FILE)):
        weights |= _read_file(path)
    return weights


def _list_weight_files(folder: Path) -> list[str]:
    """Return the name of the folder's weights file, or the names of its shards. Without weights the list is empty."""
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return [name]
        index = files.read_json(folder / f"{name}.index.json")
        if index.get("weight_map"):
            return sorted(set(index["weight_map"].values()))
    return []


def _read_file(path: Path) -> dict[str, torch.Tensor]:
    content: object
    try:
        if path.suffix == ".safetensors":
            content = load_file(path)
        else:  # A file in torch's format from before 1.6 is no zip file, and cannot be memory-mapped.
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError, KeyError) as error:
        raise SurestepError(
            f"{path} is damaged, or contains objects other than tensors, so loading it could run code "
            f"({type(error).__name__}). Save the model's state_dict() alone, with torch.save or safetensors."
        ) from None
    while isinstance(content, Mapping):
        nested = [content[key] for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping)]
        if not nested:
            break
        content = nested[0]
    if not isinstance(content, Mapping):
        raise SurestepError(f"{path} holds a {type(content).__name__}. Save the model's state_dict() instead.")
    return {name: tensor for name, tensor in content.items() if torch.is_tensor(tensor)}


def is_merged_export(source: str | Path | None) -> bool:
    """Return whether `source` is a model with a LoRA adapter merged in, which keeps that adapter in adapter/."""
    return source is not None and Path(source, "adapter", ADAPTER_CONFIG).exists()


def read_adapter_settings(source: Path) -> StateDict:
    """Return peft's settings of the adapter in an export or in a built-in task's checkpoint. They may be empty."""
    if not source.is_dir():
        return {}
    state = checkpoints.read_state(source)
    if state:
        return state["task"].get("lora", {})
    return files.read_json(source / ADAPTER_CONFIG) or files.read_json(source / "adapter" / ADAPTER_CONFIG)


# Writing


@contextmanager
def without_crc() -> Iterator[None]:
    """Keep torch.save from computing checksums while the training waits. `checkpoints.seal` computes its own later."""
    was_enabled = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(was_enabled)


def check_loadable(path: Path) -> None:
    """Refuse a file that `weights_only` could not load. This fails at the first save, not a week later."""
    try:
        torch.load(path, "cpu", weights_only=True, mmap=True)
    except UnpicklingError:
        classes = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        raise SurestepError(
            f"A state_dict() of a callback or stream contains {classes}, which cannot be loaded without running code. "
            "Return only tensors, numbers, text, lists and dicts."
        ) from None
