"""Private names of torch and Accelerate. Each has a public way to the same result, for a release that lacks it."""

from collections.abc import Sequence

import torch
from accelerate.state import AcceleratorState, GradientState


def norms(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if at_once := getattr(torch, "_foreach_norm", None):
        return at_once(tensors)
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


def multiply(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    if at_once := getattr(torch, "_foreach_mul_", None):
        at_once(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def copy(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Each pair's second tensor into its first."""
    if pairs and (at_once := getattr(torch, "_foreach_copy_", None)):
        at_once(*zip(*pairs, strict=True))
    else:
        for tensor, source in pairs:
            tensor.copy_(source)


def move_towards(tensors: Sequence[torch.Tensor], ends: Sequence[torch.Tensor], share: float) -> None:
    if at_once := getattr(torch, "_foreach_lerp_", None):
        at_once(tensors, ends, share)
    else:
        for tensor, end in zip(tensors, ends, strict=True):
            tensor.lerp_(end, share)


def reset_accelerate() -> None:
    """Without this, Accelerate keeps its first settings, and itself refuses a later Trainer that wants others."""
    if hasattr(AcceleratorState, "_reset_state") and hasattr(GradientState, "_reset_state"):
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def restore_linear() -> None:
    """ZeRO-3 puts its own in torch's place for the life of the process, and that one rounds otherwise."""
    if getattr(torch.nn.functional.linear, "__name__", "") == "zero3_linear_wrap":
        torch.nn.functional.linear = torch._C._nn.linear  # type: ignore[assignment]
