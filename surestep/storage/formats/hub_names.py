"""Translates between a transformers model's tensors in memory and those in its files.

transformers renames modules and fuses experts as it loads a model, and undoes that as it saves one. Other tools, such
as llama.cpp and vLLM, expect the names in the files, which are called the Hub's names here. Both directions use
transformers' own table of conversions.
"""

from collections.abc import Collection
from copy import deepcopy
from typing import TYPE_CHECKING

import torch

from ...errors import SurestepError
from .base import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def to_hub_names(model: "PreTrainedModel", weights: Weights) -> dict[str, torch.Tensor]:
    """Return `weights` as `save_pretrained` would write them, with one tensor for each group of tied ones."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    # Only the conversions that loading has used are undone. Under ZeRO-3, transformers keeps the unused ones too.
    if getattr(model, "_weight_conversions", None):
        model._weight_conversions = [transform for transform in model._weight_conversions if transform.was_used()]
    never_saved = model._keys_to_ignore_on_save or ()
    saved = {name: tensor for name, tensor in weights.items() if name not in never_saved}
    return revert_weight_conversion(model, remove_tied_weights_from_state_dict(saved, model))


def from_hub_names(model: "PreTrainedModel", weights: Weights, model_names: Collection[str]) -> dict[str, torch.Tensor]:
    """Return `weights` as `from_pretrained` would load them into a model whose tensors have `model_names`.

    A tensor that has no place in the model keeps its name.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    converter_by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known_names = dict.fromkeys(model_names, True)
    prefix = model.base_model_prefix

    result = {}
    pending: dict[str, WeightConverter] = {}  # Each collects the tensors of one conversion, such as a layer's experts.
    for name in sorted(weights, key=dot_natural_key):
        new_name, pattern = rename_source_key(name, renamings, converters, prefix, known_names)
        if new_name not in known_names:
            result[name] = weights[name]
        elif pattern is None:
            result[new_name] = weights[name]
        else:
            if new_name not in pending:
                pending[new_name] = deepcopy(converter_by_pattern[pattern])
            pending[new_name].add_tensor(new_name, name, pattern, weights[name])

    for new_name, converter in pending.items():
        try:
            converted = converter.convert(new_name, model=model, config=model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            raise SurestepError(
                f"The stored tensors cannot be joined into the model's {new_name}: {error}. Give weights of the same "
                "architecture and size."
            ) from None
        result |= {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}
    return result
