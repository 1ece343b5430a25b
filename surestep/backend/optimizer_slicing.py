"""Whether an optimizer gives the same for a matrix, and for the rows that FSDP cuts it into."""

import inspect
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from ..optim.user import has_modes, optimizers_in

LANES = 32  # The most values that a CPU's kernel takes at once.
TRIED = ((7, 75), (7, 3 * LANES), (203,))


@contextmanager
def alike_when_cut(optimizer: Optimizer) -> Iterator[None]:
    """A CPU's fused kernels round what is left over from their lanes in another way.

    Inside this, they step only matrices whose rows fill the lanes. The plain kernels step the others.
    """
    parts = [
        (part, part.param_groups) for part in optimizers_in(optimizer) if type(part).__module__.startswith("torch.")
    ]
    for part, groups in parts:
        part.param_groups = []
        for group in groups:
            fills = {each: math.prod(each.shape[1:]) % LANES == 0 for each in group["params"] if group.get("fused")}
            part.param_groups.append(group | {"params": [each for each in fills if fills[each]]} if fills else group)
            if others := [each for each in fills if not fills[each]]:
                part.param_groups.append(group | {"params": others, "fused": False, "foreach": True})
    try:
        yield
    finally:
        for part, groups in parts:
            part.param_groups = groups


def _stepped(like: Optimizer, dtype: torch.dtype, device: torch.device, cuts: Sequence[int]) -> torch.Tensor:
    """What a few steps do to some weights, with an optimizer of the same kind and settings."""
    generator = torch.Generator().manual_seed(0)

    def drawn() -> list[torch.Tensor]:
        wholes = [torch.randn(shape, generator=generator) * torch.rand(shape, generator=generator) for shape in TRIED]
        return [part.to(dtype).to(device, copy=True) for whole in wholes for part in whole.tensor_split(list(cuts))]

    weights = [torch.nn.Parameter(each) for each in drawn()]
    takes = inspect.signature(type(like)).parameters
    settings = {key: value for key, value in like.defaults.items() if key in takes} | {"lr": 0.1}
    kind: Any = type(like)
    optimizer = kind(weights, **settings)
    if has_modes(optimizer):
        optimizer.train()
    for _ in range(8):
        for weight, gradient in zip(weights, drawn(), strict=True):
            weight.grad = gradient
        with alike_when_cut(optimizer) if device.type == "cpu" else torch.no_grad():
            optimizer.step()
    return torch.cat([each.detach().reshape(-1).float().cpu() for each in weights])


def change_when_cut(like: Optimizer, dtype: torch.dtype, device: torch.device) -> float:
    """The largest difference that cutting makes. NaN if a second optimizer of that kind cannot be made and run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return float((_stepped(like, dtype, device, []) - _stepped(like, dtype, device, [2, 5])).abs().max())
    except Exception:  # Other people's optimizers have errors of many kinds.
        return math.nan
