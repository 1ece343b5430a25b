"""Curves as a picture, by matplotlib.

Curves in a terminal, in plain ASCII.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from ..errors import SurestepError, require

WIDTH, HEIGHT = 72, 11
LINE = "*"  # The points of this series are joined.
Points = Mapping[float, float] | Mapping[int, float]


def is_wide(values: list[float]) -> bool:
    """Whether a logarithmic axis shows them better."""
    return min(values) > 0 and max(values) > 20 * min(values)


def _between(points: list[tuple[str, int, float]]) -> Iterator[tuple[str, int, float]]:
    for (mark, start, first), (_, end, last) in pairwise(sorted(points)):
        for column in range(start + 1, end):
            yield mark, column, first + (last - first) * (column - start) / (end - start)


def chart(series: Mapping[str, Points], x_in_words: Callable[[float], str] = "{:,.0f}".format) -> list[str]:
    """Each series is drawn with its one-letter key, over those before it. Points that share a column are averaged."""
    xs = [x for points in series.values() for x in points]
    left, span = min(xs), max(xs) - min(xs) or 1
    columns: dict[str, dict[int, list[float]]] = {mark: defaultdict(list) for mark in series}
    for mark, points in series.items():
        for x, y in points.items():
            columns[mark][round((x - left) / span * (WIDTH - 1))].append(y)
    drawn = [(mark, column, fmean(ys)) for mark, each in columns.items() for column, ys in each.items()]
    drawn = [*_between([each for each in drawn if each[0] == LINE]), *drawn]
    scale, unscale = (math.log, math.exp) if is_wide([y for _, _, y in drawn]) else (float, float)
    low, high = min(scale(y) for _, _, y in drawn), max(scale(y) for _, _, y in drawn)
    rows = [[" "] * WIDTH for _ in range(HEIGHT)]
    for mark, column, y in drawn:
        rows[round((high - scale(y)) / (high - low or 1) * (HEIGHT - 1))][column] = mark
    labels = {row: f"{unscale(high - (high - low) * row / (HEIGHT - 1)):.3g}" for row in (0, HEIGHT // 2, HEIGHT - 1)}
    lines = [f"{labels.get(number, ''):>9} |{''.join(row)}".rstrip() for number, row in enumerate(rows)]
    first, middle, last = (x_in_words(left + span * share) for share in (0, 0.5, 1))
    third = WIDTH // 3
    ticks = f"{first:<{third}}{middle:^{third}}{last:>{third}}" if len(set(xs)) > 1 else first
    return [*lines, f"{'':>9} +{'-' * WIDTH}", f"{'':>11}{ticks}"]


KINDS = (".png", ".svg", ".pdf", ".jpg")


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in KINDS:
        raise SurestepError(f'The picture is to be "{path}", but its name should end with {", ".join(KINDS)}.')
    require("matplotlib", "plots")


@contextmanager
def picture(path: Path, panels: int) -> Iterator[list[Any]]:
    """Gives the axes, side by side, and then writes the file."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):  # A name may hold a $.
        figure = Figure((max(7, 5 * panels), 3.6), layout="constrained")
        yield list(figure.subplots(1, panels, squeeze=False)[0])
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=110)
        except OSError as error:
            raise SurestepError(f"Cannot write {path}: {error.strerror}. Give another file.") from None


def logarithmic(axes: Any, axis: str) -> None:
    """With plain numbers, since matplotlib's own are formulas."""
    from matplotlib.ticker import NullFormatter

    getattr(axes, f"set_{axis}scale")("log")
    getattr(axes, f"{axis}axis").set_major_formatter("{x:g}")
    getattr(axes, f"{axis}axis").set_minor_formatter(NullFormatter())
