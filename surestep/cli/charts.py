"""Draws curves, either as ASCII text for a terminal or as an image file with matplotlib."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..errors import SurestepError, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Points = Mapping[float, float] | Mapping[int, float]  # The y value for each x value.

_WIDTH = 72  # The size of a terminal chart's plotting area, in characters.
_HEIGHT = 11
_LABEL_WIDTH = 9  # The width of the y axis's labels.
LEFT_MARGIN = _LABEL_WIDTH + len(" |")
_LINE_MARKER = "*"  # The points of the series with this marker are joined into a line.
_IMAGE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg")


def needs_log_scale(values: Sequence[float]) -> bool:
    """Return whether the values are positive, and spread so widely that a logarithmic axis shows them better."""
    return min(values) > 0 and max(values) > 20 * min(values)


# Terminal charts


class _Dot(NamedTuple):
    """One character of a terminal chart, before its y value is turned into a row."""

    marker: str
    column: int
    y: float


def render_chart(series: Mapping[str, Points], format_x: Callable[[float], str] = "{:,.0f}".format) -> list[str]:
    """Return the lines of an ASCII chart.

    Args:
        series: The points of each series, by the character that marks them. A later series covers an earlier one.
        format_x: Returns the label for a value on the x axis.
    """
    x_values = {x for points in series.values() for x in points}
    x_min = min(x_values)
    x_span = max(x_values) - x_min or 1
    dots = _average_by_column(series, x_min, x_span)
    dots = [*_interpolate([dot for dot in dots if dot.marker == _LINE_MARKER]), *dots]

    first, middle, last = (format_x(x_min + x_span * fraction) for fraction in (0, 0.5, 1))
    third = _WIDTH // 3
    x_labels = f"{first:<{third}}{middle:^{third}}{last:>{third}}" if len(x_values) > 1 else first
    return [*_render_rows(dots), " " * _LABEL_WIDTH + " +" + "-" * _WIDTH, " " * LEFT_MARGIN + x_labels]


def _average_by_column(series: Mapping[str, Points], x_min: float, x_span: float) -> list[_Dot]:
    dots = []
    for marker, points in series.items():
        y_values_by_column = defaultdict(list)
        for x, y in points.items():
            y_values_by_column[round((x - x_min) / x_span * (_WIDTH - 1))].append(y)
        dots += [_Dot(marker, column, fmean(y_values)) for column, y_values in y_values_by_column.items()]
    return dots


def _interpolate(dots: Sequence[_Dot]) -> Iterator[_Dot]:
    """Yield a linearly interpolated dot for every empty column between neighbouring `dots`."""
    for left, right in pairwise(sorted(dots)):
        for column in range(left.column + 1, right.column):
            y = left.y + (right.y - left.y) * (column - left.column) / (right.column - left.column)
            yield _Dot(left.marker, column, y)


def _render_rows(dots: Sequence[_Dot]) -> list[str]:
    """Return the rows of the plotting area from the top down, with the y axis and its labels."""
    is_logarithmic = needs_log_scale([dot.y for dot in dots])
    heights = [math.log(dot.y) if is_logarithmic else dot.y for dot in dots]
    top = max(heights)
    span = top - min(heights)
    grid = [[" "] * _WIDTH for _ in range(_HEIGHT)]
    for dot, height in zip(dots, heights, strict=True):
        grid[round((top - height) / (span or 1) * (_HEIGHT - 1))][dot.column] = dot.marker

    labels = [""] * _HEIGHT
    for row in (0, _HEIGHT // 2, _HEIGHT - 1):
        height = top - span * row / (_HEIGHT - 1)
        labels[row] = f"{math.exp(height) if is_logarithmic else height:.3g}"
    return [f"{label:>{_LABEL_WIDTH}} |{''.join(cells)}".rstrip() for label, cells in zip(labels, grid, strict=True)]


# Image files


def check_plot_path(path: Path) -> None:
    """Refuse an unknown image format or a missing matplotlib, before any work is done."""
    if path.suffix.lower() not in _IMAGE_SUFFIXES:
        raise SurestepError(
            f'Cannot write a plot to "{path}". The file\'s name should end with {", ".join(_IMAGE_SUFFIXES)}.'
        )
    require("matplotlib", "plots")


@contextmanager
def plot_to_file(path: Path, panel_count: int) -> Iterator[list["Axes"]]:
    """Yield the axes of a figure with its panels side by side, and write the figure to `path` after the block."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # The name of a run or a metric may hold a $, which must not be parsed as mathtext.
    with rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):
        figure = Figure((max(7, 5 * panel_count), 3.6), layout="constrained")
        yield list(figure.subplots(1, panel_count, squeeze=False)[0])
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=110)
        except OSError as error:
            raise SurestepError(f"Cannot write {path}: {error.strerror}. Give another file.") from None


def use_log_scale(axes: "Axes", axis: Literal["x", "y"]) -> None:
    """Make an axis logarithmic, with plain numbers as its tick labels.

    matplotlib's default labels for such an axis need mathtext, which `plot_to_file` turns off.
    """
    from matplotlib.ticker import NullFormatter

    getattr(axes, f"set_{axis}scale")("log")
    ticks = axes.xaxis if axis == "x" else axes.yaxis
    ticks.set_major_formatter("{x:g}")
    ticks.set_minor_formatter(NullFormatter())
