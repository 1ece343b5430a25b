"""Measures a step and each of its examples, while a replay runs it."""

import math
from collections import Counter, defaultdict

from ..callbacks import Callback
from ..callbacks.layer_norms import squared_norms
from ..data.plan import Step
from ..loop.meter import NORM
from ..loop.objective import SKIP
from .examples import Single, singles_of
from .explanation import Explanation
from .probe import Probe, Reading, joint_norm
from .replay import Trainer


class Inside(Callback):
    """Owns the explanation while its step is run."""

    def __init__(self, trainer: Trainer, number: int) -> None:
        self.trainer = trainer
        self.found = Explanation(number)
        self.train_step = trainer.train_step
        self.has_run = False
        self._singles: list[Single] = []
        self._squares: dict[str, float] = defaultdict(float)
        self._is_in_the_step = False

    def take_apart(self, step: Step) -> None:
        if step.number == self.found.step and not step.is_pause:
            self._singles = singles_of(self.trainer, step)
            self.found.examples = [single.example for single in self._singles]
            self.found.skipped = "skip_steps leaves it out" if step.is_left_out else None
            step.is_left_out = False  # Its examples are measured all the same.

    def run(self, step: Step) -> None:
        """In place of the Trainer's train_step."""
        if step.number != self.found.step:
            return self.train_step(step)
        self.has_run = True
        probe = Probe(self.trainer, step, self.train_step)
        for single in self._singles:
            if single.weights:
                probe.measure(single, len(self._singles))
        if not self.found.skipped:
            self._run_whole(step, probe)

    def _run_whole(self, step: Step, probe: Probe) -> None:
        """As the run did."""
        found, meter = self.found, self.trainer.stepper.meter
        reading, before = Reading(meter.ranks, meter.config), len(meter.pending)
        self._is_in_the_step = True
        self.train_step(step)
        self._is_in_the_step = False
        reading.pending = meter.pending[before:]
        whole = reading.take()
        found.loss, found.grad_norm = whole.get("loss"), joint_norm(whole)
        found.layers = {name: math.sqrt(square) for name, square in self._squares.items()}
        if found.loss is None:
            found.skipped = "none of its examples has a label"
        elif whole.get(SKIP):
            found.skipped = "the model has asked for that"
        elif not math.isfinite(found.loss + found.grad_norm):
            found.skipped = f"its loss or gradient was not finite. {self._cause(probe)}"
        else:
            self._forget_faults()

    def _cause(self, probe: Probe) -> str:
        found = self.found
        measured = [each for each in found.examples if each.weight]
        if len(measured) > 1 and all(each.fault for each in measured):
            # The weights are spoilt, or the model needs several examples. Only one that stands out tells anything.
            usual, count = Counter(each.fault for each in measured).most_common(1)[0]
            for example in (each for each in measured if each.fault == usual and count > 1):
                example.loss = example.grad_norm = example.fault = None
            found.notes += [f"Alone, {count} of the examples fail alike, and have no figures: {usual}."] * (count > 1)
        if culprit := next((each for each in measured if each.fault), None):
            return f"In {culprit.place}, {culprit.fault}"
        if self.trainer.config.mixed_precision == "fp16" and math.isfinite(found.loss or 0):
            return "With fp16 that happens now and then, when the loss scale has grown too high"
        return f"No single example causes that. In the whole step, {probe.first_nan_of_the_step()}"

    def _forget_faults(self) -> None:
        """The step is sound, so they come from running the examples alone."""
        if faulty := [each for each in self.found.examples if each.fault]:
            self.found.notes.append(
                f"{len(faulty)} of the examples cannot be run alone, and have no figures: {faulty[0].fault}."
            )
        for example in faulty:
            example.loss = example.grad_norm = example.fault = None

    def on_before_update(self, trainer: Trainer) -> None:
        if self._is_in_the_step:
            for kind, layer, square in squared_norms(trainer):
                if kind == NORM:
                    self._squares[layer] += square
