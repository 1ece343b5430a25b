"""Progress on the terminal: a bar, plain lines, JSON or nothing."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from ..messages import WrappedLogger, printable, terminal
from .files import line

log = WrappedLogger(__name__)

SHORT = {"examples_per_second": "examples/s", "tokens_per_second": "tokens/s", "memory_gb": "GiB"}


class Console:
    """Owns the progress bars, and shows each logged line in the chosen style. Only rank 0 shows anything."""

    def __init__(self, style: str, rank: int) -> None:
        style = ("bar" if sys.stdout.isatty() else "plain") if style == "auto" else style
        terminal.all_to_stderr = style == "json"
        self.style = style if rank == 0 else "none"
        self.bar: tqdm[Any] | None = None
        self.total = 0

    @contextmanager
    def training(self, done: int, total: int) -> Iterator[None]:
        self.total = total
        if self.style == "bar":
            self.bar = tqdm(desc="train", initial=done, total=total, unit="step", file=sys.stdout, dynamic_ncols=True)
        try:
            yield
        finally:
            if self.bar is not None:
                self.bar.close()
            self.bar = None

    def advance(self) -> None:
        if self.bar is not None:
            self.bar.update()

    @contextmanager
    def counting(self, title: str, total: int | None, unit: str = "example") -> Iterator[Callable[[int], Any]]:
        off = self.style != "bar"
        with tqdm(desc=title, total=total, unit=unit, leave=False, disable=off, file=sys.stdout) as bar:
            yield bar.update

    def show(self, numbers: Mapping[str, float], step: int, epoch: float, prefix: str | None) -> None:
        start = len(prefix) + 1 if prefix else 0
        text = "  ".join(f"{SHORT.get(key[start:], key[start:])} {_rounded(value)}" for key, value in numbers.items())
        message = f"step {step}{f'/{self.total}' if self.total else ''}  epoch {epoch:.2f}  {prefix or ''}  {text}"
        if self.style == "json":
            print(line(numbers, step, epoch), flush=True)
        elif self.bar is not None and prefix == "train":
            self.bar.set_postfix_str(printable(text), refresh=False)
        elif self.style != "none":
            log.info(message)
            return
        log.debug(message)


def _rounded(value: float) -> str:
    if abs(value) >= 1000 or isinstance(value, int):
        return f"{value:.0f}"
    return f"{value:.4f}" if 0.1 <= abs(value) < 10 else f"{value:.4g}"
