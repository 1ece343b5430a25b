"""The result of `explain`, and how it is printed. Its fields are also the keys of `surestep explain --json`.

`explain` trains a run's steps again up to a given one (a "replay"), and measures that step and each of its examples.
"""

import math
from dataclasses import dataclass, field

from ..messages import shorten

MAX_TEXT_WIDTH = 200
MAX_LAYERS_SHOWN = 5


@dataclass
class ExampleReport:
    """One example of the step. Its loss and gradient norm are those that it has alone, without dropout."""

    place: str  # Where it comes from, such as a file and line, or an index.
    index: int | None  # Its index in the training set. A stream's examples have none.
    text: str  # The example as the model sees it.
    weight: float | None = None  # Its weight in the step's mean loss, such as its number of labels.
    loss: float | None = None  # None if it was not computed.
    grad_norm: float | None = None  # None if it was not computed.
    fault: str | None = None  # Where a NaN began, or the error that the example has raised.

    def clear_results(self) -> None:
        """Forget what running the example alone has shown, for cases where that says nothing about the step."""
        self.loss = None
        self.grad_norm = None
        self.fault = None


@dataclass(repr=False)
class Explanation:
    """What `explain` has found out about one step."""

    step: int
    examples: list[ExampleReport] = field(default_factory=list)  # From the highest loss down.
    loss: float | None = None  # The loss of the whole step, as the run computed it.
    grad_norm: float | None = None  # The gradient norm of the whole step.
    skipped: str | None = None  # Why the step's update was skipped, or None if it was not.
    layers: dict[str, float] = field(default_factory=dict)  # Each layer's gradient norm, from the largest down.
    replayed_from: int | None = None  # The step that the replay started after, or None without a replay.
    is_exact: bool | None = None  # Whether the replay's metrics equal the log's, or None with nothing to compare.
    gap: float | None = None  # The largest relative difference between the replay's metrics and the log's.
    notes: list[str] = field(default_factory=list)  # Sentences for the reader, such as how exact the replay is.

    def sort(self) -> None:
        """Put the most suspicious examples and layers first."""
        self.examples.sort(key=_example_sort_key)
        self.layers = dict(sorted(self.layers.items(), key=lambda item: _layer_sort_key(item[1])))

    def __repr__(self) -> str:
        return f"<Explanation of step {self.step}, with {len(self.examples)} examples>"

    def __str__(self) -> str:
        title = f"Step {self.step} has {len(self.examples)} examples"
        if self.loss is not None:
            title += f", a loss of {_format_number(self.loss)} and a gradient norm of {_format_number(self.grad_norm)}"
        lines = [f"{title}."]
        if self.skipped:
            lines.append(f"It was skipped: {self.skipped}.")
        return "\n".join([*lines, *self.notes, "", *self._format_examples(), *self._format_layers()])

    def _format_examples(self) -> list[str]:
        has_metrics = self.replayed_from is not None
        lines = [_format_columns("loss", "grad norm", "weight") + "example"] if has_metrics else []
        for example in self.examples:
            columns = ""
            if has_metrics:
                columns = _format_columns(*map(_format_number, (example.loss, example.grad_norm, example.weight)))
            indent = " " * (len(columns) or 2)
            lines.append(columns + example.place)
            if example.fault:
                lines.append(f"{indent}! {example.fault}")
            lines.append(indent + shorten(example.text, MAX_TEXT_WIDTH))
        return lines

    def _format_layers(self) -> list[str]:
        finite_layers = [(name, norm) for name, norm in self.layers.items() if math.isfinite(norm)]
        if not finite_layers:
            return []
        title = "The layers with the largest gradients"
        if len(finite_layers) < len(self.layers):
            title += ", of those that are finite"
        rows = [f"{_format_number(norm):>9}  {name}" for name, norm in finite_layers[:MAX_LAYERS_SHOWN]]
        return ["", f"{title}:", *rows]


def _example_sort_key(example: ExampleReport) -> tuple[bool, float]:
    """Order faulty examples first, then the others from the highest loss down, and those without a loss last."""
    is_finite = math.isfinite((example.loss or 0) + (example.grad_norm or 0))
    is_healthy = is_finite and not example.fault
    if example.loss is None:
        return is_healthy, math.inf
    return is_healthy, -example.loss if is_finite else 0


def _layer_sort_key(norm: float) -> float:
    """Order a NaN first, and then the norms from the largest down."""
    return -math.inf if math.isnan(norm) else -norm


def _format_columns(loss: str, grad_norm: str, weight: str) -> str:
    return f"{loss:>9} {grad_norm:>9} {weight:>6}  "


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
