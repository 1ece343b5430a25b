"""How a model is saved: as a plain torch module, as a transformers model, or as a peft adapter.

A format decides which tensors a checkpoint holds, and writes the weights of an export so that the model's own library
opens them. `detect_format` picks one for a model. A LoRA model has three: the adapter alone, the adapter beside its
base, and the two merged. The last two cannot be told from the model, so the task assigns them.
"""

import re
import tempfile
import warnings
from collections.abc import Collection, Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load, save_file

from ..messages import WrappedLogger, list_names
from .tensors import is_fsdp_shard, strip_compile_prefix, strip_wrappers
from .weights import BESIDE_ADAPTER_FILE, read_adapter_settings

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

log = WrappedLogger(__name__)

Weights = Mapping[str, torch.Tensor]

_FORMAT_ATTRIBUTE = "_surestep_format"  # The attribute of a model that holds its assigned format.
# bitsandbytes lists a quantized weight's scales in the state dict. They belong to the frozen base.
_QUANTIZER_STATE = re.compile(r"\.weight\.\w*(absmax|quant_)")
# These settings change what an adapter computes, but not its shapes.
_SCALING_SETTINGS = ("lora_alpha", "use_rslora", "alpha_pattern")


def detect_format(model: torch.nn.Module) -> "ModelFormat":
    """Return the format of `model`. It goes by attributes, since importing transformers or peft takes seconds."""
    assigned = vars(model).get(_FORMAT_ATTRIBUTE)
    if assigned:
        return assigned(model)
    if hasattr(model, "peft_config"):
        return AdapterFormat(model)
    if hasattr(model, "save_pretrained") and hasattr(model, "config"):
        return TransformersFormat(model)
    return ModelFormat(model)


class ModelFormat:
    """The format of any torch module, and the base class of the others. An export holds one model.safetensors."""

    saves_frozen = True  # Whether checkpoints hold the weights that are not trained.
    exports_frozen = True  # Whether exports hold them.
    # Whether a new run writes a throwaway export before its first step, so that `write` cannot fail only at the end.
    needs_trial_export = False

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.trained: Collection[str] = ()  # The names of the parameters that are trained at any time of the run.

    def attach_to_model(self) -> None:
        """Make this the format that `detect_format` gives for the model."""
        setattr(self.model, _FORMAT_ATTRIBUTE, type(self))

    def is_in_training_mode(self) -> bool:
        """Return whether the model, as the user handed it over, is in training mode."""
        return self.model.training

    def saves_tensor(self, name: str) -> bool:
        """Return whether this entry of the model's state dict is saved at all."""
        return True

    def check(self) -> None:
        """Raise an error if the model has settings that could not be exported."""

    def warn_of_other_settings(self, source: Path) -> None:
        """Warn if the weights at `source` fit the model by their shapes, but were trained under other settings."""

    def warn_of_unexported_state(self, layers_with_statistics: Collection[str]) -> None:
        """Warn of trained parameters, and of these layers' running statistics, that other libraries would not load."""

    def write(self, folder: Path, weights: Weights) -> None:
        """Write the full `weights` to an export's `folder`."""
        # safetensors cannot store shared memory. A tied weight is copied for each of its names, so it loads strictly.
        addresses = set()
        tensors = {}
        for name, tensor in weights.items():
            if torch.is_tensor(tensor):
                address = tensor.untyped_storage().data_ptr()
                tensors[name] = (tensor.clone() if address in addresses else tensor).contiguous()
                addresses.add(address)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class TransformersFormat(ModelFormat):
    """The format of a transformers model, whose exports `from_pretrained` opens."""

    model: "PreTrainedModel"

    def check(self) -> None:
        """Try saving the generation config, since transformers loads some that it refuses to save."""
        config = getattr(self.model, "generation_config", None)
        if config is not None and hasattr(config, "save_pretrained") and self.model.can_generate():
            with tempfile.TemporaryDirectory() as folder:
                config.save_pretrained(folder)

    def write(self, folder: Path, weights: Weights) -> None:
        self.model.save_pretrained(folder, state_dict=dict(weights), save_original_format=False)


class AdapterFormat(ModelFormat):
    """The format of a peft model. The base weights are loaded from their own source, and are not saved."""

    model: "PeftModel"
    saves_frozen = False
    exports_frozen = False

    def is_in_training_mode(self) -> bool:
        # peft's wrapper is new, and therefore in training mode, around a base that from_pretrained left in eval mode.
        base = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        return self.model.training and base.training

    def saves_tensor(self, name: str) -> bool:
        return not _QUANTIZER_STATE.search(name)

    def warn_of_other_settings(self, source: Path) -> None:
        saved = read_adapter_settings(source)
        adapter = next(iter(self.model.peft_config.values()))
        current = {name: getattr(adapter, name, None) for name in _SCALING_SETTINGS if name in saved}
        # None, False and {} all mean that a setting is off.
        changed = [name for name in current if (saved[name] or None) != (current[name] or None)]
        if changed:
            saved_values = ", ".join(f"{name} {saved[name]}" for name in changed)
            current_values = ", ".join(str(current[name]) for name in changed)
            log.warning(
                f"{source} was trained with {saved_values}, but the model has {current_values}. So it does not compute "
                "what that adapter did. Give the model the same settings."
            )

    def warn_of_unexported_state(self, layers_with_statistics: Collection[str]) -> None:
        if self.exports_frozen or not hasattr(self.model, "save_pretrained"):
            return
        # peft would gather FSDP's shards and hand back other tensors, so it gets meta tensors in their place.
        weights = self.model.state_dict(keep_vars=True)
        stand_ins = {
            id(tensor): torch.empty(tensor.shape, device="meta") for tensor in weights.values() if is_fsdp_shard(tensor)
        }
        unsaved = self._find_unsaved({name: stand_ins.get(id(tensor), tensor) for name, tensor in weights.items()})
        changing = [
            strip_wrappers(name)
            for name in unsaved
            if name in self.trained or name.rpartition(".")[0] in layers_with_statistics
        ]
        if changing:
            log.warning(
                f"{list_names(changing)} will change in this run, but peft does not save that with an adapter. Exports "
                f"keep it in {BESIDE_ADAPTER_FILE}, which trainer.load() reads and peft does not. Name the modules in "
                "the adapter's modules_to_save, or freeze them, with freeze_statistics for BatchNorm."
            )

    def write(self, folder: Path, weights: Weights) -> None:
        if not hasattr(self.model, "save_pretrained"):  # peft has injected its layers into a plain module.
            super().write(folder, weights)
            return
        self.model.save_pretrained(folder, state_dict=dict(weights), save_embedding_layers=False)
        if any("lora_magnitude_vector" in name for name in weights):
            _rename_dora_magnitudes(folder / "adapter_model.safetensors")
        unsaved = {name: weights[name].detach().clone().contiguous() for name in self._find_unsaved(weights)}
        if unsaved:
            save_file(unsaved, folder / BESIDE_ADAPTER_FILE)

    def _find_unsaved(self, weights: Weights) -> list[str]:
        """Return the names of those trained parameters and running statistics that peft leaves out of an adapter."""
        from peft import get_peft_model_state_dict

        saved_ids: set[int] = set()
        for adapter in self.model.peft_config:
            saved = get_peft_model_state_dict(self.model, dict(weights), adapter, save_embedding_layers=False)
            saved_ids.update(map(id, saved.values()))
        norms = {name for name, layer in self.model.named_modules() if getattr(layer, "track_running_stats", False)}
        unsaved = []
        for name, tensor in weights.items():
            if id(tensor) in saved_ids or "original_module" in name:
                continue
            is_statistic = name.rpartition(".")[0] in norms and not name.endswith(("weight", "bias"))
            if name in self.trained or is_statistic:
                unsaved.append(name)
        return unsaved


def _rename_dora_magnitudes(path: Path) -> None:
    """Add ".weight" to the names of DoRA's magnitudes. peft loads them either way, and transformers only with it."""
    if path.exists():
        tensors = load(path.read_bytes())
        renamed = {re.sub(r"(lora_magnitude_vector)$", r"\1.weight", name): tensor for name, tensor in tensors.items()}
        save_file(renamed, path, {"format": "pt"})


class _FormatWithBase(AdapterFormat):
    """The base class of the adapter formats whose exports hold the base model too.

    peft takes a model apart when it merges or unloads an adapter, so that is done to a copy on the host.
    """

    exports_frozen = True
    needs_trial_export = True

    def _write_base(self, folder: Path, weights: Weights, merge: bool) -> None:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            copy = self._build_on_meta_device()
            self._fill(copy, weights, merge)
            base = copy.merge_and_unload() if merge else copy.unload()
        _retie_embeddings(base)
        base.save_pretrained(folder, save_original_format=False)

    def _build_on_meta_device(self) -> "PeftModel":
        """Return an unquantized model with the same architecture and adapter, and without weights."""
        import peft

        base = self.model.get_base_model()
        config = deepcopy(base.config)
        for name in ("quantization_config", "_pre_quantization_dtype"):
            vars(config).pop(name, None)
        adapter_config = deepcopy(self.model.peft_config["default"])
        adapter_config.init_lora_weights = True  # Other initializations read the base's weights.
        with torch.device("meta"):
            empty_base = type(base)(config)
            if empty_base.can_generate():
                empty_base.generation_config = base.generation_config
            return peft.get_peft_model(empty_base, adapter_config)

    def _fill(self, copy: "PeftModel", weights: Weights, merge: bool) -> None:
        """Put `weights` into `copy` one by one. This unties tied weights, since the adapter may change only one."""
        dequantized = self._dequantize(weights)
        for name in copy.state_dict():
            module_name, _, attribute = name.rpartition(".")
            module = copy.get_submodule(module_name)
            value = dequantized.get(name, weights[name])
            # Merging in 16 bits would round away much of what the adapter has learned.
            dtype = torch.float32 if merge and value.is_floating_point() else value.dtype
            value = value.detach().to("cpu", dtype, copy=merge)
            if name in dequantized and type(module).__name__ == "Conv1D":
                value = value.T.contiguous()  # GPT-2's layers are quantized as linear ones, which are transposed.
            if isinstance(getattr(module, attribute), torch.nn.Parameter):
                value = torch.nn.Parameter(value, requires_grad=False)
            setattr(module, attribute, value)

    def _dequantize(self, weights: Weights) -> dict[str, torch.Tensor]:
        """Return, for each quantized one of `weights`, the floating-point values that the model has computed with."""
        from peft.utils.integrations import dequantize_module_weight

        modules = {strip_compile_prefix(name): module for name, module in self.model.named_modules()}
        return {
            name: dequantize_module_weight(modules[name.removesuffix(".weight")]).cpu()
            for name, tensor in weights.items()
            if name.endswith(".weight") and not tensor.is_floating_point()
        }


def _retie_embeddings(model: "PreTrainedModel") -> None:
    """Tie the output layer to the embedding again if they are still equal. Otherwise untie them in the config too."""
    head = model.get_output_embeddings()
    if head is None or not getattr(model.config, "tie_word_embeddings", False):
        return
    embedding = model.get_input_embeddings()
    if torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight
    else:
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


class AdapterWithBaseFormat(_FormatWithBase):
    """Exports hold the adapter beside its base, for a base that has changed, for example in its labels or end tokens.

    transformers takes the base from an adapter's own folder if it finds a config there.
    """

    def write(self, folder: Path, weights: Weights) -> None:
        self._write_base(folder, weights, merge=False)
        super().write(folder, weights)


class MergedAdapterFormat(_FormatWithBase):
    """Exports are plain transformers models with the adapter merged in. The adapter alone is kept in adapter/."""

    def write(self, folder: Path, weights: Weights) -> None:
        super().write(folder / "adapter", weights)
        self._write_base(folder, weights, merge=True)
