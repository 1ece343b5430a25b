"""`--find_lr`, a learning rate range test.

It trains the starting weights for a few steps in a scratch directory, and raises the learning rate exponentially from
step to step. It then suggests a third of the learning rate at which the smoothed loss was lowest. Throughout this
module, a learning rate is represented by its base-10 logarithm, which is called its exponent.
"""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path

from ..callbacks import Callback
from ..config import Config
from ..engine import Trainer
from ..errors import SurestepError
from ..extension import Ranks, Replay, plateau_arguments
from ..messages import WrappedLogger, hide_info
from ..runtime import Runtime
from .build import build_scratch_trainer, command_scratch_directory
from .charts import check_plot_path, plot_to_file, render_chart, use_log_scale
from .flags import Request

log = WrappedLogger(__name__)

LossCurve = Mapping[float, float]  # The loss by the learning rate's exponent, in rising order.

STEPS = 100
MIN_EXPONENT = -7
MAX_EXPONENT = 1
SAFETY_MARGIN = math.log10(3)  # How far the suggestion lies below the exponent with the lowest loss.
SMOOTHING_RADIUS = 4  # Each loss is averaged with this many neighbouring losses on either side.
BASELINE_STEPS = 12  # These first steps learn nothing yet, so they show the initial loss and its noise.

# The sweep logs every step, evaluates nothing, skips nothing, and must survive a loss that diverges.
_SWEEP_OPTIONS: dict[str, object] = {
    "log_step": 1,
    "eval_strategy": "none",
    "eval_on_start": False,
    "enable_ema": False,
    "patience": None,
    "monitor": None,
    "skip_steps": [],
    "skip_spikes": None,
    "max_bad_steps": STEPS + 1,
    "init_step": False,
}


def find_lr(request: Request) -> int:
    """Run the sweep, show the loss curve and a suggestion, and return the exit code."""
    plot_path = Path(request.command.find_lr) if isinstance(request.command.find_lr, str) else None
    if plot_path:
        check_plot_path(plot_path)
    losses, runtime = _run_sweep(request)
    suggested = suggest_exponent(losses)

    _print_chart(losses, suggested)
    if plot_path:
        runtime.on_rank0(lambda: _plot(losses, suggested, plot_path))
    if suggested is None:
        log.warning(
            "At no learning rate did the loss fall by more than its noise, so there is no suggestion. Try a larger "
            "global_batch_size, which reduces the noise."
        )
        return 1
    _print_suggestion(runtime, suggested)
    return 0


# The sweep


def _run_sweep(request: Request) -> tuple[LossCurve, Runtime]:
    options = dict(_SWEEP_OPTIONS)
    if plateau_arguments(request.config) is not None:  # A plateau schedule would need evaluations.
        options |= {"lr_scheduler": "constant", "lr_scheduler_args": {}}

    sweep = _Sweep()
    with command_scratch_directory(Path(request.config.work_dir), Ranks(Config())) as scratch:
        trainer = build_scratch_trainer(request, scratch, **options)
        if trainer.train_dataset is None:
            raise SurestepError("find_lr trains for a few steps, but there is nothing to train on. Give --train_data.")
        # `Replay` drives the Trainer's loop in the scratch directory. The number of steps is passed to it directly,
        # because setting the max_steps option might contradict a DeepSpeed config file.
        with hide_info(), Replay(trainer, scratch, metrics_by_step={}, total_steps=STEPS).entered() as replay:
            replay.begin(None)
            replay.run_to(STEPS, lambda _: sweep.has_diverged(), extra_callbacks=[sweep], advance_schedulers=False)

    if len(sweep.losses) <= BASELINE_STEPS:
        raise SurestepError(
            "find_lr got too few finite losses, even at the lowest learning rates. Check the data with --dry_run."
        )
    return sweep.losses, trainer.runtime


def _exponent_at(step: int) -> float:
    return MIN_EXPONENT + (MAX_EXPONENT - MIN_EXPONENT) * (step - 1) / (STEPS - 1)


class _Sweep(Callback):
    """Sets the learning rate before each step, and collects the losses."""

    def __init__(self) -> None:
        self.losses: dict[float, float] = {}
        self._steps_without_loss = 0  # It counts consecutive steps whose loss was not finite, and so not logged.

    def on_step_start(self, trainer: Trainer) -> None:
        runtime = trainer.runtime
        learning_rate = 10 ** _exponent_at(trainer.train_state["step"] + 1)
        # Parameter groups with learning rates of their own keep their ratio to the main one.
        main_lr = runtime.main_learning_rate()
        peak_lrs = runtime.peak_learning_rates()
        runtime.set_learning_rates([learning_rate * peak / main_lr if main_lr else learning_rate for peak in peak_lrs])

    def on_log(self, trainer: Trainer, figures: Mapping[str, float]) -> None:
        if "train/loss" in figures:
            self.losses[_exponent_at(trainer.train_state["step"])] = figures["train/loss"]
            self._steps_without_loss = 0
        else:
            self._steps_without_loss += 1

    def has_diverged(self) -> bool:
        """Return whether the loss has doubled, or has not been finite for several steps."""
        losses = list(self.losses.values())
        if len(losses) <= BASELINE_STEPS:
            return False
        initial_loss = max(losses[:BASELINE_STEPS])
        has_doubled = statistics.median(losses[-3:]) > initial_loss + abs(initial_loss)
        return has_doubled or self._steps_without_loss > SMOOTHING_RADIUS


# The suggestion


def suggest_exponent(losses: LossCurve) -> float | None:
    """Return the exponent of the suggested learning rate, or None if the loss never falls by more than its noise."""
    baseline = list(losses.values())[:BASELINE_STEPS]
    smoothed = _smooth(losses)
    best_exponent = min(smoothed, key=smoothed.__getitem__)
    noise_after_smoothing = statistics.stdev(baseline) / math.sqrt(2 * SMOOTHING_RADIUS + 1)
    if statistics.fmean(baseline) - smoothed[best_exponent] > 4 * noise_after_smoothing:
        return best_exponent - SAFETY_MARGIN
    return None


def _smooth(losses: LossCurve) -> dict[float, float]:
    values = list(losses.values())
    return {
        exponent: statistics.fmean(values[max(0, index - SMOOTHING_RADIUS) : index + SMOOTHING_RADIUS + 1])
        for index, exponent in enumerate(losses)
    }


def _print_suggestion(runtime: Runtime, exponent: float) -> None:
    suggested = 10**exponent
    best = 10 ** (exponent + SAFETY_MARGIN)
    how_to_set = "for your optimizer's first group" if runtime.has_user_optimizer else f"with --lr {suggested:.1g}"
    log.info(f"The loss is lowest at a learning rate of {best:.2g}. Try a third of that, {how_to_set}.")
    main = runtime.main_learning_rate()
    if main and any(peak != main for peak in runtime.peak_learning_rates()):
        log.info(
            "The other groups' learning rates were scaled by the same factor during the sweep. Multiply them by "
            f"{suggested / main:.1g} too."
        )


# The charts


def _highest_loss_shown(losses: LossCurve) -> float:
    """Return the top of the y axis. The diverged losses are cut off there, since they would flatten the curve."""
    initial_loss = max(list(losses.values())[:BASELINE_STEPS])
    return initial_loss + 0.5 * (initial_loss - min(_smooth(losses).values()))


def _print_chart(losses: LossCurve, suggested: float | None) -> None:
    smoothed = _smooth(losses)
    top = _highest_loss_shown(losses)
    curve = {exponent: min(loss, top) for exponent, loss in smoothed.items()}
    marker = {}
    if suggested is not None:
        nearest = min(smoothed, key=lambda exponent: abs(exponent - suggested))
        marker[nearest] = smoothed[nearest]
    rows = render_chart({"*": curve, "!": marker}, lambda exponent: f"{10**exponent:.1g}")
    log.info("\n".join([f"The loss over {len(losses)} steps, plotted against the learning rate:", *rows]))


def _plot(losses: LossCurve, suggested: float | None, path: Path) -> None:
    top = _highest_loss_shown(losses)
    learning_rates = [10**exponent for exponent in losses]
    with plot_to_file(path, 1) as (axes,):
        axes.plot(learning_rates, list(losses.values()), lw=0.8, alpha=0.4, color="C0")
        axes.plot(learning_rates, list(_smooth(losses).values()), color="C0")
        if suggested is not None:
            axes.axvline(10**suggested, color="C1", label=f"suggested: {10**suggested:.1g}")
            axes.legend()
        use_log_scale(axes, "x")
        axes.set(xlabel="learning rate", ylabel="loss", ylim=(min(losses.values()) - 0.05 * abs(top), top))
