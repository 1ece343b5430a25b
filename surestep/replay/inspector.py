"""Measures one step of a replay: first each of its examples alone, and then the whole step as the run trained it.

A replay trains a run's steps again, here for `explain`. An example is measured with a "probe", which is a step that
holds only this example and updates nothing. A probe goes through the run's own `train_step`, so it works under DDP,
FSDP and DeepSpeed alike. Every rank runs the example, but only rank 0's result counts. On the other ranks it is a dummy
batch, whose loss is multiplied by 0.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from ..callbacks import Callback
from ..engine import Trainer
from ..extension import DUMMY, GRAD_NORM, SKIP_UPDATE, MicroBatch, Replay, Step, map_tensors
from .examples import IsolatedExample, isolate_examples
from .explanation import ExampleReport, Explanation
from .first_nan import NaNFinder

SKIPPED_BY_OPTION = "skip_steps leaves it out"

_DROPOUT_CLASS = re.compile(r"(?i)dropout|stochasticdepth|droppath")  # Such a module keeps its probability in `p`.
_DROPOUT_ATTRIBUTE = re.compile(r".*(dropout|layerdrop|drop_prob|dropout_p|dropout_prob|dropout_rate|drop_rate|pdrop)")


class StepInspector(Callback):
    """Runs step `step_number` of a replay in place of the Trainer, and fills in `explanation`.

    The replay calls `prepare` and then `train_step` for that step, on all ranks. This is also a callback, so that it
    can read the gradients in `on_before_update`.
    """

    def __init__(self, replay: Replay, step_number: int) -> None:
        self.replay = replay
        self.trainer = replay.trainer
        self.step_number = step_number
        self.explanation = Explanation(step_number)
        self.has_reached_step = False
        self._examples: list[IsolatedExample] = []
        self._squared_layer_norms: dict[str, float] = defaultdict(float)
        self._is_in_real_step = False

    def prepare(self, step: Step) -> None:
        self._examples = isolate_examples(self.trainer, step)
        self.explanation.examples = [example.report for example in self._examples]
        if step.is_skipped:
            self.explanation.skipped = SKIPPED_BY_OPTION
            step.is_skipped = False  # This gets `train_step` called, so that the examples are measured all the same.

    def train_step(self, step: Step) -> None:
        self.has_reached_step = True
        as_loaded = _clone_batches(step)
        for example in self._examples:
            if example.weights:
                self._measure_example(step, example)
        if not self.explanation.skipped:
            self._run_real_step(step, as_loaded)

    # Each example alone

    def _measure_example(self, step: Step, example: IsolatedExample) -> None:
        """Fill in the example's loss and gradient norm, or else its `fault`: the error or NaN that it causes."""
        runtime = self.trainer.runtime
        report = example.report
        micro_batch = MicroBatch(0 if runtime.rank == 0 else DUMMY, (), batch=example.batch, weights=example.weights)
        single_step = replace(step, micro_batches=[micro_batch])
        # fp16's loss scale is fitted to the mean over a whole step. One example's full gradient would overflow.
        uses_loss_scale = self.trainer.config.mixed_precision == "fp16" and not runtime.loss_is_sum
        shrink = len(self._examples) if uses_loss_scale else 1

        with _without_dropout_and_batch_statistics(self.replay.model):
            try:
                metrics = self._probe(single_step, shrink)
                if uses_loss_scale and not math.isfinite(_total_grad_norm(metrics)):  # It may only have overflowed.
                    shrink *= 1024
                    metrics = self._probe(single_step, shrink)
            except Exception as error:
                if not self.replay.can_continue_after_error:
                    raise
                self.replay.model.zero_grad()
                report.fault = f"when run alone, it raises {type(error).__name__}: {error}"
                return

            report.loss = metrics.get("loss")
            report.grad_norm = _total_grad_norm(metrics)
            if metrics.get(SKIP_UPDATE):
                report.grad_norm = None
                report.fault = "the model asks to skip the update"
            elif not math.isfinite((report.loss or 0) + report.grad_norm):
                report.fault = self._find_first_nan(single_step, shrink)

    def _probe(self, step: Step, shrink: float) -> dict[str, float]:
        """Return the metrics of `step`, whose gradients are computed `shrink` times smaller and then scaled back."""
        metrics = self.replay.probe(_clone_batches(step), shrink)
        return {name: value * shrink if name.startswith(GRAD_NORM) else value for name, value in metrics.items()}

    def _find_first_nan(self, step: Step, shrink: float = 1.0) -> str:
        """Probe `step` once more, and return a phrase that says where its NaN begins."""
        with NaNFinder(self.replay.model) as finder:
            self._probe(step, shrink)
        origins = self.trainer.runtime.gather(finder.origin)
        return next(filter(None, origins), "no module produces a NaN, so it begins in the loss")

    # The whole step

    def _run_real_step(self, step: Step, as_loaded: Step) -> None:
        """Train the step as the run did, and record its metrics, and why it was skipped if it was."""
        self._is_in_real_step = True
        self.trainer.train_step(step)
        self._is_in_real_step = False

        explanation = self.explanation
        metrics = self.replay.peek_metrics(step.number)
        explanation.loss = metrics.get("loss")
        explanation.grad_norm = _total_grad_norm(metrics)
        explanation.layers = {layer: math.sqrt(square) for layer, square in self._squared_layer_norms.items()}
        if explanation.loss is None:
            explanation.skipped = "none of its examples has a label"
        elif metrics.get(SKIP_UPDATE):
            explanation.skipped = "the model asked to skip the update"
        elif not math.isfinite(explanation.loss + explanation.grad_norm):
            explanation.skipped = f"its loss or gradient was not finite. {self._explain_nan(as_loaded)}"
        else:
            self._clear_faults_of_successful_step()

    def on_before_update(self, trainer: Trainer) -> None:
        if self._is_in_real_step:
            for norm in trainer.runtime.parameter_norms():
                if norm.metric == GRAD_NORM:
                    self._squared_layer_norms[norm.layer] += norm.value * norm.value

    def _explain_nan(self, step: Step) -> str:
        """Return a sentence that says why the step's loss or gradient is not finite."""
        measured = [report for report in self.explanation.examples if report.weight]
        self._clear_fault_common_to_all(measured)
        for report in measured:
            if report.fault:
                return f"In {report.place}, {report.fault}"
        if self.trainer.config.mixed_precision == "fp16" and math.isfinite(self.explanation.loss or 0):
            return "With fp16 that happens now and then, when the loss scale has grown too high"
        return f"No single example causes that. In the whole step, {self._find_first_nan(step)}"

    def _clear_fault_common_to_all(self, reports: list[ExampleReport]) -> None:
        """If every example fails alone, keep only the faults that differ from the most common one.

        In that case the weights are already broken, or the model needs several examples in a batch.
        """
        if not reports or not all(report.fault for report in reports):
            return
        common_fault, count = Counter(report.fault for report in reports).most_common(1)[0]
        if count == 1:
            return
        for report in reports:
            if report.fault == common_fault:
                report.clear_results()
        self.explanation.notes.append(
            f"When run alone, {count} of the examples fail in the same way, so they have no metrics: {common_fault}."
        )

    def _clear_faults_of_successful_step(self) -> None:
        """Turn the examples' faults into a note. The whole step succeeded, so the examples fail only when alone."""
        faulty = [report for report in self.explanation.examples if report.fault]
        if faulty:
            self.explanation.notes.append(
                f"{len(faulty)} of the examples cannot be run alone, so they have no metrics: {faulty[0].fault}."
            )
        for report in faulty:
            report.clear_results()


def _total_grad_norm(metrics: Mapping[str, float]) -> float:
    """Return the norm over the gradients of all optimizers, which each log their own."""
    return math.hypot(*(value for name, value in metrics.items() if name.partition("/")[0] == GRAD_NORM))


def _clone_batches(step: Step) -> Step:
    """Return a copy of `step` with tensors of its own, because a model may change its batch in place."""
    micro_batches = [
        replace(micro_batch, batch=map_tensors(torch.clone, micro_batch.batch)) for micro_batch in step.micro_batches
    ]
    return replace(step, micro_batches=micro_batches)


@contextmanager
def _without_dropout_and_batch_statistics(model: nn.Module) -> Iterator[None]:
    """Set all dropout probabilities to 0, and let BatchNorm use its running statistics.

    `model.eval()` would do both, but many models return no loss in eval mode.
    """
    original_values: list[tuple[nn.Module, str, object]] = []
    try:
        for module in model.modules():
            settings: dict[str, object] = dict.fromkeys(_find_dropout_attributes(module), 0.0)
            if getattr(module, "track_running_stats", False):
                settings["training"] = False
            for name, value in settings.items():
                original_values.append((module, name, getattr(module, name)))
                setattr(module, name, value)
        yield
    finally:
        for module, name, value in original_values:
            setattr(module, name, value)


def _find_dropout_attributes(module: nn.Module) -> list[str]:
    """Return the names of the module's own attributes that hold a dropout probability, going by their names."""
    is_dropout_layer = _DROPOUT_CLASS.search(type(module).__name__)
    float_attributes = [name for name, value in vars(module).items() if isinstance(value, float)]
    return [
        name for name in float_attributes if _DROPOUT_ATTRIBUTE.fullmatch(name) or (is_dropout_layer and name == "p")
    ]
