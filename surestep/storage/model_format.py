"""Exports of a LoRA model that hold its base: merged with the adapter, or beside it.

How a model is written: as a plain module, a transformers model, or a peft adapter.
"""

import re
import tempfile
import warnings
from collections.abc import Collection, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file

from ..messages import WrappedLogger, some
from .tensors import bare_name, is_fsdp_shard, plain_name
from .weights import BESIDE_ADAPTER, adapter_settings

log = WrappedLogger(__name__)


_CHOSEN = "_surestep_format"
# bitsandbytes lists a quantized weight's scales as if they were parts of it. They belong to the frozen base.
_QUANTIZER_STATE = re.compile(r"\.weight\.\w*(absmax|quant_)")
SCALING = ("lora_alpha", "use_rslora", "alpha_pattern")


class ModelFormat:
    """Owns what checkpoints and exports hold of one model. As it stands, it serves any torch module."""

    saves_frozen = True  # Whether checkpoints hold the weights that are not trained.
    exports_frozen = True
    is_rehearsed = False  # Whether so much can go wrong in `write` that a new run tries it before its first step.

    def __init__(self, model: Any) -> None:
        self.model = model
        self.trained: Collection[str] = ()  # The names of the parameters that train at any time.

    def choose(self) -> None:
        """Have `format_of` give this kind of format for the model, where it could not tell by looking."""
        setattr(self.model, _CHOSEN, type(self))

    def is_in_training_mode(self) -> bool:
        return self.model.training

    def holds(self, name: str) -> bool:
        """Whether this entry of the state dict is saved at all."""
        return True

    def check(self) -> None:
        """Refuse settings that could not be written."""

    def warn_of_other_settings(self, source: Path) -> None:
        """For weights that fit the model by their shapes, and were trained to be used otherwise."""

    def warn_of_left_out(self, moving: Collection[str]) -> None:
        """Of trained parameters, and layers with `moving` statistics, that others would not load from an export."""

    def write(self, folder: Path, weights: Mapping[str, Any]) -> None:
        # safetensors cannot share memory, so a tied weight is written under each of its names, and loads strictly.
        addresses = set()
        tensors = {}
        for name, tensor in weights.items():
            if torch.is_tensor(tensor):
                address = tensor.untyped_storage().data_ptr()
                tensors[name] = (tensor.clone() if address in addresses else tensor).contiguous()
                addresses.add(address)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class Transformers(ModelFormat):
    def check(self) -> None:
        """transformers loads some that it will not save."""
        config: Any = getattr(self.model, "generation_config", None)
        if hasattr(config, "save_pretrained") and self.model.can_generate():
            with tempfile.TemporaryDirectory() as folder:
                config.save_pretrained(folder)

    def write(self, folder: Path, weights: Mapping[str, Any]) -> None:
        self.model.save_pretrained(folder, state_dict=dict(weights), save_original_format=False)


def _name_magnitudes_in_full(file: Path) -> None:
    """Under the names that peft gives DoRA's magnitudes, transformers does not load them. Both load these."""
    if file.exists():
        tensors = load(file.read_bytes())
        renamed = {re.sub(r"(lora_magnitude_vector)$", r"\1.weight", name): each for name, each in tensors.items()}
        save_file(renamed, file, {"format": "pt"})


class Adapter(ModelFormat):
    """The base weights come from their own source, and are left out."""

    saves_frozen = False
    exports_frozen = False

    def is_in_training_mode(self) -> bool:
        # peft's wrapper is new, and so in training mode, around a base that from_pretrained left in eval mode.
        base = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        return self.model.training and base.training

    def holds(self, name: str) -> bool:
        return not _QUANTIZER_STATE.search(name)

    def warn_of_other_settings(self, source: Path) -> None:
        theirs, ours = adapter_settings(source), next(iter(self.model.peft_config.values()))
        names = [
            name for name in SCALING if name in theirs and (theirs[name] or None) != (getattr(ours, name, None) or None)
        ]
        if names:
            log.warning(
                f"{source} was trained with {', '.join(f'{name} {theirs[name]}' for name in names)}, but the model has "
                f"{', '.join(str(getattr(ours, name, None)) for name in names)}. So it does not compute what that "
                "adapter did. Give the model the same settings."
            )

    def _beside_the_adapter(self, weights: Mapping[str, Any]) -> list[str]:
        """What may have changed in the run, and peft does not save."""
        from peft import get_peft_model_state_dict

        saved = {
            id(each)
            for adapter in self.model.peft_config
            for each in get_peft_model_state_dict(
                self.model, dict(weights), adapter, save_embedding_layers=False
            ).values()
        }
        layers = {name for name, each in self.model.named_modules() if getattr(each, "track_running_stats", False)}
        return [
            name
            for name, tensor in weights.items()
            if id(tensor) not in saved
            and "original_module" not in name
            and (name in self.trained or (name.rpartition(".")[0] in layers and not name.endswith(("weight", "bias"))))
        ]

    def warn_of_left_out(self, moving: Collection[str]) -> None:
        if self.exports_frozen or not hasattr(self.model, "save_pretrained"):
            return
        live = self.model.state_dict(keep_vars=True)
        # peft would gather FSDP's shards, and hand back other tensors.
        shapes = {id(each): torch.empty(each.shape, device="meta") for each in live.values() if is_fsdp_shard(each)}
        beside = self._beside_the_adapter({name: shapes.get(id(each), each) for name, each in live.items()})
        if names := [bare_name(name) for name in beside if name in self.trained or name.rpartition(".")[0] in moving]:
            log.warning(
                f"{some(names)} will change in this run, but peft does not save that with an adapter. Exports keep it "
                f"in {BESIDE_ADAPTER}, which trainer.load() reads and peft does not. Name the modules in the adapter's "
                "modules_to_save, or freeze them, with freeze_statistics for BatchNorm."
            )

    def write(self, folder: Path, weights: Mapping[str, Any]) -> None:
        if hasattr(self.model, "save_pretrained"):
            self.model.save_pretrained(folder, state_dict=dict(weights), save_embedding_layers=False)
            if any("lora_magnitude_vector" in name for name in weights):
                _name_magnitudes_in_full(folder / "adapter_model.safetensors")
            if beside := self._beside_the_adapter(weights):
                save_file(
                    {name: weights[name].detach().clone().contiguous() for name in beside}, folder / BESIDE_ADAPTER
                )
        else:  # peft put its layers into a plain module.
            super().write(folder, weights)


def format_of(model: torch.nn.Module) -> ModelFormat:
    """It goes by attributes, because importing transformers or peft to ask for their classes takes seconds."""
    if chosen := vars(model).get(_CHOSEN):
        return chosen(model)
    if hasattr(model, "peft_config"):
        return Adapter(model)
    if hasattr(model, "save_pretrained") and hasattr(model, "config"):
        return Transformers(model)
    return ModelFormat(model)


def _plain_values(model: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    """With each quantized weight as the numbers that the model has computed with."""
    from peft.utils.integrations import dequantize_module_weight

    modules = {plain_name(name): each for name, each in model.named_modules()}
    quantized = [name for name, each in weights.items() if name.endswith(".weight") and not each.is_floating_point()]
    return {**weights, **{name: dequantize_module_weight(modules[name[:-7]]).cpu() for name in quantized}}


class _WithBase(Adapter):
    """peft takes a model apart when it merges or unloads it, so that is done to a copy on the host."""

    exports_frozen = True
    is_rehearsed = True

    def _empty_copy(self) -> Any:
        import peft

        base, adapter = self.model.get_base_model(), deepcopy(self.model.peft_config["default"])
        config = deepcopy(base.config)
        for name in ("quantization_config", "_pre_quantization_dtype"):
            vars(config).pop(name, None)
        adapter.init_lora_weights = True
        with torch.device("meta"):
            plain = type(base)(config)
            if plain.can_generate():
                plain.generation_config = base.generation_config
            return peft.get_peft_model(plain, adapter)

    def _write_base(self, folder: Path, weights: Mapping[str, Any], merges: bool) -> None:
        def copied(tensor: torch.Tensor) -> torch.Tensor:
            # Merged into 16 bits, much of what the adapter has learned would be rounded away.
            dtype = torch.float32 if merges and tensor.is_floating_point() else tensor.dtype
            return tensor.detach().to("cpu", dtype, copy=merges)

        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            copy, values = self._empty_copy(), _plain_values(self.model, weights)
            # One by one, so that weights are no longer tied where the adapter changes only one of them.
            for name in copy.state_dict():
                owner, _, attribute = name.rpartition(".")
                module, value = copy.get_submodule(owner), copied(values[name])
                if values[name] is not weights[name] and type(module).__name__ == "Conv1D":
                    value = value.T.contiguous()  # GPT-2's layers are quantized as linear ones, the other way round.
                is_parameter = isinstance(getattr(module, attribute), torch.nn.Parameter)
                setattr(module, attribute, torch.nn.Parameter(value, False) if is_parameter else value)
            plain = copy.merge_and_unload() if merges else copy.unload()
        if (head := plain.get_output_embeddings()) is not None and getattr(plain.config, "tie_word_embeddings", False):
            if torch.equal(head.weight, plain.get_input_embeddings().weight):
                head.weight = plain.get_input_embeddings().weight
            else:
                plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
        plain.save_pretrained(folder, save_original_format=False)


class AdapterWithBase(_WithBase):
    """For what an adapter cannot say of its base, such as its labels or end tokens.

    transformers takes the base from an adapter's own folder if it finds a config there.
    """

    def write(self, folder: Path, weights: Mapping[str, Any]) -> None:
        self._write_base(folder, weights, merges=False)
        super().write(folder, weights)


class MergedAdapter(_WithBase):
    """Exports are whole transformers models, with the adapter alone in adapter/."""

    def write(self, folder: Path, weights: Mapping[str, Any]) -> None:
        super().write(folder / "adapter", weights)
        self._write_base(folder, weights, merges=True)
