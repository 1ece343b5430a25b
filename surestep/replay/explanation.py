"""What `explain` has found out about a step, and its wording."""

import math
from dataclasses import dataclass, field

from ..messages import shortened
from .examples import Example

TEXT_WIDTH = 200
LAYERS = 5


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _rank(example: Example) -> tuple[bool, float]:
    is_finite = math.isfinite((example.loss or 0) + (example.grad_norm or 0))
    return is_finite and not example.fault, math.inf if example.loss is None else -example.loss if is_finite else 0


@dataclass(repr=False)
class Explanation:
    step: int
    examples: list[Example] = field(default_factory=list)  # From the highest loss down.
    loss: float | None = None  # Of the whole step, as the run computed it.
    grad_norm: float | None = None
    skipped: str | None = None  # Why the step has changed no weight, if so.
    layers: dict[str, float] = field(default_factory=dict)  # The norm of each one's gradient, from the largest down.
    replayed_from: int | None = None  # None without a replay.
    is_exact: bool | None = None  # Whether the replay has the log's figures to the bit. None with nothing to compare.
    gap: float | None = None  # Between the two, at most, as a share of the figure.
    notes: list[str] = field(default_factory=list)

    def sort(self) -> None:
        self.examples.sort(key=_rank)
        self.layers = dict(sorted(self.layers.items(), key=lambda pair: -pair[1] if pair[1] == pair[1] else -math.inf))

    def __repr__(self) -> str:
        return f"<Explanation of step {self.step}, with {len(self.examples)} examples>"

    def __str__(self) -> str:
        title = f"Step {self.step} has {len(self.examples)} examples"
        if self.loss is not None:
            title += f", the loss {_number(self.loss)} and the gradient norm {_number(self.grad_norm)}"
        lines = [f"{title}.", *([f"It was skipped: {self.skipped}."] if self.skipped else []), *self.notes, ""]
        has_figures = self.replayed_from is not None
        lines += [f"{'loss':>9} {'grad norm':>9} {'weight':>6}  example"] if has_figures else []
        for each in self.examples:
            figures = f"{_number(each.loss):>9} {_number(each.grad_norm):>9} {_number(each.weight):>6}  " * has_figures
            indent = " " * (len(figures) or 2)
            lines += [f"{figures}{each.place}", *([f"{indent}! {each.fault}"] if each.fault else [])]
            lines.append(indent + shortened(each.text, TEXT_WIDTH))
        if largest := [(name, norm) for name, norm in self.layers.items() if math.isfinite(norm)][:LAYERS]:
            is_whole = all(map(math.isfinite, self.layers.values()))
            lines += [
                "",
                "The layers with the largest gradients" + (":" if is_whole else ", of those that are finite:"),
            ]
            lines += [f"{_number(norm):>9}  {name}" for name, norm in largest]
        return "\n".join(lines)
