"""Tests whether an optimizer updates FSDP's shards, which are slices of rows, as it would update the whole matrix.

An elementwise optimizer, such as Adam, gives the same update apart from rounding. One that looks at whole tensors, such
as LAMB or Adafactor, does not. `measure_slicing_error` tells the two apart by running both updates.
`using_slice_invariant_kernels` removes the difference in rounding on a CPU.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch.optim import Optimizer

from ..optim.joint import optimizers_in
from ..optim.user_optimizers import is_schedule_free
from ..user_types import StateDict

SIMD_WIDTH = 32  # The most values that a CPU kernel processes at once.
_PROBE_SHAPES = ((7, 75), (7, 3 * SIMD_WIDTH), (203,))
_PROBE_CUTS = (2, 5)  # The rows at which the probe's tensors are sliced.
_PROBE_STEPS = 8


@contextmanager
def using_slice_invariant_kernels(optimizer: Optimizer) -> Iterator[None]:
    """Inside this context, the rounding of a built-in optimizer on a CPU does not depend on where a tensor is sliced.

    A fused CPU kernel rounds differently for the values at a tensor's end that do not fill a SIMD register. So the
    fused kernel gets only matrices whose row length is a multiple of the SIMD width, and `foreach` steps the others.
    """
    torch_optimizers = [inner for inner in optimizers_in(optimizer) if type(inner).__module__.startswith("torch.")]
    original_groups = [inner.param_groups for inner in torch_optimizers]
    for inner in torch_optimizers:
        inner.param_groups = [part for group in inner.param_groups for part in _split_by_kernel(group)]
    try:
        yield
    finally:
        for inner, groups in zip(torch_optimizers, original_groups, strict=True):
            inner.param_groups = groups


def _split_by_kernel(group: StateDict) -> list[StateDict]:
    """Return a parameter group as one group for the fused kernel and, if needed, one for the `foreach` kernels."""
    if not group.get("fused") or not group["params"]:
        return [group]
    aligned = []
    unaligned = []
    for parameter in dict.fromkeys(group["params"]):
        row_length = math.prod(parameter.shape[1:])
        if row_length % SIMD_WIDTH == 0:
            aligned.append(parameter)
        else:
            unaligned.append(parameter)
    groups = [group | {"params": aligned}]
    if unaligned:
        groups.append(group | {"params": unaligned, "fused": False, "foreach": True})
    return groups


def measure_slicing_error(optimizer: Optimizer, dtype: torch.dtype, device: torch.device) -> float:
    """Return the largest difference that slicing makes to a weight, in a few steps on random tensors.

    The steps are made by new optimizers of the same settings. They are of its class, or if that takes other arguments,
    of the one that it has its `step` from. The result is NaN if neither can be run.
    """
    # bitsandbytes scales its 8-bit state in blocks that a slice would cut, but only in tensors larger than the probe's.
    if getattr(getattr(optimizer, "args", None), "optim_bits", None) == 8:
        return math.inf
    kinds = type(optimizer).__mro__
    # torch wraps `step` in each class that it makes an optimizer of, and the wrapper keeps the original's name.
    step_name = type(optimizer).step.__qualname__
    stepping_kind = next((kind for kind in kinds if f"{kind.__qualname__}.step" == step_name), None)
    for kind in filter(None, dict.fromkeys([kinds[0], stepping_kind])):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # Optimizers raise errors of many kinds.
            unsliced = _run_probe(kind, optimizer, dtype, device, cuts=())
            sliced = _run_probe(kind, optimizer, dtype, device, cuts=_PROBE_CUTS)
            return float((unsliced - sliced).abs().max())
    return math.nan


def describe_untested_optimizer(optimizer: Optimizer, backend_name: str) -> str:
    """Return the error for an optimizer whose slicing error is NaN."""
    name = type(optimizer).__name__
    return (
        f"{backend_name} gives {name} slices of each tensor, which is wrong for an optimizer such as LAMB or Shampoo. "
        f"surestep tests for this on a second {name}, but could not construct and step one. Make it constructible from "
        f"parameters and its `defaults` alone, as torch's optimizers are, or run without {backend_name}."
    )


def _run_probe(
    optimizer_class: Callable[..., Optimizer],
    template: Optimizer,
    dtype: torch.dtype,
    device: torch.device,
    cuts: Sequence[int],
) -> torch.Tensor:
    """Train seeded random weights for a few steps with a new optimizer like `template`, and return them concatenated.

    Each tensor is first split at the row indices `cuts`, and each slice becomes a parameter of its own.
    """
    generator = torch.Generator().manual_seed(0)

    def random_slices() -> list[torch.Tensor]:
        slices = []
        for shape in _PROBE_SHAPES:
            tensor = torch.randn(shape, generator=generator) * torch.rand(shape, generator=generator)
            slices += [part.to(dtype).to(device, copy=True) for part in tensor.tensor_split(list(cuts))]
        return slices

    weights = [torch.nn.Parameter(values) for values in random_slices()]
    accepted = inspect.signature(optimizer_class).parameters
    settings = {key: value for key, value in template.defaults.items() if key in accepted}
    settings["lr"] = 0.1
    optimizer = optimizer_class(weights, **settings)
    if is_schedule_free(optimizer):
        optimizer.train()  # type: ignore[attr-defined]
    for _ in range(_PROBE_STEPS):
        for weight, gradient in zip(weights, random_slices(), strict=True):
            weight.grad = gradient
        with using_slice_invariant_kernels(optimizer) if device.type == "cpu" else torch.no_grad():
            optimizer.step()
    return torch.cat([weight.detach().reshape(-1).float().cpu() for weight in weights])
