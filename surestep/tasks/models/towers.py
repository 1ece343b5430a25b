"""Finds the parts of a multimodal model that text does not pass through, such as a vision tower and its projector.

The built-in tasks train on text, so these "towers" get no gradient. They are frozen, which saves their optimizer state
and keeps DDP from waiting for them. They are found from the model's structure, and not by running it, because a model
that ZeRO-3 or FSDP is going to shard cannot be run yet.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch import nn

from ...storage.formats.pretrained import HEAD_MODULES, without_weights
from ...storage.tensors import matches_any, strip_wrappers

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

    from .hub import AutoClass

# The words in the names of the nested configs, and of the modules, that are for other inputs than text.
_OTHER_INPUTS = ("vision", "visual", "image", "video", "audio", "speech", "multi_modal", "perceiver", "vq")


def find_towers(model: "PreTrainedModel") -> list[str]:
    """Return the names of the outermost modules and parameters that only other inputs than text reach."""
    if not _is_multimodal(model):
        return []
    text_modules = {model.get_input_embeddings(), model.get_output_embeddings()}
    text_modules |= {getattr(model, name, None) for name in HEAD_MODULES}
    decoder = model.get_decoder()
    # Where the language model is a module of its own, all that stands beside it is a tower.
    has_own_decoder = not model.config.is_encoder_decoder and decoder not in (model, model.base_model)
    if has_own_decoder:
        text_modules.add(decoder)

    def walk(module: nn.Module, prefix: str, is_text: bool) -> Iterator[str]:
        for name, _ in module.named_parameters(recurse=False):
            if not is_text or _names_other_input(name):
                yield prefix + name
        for name, child in module.named_children():
            if next(child.parameters(), None) is None:
                continue
            if not text_modules.isdisjoint(child.modules()):
                yield from walk(child, f"{prefix}{name}.", is_text or child in text_modules)
            elif not is_text or _names_other_input(name) or _attends_to_images(child, model.config):
                yield prefix + name
            elif "expert" not in name:  # Text may be routed to any expert.
                yield from walk(child, f"{prefix}{name}.", is_text)

    return list(walk(model, "", is_text=not has_own_decoder))


def find_towers_before_loading(auto_class: "AutoClass[PreTrainedModel]", config: "PretrainedConfig") -> list[str]:
    """Return what `find_towers` will for the model of this `config`, followed by the name of its output layer.

    These are the modules that are not to be quantized. The list is empty for a model without towers.
    """
    if not any(map(_names_other_input, config.sub_configs)) or getattr(config, "auto_map", None):
        return []
    with without_weights():
        model = auto_class.from_config(config)  # type: ignore[attr-defined]
    output_layer = model.get_output_embeddings()
    return [*find_towers(model), *(name for name, module in model.named_modules() if module is output_layer)]


def freeze(model: nn.Module, names: Sequence[str]) -> None:
    """Freeze the modules and parameters of these `names` in a model, or in the base of a peft model."""
    for name, parameter in model.named_parameters():
        if matches_any(strip_wrappers(name), names):
            parameter.requires_grad_(False)


def _is_multimodal(model: "PreTrainedModel") -> bool:
    inputs = model.input_modalities
    has_other_inputs = set([inputs] if isinstance(inputs, str) else inputs) != {"text"}
    return has_other_inputs or any(map(_names_other_input, model.config.sub_configs))


def _names_other_input(name: str) -> bool:
    return any(word in name for word in _OTHER_INPUTS)


def _attends_to_images(module: nn.Module, config: "PretrainedConfig") -> bool:
    """Return whether `module` is a cross-attention layer between a decoder's own layers, as in Llama 3.2 Vision."""
    class_name = type(module).__name__
    return not config.is_encoder_decoder and "CrossAttention" in class_name and class_name.endswith("Layer")
