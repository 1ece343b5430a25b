"""Stepping a fused Adam without the Python around its kernel, which for a small model costs more than the kernel.

fp32 copies of 16-bit weights, which the optimizer steps. In 16 bits, most small updates would round to nothing.

The model keeps its own weights, so that it computes as it was built to. Under FSDP every trained parameter has a
stand-in of this kind: its shard as a plain tensor, which is a copy only where the type differs.

Norms of tensors that this rank holds whole.

Private names of torch and Accelerate. Each has a public way to the same result, for a release that lacks it.
"""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.state import AcceleratorState, GradientState

from ..optim.build import Updater
from ..optim.user import replace_parameters
from ..storage.tensors import DTYPES, is_fsdp_shard, local_part


def foreach_norm(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if at_once := getattr(torch, "_foreach_norm", None):
        return at_once(tensors)
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


def foreach_mul(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    if at_once := getattr(torch, "_foreach_mul_", None):
        at_once(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def foreach_copy(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Each pair's second tensor into its first."""
    if pairs and (at_once := getattr(torch, "_foreach_copy_", None)):
        at_once(*zip(*pairs, strict=True))
    else:
        for tensor, source in pairs:
            tensor.copy_(source)


def foreach_lerp(tensors: Sequence[torch.Tensor], ends: Sequence[torch.Tensor], share: float) -> None:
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


def joint_norm(gradients: Sequence[torch.Tensor], one_by_one: bool = False) -> torch.Tensor:
    """`one_by_one` is slower, and has the bits that FSDP gets from one gathered tensor at a time."""
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    norms = map(torch.linalg.vector_norm, dense) if one_by_one else foreach_norm(dense)
    return torch.linalg.vector_norm(torch.stack(tuple(norms)))


def by_parameter(parameters: Sequence[torch.Tensor], names: Mapping[Any, str]) -> dict[tuple[str, str], torch.Tensor]:
    return {
        (names[parameter], kind): tensor.detach().float().norm()
        for parameter in parameters
        for kind, tensor in (("weight_norm", parameter), ("grad_norm", parameter.grad))
        if tensor is not None and parameter.requires_grad
    }


HALVES = {dtype: name for name, dtype in DTYPES.items()}


def _replace(updaters: Sequence[Updater], others: Mapping[Any, Any]) -> None:
    for updater in updaters:
        replace_parameters(updater.optimizer, others)


class MasterWeights(dict[Any, torch.Tensor]):
    """By the model's parameter."""

    def add(self, parameters: Iterable[torch.Tensor], widens: bool = True) -> None:
        for each in parameters:
            is_copy = widens and each.dtype in HALVES
            if (is_copy or is_fsdp_shard(each)) and each not in self:
                self[each] = torch.nn.Parameter(local_part(each).float() if is_copy else local_part(each))

    def keep_only(self, parameters: Collection[torch.Tensor]) -> None:
        """When a run goes back to before the others have trained."""
        for each in [each for each in self if each not in parameters]:
            del self[each]

    def copies(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each 16-bit weight that this rank holds, with its master."""
        return [(local_part(weight), master) for weight, master in self.items() if weight.dtype != master.dtype]

    @torch.no_grad()
    def take_edits(self) -> None:
        """Where the user's code has changed a weight, by clamping or pruning it, the master follows."""
        for weight, master in self.copies():
            master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))

    @contextmanager
    def changing(self) -> Iterator[None]:
        self.take_edits()
        try:
            yield
        finally:
            for weight, master in self.copies():
                weight.copy_(master.detach())

    @contextmanager
    def in_optimizers(self, updaters: Sequence[Updater]) -> Iterator[None]:
        """Outside of this, an optimizer holds the model's parameters, as the user's code expects."""
        if not self:
            yield
            return
        _replace(updaters, self)
        try:
            with self.changing():
                yield
        finally:
            _replace(updaters, {master: weight for weight, master in self.items()})

    def with_gradients(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """What stands in for each parameter, with its gradient."""
        for each in parameters:
            if each in self and each.grad is not None:
                self[each].grad, each.grad = local_part(each.grad).to(self[each].dtype), None
        return [self.get(each, each) for each in parameters]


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
