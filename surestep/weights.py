"""Reading weights from a checkpoint, an export or a file, without running code."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from . import checkpoint, files
from .backend import Backend
from .backend.portable import Saved, load
from .errors import SurestepError


def bare(name: str) -> str:
    """A tensor's name without what DDP, torch.compile and peft add."""
    name = re.sub(r"^(module\.)?(base_model\.model\.)?", "", name.replace("_orig_mod.", ""))
    return re.sub(r"\.(base_layer|modules_to_save|default)(?=\.|$)", "", name)


def locate(source: Path) -> Path:
    """A run folder stands for its newest whole checkpoint. A checkpoint is verified."""
    if (source / checkpoint.SHARDS).exists():
        return checkpoint.newest_whole([source]) or source
    return (source.is_dir() and checkpoint.newest_whole(checkpoint.listed(source))) or source


def _read_file(path: Path) -> Mapping[str, Any]:
    try:
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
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


def read_weights(source: Path, adapter: bool = False, averaged: bool = False) -> Mapping[str, Any]:
    """With `averaged`, a checkpoint gives its EMA where it has one. With `adapter`, a merged export its adapter."""
    if (source / checkpoint.SHARDS).exists():
        average = load(source / checkpoint.CALLBACKS).get("EMA") if averaged else None
        return {**Saved(source), **average} if average else Saved(source)
    if source.is_file():
        return _read_file(source)
    folder = source / "adapter" if adapter and (source / "adapter").is_dir() else source
    shards = files.read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    usual = [
        name
        for name in ("adapter_model.safetensors", "model.safetensors", "pytorch_model.bin")
        if (folder / name).exists()
    ]
    if not (names := sorted(set(shards)) or usual[:1]):
        raise SurestepError(f"{source} holds no weights. Give a checkpoint, an export, or a .pt or .safetensors file.")
    return {name: tensor for file in names for name, tensor in _read_file(folder / file).items()}


def matched(backend: Backend, source: Path) -> dict[str, Any]:
    """The weights that `source` holds for this very model, under its live names. All trained ones must be there."""
    found = read_weights(source, adapter=not backend.saves_frozen, averaged=True)
    theirs, live = {bare(name): name for name in found}, backend.state()
    weights = {name: found[theirs[bare(name)]] for name in live if bare(name) in theirs}
    by_tensor = {id(live[name]): tensor for name, tensor in weights.items()}  # Tied weights may be stored once.
    weights = {name: by_tensor[id(tensor)] for name, tensor in live.items() if id(tensor) in by_tensor}
    if wrong := [
        shard.name for shard in backend.shards() if getattr(weights.get(shard.name), "shape", None) != shard.shape
    ]:
        raise SurestepError(
            f"{source} does not fit the model: {', '.join(wrong[:3])} ({len(wrong)} in all) is missing or has another "
            "shape. Give the options that built the model then."
        )
    return weights


@contextmanager
def borrowed(backend: Backend, source: Path) -> Iterator[None]:
    """Run with the trained weights and buffers of `source`, and then put the model's own back."""
    weights = matched(backend, source)
    buffers = {
        name: tensor
        for name, tensor in backend.state().items()
        if name in weights and not isinstance(tensor, torch.nn.Parameter)
    }
    own = {name: buffer.clone() for name, buffer in buffers.items()}
    try:
        for name, buffer in buffers.items():
            buffer.copy_(weights[name])
        with backend.using([shard.pick(weights[shard.name]) for shard in backend.shards()]):
            yield
    finally:
        for name, buffer in buffers.items():
            buffer.copy_(own[name])
