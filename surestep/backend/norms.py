"""Norms of tensors that this rank holds whole."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import private


def joint_norm(gradients: Sequence[torch.Tensor], one_by_one: bool = False) -> torch.Tensor:
    """`one_by_one` is slower, and has the bits that FSDP gets from one gathered tensor at a time."""
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    norms = map(torch.linalg.vector_norm, dense) if one_by_one else private.norms(dense)
    return torch.linalg.vector_norm(torch.stack(tuple(norms)))


def by_parameter(parameters: Sequence[torch.Tensor], names: Mapping[Any, str]) -> dict[tuple[str, str], torch.Tensor]:
    return {
        (names[parameter], kind): tensor.detach().float().norm()
        for parameter in parameters
        for kind, tensor in (("weight_norm", parameter), ("grad_norm", parameter.grad))
        if tensor is not None and parameter.requires_grad
    }
