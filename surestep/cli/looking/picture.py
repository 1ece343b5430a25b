"""Curves as a picture, by matplotlib."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import SurestepError, require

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
