"""`--find_lr`: raises the rate in every step of a short scratch run, and suggests one from the loss."""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from ..backend import Ranks
from ..callbacks import Callback
from ..config import Config
from ..engine import Trainer
from ..errors import SurestepError
from ..messages import WrappedLogger, only_warnings
from ..optim.build import Updater
from ..optim.schedules import plateau_arguments
from ..optim.user import schedulers_in
from ..replay.replay import Replay, do_nothing, standing_in
from .build import in_scratch, scratch_for_a_command
from .charts import chart, check_picture, logarithmic, picture
from .flags import Request

log = WrappedLogger(__name__)

STEPS, LOWEST, HIGHEST = 100, -7, 1  # The rates go from 10 to the power of the one to that of the other.
THIRD = math.log10(3)
SMOOTHED = 4  # A loss is averaged with so many on either side.
FIRST = 12  # The steps whose rate is too low to do anything. They show the loss at the start, and its noise.
_FOR_THE_SWEEP = {
    "log_step": 1, "eval_strategy": "none", "eval_on_start": False, "enable_ema": False, "patience": None,
    "monitor": None, "skip_steps": [], "skip_spikes": None, "max_bad_steps": STEPS + 1, "init_step": False,
}  # fmt: skip


def exponent_of(step: int) -> float:
    return LOWEST + (HIGHEST - LOWEST) * (step - 1) / (STEPS - 1)


def _peaks_of(updater: Updater) -> list[float]:
    """Each group's rate, before a schedule has lowered it for its first step."""
    peaks = [rate for each in schedulers_in(updater.scheduler) for rate in getattr(each, "base_lrs", ())]
    if len(peaks) == len(updater.settings):
        return peaks
    return [group.get("max_lr", group.get("initial_lr", group["lr"])) for group in updater.settings]


def _main_rate(updaters: Sequence[Updater]) -> float:
    return _peaks_of(updaters[0])[0] if updaters[0].is_users else updaters[0].options.lr


class _Sweep(Callback):
    """Groups that have rates of their own keep their ratio to the main one."""

    def __init__(self) -> None:
        self.losses: dict[float, float] = {}  # By the rate's exponent.
        self._lines_without = 0

    def on_step_start(self, trainer: Trainer) -> None:
        updaters, rate = trainer.backend.updaters, 10 ** exponent_of(trainer.train_state["step"] + 1)
        main = _main_rate(updaters)
        for updater in updaters:
            for group, peak in zip(updater.optimizer.param_groups, _peaks_of(updater), strict=True):
                group["lr"] = rate * peak / main if main else rate

    def on_log(self, trainer: Trainer, figures: Mapping[str, float]) -> None:
        self._lines_without = 0 if "train/loss" in figures else self._lines_without + 1
        if "train/loss" in figures:
            self.losses[exponent_of(trainer.train_state["step"])] = figures["train/loss"]

    def has_diverged(self, replay: Replay) -> bool:
        losses = list(self.losses.values())
        if len(losses) <= FIRST:
            return False
        start = max(losses[:FIRST])
        return self._lines_without > SMOOTHED or statistics.median(losses[-3:]) > start + abs(start)


def smoothed(losses: Mapping[float, float]) -> dict[float, float]:
    values = list(losses.values())
    return {x: statistics.fmean(values[max(0, at - SMOOTHED) : at + SMOOTHED + 1]) for at, x in enumerate(losses)}


def suggestion(losses: Mapping[float, float]) -> float | None:
    """The exponent of a third of the rate with the lowest loss. None if the loss never falls by more than its noise."""
    first, curve = list(losses.values())[:FIRST], smoothed(losses)
    lowest = min(curve, key=curve.__getitem__)
    noise = statistics.stdev(first) / math.sqrt(2 * SMOOTHED + 1)
    return lowest - THIRD if statistics.fmean(first) - curve[lowest] > 4 * noise else None


def _sweep(request: Request) -> tuple[dict[float, float], Trainer]:
    options = dict(_FOR_THE_SWEEP)
    if plateau_arguments(request.config) is not None:
        options |= {"lr_scheduler": "constant", "lr_scheduler_args": {}}
    sweep = _Sweep()
    with scratch_for_a_command(Path(request.config.work_dir), Ranks(Config())) as scratch, ExitStack() as stack:
        trainer = in_scratch(request, scratch, **options)
        if trainer.train_dataset is None:
            raise SurestepError("find_lr trains a little, but there is nothing to train on. Give --train_data.")
        stack.enter_context(only_warnings())
        for owner in (
            trainer,
            trainer.data_pipeline,
            trainer.data_pipeline.plan,
        ):  # max_steps might contradict a DeepSpeed file.
            stack.enter_context(standing_in(owner, total_steps=STEPS))
        replay = stack.enter_context(Replay(trainer, scratch, {}).entered())
        for updater in trainer.backend.updaters:
            stack.enter_context(standing_in(updater, advance=do_nothing))
        replay.callbacks.append(sweep)
        replay.begin(None)
        replay.run_to(STEPS, after=sweep.has_diverged)
    if len(sweep.losses) <= FIRST:
        raise SurestepError(
            "find_lr met hardly a finite loss, even at the lowest rates. Check the data with --dry_run."
        )
    return sweep.losses, trainer


def _draw(losses: Mapping[float, float], chosen: float | None, top: float, path: Path) -> None:
    with picture(path, 1) as (axes,):
        rates = [10**x for x in losses]
        axes.plot(rates, list(losses.values()), lw=0.8, alpha=0.4, color="C0")
        axes.plot(rates, list(smoothed(losses).values()), color="C0")
        if chosen is not None:
            axes.axvline(10**chosen, color="C1", label=f"suggested: {10**chosen:.1g}")
            axes.legend()
        logarithmic(axes, "x")
        axes.set(xlabel="learning rate", ylabel="loss", ylim=(min(losses.values()) - 0.05 * abs(top), top))


def find_lr(request: Request) -> int:
    path = Path(file) if isinstance(file := request.command.find_lr, str) else None
    if path:
        check_picture(path)
    losses, trainer = _sweep(request)
    chosen, curve = suggestion(losses), smoothed(losses)
    start = max(list(losses.values())[:FIRST])
    top = start + 0.5 * (start - min(curve.values()))  # What lies far above would flatten the rest.
    marked = {} if chosen is None else {(nearest := min(curve, key=lambda x: abs(x - chosen))): curve[nearest]}
    series = {"*": {x: min(loss, top) for x, loss in curve.items()}, "!": marked}
    log.info("\n".join([f"The loss over {len(losses)} steps, by the rate:", *chart(series, lambda x: f"{10**x:.1g}")]))
    if path:
        trainer.run.ranks.on_rank0(lambda: _draw(losses, chosen, top, path))
    if chosen is None:
        log.warning("The loss falls at no rate by more than its noise. Try a larger global_batch_size, which has less.")
        return 1
    way = "for your optimizer's first group" if trainer.backend.updaters[0].is_users else f"with --lr {10**chosen:.1g}"
    log.info(f"The loss is lowest at a rate of {10 ** (chosen + THIRD):.2g}. Try a third of that, {way}.")
    updaters = trainer.backend.updaters
    if (main := _main_rate(updaters)) and any(peak != main for each in updaters for peak in _peaks_of(each)):
        log.info(f"The other groups' rates were swept along. Multiply them by {10**chosen / main:.1g} too.")
    return 0
