"""Skips an update whose gradient's norm lies far above the recent ones."""

import math
import statistics
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from ..loop.meter import RECENT_NORMS
from ..messages import WrappedLogger
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)

FEWEST = 20
LEAST_DEVIATION = 0.01  # As a share of the mean. Below that, any wobble would be a spike.


class SkipSpikes(Callback):
    """Owns each optimizer's recent norms."""

    def __init__(self, deviations: float) -> None:
        self.name = "recent gradient norms"
        self.deviations = deviations
        self.say = log.warning
        self.recent: dict[str, list[float]] = defaultdict(list)
        self._skipped: dict[str, tuple[float, float]] = {}  # In this step: the norm and its limit, by figure.

    def on_train_start(self, trainer: "Trainer") -> None:
        step_runner, step = trainer.step_runner, trainer.train_state["step"]
        if not self.recent:  # The run may have come this far without the option.
            for figure, norms in step_runner.meter.recent_norms.items():
                for norm in norms:
                    self._accepts(figure, norm)
            self._skipped = {}
        if step >= FEWEST and not self.recent:
            log.warning(f"skip_spikes has no earlier norms to go by, and skips nothing up to step {step + FEWEST}.")

        def accepts(norm: float) -> bool:
            if step_runner.ranks.dp_size > 1:  # Two kinds of device might round it apart.
                norm = step_runner.ranks.exchange([norm])[0][0]
            return not math.isfinite(norm) or self._accepts(step_runner.updater.key("grad_norm"), norm)

        step_runner.judge = accepts

    def _accepts(self, figure: str, norm: float) -> bool:
        recent, limit = self.recent[figure], math.inf
        if len(recent) >= FEWEST and (mean := statistics.fmean(recent)):
            deviation = math.dist(recent, [mean] * len(recent)) / math.sqrt(len(recent) - 1)
            limit = mean + self.deviations * max(deviation, LEAST_DEVIATION * mean)
        # A spike counts as its limit. So it hides no later one, and yet the limit follows norms that stay high.
        recent[:] = [*recent[1 - RECENT_NORMS :], min(norm, limit)]
        if norm > limit:
            self._skipped[figure] = norm, limit
        return norm <= limit

    def on_step_end(self, trainer: "Trainer") -> None:
        skipped, self._skipped = self._skipped, {}
        meter, step = trainer.step_runner.meter, trainer.train_state["step"]
        meter.skipped += bool(skipped)
        for figure, (norm, limit) in skipped.items():
            trainer.log({figure: norm}, "skipped")
            self.say(
                f"Step {step} is skipped: its {figure} is {norm:.4g}, and skip_spikes allows {limit:.4g}. "
                f"To see why: {meter.how_to_explain(step)}"
            )

    def state_dict(self) -> dict[str, Any]:
        return {figure: list(norms) for figure, norms in self.recent.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent = defaultdict(list, {figure: list(norms) for figure, norms in state.items()})
