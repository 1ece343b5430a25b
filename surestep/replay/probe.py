"""Measures a step and each of its examples, while a replay runs it.

Trial steps that update nothing. They go through the run's own step and back end, so any layout can make them.

Finds the module in which a NaN or an infinity begins, in the forward pass or else in the backward pass.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from ..backend.zero import loss_scale_kept
from ..callbacks import Callback
from ..callbacks.base import CallbackList
from ..callbacks.debug import squared_norms
from ..data.containers import map_tensors
from ..data.plan import DUMMY, MicroBatch, Step
from ..loop.meter import NORM, Meter
from ..loop.objective import SKIP
from ..loop.probing import restore_attributes, used_by
from ..storage.tensors import plain_name
from .examples import Explanation, Single, singles_of
from .replay import Trainer, standing_in


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return [each for each in found if each.is_floating_point() and each.layout == torch.strided]


def _fault_in(value: Any) -> str | None:
    """Masks hold minus infinity on purpose."""
    tensors = [each.detach() for each in _tensors(value)]
    if any(each.isnan().any() for each in tensors):
        return "a NaN"
    return "an infinity" if any(each.isposinf().any() for each in tensors) else None


def _is_finite(gradients: Any) -> bool:
    return all(each.isfinite().all() for each in _tensors(gradients))


class FirstNaN(ExitStack):
    """Owns its hooks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._made: str | None = None
        self._given: str | None = None
        self._inside: list[tuple[str, str | None]] = []  # The modules that are running, and their inputs' faults.
        self._watched: set[Any] = set()  # Autograd's nodes.

    def __enter__(self) -> Self:
        for name, module in self.model.named_modules():
            title = f"{plain_name(name) or 'the model'} ({type(module).__name__})"
            self.enter_context(module.register_forward_pre_hook(partial(self._enter, title), with_kwargs=True))
            self.enter_context(module.register_forward_hook(partial(self._leave, title)))
        return self

    @property
    def found(self) -> str | None:
        """In words. An input may hold a NaN on purpose, so it is named only if no module has made one."""
        return self._made or self._given

    def _enter(self, title: str, module: nn.Module, *inputs: Any) -> None:
        fault = _fault_in(inputs)
        if self._inside:
            outer, outers_fault = self._inside[-1]
            if fault and not outers_fault:
                self._made = self._made or f"{outer} is the first to give {fault}, which it hands to {title}"
            self._watch_backward(outer, inputs)
        elif fault:
            self._given = self._given or f"the input holds {fault}"
        self._inside.append((title, fault))

    def _leave(self, title: str, module: nn.Module, inputs: Any, output: Any) -> None:
        _, given = self._inside.pop() if self._inside else (title, None)
        if not (self._made or given) and (fault := _fault_in(output)):
            self._made = f"{title} is the first to give {fault}"
        self._watch_backward(title, output)

    def _watch_backward(self, title: str, results: Any) -> None:
        """The operations behind `results` that are no other module's are this one's."""
        nodes = [each.grad_fn for each in _tensors(results)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._watched and not hasattr(node, "variable"):
                self._watched.add(node)
                self.enter_context(node.register_hook(partial(self._after_backward, title, node.name())))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _after_backward(self, title: str, operation: str, given: Any, received: Any) -> None:
        if not self._made and _is_finite(received) and not _is_finite(given):
            self._made = f"{title} is the first to give a gradient that is not finite, in {operation}"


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
        trainer, step_runner = self.trainer, self.trainer.step_runner
        step, reading = replace(self.step, micro_batches=_copied(micro_batches)), Reading(self.ranks, trainer.config)
        with (
            restore_attributes(used_by(trainer.model, trainer.objective.loss_fn)),
            loss_scale_kept(trainer.backend),
            standing_in(trainer, callbacks=CallbackList(trainer, [])),
            standing_in(step_runner, meter=reading, judge=lambda norm: False, step=step),
            standing_in(step_runner.requests, mine=set(), agreed=0),
            torch.compiler.set_stance("force_eager"),
        ):
            step_runner.agree(step)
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
        micro = MicroBatch(DUMMY if self.ranks.rank else 0, (), batch=single.batch, weights=single.weights)
        is_scaled = trainer.config.mixed_precision == "fp16" and not trainer.objective.sums
        lighter = count if is_scaled else 1
        with _each_on_its_own(trainer.backend.whole):
            try:
                figures = self._figures([micro], lighter)
                if is_scaled and not math.isfinite(joint_norm(figures)):  # It may only have overflowed.
                    figures = self._figures([micro], lighter := lighter * 1024)
            except Exception as error:
                if self.ranks.dp_size > 1 or trainer.backend.zero_stage:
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


class StepInspector(Callback):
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
        found, meter = self.found, self.trainer.step_runner.meter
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
