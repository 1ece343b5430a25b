"""The built-in learning-rate schedules, each a pure function of the step.

`make_lr_curve` turns the options into a function that gives the factor on the peak learning rate, and `Schedule`
applies that function to an optimizer.

The schedules have transformers' names and values. They are written out here because importing transformers' schedules
loads its model code, which takes seconds.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..config.options import OptimizationOptions
from ..config.types import parse_arguments
from ..errors import SurestepError, did_you_mean, require
from ..user_types import StateDict
from .joint import optimizers_in
from .user_rates import UserRates, is_edited, make_rate

Curve = Callable[[int], float]  # Maps a number of steps to a factor on the peak learning rate.


class RunLength(NamedTuple):
    """The length of the run, which a schedule is stretched over."""

    total_steps: int
    steps_per_epoch: int  # It is 0 for a streaming dataset, whose length is unknown.


class Schedule(torch.optim.lr_scheduler.LRScheduler):
    """A scheduler that sets each group's learning rate to its peak value times `factor(step)`.

    The learning rate depends on the step alone, so a resume with a new `lr` or a new length takes effect at once.
    Checkpoints store this class's name.

    A rate that the user's code sets takes the place of the default decay. It also stays under a schedule that is
    constant between its cuts, where later cuts multiply it, as in torch. Under any other, it counts for one step.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        options: OptimizationOptions,
        length: RunLength,
        schedule_free: Sequence[torch.optim.Optimizer],
    ) -> None:
        """`schedule_free` lists those of a JointOptimizer's parts that are spared the default decay."""
        # The base class's __init__ is not called: it wraps optimizer.step only to warn about the order of calls.
        self.optimizer = optimizer
        self.factor = make_lr_curve(options, *length)
        self.scale = 1.0  # An extra factor, which the Plateau callback lowers when a metric stops improving.
        min_lr = options.final_lr or parse_arguments(options.lr_scheduler_args).get("min_lr", 0)
        self.floor = min_lr / (options.lr or 1)  # The lowest value that the callback may give `scale`.

        self._is_default = has_default_decay(options)
        self._warmup = _count_warmup_steps(options, length.total_steps)
        self._is_stepwise = SHAPES.get(options.lr_scheduler) in (constant, milestones, reduce_on_plateau)
        self._schedule_free = schedule_free
        self._user_rates = UserRates()

        self.base_lrs = [group["lr"] for group in optimizer.param_groups]
        # A second Trainer with the same optimizer must not mistake the decayed learning rates for the peak ones.
        previous = vars(optimizer).get("_surestep_schedule")
        if previous and previous.get_last_lr() == self.base_lrs:
            self.base_lrs = previous.base_lrs
        vars(optimizer)["_surestep_schedule"] = self
        self._go_to(0)

    def step(self, epoch: int | None = None) -> None:
        """Go on by one step, or jump to the step `epoch`. As in torch's schedulers, "epoch" here means a step."""
        self._collect_user_rates()
        if epoch is None:
            epoch = self.last_epoch + 1
            if self._user_rates.by_group and not self._keeps_user_rates():
                self._user_rates.replace_by_schedule()
        self._go_to(epoch)

    def before_update(self) -> None:
        """Take in the rates that the user's code has set for this step, and raise if one was dropped."""
        self._collect_user_rates()
        self._user_rates.check_before_update()

    def _keeps_user_rates(self) -> bool:
        return (self._is_default or self._is_stepwise) and self.last_epoch >= self._warmup

    def _collect_user_rates(self) -> None:
        groups = self.optimizer.param_groups
        del self._last_lr[len(groups) :]  # A replay may have removed groups.
        for group, lr in zip(groups, self._last_lr, strict=False):
            if is_edited(group["lr"], lr):
                if self._is_default:
                    self._user_rates.refuse_scaling(groups, self._last_lr, self.last_epoch)
                self._user_rates.collect(groups, self._last_lr, self._factors)
                return

    def _go_to(self, step: int) -> None:
        self.last_epoch = step
        groups = self.optimizer.param_groups
        self._factors = [self.factor(step) * self.scale] * len(groups)
        if self._schedule_free and self._is_default and step >= self._warmup:
            parts = optimizers_in(self.optimizer)
            is_exempt = [part in self._schedule_free for part in parts for _ in part.param_groups]
            self._factors = [1.0 if exempt else self._factors[0] for exempt in is_exempt]
        self._last_lr = [peak_lr * factor for peak_lr, factor in zip(self.base_lrs, self._factors, strict=True)]
        for index, (lr, factor_then) in self._user_rates.by_group.items():
            if index < len(groups):
                cuts = self._factors[index] / factor_then if self._is_stepwise and factor_then else 1.0
                self._last_lr[index] = make_rate(lr * cuts, like=self.base_lrs[index])
        for group, new_lr in zip(groups, self._last_lr, strict=True):
            group["lr"] = new_lr
        if isinstance(self.factor, DeepSpeedCurve):
            self.factor.set_momentum(groups)

    def state_dict(self) -> StateDict:
        self._collect_user_rates()
        return {"last_epoch": self.last_epoch, "scale": self.scale, **self._user_rates.state_dict(self.base_lrs)}

    def load_state_dict(self, state_dict: StateDict) -> None:
        self.scale = state_dict.get("scale", 1.0)
        self._user_rates.load_state_dict(state_dict, self.base_lrs)
        self._go_to(state_dict["last_epoch"])


def has_default_decay(options: OptimizationOptions) -> bool:
    """Return whether the linear decay is only the default, and nothing that the user has asked for."""
    return "lr_scheduler" not in options.model_fields_set and options.final_lr is None


# The functions below are the shapes of the schedules. Each returns a curve that starts at 1 when the warm-up ends, and
# counts its steps from there. `warmup` is the length of the warm-up, and `span` the number of steps after it. Further
# arguments come from `lr_scheduler_args`.


def _cosine_decay(progress: float) -> float:
    return max(0.0, 0.5 * (1.0 + math.cos(math.pi * progress)))


# Each of these falls from 1 to 0 as `progress` goes from 0 to 1.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1.0 - progress,
    "cosine": _cosine_decay,
    "1-sqrt": lambda progress: 1.0 - math.sqrt(progress),
}


def linear(warmup: int, span: int) -> Curve:
    return lambda step: max(0.0, (span - step) / span)


def cosine(warmup: int, span: int, num_cycles: float = 0.5) -> Curve:
    return lambda step: _cosine_decay(num_cycles * 2.0 * step / span)


def cosine_with_restarts(warmup: int, span: int, num_cycles: float = 1) -> Curve:
    return lambda step: _cosine_decay(num_cycles * step / span % 1.0) if step < span else 0.0


def cosine_warmup_with_min_lr(warmup: int, span: int, num_cycles: float = 0.5) -> Curve:
    """Return a cosine that is one step ahead, as transformers' schedule of this name is."""
    return lambda step: _cosine_decay(num_cycles * 2.0 * (step + 1) / span)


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
    """Return a curve that stays at 1, and decays over the last `num_decay_steps`, by default a fifth of the span."""
    decay_steps = num_decay_steps or max(1, span // 5)
    decay = DECAYS[decay_type]
    return lambda step: decay(min(1.0, max(0.0, (step - span + decay_steps) / decay_steps)))


def two_cosine(warmup: int, span: int, first_share: float = 0.5, middle_ratio: float = 0.1) -> Curve:
    """Return a cosine down to `middle_ratio` over the `first_share` of the span, and a second one from there to 0."""
    first_steps = min(span, max(1, round(span * first_share)))

    def factor(step: int) -> float:
        if step < first_steps:
            return middle_ratio + (1 - middle_ratio) * _cosine_decay(step / first_steps)
        return middle_ratio * _cosine_decay(min(1.0, (step - first_steps) / max(1, span - first_steps)))

    return factor


def milestones(warmup: int, span: int, milestones: Sequence[float], gamma: float = 0.1) -> Curve:
    """Return a curve that is multiplied by `gamma` at each milestone. Milestones count from the start of the run."""
    return lambda step: gamma ** sum(step + warmup >= milestone for milestone in milestones)


def reduce_on_plateau(warmup: int, span: int, factor: float = 0.1, patience: int = 10, threshold: float = 0.0) -> Curve:
    """Return a constant curve. The arguments are for the Plateau callback, which lowers `Schedule.scale`."""
    return constant(warmup, span)


SHAPES: dict[str, Callable[..., Curve]] = {
    "linear": linear,
    "cosine": cosine,
    "cosine_with_min_lr": cosine,
    "cosine_warmup_with_min_lr": cosine_warmup_with_min_lr,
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
# These schedules are computed by torch's and DeepSpeed's own classes.
ONE_CYCLE_NAMES = ("onecycle", "one_cycle", "onecyclelr")
DEEPSPEED_SCHEDULERS = {
    name.lower(): name for name in ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")
}


def plateau_arguments(options: OptimizationOptions) -> StateDict | None:
    """Return the arguments for the Plateau callback, or None unless `lr_scheduler` is reduce_on_plateau."""
    if SHAPES.get(options.lr_scheduler) is not reduce_on_plateau:
        return None
    arguments = parse_arguments(options.lr_scheduler_args)
    return {key: value for key, value in arguments.items() if key in ("factor", "patience", "threshold")}


def make_lr_curve(options: OptimizationOptions, total_steps: int, steps_per_epoch: int = 0) -> Curve:
    """Return the factor on the peak learning rate as a function of the number of steps done, warm-up included."""
    name = options.lr_scheduler
    # The learning rate changes once in `interval` steps. That is 0 for a streaming dataset's epochs.
    interval = steps_per_epoch if options.lr_interval == "epoch" else 1
    # torch and DeepSpeed both have a "onecycle". DeepSpeed's is used if its own argument cycle_max_lr is given.
    if name in ONE_CYCLE_NAMES and "cycle_max_lr" not in options.lr_scheduler_args:
        one_cycle = _make_one_cycle_curve(options, total_steps)
        return lambda step: one_cycle(step - step % (interval or 1))
    if name in DEEPSPEED_SCHEDULERS:
        return DeepSpeedCurve(options, total_steps)
    if name not in SHAPES:
        known = [*SHAPES, ONE_CYCLE_NAMES[0]]
        raise SurestepError(
            f'lr_scheduler is "{name}", but should be one of {", ".join(known)}.{did_you_mean(name, known)} '
            "For any other, give optimizers=(optimizer, scheduler)."
        )
    return _make_builtin_curve(options, total_steps, interval)


def _make_builtin_curve(options: OptimizationOptions, total_steps: int, interval: int) -> Curve:
    """Return a linear warm-up followed by one of SHAPES, scaled so that it ends at the final learning rate."""
    name = options.lr_scheduler
    arguments = parse_arguments(options.lr_scheduler_args)
    final_factor = _pop_final_factor(options, arguments)
    warmup = _count_warmup_steps(options, total_steps)
    if not interval and total_steps:
        raise SurestepError(
            "lr_interval is epoch, but a stream's epochs have no known length. Set lr_interval to step."
        )
    try:
        if "milestones" in arguments:
            arguments["milestones"] = [milestone * interval for milestone in arguments["milestones"]]
        shape = SHAPES[name](warmup, max(1, total_steps - warmup), **arguments)
        shape(1)  # An argument of the wrong type should fail now, and not after the warm-up.
    except (TypeError, KeyError) as error:
        accepted = list(inspect.signature(SHAPES[name]).parameters)[2:]  # The first two are `warmup` and `span`.
        raise SurestepError(
            f"lr_scheduler_args is {options.lr_scheduler_args}, but {name} takes {accepted or 'none'} ({error})."
        ) from None
    steps_ahead = 1 if name == "cosine_warmup_with_min_lr" else 0

    def factor(step: int) -> float:
        if step < warmup:
            return (step + steps_ahead) / warmup
        interval_start = step - step % (interval or 1)
        return shape(max(0, interval_start - warmup)) * (1 - final_factor) + final_factor

    return factor


def _pop_final_factor(options: OptimizationOptions, arguments: dict[str, float]) -> float:
    """Return the final learning rate over the peak one, and remove transformers' four names for it from `arguments`."""
    peak_lr = options.lr or 1.0
    final_factor = 1e-7 / peak_lr if options.lr_scheduler == "polynomial" else 0.0  # These are transformers' defaults.
    for key, divisor in (("min_lr", peak_lr), ("lr_end", peak_lr), ("min_lr_rate", 1.0), ("min_lr_ratio", 1.0)):
        if key in arguments:
            final_factor = arguments.pop(key) / divisor
    return final_factor if options.final_lr is None else options.final_lr / peak_lr


def _count_warmup_steps(options: OptimizationOptions, total_steps: int) -> int:
    if options.warmup_steps is not None:
        return options.warmup_steps
    return math.ceil(round(options.warmup_ratio * total_steps, 6))  # Unrounded, 0.14 * 50 would give 8 steps.


def _make_one_cycle_curve(options: OptimizationOptions, total_steps: int) -> Curve:
    """Return the curve of torch's OneCycleLR. A warm-up sets the length of its rise, and `final_lr` where it ends."""
    accepted = ["pct_start", "anneal_strategy", "div_factor", "final_div_factor", "three_phase"]
    arguments = parse_arguments(options.lr_scheduler_args)
    warmup = _count_warmup_steps(options, total_steps)
    if warmup:
        arguments.setdefault("pct_start", warmup / max(total_steps, warmup))
    if options.final_lr is not None:
        peak_over_final = (options.lr or 1.0) / options.final_lr if options.final_lr else math.inf
        div_factor = arguments.get("div_factor", 25.0)  # The default is torch's.
        arguments.setdefault("final_div_factor", peak_over_final / div_factor)
    try:
        unknown = arguments.keys() - accepted
        if unknown:
            raise TypeError(f"it has no argument {unknown.pop()}")
        dummy_optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            dummy_optimizer, max_lr=1.0, total_steps=max(total_steps, 1), cycle_momentum=False, **arguments
        )
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise SurestepError(
            f"lr_scheduler onecycle over {total_steps} steps fails with {arguments}: {error}. "
            f"lr_scheduler_args takes {accepted}."
        ) from None

    def factor(step: int) -> float:
        scheduler.last_epoch = min(step, max(total_steps - 1, 0))
        with warnings.catch_warnings(action="ignore"):  # torch warns when get_lr() is called from outside step().
            return float(scheduler.get_lr()[0])

    return factor


class DeepSpeedCurve:
    """The curve of a scheduler that a DeepSpeed config names, with the run's warm-up and length filled in."""

    def __init__(self, options: OptimizationOptions, total_steps: int) -> None:
        lr_schedules = require("deepspeed", "deepspeed").runtime.lr_schedules
        name = DEEPSPEED_SCHEDULERS[options.lr_scheduler]
        scheduler_class = getattr(lr_schedules, name)
        if options.final_lr is not None or options.lr_interval == "epoch":
            option = "lr_interval" if options.final_lr is None else "final_lr"
            raise SurestepError(
                f"{option} is {getattr(options, option)}, but DeepSpeed's {name} has no such setting. Remove {option}, "
                "or remove the scheduler from the DeepSpeed file and set lr_scheduler."
            )
        warmup = _count_warmup_steps(options, total_steps)
        self._peak_lr = options.lr or 1.0
        offered = {"warmup_max_lr": self._peak_lr, "warmup_num_steps": max(1, warmup), "total_num_steps": total_steps}
        accepted = inspect.signature(scheduler_class).parameters
        arguments = {key: value for key, value in offered.items() if key in accepted}
        dummy_optimizer = torch.optim.Adam([torch.zeros(1)], lr=self._peak_lr)
        self._group = dummy_optimizer.param_groups[0]
        try:
            self._scheduler = scheduler_class(dummy_optimizer, **arguments | parse_arguments(options.lr_scheduler_args))
        except (TypeError, ValueError) as error:
            raise SurestepError(
                f"The scheduler's params are {options.lr_scheduler_args}, but {name} raised: {error}"
            ) from None
        has_own_warmup = "warmup_num_steps" in arguments
        self._added_warmup = 0 if has_own_warmup else warmup
        # DeepSpeed's warm-ups last at least 2 steps, the first at a learning rate of 0. A run without one skips them.
        self._first_step = 2 if has_own_warmup and not warmup else 0

    def __call__(self, step: int) -> float:
        self._scheduler.step(max(step, self._first_step))
        factor = self._group["lr"] / self._peak_lr
        return factor * step / self._added_warmup if step < self._added_warmup else factor

    def set_momentum(self, groups: Sequence[StateDict]) -> None:
        """Give the groups the betas of the step that was last asked for, if the scheduler cycles them."""
        if getattr(self._scheduler, "cycle_momentum", False):
            for group in groups:
                if "betas" in group:  # DeepSpeed leaves any other optimizer's momentum alone too.
                    group["betas"] = self._group["betas"]
