"""Stepping a fused Adam without the Python around its kernel, which for a small model costs more than the kernel."""

import sys
from typing import Any

import torch

# Private names of torch. If one of them is missing, every step goes through `optimizer.step()`.
_KERNELS = ("_fused_adam_", "_fused_adamw_", "_foreach_add_", "_foreach_sub_")
_OWN_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_GLOBAL_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
_TORCHS_MODULE = sys.modules[torch.optim.Optimizer.__module__]


def _is_routine(optimizer: Any) -> bool:
    """Whether `optimizer.step()` would do nothing but call the kernel, once for each group."""
    for owner, names in ((optimizer, _OWN_HOOKS), (_TORCHS_MODULE, _GLOBAL_HOOKS)):
        if getattr(owner, names[0], True) or getattr(owner, names[1], True):
            return False
    if "step" in vars(optimizer):
        return False
    return type(optimizer) in (torch.optim.AdamW, torch.optim.Adam) and not optimizer.defaults["amsgrad"]


class FusedStep:
    """Gives the bits of `optimizer.step()`, and calls that for the first step and for anything unusual."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._has_kernels = all(hasattr(torch, name) for name in _KERNELS)
        self._state: Any = None
        self._groups: list[tuple[Any, ...]] = []

    def _look_up(self) -> bool:
        """List each group's tensors once. Loading a checkpoint replaces `state`, and they are listed again."""
        optimizer = self.optimizer
        if self._state is not optimizer.state or len(self._groups) != len(optimizer.param_groups):
            self._state, self._groups = None, []
            for group in optimizer.param_groups:
                states = [optimizer.state.get(parameter) for parameter in group["params"]]
                if not all(states) or len({(each.dtype, each.device) for each in group["params"]}) != 1:
                    return False
                self._groups.append(
                    (group, *([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step")))
                )
            self._state = optimizer.state
        return True

    def __call__(self, all_have_gradients: bool, skip: torch.Tensor | None) -> None:
        """Where `skip` is 1, the kernel changes nothing."""
        if not (all_have_gradients and self._has_kernels and _is_routine(self.optimizer) and self._look_up()):
            self.optimizer.found_inf = skip
            self.optimizer.step()
            del self.optimizer.found_inf
            return
        with torch.no_grad():
            for group, means, squares, steps in self._groups:
                decouples = group.get("decoupled_weight_decay", type(self.optimizer) is torch.optim.AdamW)
                kernel = torch._fused_adamw_ if decouples else torch._fused_adam_
                torch._foreach_add_(steps, 1)
                kernel(
                    group["params"],
                    [parameter.grad for parameter in group["params"]],
                    means,
                    squares,
                    [],
                    steps,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    eps=group["eps"],
                    weight_decay=group["weight_decay"],
                    amsgrad=False,
                    maximize=group["maximize"],
                    found_inf=skip,
                )
                if skip is not None:
                    torch._foreach_sub_(steps, [skip] * len(steps))
