"""Shows a run's progress on the terminal: as a bar, as plain lines, as JSON lines, or not at all."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm

from ..messages import WrappedLogger, printable
from .files import format_json_line

log = WrappedLogger(__name__)

_SHORT_NAMES = {"examples_per_second": "examples/s", "tokens_per_second": "tokens/s"}


class Console:
    """Owns the progress bars, and prints logged metrics in the style that the `progress` option names.

    Only rank 0 shows anything.
    """

    def __init__(self, style: str, rank: int) -> None:
        if style == "auto":
            style = "bar" if sys.stdout.isatty() else "plain"
        self.style = style if rank == 0 else "none"
        self._bar: tqdm[NoReturn] | None = None
        self._total_steps = 0

    @contextmanager
    def training(self, steps_done: int, total_steps: int) -> Iterator[None]:
        """Show the training loop's progress bar while the context is open."""
        self._total_steps = total_steps
        if self.style == "bar":
            self._bar = tqdm(
                desc="train", initial=steps_done, total=total_steps, unit="step", file=sys.stdout, dynamic_ncols=True
            )
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
            self._bar = None

    def advance(self) -> None:
        """Move the training loop's progress bar on by one step."""
        if self._bar is not None:
            self._bar.update()

    @contextmanager
    def counting(self, title: str, total: int | None, unit: str = "example") -> Iterator[Callable[[int], object]]:
        """Show a temporary progress bar, as for an evaluation, and yield the function that advances it."""
        is_hidden = self.style != "bar"
        with tqdm(desc=title, total=total, unit=unit, leave=False, disable=is_hidden, file=sys.stdout) as bar:
            yield bar.update

    def show(self, metrics: Mapping[str, float], step: int, epoch: float, prefix: str | None) -> None:
        """Print one line of metrics, whose names start with `prefix`. In any style, it also goes to the log file."""
        metrics_text = _format_metrics(metrics, prefix)
        step_text = f"{step}/{self._total_steps}" if self._total_steps else str(step)
        message = f"{prefix or ''}  {metrics_text}"
        if step or self._total_steps:  # Weights that are only loaded and evaluated are not those of step 0.
            message = f"step {step_text}  epoch {epoch:.2f}  {message}"
        if self.style == "json":
            print(format_json_line(metrics, step, epoch), flush=True)
        elif self._bar is not None and prefix == "train":
            self._bar.set_postfix_str(printable(metrics_text), refresh=False)
        elif self.style != "none":
            log.info(message)
            return
        log.debug(message)


def _format_metrics(metrics: Mapping[str, float], prefix: str | None) -> str:
    prefix_length = len(prefix) + 1 if prefix else 0
    parts = []
    for full_name, value in metrics.items():
        name = full_name[prefix_length:]
        if name == "memory_gb":
            parts.append(f"memory {value:.2f} GiB")
        else:
            parts.append(f"{_SHORT_NAMES.get(name, name)} {_format_number(value)}")
    return "  ".join(parts)


def _format_number(value: float) -> str:
    if abs(value) >= 1000 or isinstance(value, int):
        return f"{value:.0f}"
    return f"{value:.4f}" if 0.1 <= abs(value) < 10 else f"{value:.4g}"
