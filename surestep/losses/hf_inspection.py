"""Finds out what a transformers model does between its output layer (the "head") and its loss.

No list of architectures is kept. The model is run on a few tokens, with the head's outputs replaced by known values.
Such a trial run cannot reveal code that acts only on other tokens, which `find_user_code` looks for. Nor can it reveal
settings that change later, so the caller keeps comparing the results of `read_settings`.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import product
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..user_types import Batch, ModelOutput
from .caller import Forward
from .chunked import has_user_hooks
from .linear import CrossEntropySpec

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Patterns for the names of settings that may change a model's logits, and of those that may change its own loss.
LOGIT_SETTINGS = "logit|cap(?!t)|scal|multipl"  # This matches "softcap", but not "capture".
LOSS_SETTINGS = f"{LOGIT_SETTINGS}|loss|coef"


class CannotChunk(Exception):
    """Raised with the reason why the loss cannot be computed in chunks of a few tokens, without the full logits."""


def unwrap_peft(model: "PreTrainedModel") -> "PreTrainedModel":
    """Return the transformers model inside a peft model, or else `model` itself."""
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        return model.get_base_model()
    return model


def find_extra_bias(model: "PreTrainedModel") -> torch.Tensor | None:
    """Return the untrained bias that BART and related models add after their head, if there is one."""
    bias = getattr(model, "final_logits_bias", None)
    return None if isinstance(bias, nn.Parameter) else bias


def infer_spec(model: "PreTrainedModel", forward: Forward, batch: Batch, label_smoothing: float) -> CrossEntropySpec:
    """Return the scale and the soft cap that turn the head's outputs into the model's logits, or raise CannotChunk.

    The head's outputs are replaced by a tensor that records the operands of every operation on it. The numbers among
    them are the candidates for the scale and the cap.
    """
    head = model.get_output_embeddings()
    if head is None:
        raise CannotChunk("it has no output layer")
    operands: list[object] = []

    class RecordingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(
            cls,
            func: Callable[..., object],
            types: Sequence[type],
            args: Sequence[object] = (),
            kwargs: Mapping[str, object] | None = None,
        ) -> object:
            values = [*args, *(kwargs or {}).values()]
            is_called_on_self = bool(values) and type(values[0]) is cls
            operands.extend(values[1:] if is_called_on_self else values)
            return super().__torch_function__(func, types, args, kwargs)

    with _replacing_outputs(head, lambda output: _wide_values_like(output).as_subclass(RecordingTensor)) as outputs:
        output = forward(batch)
    if not isinstance(output, Mapping) or "logits" not in output:
        raise CannotChunk('its output has no "logits" key')
    if len(outputs) != 1 or outputs[0].shape[:-1] != batch["input_ids"].shape:
        raise CannotChunk("it does not call its output layer once, with a vector for each token")

    # If the model combines the head's outputs with any tensor but `extra_bias`, chunks cannot be used, even if that
    # changes no value here. The tensor may be a parameter that is still zero, or a detached copy of the logits.
    extra_bias = find_extra_bias(model)
    has_other_tensors = any(torch.is_tensor(operand) and operand is not extra_bias for operand in operands)
    numbers = {float(value) for value in operands if (type(value) is int or type(value) is float) and value > 0}
    logits = output["logits"].as_subclass(torch.Tensor).float()
    head_outputs = _wide_values_like(outputs[0])
    if not has_other_tensors and logits.shape == head_outputs.shape:
        scales = [1.0, *sorted(numbers), *sorted(1 / number for number in numbers)]
        soft_caps = [None, *sorted(numbers)]
        for scale, soft_cap in product(scales, soft_caps):
            spec = CrossEntropySpec(scale, soft_cap, label_smoothing, extra_bias)
            if torch.allclose(spec.logits(head_outputs), logits, rtol=1e-5, atol=1e-5):
                return spec
    raise CannotChunk("it does more to its logits than scale and cap them")


def forward_with_fp32_logits(model: "PreTrainedModel", forward: Forward, batch: Batch) -> tuple[ModelOutput, bool]:
    """Run the model with everything after its head in fp32. Return the output, and whether the head ran in 16 bits."""
    with _replacing_outputs(model.get_output_embeddings(), torch.Tensor.float) as outputs:
        return forward(batch), outputs[0].element_size() < 4


@contextmanager
def _replacing_outputs(
    head: nn.Module, replace: Callable[[torch.Tensor], torch.Tensor]
) -> Iterator[list[torch.Tensor]]:
    """Pass the head's outputs through `replace`, and yield a list that collects the original ones."""
    originals: list[torch.Tensor] = []

    def hook(module: nn.Module, arguments: object, output: torch.Tensor) -> torch.Tensor:
        originals.append(output)
        return replace(output)

    with head.register_forward_hook(hook):
        yield originals


def _wide_values_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return fixed values from -100 to 100 in the shape of `tensor`. Real logits may be too small to reveal a cap."""
    # Steps of 37 modulo 201 visit all 201 values in a scattered order, so even a small tensor spans the range.
    return (torch.arange(tensor.numel(), device=tensor.device) * 37 % 201 - 100).float().view(tensor.shape)


def find_user_code(model: "PreTrainedModel") -> str | None:
    """Describe any code, other than transformers' own, that sees the model's labels. Return None if there is none.

    Such code may mask or reweight some labels, but for a loss in chunks the model is called without labels.
    """
    inner = unwrap_peft(model)
    if not type(inner).forward.__module__.startswith("transformers.models.") or "forward" in vars(inner):
        return "its forward is not transformers' own"
    loss_function = getattr(inner, "loss_function", None)
    if not getattr(loss_function, "__module__", "").startswith("transformers."):
        return "its loss_function is not transformers' own"
    if any(has_user_hooks(module._forward_pre_hooks | module._forward_hooks) for module in (model, inner)):
        return "it has a hook, which may read its labels or logits"
    return None


def read_settings(model: "PreTrainedModel", pattern: str) -> dict[str, object]:
    """Return the attributes of the model and of its configs whose names match `pattern`, other than tensors."""
    inner = unwrap_peft(model)
    owners = {"": inner, "config.": inner.config, "text config.": inner.config.get_text_config()}
    settings = {}
    for prefix, owner in owners.items():
        for name, value in vars(owner).items():
            if _matches(pattern, name) and not torch.is_tensor(value):
                settings[prefix + name] = value
    return settings


@cache  # The settings are read before every forward pass.
def _matches(pattern: str, name: str) -> bool:
    return bool(re.search(pattern, name))
