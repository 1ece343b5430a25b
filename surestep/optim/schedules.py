"""Learning-rate schedules, as functions of the step.

The names and values are transformers'. They are written out because importing its schedules loads its model code,
which takes seconds.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch

from ..config.options import Optimization
from ..config.types import arguments_as_meant
from ..errors import SurestepError, did_you_mean, require
from ..messages import WrappedLogger

log = WrappedLogger(__name__)

Curve = Callable[[int], float]


class RunLength(NamedTuple):
    total_steps: int
    steps_per_epoch: int  # 0 for a stream.


def _half_wave(progress: float) -> float:
    return max(0.0, 0.5 * (1.0 + math.cos(math.pi * progress)))


DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1.0 - progress,
    "cosine": _half_wave,
    "1-sqrt": lambda progress: 1.0 - math.sqrt(progress),
}

# Each shape gives the curve from 1 to 0 over the `span` steps after the warm-up, counted from there.


def linear(warmup: int, span: int) -> Curve:
    return lambda step: max(0.0, (span - step) / span)


def cosine(warmup: int, span: int, num_cycles: float = 0.5) -> Curve:
    return lambda step: _half_wave(num_cycles * 2.0 * step / span)


def cosine_with_restarts(warmup: int, span: int, num_cycles: float = 1) -> Curve:
    return lambda step: _half_wave(num_cycles * step / span % 1.0) if step < span else 0.0


def cosine_one_ahead(warmup: int, span: int, num_cycles: float = 0.5) -> Curve:
    return lambda step: _half_wave(num_cycles * 2.0 * (step + 1) / span)


def polynomial(warmup: int, span: int, power: float = 1.0) -> Curve:
    return lambda step: max(0.0, 1 - step / span) ** power


def constant(warmup: int, span: int) -> Curve:
    return lambda step: 1.0


def inverse_sqrt(warmup: int, span: int, timescale: int | None = None) -> Curve:
    scale = timescale or warmup or 10_000
    return lambda step: 1.0 / math.sqrt((step + scale) / scale)


def warmup_stable_decay(
    warmup: int, span: int, num_decay_steps: int | None = None, decay_type: str = "cosine"
) -> Curve:
    decay, shape = num_decay_steps or max(1, span // 5), DECAYS[decay_type]
    return lambda step: shape(min(1.0, max(0.0, (step - span + decay) / decay)))


def two_cosine(warmup: int, span: int, first_share: float = 0.5, middle_ratio: float = 0.1) -> Curve:
    """Down to `middle_ratio` over the first `first_share` of the span, and from there to the end."""
    turn = min(span, max(1, round(span * first_share)))
    return lambda step: (
        middle_ratio + (1 - middle_ratio) * _half_wave(step / turn)
        if step < turn
        else middle_ratio * _half_wave(min(1.0, (step - turn) / max(1, span - turn)))
    )


def milestones(warmup: int, span: int, milestones: Sequence[float], gamma: float = 0.1) -> Curve:
    return lambda step: gamma ** sum(step + warmup >= milestone for milestone in milestones)


def reduce_on_plateau(warmup: int, span: int, factor: float = 0.1, patience: int = 10, threshold: float = 0.0) -> Curve:
    return constant(warmup, span)  # callbacks/plateau.py does the lowering.


SHAPES: dict[str, Callable[..., Curve]] = {
    "linear": linear,
    "cosine": cosine,
    "cosine_with_min_lr": cosine,
    "cosine_warmup_with_min_lr": cosine_one_ahead,
    "cosine_with_restarts": cosine_with_restarts,
    "polynomial": polynomial,
    "constant": constant,
    "constant_with_warmup": constant,
    "inverse_sqrt": inverse_sqrt,
    "warmup_stable_decay": warmup_stable_decay,
    "two_cosine": two_cosine,
    "milestones": milestones,
    "reduce_on_plateau": reduce_on_plateau,
    "reduce_lr_on_plateau": reduce_on_plateau,
}


def warmup_steps(options: Optimization, total: int) -> int:
    return math.ceil(round(options.warmup_ratio * total, 6)) if options.warmup_steps is None else options.warmup_steps


DEEPSPEEDS = {name.lower(): name for name in ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")}


def _arguments(options: Optimization) -> dict[str, Any]:
    return arguments_as_meant(options.lr_scheduler_args)


def _from_deepspeed(options: Optimization, total: int) -> Curve:
    """A schedule that a DeepSpeed file names: its own class computes the rate, with the run's warm-up and total."""
    kind = getattr(require("deepspeed", "deepspeed").runtime.lr_schedules, DEEPSPEEDS[options.lr_scheduler])
    warmup, peak = warmup_steps(options, total), options.lr or 1.0
    filled = {"warmup_max_lr": peak, "warmup_num_steps": max(1, warmup), "total_num_steps": total}
    arguments = {key: value for key, value in filled.items() if key in inspect.signature(kind).parameters}
    stand_in = torch.optim.Adam([torch.zeros(1)], peak)
    try:
        theirs = kind(stand_in, **arguments | _arguments(options))
    except (TypeError, ValueError) as error:
        raise SurestepError(
            f"The scheduler's params are {options.lr_scheduler_args}, but {kind.__name__} says: {error}"
        ) from None
    # DeepSpeed's warm-ups last at least 2 steps, the first at rate 0. A run that asked for none gets none.
    first = 2 if "warmup_num_steps" in arguments and not warmup else 0

    def factor(step: int) -> float:
        theirs.step(max(step, first))
        return stand_in.param_groups[0]["lr"] / peak

    return factor


ONE_CYCLE = ("onecycle", "one_cycle", "onecyclelr")


def _one_cycle(options: Optimization, total: int) -> Curve:
    """The rates of torch's OneCycleLR. A warm-up is the length of its rise, and `final_lr` where it ends."""
    arguments, peak = _arguments(options), options.lr or 1.0
    takes = ["pct_start", "anneal_strategy", "div_factor", "final_div_factor", "three_phase"]
    if warmup := warmup_steps(options, total):
        arguments.setdefault("pct_start", warmup / max(total, warmup))
    if options.final_lr is not None:
        ratio = peak / options.final_lr if options.final_lr else math.inf
        arguments.setdefault("final_div_factor", ratio / arguments.get("div_factor", 25.0))
    try:
        if unknown := arguments.keys() - takes:
            raise TypeError(f"it has no {unknown.pop()}")
        stand_in = torch.optim.SGD([torch.zeros(1)], 1.0)
        theirs = torch.optim.lr_scheduler.OneCycleLR(stand_in, 1.0, max(total, 1), cycle_momentum=False, **arguments)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise SurestepError(
            f"lr_scheduler onecycle over {total} steps fails with {arguments}: {error}. "
            f"lr_scheduler_args takes {takes}."
        ) from None

    def factor(step: int) -> float:
        theirs.last_epoch = min(step, max(total - 1, 0))
        with warnings.catch_warnings(action="ignore"):  # Of a call from outside its own step().
            return float(theirs.get_lr()[0])

    return factor


def curve(options: Optimization, total: int, per_epoch: int = 0) -> Curve:
    """The factor on the peak learning rate, by the number of steps done."""
    name, arguments, peak = options.lr_scheduler, _arguments(options), options.lr or 1.0
    if name in ONE_CYCLE and "cycle_max_lr" not in arguments:  # DeepSpeed's own needs that argument.
        cycle, interval = _one_cycle(options, total), per_epoch if options.lr_interval == "epoch" else 1
        return lambda step: cycle(step - step % (interval or 1))
    if name in DEEPSPEEDS:
        return _from_deepspeed(options, total)
    if name not in SHAPES:
        known = [*SHAPES, ONE_CYCLE[0]]
        raise SurestepError(
            f'lr_scheduler is "{name}", but should be one of {", ".join(known)}.{did_you_mean(name, known)} '
            "For any other, give optimizers=(optimizer, scheduler)."
        )
    # transformers has four names for the final rate.
    floor = 1e-7 / peak if name == "polynomial" else 0.0
    for key, unit in (("min_lr", peak), ("lr_end", peak), ("min_lr_rate", 1.0), ("min_lr_ratio", 1.0)):
        floor = arguments.pop(key) / unit if key in arguments else floor
    floor = floor if options.final_lr is None else options.final_lr / peak
    warmup, ahead = warmup_steps(options, total), name == "cosine_warmup_with_min_lr"
    if not (unit := per_epoch if options.lr_interval == "epoch" else 1) and total:
        raise SurestepError("lr_interval is epoch, but a stream's epochs have no known length. Use step.")
    try:
        if "milestones" in arguments:
            arguments["milestones"] = [milestone * unit for milestone in arguments["milestones"]]
        shape = SHAPES[name](warmup, max(1, total - warmup), **arguments)
        shape(1)
    except (TypeError, KeyError) as error:
        takes = list(inspect.signature(SHAPES[name]).parameters)[2:]
        raise SurestepError(
            f"lr_scheduler_args is {options.lr_scheduler_args}, but {name} takes {takes or 'none'} ({error})."
        ) from None

    def factor(step: int) -> float:
        if step < warmup:
            return (step + ahead) / warmup
        return shape(max(0, step - step % (unit or 1) - warmup)) * (1 - floor) + floor

    return factor


def plateau_arguments(options: Optimization) -> dict[str, Any] | None:
    """The schedule's arguments, if it reacts to the monitored figure."""
    if SHAPES.get(options.lr_scheduler) is not reduce_on_plateau:
        return None
    return {key: value for key, value in _arguments(options).items() if key in ("factor", "patience", "threshold")}


class Schedule(torch.optim.lr_scheduler.LRScheduler):
    """Sets each group's rate from the step alone, so a resume with a new `lr` or length takes effect at once."""

    def __init__(self, optimizer: torch.optim.Optimizer, factor: Curve, floor: float = 0.0) -> None:
        # The base class's set-up is left out: it wraps optimizer.step only to warn about the order of calls.
        self.optimizer, self.factor = optimizer, factor
        self.base_lrs = [group["lr"] for group in optimizer.param_groups]
        # A second Trainer with the user's same optimizer must not take the decayed rates for the peak ones.
        if (earlier := vars(optimizer).get("_surestep_schedule")) and earlier.get_last_lr() == self.base_lrs:
            self.base_lrs = earlier.base_lrs
        vars(optimizer)["_surestep_schedule"] = self
        self.scale, self.floor = 1.0, floor  # A plateau lowers the scale, down to the floor.
        self._is_set = self._has_warned = False  # Of a rate that something else has set.
        self.step(0)

    @classmethod
    def from_options(cls, optimizer: torch.optim.Optimizer, options: Optimization, length: RunLength) -> Self:
        lowest = options.final_lr or _arguments(options).get("min_lr", 0)
        return cls(optimizer, curve(options, *length), lowest / (options.lr or 1))

    def step(self, epoch: int | None = None) -> None:
        if epoch is None:
            self._notice_other_rates()
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        factor = self.factor(self.last_epoch) * self.scale
        self._last_lr = [base * factor for base in self.base_lrs]
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr

    def _notice_other_rates(self) -> None:
        """A rate that a hook sets in every step holds. One that it sets once an epoch is gone a step later."""
        groups = zip(self.optimizer.param_groups, self._last_lr, strict=False)
        was_set, self._is_set = self._is_set, any(group["lr"] is not lr and group["lr"] != lr for group, lr in groups)
        if was_set and not self._is_set and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Your code set a learning rate for step {self.last_epoch}, and lr_scheduler has replaced it one step "
                "later. Set it in every on_step_start, or give optimizers=(optimizer, scheduler), with lr_interval "
                "epoch for one that counts epochs."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "scale": self.scale}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scale = state_dict.get("scale", 1.0)
        self.step(state_dict["last_epoch"])
