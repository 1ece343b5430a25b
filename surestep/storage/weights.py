"""Reading weights from a checkpoint, an export or a file, without running code.

Writing torch's files quickly, and so that they load without running code.
"""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..errors import SurestepError
from . import checkpoints, files
from .shards import SavedTensors, load_mapped


@contextmanager
def without_crc() -> Iterator[None]:
    """torch.save would compute a checksum of its own while training waits. Ours is computed behind the next steps."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def check_loadable(path: Path) -> None:
    """Find out at the first save, not at the resume a week later."""
    try:
        torch.load(path, "cpu", weights_only=True, mmap=True)
    except UnpicklingError:
        kinds = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        raise SurestepError(
            f"A state_dict() of a callback or stream holds {kinds}, which cannot be loaded without running code. "
            "Return only tensors, numbers, text, lists and dicts."
        ) from None


LOSS_FILE = "loss_fn.safetensors"
BESIDE_ADAPTER = "beside_adapter.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
SCHEDULE_FREE = "schedule-free weights"


def locate(source: Path) -> Path:
    """A run folder stands for its newest whole checkpoint. A checkpoint is verified."""
    if (source / checkpoints.SHARDS).exists():
        return checkpoints.newest_whole([source]) or source
    return (source.is_dir() and checkpoints.newest_whole(checkpoints.listed(source))) or source


def _read_file(path: Path) -> Mapping[str, Any]:
    try:
        if path.suffix == ".safetensors":
            content: Any = load_file(path)
        else:  # torch's format from before 1.6 is no zip file, and cannot be mapped.
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError, KeyError) as error:
        raise SurestepError(
            f"{path} is damaged, or holds more than tensors, so loading it could run code ({type(error).__name__}). "
            "Save the model's state_dict() alone, with torch.save or safetensors."
        ) from None
    for key in ("state_dict", "model_state_dict", "model", "module"):  # How other trainers wrap it.
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping):
        raise SurestepError(f"{path} holds a {type(content).__name__}. Save the model's state_dict() instead.")
    return {name: tensor for name, tensor in content.items() if torch.is_tensor(tensor)}


def adapter_settings(source: Path) -> dict[str, Any]:
    """peft's settings of the adapter in an export or a built-in task's checkpoint. Empty if there is none."""
    if not source.is_dir():
        return {}
    if not (state := checkpoints.read_state(source)):
        return files.read_json(source / ADAPTER_CONFIG) or files.read_json(source / "adapter" / ADAPTER_CONFIG)
    options = state.get("config", {})
    if (kept := (state.get("task") or {}).get("lora")) or not (rank := options.get("lora_rank")):
        return kept or {}
    # The first release kept only the options.
    settings = {"r": rank, "lora_alpha": options.get("lora_alpha") or 2 * rank}
    return settings | {"target_modules": options.get("lora_targets"), "base_model_name_or_path": options.get("model")}


def read_weights(source: Path, adapter: bool = False, averaged: bool = False) -> Mapping[str, Any]:
    """With `averaged`, a checkpoint gives its EMA where it has one. With `adapter`, a merged export its adapter."""
    if (source / checkpoints.SHARDS).exists():
        states = load_mapped(source / checkpoints.CALLBACKS) if averaged else {}
        average = states.get("EMA") or states.get(SCHEDULE_FREE)
        return {**SavedTensors(source), **average} if average else SavedTensors(source)
    if source.is_file():
        return _read_file(source)
    folder = source / "adapter" if adapter and (source / "adapter").is_dir() else source
    shards = files.read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    usual = [
        name
        for name in ("adapter_model.safetensors", "adapter_model.bin", "model.safetensors", "pytorch_model.bin")
        if (folder / name).exists()
    ]
    if not (names := sorted(set(shards)) or usual[:1]):
        raise SurestepError(f"{source} holds no weights. Give a checkpoint, an export, or a .pt or .safetensors file.")
    paths = [folder / name for name in names] + [*source.glob(LOSS_FILE), *folder.glob(BESIDE_ADAPTER)]
    return {name: tensor for path in paths for name, tensor in _read_file(path).items()}
