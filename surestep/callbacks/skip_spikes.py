"""The `skip_spikes` option, which skips an update whose gradient norm lies far above the recent norms."""

import math
import statistics
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING

from ..loop.meter import RECENT_NORMS
from ..loop.step import StepRunner
from ..messages import WrappedLogger
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)

MIN_NORMS = 20  # No update is skipped until this many norms have been seen.
# The standard deviation is taken to be at least this fraction of the mean. Otherwise, with nearly constant norms, the
# smallest increase would count as a spike.
MIN_RELATIVE_DEVIATION = 0.01


class SkipSpikes(Callback):
    """Rejects an update whose gradient norm is more than `deviations` standard deviations above the recent mean.

    Each optimizer has its own window of recent norms, under the name of its metric, such as "grad_norm/critic".
    """

    def __init__(self, deviations: float) -> None:
        self.name = "recent gradient norms"
        self.deviations = deviations
        self._recent_norms: dict[str, list[float]] = defaultdict(list)
        self._spikes: dict[str, tuple[float, float]] = {}  # The rejected norms of this step, each with its limit.

    def on_train_start(self, trainer: "Trainer") -> None:
        step_runner = trainer.step_runner
        if not self._recent_norms:
            # The option may have been turned on at a resume. For that case, the loop's metrics accumulator (`meter`)
            # always keeps the recent norms.
            for metric, norms in step_runner.meter.recent_norms.items():
                for norm in norms:
                    self._accepts(metric, norm)
            self._spikes = {}
        step = trainer.train_state["step"]
        if step >= MIN_NORMS and not self._recent_norms:
            log.warning(
                "skip_spikes has no earlier gradient norms to compare with, so it skips nothing up to step "
                f"{step + MIN_NORMS}."
            )
        step_runner.grad_norm_filter = partial(self._should_update, step_runner)

    def _should_update(self, step_runner: StepRunner, norm: float) -> bool:
        """Return whether the current optimizer should apply its update. All ranks get the same answer."""
        ranks = step_runner.ranks
        if ranks.dp_size > 1:  # Different devices might round the norm differently, so all use rank 0's value.
            norm = ranks.exchange([norm])[0][0]
        if not math.isfinite(norm):
            return True  # The back end skips such an update itself, and it must not enter the window.
        return self._accepts(step_runner.updater.metric_name("grad_norm"), norm)

    def _accepts(self, metric: str, norm: float) -> bool:
        """Add `norm` to the window of `metric`, and return whether it is within the limit."""
        recent = self._recent_norms[metric]
        limit = self._compute_limit(recent)
        # A spike is clipped to the limit before it enters the window. That way it cannot raise the limit enough to
        # hide a later spike, but the limit still rises if the norms stay high.
        recent.append(min(norm, limit))
        del recent[:-RECENT_NORMS]
        if norm > limit:
            self._spikes[metric] = norm, limit
        return norm <= limit

    def _compute_limit(self, recent: list[float]) -> float:
        if len(recent) < MIN_NORMS:
            return math.inf
        mean = statistics.fmean(recent)
        if mean == 0:
            return math.inf
        deviation = math.dist(recent, [mean] * len(recent)) / math.sqrt(len(recent) - 1)
        return mean + self.deviations * max(deviation, MIN_RELATIVE_DEVIATION * mean)

    def on_step_end(self, trainer: "Trainer") -> None:
        spikes = self._spikes
        if not spikes:
            return
        self._spikes = {}
        meter = trainer.step_runner.meter
        meter.skipped += 1
        step = trainer.train_state["step"]
        for metric, (norm, limit) in spikes.items():
            trainer.log({metric: norm}, "skipped")
            if not trainer.runtime.is_replay:  # When a step is rerun, the original run has warned already.
                log.warning(
                    f"Step {step} is skipped: its {metric} is {norm:.4g}, and skip_spikes allows at most {limit:.4g}. "
                    f"To see why, run: {meter.explain_command(step)}"
                )

    def state_dict(self) -> dict[str, list[float]]:
        return {metric: list(norms) for metric, norms in self._recent_norms.items()}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self._recent_norms = defaultdict(list, {metric: list(norms) for metric, norms in state.items()})
