"""What a trial on two short rows cannot show: code that acts on other tokens, and settings that change later."""

import re
from functools import cache
from typing import Any

import torch

OF_LOGITS = "logit|cap(?!t)|scal|multipl"
OF_THE_LOSS = f"{OF_LOGITS}|loss|coef"
_LEAVE_A_CALL_ALONE = ("deepspeed.", "torch.distributed.", "surestep.", "peft.")  # The hooks of these packages.


def language_model_in(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model


def has_foreign_hooks(hooks: dict[int, Any]) -> bool:
    functions = (getattr(hook, "func", hook) for hook in hooks.values())
    return not all(str(getattr(each, "__module__", "")).startswith(_LEAVE_A_CALL_ALONE) for each in functions)


def own_code_in(model: Any) -> str | None:
    """Code that is not transformers' may mask or weigh some labels, and would no longer be given them."""
    inner = language_model_in(model)
    if not type(inner).forward.__module__.startswith("transformers.models.") or "forward" in vars(inner):
        return "its forward is not transformers' own"
    if not getattr(getattr(inner, "loss_function", None), "__module__", "").startswith("transformers."):
        return "its loss_function is not transformers' own"
    if any(has_foreign_hooks(each._forward_pre_hooks | each._forward_hooks) for each in (model, inner)):
        return "it has a hook, which may read its labels or logits"
    return None


@cache
def _is_about(words: str, name: str) -> bool:
    return bool(re.search(words, name))


def settings_of(model: Any, words: str) -> dict[str, Any]:
    """Those attributes of the model and its config that have one of the `words` in their names."""
    inner = language_model_in(model)
    owners = {"": inner, "config.": inner.config, "text config.": inner.config.get_text_config()}
    return {
        start + name: value
        for start, owner in owners.items()
        for name, value in vars(owner).items()
        if _is_about(words, name) and not torch.is_tensor(value)
    }
