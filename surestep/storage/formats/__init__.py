"""How a model is saved and loaded: as a plain torch module, or as a model of transformers, diffusers or peft.

A format decides which tensors a checkpoint holds. It writes the weights of an export (a saved model, such as best/ or
final/) so that the model's own library opens them, and it reads such weights back under the names that they have in
memory. `detect_format` picks one for a model.
"""

import torch

from .adapter import AdapterFormat
from .base import FORMAT_ATTRIBUTE, DiffusersFormat, ExportSettings, ModelFormat
from .pretrained import TransformersFormat
from .source import PretrainedSource

__all__ = ["AdapterFormat", "ExportSettings", "ModelFormat", "PretrainedSource", "TransformersFormat", "detect_format"]


def detect_format(model: torch.nn.Module) -> ModelFormat:
    """Return the format of `model`. It goes by attributes, since importing transformers or peft takes seconds."""
    assigned = vars(model).get(FORMAT_ATTRIBUTE)
    if assigned:
        return assigned.for_model(model)
    if hasattr(model, "peft_config"):
        return AdapterFormat(model)
    if hasattr(model, "save_pretrained") and hasattr(model, "save_config"):
        return DiffusersFormat(model)
    if hasattr(model, "save_pretrained") and hasattr(model, "config"):
        return TransformersFormat(model)
    return ModelFormat(model)
