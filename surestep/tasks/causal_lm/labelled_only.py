"""Has the output layer, often half of a small model's work, compute logits only where there is a label."""

from typing import Any

import torch

# The places with a label in the batch that is being run. torch.compile takes the size of whatever it reaches through
# a module or its hooks as fixed, and would compile again for each number of labels. A global's size may vary.
_labelled: torch.Tensor | None = None


@torch.compiler.disable
def _take(model: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    global _labelled
    _labelled = keywords.get("labelled")
    # Saying which sizes vary spares a first graph for fixed ones. Without this private call, torch finds out itself.
    if _labelled is not None and (mark := getattr(torch._dynamo, "maybe_mark_dynamic", None)):
        for tensor in filter(torch.is_tensor, keywords.values()):
            for dimension in range(tensor.ndim):
                mark(tensor, dimension)
    return arguments, {key: value for key, value in keywords.items() if key != "labelled"}


def _select(head: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return arguments if _labelled is None else (arguments[0].flatten(0, 1)[_labelled][None], *arguments[1:])


@torch.compiler.disable
def _forget(model: Any, arguments: Any, output: Any) -> None:
    global _labelled
    _labelled = None


def compute_labelled_logits_only(model: Any) -> None:
    model.register_forward_pre_hook(_take, with_kwargs=True)
    model.register_forward_hook(_forget)
    if (head := model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(_select)
