"""Low-overhead versions of the gradient norm, gradient clipping and Adam's step.

For a small model, torch's Python code costs more than its kernels do. So this file calls the private `_foreach` and
fused kernels directly. Each call has a public fallback, for a release of torch that drops the private name.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from ..user_types import StateDict

CLIP_EPSILON = 1e-6  # torch's `clip_grad_norm_` adds this to the norm before it divides.


def total_norm(gradients: Sequence[torch.Tensor], foreach: bool = True) -> torch.Tensor:
    """Return the L2 norm of all `gradients` together.

    With `foreach=False` it is slower, but bit-identical to the FSDP back end's norm under the `bitwise` option, which
    is computed one tensor at a time.
    """
    # `torch.nn.utils.get_total_norm` takes four times as long for a small model. It also regroups the tensors by dtype,
    # which rounds differently where dtypes are mixed.
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    norms = foreach_norm(dense) if foreach else [torch.linalg.vector_norm(gradient) for gradient in dense]
    return torch.linalg.vector_norm(torch.stack(tuple(norms)))


def clip_gradients(gradients: Sequence[torch.Tensor], max_norm: float, norm: torch.Tensor) -> None:
    """Scale `gradients` in place, so that their total `norm` becomes at most `max_norm`."""
    # `torch.nn.utils.clip_grads_with_norm_` is bit-identical, but takes twice as long for a small model.
    factor = (norm + CLIP_EPSILON).reciprocal_().mul_(max_norm).clamp_(max=1.0)
    if hasattr(torch, "_foreach_mul_"):
        torch._foreach_mul_(tuple(gradients), factor)
    else:
        for gradient in gradients:
            gradient.mul_(factor)


def foreach_norm(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return the L2 norm of each tensor."""
    if hasattr(torch, "_foreach_norm"):
        return torch._foreach_norm(tuple(tensors))
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


def foreach_copy(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy the second tensor of each pair into the first."""
    if pairs and hasattr(torch, "_foreach_copy_"):
        targets, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in pairs:
            target.copy_(source)


def foreach_lerp(tensors: Sequence[torch.Tensor], ends: Sequence[torch.Tensor], weight: float) -> None:
    """Move each tensor towards its counterpart in `ends`, in place, by the fraction `weight`."""
    if hasattr(torch, "_foreach_lerp_"):
        torch._foreach_lerp_(tuple(tensors), tuple(ends), weight)
    else:
        for tensor, end in zip(tensors, ends, strict=True):
            tensor.lerp_(end, weight)


# Fused Adam

_FUSED_KERNELS = ("_fused_adam_", "_fused_adamw_", "_foreach_add_", "_foreach_sub_")
_OPTIMIZER_MODULE = sys.modules[Optimizer.__module__]  # It holds the global step hooks.


class _GroupState(NamedTuple):
    """A parameter group, and Adam's state for its parameters as the lists that the kernel takes."""

    group: StateDict
    exp_avgs: list[torch.Tensor]
    exp_avg_sqs: list[torch.Tensor]
    steps: list[torch.Tensor]


class FusedAdamStep:
    """Steps a fused Adam or AdamW by calling its kernel directly. The result is bit-identical to `optimizer.step()`.

    The first step goes through `optimizer.step()`, which creates the state. So does any step that needs more than the
    plain kernel, for example because the optimizer has hooks or a parameter has no gradient.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._has_kernels = all(hasattr(torch, name) for name in _FUSED_KERNELS)
        self._groups: list[_GroupState] = []
        self._cached_state: object = None  # The `optimizer.state` that `_groups` was built from.

    def __call__(self, all_have_gradients: bool, found_inf: torch.Tensor | None) -> None:
        """Make one step. If the scalar `found_inf` is 1, the kernel skips the update, without a sync with the host."""
        if not (all_have_gradients and self._has_kernels and self._is_plain_adam() and self._cache_groups()):
            self.optimizer.found_inf = found_inf  # type: ignore[attr-defined]  # GradScaler passes it this way too.
            self.optimizer.step()
            del self.optimizer.found_inf  # type: ignore[attr-defined]
            return
        with torch.no_grad():
            for group, exp_avgs, exp_avg_sqs, steps in self._groups:
                kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
                torch._foreach_add_(steps, 1)
                kernel(
                    group["params"],
                    [parameter.grad for parameter in group["params"]],
                    exp_avgs,
                    exp_avg_sqs,
                    [],  # Only AMSGrad has `max_exp_avg_sqs`.
                    steps,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    eps=group["eps"],
                    weight_decay=group["weight_decay"],
                    amsgrad=False,
                    maximize=group["maximize"],
                    found_inf=found_inf,
                )
                if found_inf is not None:  # Take the increment back if the kernel has skipped the step.
                    torch._foreach_sub_(steps, [found_inf] * len(steps))

    def _is_plain_adam(self) -> bool:
        """Return whether `optimizer.step()` would do nothing but call the kernel once for each group."""
        optimizer = self.optimizer
        # These attributes are private. If one is missing, assume that there are hooks.
        has_hooks = (
            getattr(optimizer, "_optimizer_step_pre_hooks", True)
            or getattr(optimizer, "_optimizer_step_post_hooks", True)
            or getattr(_OPTIMIZER_MODULE, "_global_optimizer_pre_hooks", True)
            or getattr(_OPTIMIZER_MODULE, "_global_optimizer_post_hooks", True)
        )
        is_patched = "step" in vars(optimizer)
        if has_hooks or is_patched:
            return False
        is_adam = type(optimizer) in (torch.optim.AdamW, torch.optim.Adam)
        return is_adam and not any(group["amsgrad"] for group in optimizer.param_groups)

    def _cache_groups(self) -> bool:
        """Bring `_groups` up to date. Return False if a parameter has no state yet, or a group mixes dtypes or devices.

        The lists are built once, and again after loading a checkpoint, which replaces `optimizer.state`.
        """
        optimizer = self.optimizer
        if self._cached_state is optimizer.state and len(self._groups) == len(optimizer.param_groups):
            return True
        self._cached_state = None
        self._groups = []
        for group in optimizer.param_groups:
            states = [optimizer.state.get(parameter, {}) for parameter in group["params"]]
            dtypes_and_devices = {(parameter.dtype, parameter.device) for parameter in group["params"]}
            if not all(states) or len(dtypes_and_devices) != 1:
                return False
            exp_avgs = [state["exp_avg"] for state in states]
            exp_avg_sqs = [state["exp_avg_sq"] for state in states]
            steps = [state["step"] for state in states]
            self._groups.append(_GroupState(group, exp_avgs, exp_avg_sqs, steps))
        self._cached_state = optimizer.state
        return True
