"""Hooks for the few architectures whose code in transformers does not train on text as it is."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Keywords = dict[str, torch.Tensor]


def add_hooks(model: "PreTrainedModel") -> None:
    """Register the hooks that this model needs. Most models need none."""
    if getattr(model, "loss_type", "") is None:
        # transformers infers the loss from the class's name. For one such as GPT2LMHeadModel, it would warn of a
        # setting that the user has never made, and then take this loss.
        model.loss_type = "ForCausalLM"
    if model.config.model_type == "molmo2":
        model.base_model.register_forward_pre_hook(_mark_tokens_as_text, with_kwargs=True)
    if model.config.model_type == "nllb-moe":
        for module in model.modules():
            if hasattr(module, "expert_capacity"):
                module.register_forward_pre_hook(partial(_reset_capacity, module.expert_capacity))


def _mark_tokens_as_text(module: nn.Module, args: object, kwargs: Keywords) -> tuple[object, Keywords]:
    """Tell Molmo 2 that no token belongs to an image. It refuses to train without being told."""
    if module.training and kwargs.get("mm_token_type_ids") is None:
        kwargs = kwargs | {"mm_token_type_ids": torch.zeros_like(kwargs["input_ids"])}
    return args, kwargs


def _reset_capacity(capacity: int | None, router: nn.Module, args: object) -> None:
    """Give NLLB-MoE's router its capacity back. It would otherwise train with that of the last evaluation's batch."""
    vars(router)["expert_capacity"] = capacity
