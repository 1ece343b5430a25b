"""Trial steps that update nothing. They go through the run's own step and back end, so any layout can make them."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..backend.skipping import loss_scale_kept
from ..callbacks.dispatch import Callbacks
from ..data.devices import map_tensors
from ..data.plan import FILLER, MicroBatch, Step
from ..loop.meter import NORM, Meter
from ..loop.objective import SKIP
from ..loop.traceless import used_by, without_a_trace
from .examples import Single
from .first_nan import FirstNaN
from .replay import Trainer, standing_in

_DROPS = re.compile(r"(?i)dropout|stochasticdepth|droppath")
_RATES = re.compile(r".*(dropout|layerdrop|drop_prob|dropout_p|dropout_prob|dropout_rate|drop_rate|pdrop)")


class Reading(Meter):
    """It also keeps what is not finite."""

    def _fold(self, step: int, rows: Iterable[tuple[str, float, float]]) -> None:
        for key, total, weight in rows:
            so_far = self.sums.get(key, [0.0, 0.0])
            self.sums[key] = [so_far[0] + total, so_far[1] + weight]


@contextmanager
def _each_on_its_own(model: nn.Module) -> Iterator[None]:
    """No dropout, and BatchNorm's running statistics. In eval mode, many a model would return no loss."""
    with ExitStack() as stack:
        for module in model.modules():
            drops = _DROPS.search(type(module).__name__)
            rates = [
                name
                for name, value in vars(module).items()
                if isinstance(value, float) and (_RATES.fullmatch(name) or (drops and name == "p"))
            ]
            mode = {"training": False} if getattr(module, "track_running_stats", False) else {}
            stack.enter_context(standing_in(module, **dict.fromkeys(rates, 0.0), **mode))
        yield


def _copied(micro_batches: list[MicroBatch]) -> list[MicroBatch]:
    """A model may change its batch in place."""
    return [replace(micro, batch=map_tensors(torch.clone, micro.batch)) for micro in micro_batches]


def joint_norm(figures: dict[str, float]) -> float:
    """Over all optimizers."""
    return math.hypot(*(value for key, value in figures.items() if key.partition("/")[0] == NORM))


class Probe:
    """For a Trainer that is about to run `step`. All ranks use it together."""

    def __init__(self, trainer: Trainer, step: Step, train_step: Callable[[Step], None]) -> None:
        self.trainer = trainer
        self.step = step
        self._as_loaded = _copied(step.micro_batches)
        self.train_step = train_step
        self.ranks = trainer.run.ranks

    def _figures(self, micro_batches: list[MicroBatch], lighter: float = 1.0) -> dict[str, float]:
        """The gradient is computed so many times `lighter`, since fp16's scale is fitted to a whole step's mean."""
        trainer, stepper = self.trainer, self.trainer.stepper
        step, reading = replace(self.step, micro_batches=_copied(micro_batches)), Reading(self.ranks, trainer.config)
        with (
            without_a_trace(used_by(trainer.model, trainer.objective.loss_fn)),
            loss_scale_kept(trainer.backend),
            standing_in(trainer, callbacks=Callbacks(trainer, [])),
            standing_in(stepper, meter=reading, judge=lambda norm: False, step=step),
            standing_in(stepper.requests, mine=set(), agreed=0),
            torch.compiler.set_stance("force_eager"),
        ):
            stepper.agree(step)
            step.totals = {key: total * lighter for key, total in step.totals.items()}
            self.train_step(step)
            trainer.backend.end_step()
        return {key: value * (lighter if key.startswith(NORM) else 1) for key, value in reading.take().items()}

    def _first_nan(self, run: Callable[[], Any]) -> str:
        with FirstNaN(self.trainer.backend.whole) as watch:
            run()
        return next(filter(None, self.ranks.gather(watch.found)), "no module gives a NaN, so it begins in the loss")

    def measure(self, single: Single, count: int) -> None:
        """Fill in the figures of one of the step's `count` examples."""
        trainer, example = self.trainer, single.example
        micro = MicroBatch(FILLER if self.ranks.rank else 0, (), batch=single.batch, weights=single.weights)
        is_scaled = trainer.config.mixed_precision == "fp16" and not trainer.objective.sums
        lighter = count if is_scaled else 1
        with _each_on_its_own(trainer.backend.whole):
            try:
                figures = self._figures([micro], lighter)
                if is_scaled and not math.isfinite(joint_norm(figures)):  # It may only have overflowed.
                    figures = self._figures([micro], lighter := lighter * 1024)
            except Exception as error:
                if self.ranks.world > 1 or trainer.backend.zero_stage:
                    raise
                trainer.backend.whole.zero_grad()
                example.fault = f"alone, it raises {type(error).__name__}: {error}"
                return
            example.loss, example.grad_norm = figures.get("loss"), joint_norm(figures)
            if figures.get(SKIP):
                example.grad_norm, example.fault = None, "the model asks to skip the update"
            elif not math.isfinite((example.loss or 0) + example.grad_norm):
                example.fault = self._first_nan(lambda: self._figures([micro], lighter))

    def first_nan_of_the_step(self) -> str:
        """With its own micro-batches and random draws."""
        return self._first_nan(lambda: self._figures(self._as_loaded))
