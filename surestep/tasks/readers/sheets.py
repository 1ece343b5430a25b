"""Excel workbooks, through openpyxl. A cell becomes the text of its value."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...errors import SurestepError, require
from ...messages import WrappedLogger, some
from .folders import split_named
from .records import NoValue, Record
from .tables import ROWS_TRIED, Row, Say, filled_width, find_header, records_under_header

log = WrappedLogger(__name__)

_MOST_ROWS = 1 << 20
_NOT_COMPUTED = "is a formula that has never been computed. Open the file in a spreadsheet program, and save it."


@contextmanager
def _workbook(path: Path, computed: bool) -> Iterator[Any]:
    openpyxl = require("openpyxl", "excel")
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions that it does not keep.
            book = openpyxl.load_workbook(path, read_only=True, data_only=computed, keep_links=False)
        with closing(book):
            yield book
    except SurestepError:
        raise
    except Exception as error:  # Those of zipfile, of the XML parser, and openpyxl's own.
        raise SurestepError(
            f"{path} is not a whole Excel workbook: {error}. Save it again as .xlsx without a password, or as CSV."
        ) from None


def _cells(sheet: Any, path: Path) -> Iterator[tuple[int, Any]]:
    """The rows that are stored. openpyxl counts its way up to each one, however high its number is."""
    sheet.reset_dimensions()  # Many programs write a wrong size, and rows beyond it would be lost.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > _MOST_ROWS:
            raise SurestepError(
                f'{path}: the sheet "{sheet.title}" goes on past the limit of {_MOST_ROWS:,} rows, which is also '
                "Excel's. Write the data as CSV."
            )
        if cells:
            yield number, cells


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return NoValue(f"holds the error {value}. Correct the cell.")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        zeros = re.fullmatch("0+", cell.number_format or "") if value % 1 == 0 else None  # As for 007.
        return (str(value) if isinstance(value, int) else f"{value:.15g}").zfill(len(zeros[0]) if zeros else 0)
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)


def _merged_downwards(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By its first row, the column and last row of each merged cell. openpyxl has them only if it holds all cells."""
    from openpyxl.utils import range_boundaries

    ranges, rest = set(), b""
    with sheet._get_source() as file:
        while part := file.read(1 << 20):
            ranges.update(re.findall(rb'mergeCell ref="([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})"', rest + part))
            rest = part[-50:]
    merged: dict[int, list[tuple[int, int]]] = {}
    for column, first, _, last in map(range_boundaries, map(bytes.decode, ranges)):
        merged.setdefault(first, []).append((column - 1, last))
    return merged


def _rows(path: Path, name: str) -> Iterator[tuple[int, Row]]:
    """openpyxl gives either formulas or their results, and no result looks like an empty cell."""
    with ExitStack() as stack:
        sheet, results = stack.enter_context(_workbook(path, False))[name], None
        merged = _merged_downwards(sheet)
        reaching: dict[int, tuple[int, str]] = {}  # By column, the last row and the text of a merged cell above.
        for number, cells in _cells(sheet, path):
            row = ["" if cell.data_type == "f" else _text(cell) for cell in cells]
            if formulas := [index for index, cell in enumerate(cells) if cell.data_type == "f"]:
                results = results or _cells(stack.enter_context(_workbook(path, True))[name], path)
                computed = next(each for at, each in results if at == number)
                for index in formulas:
                    is_missing = computed[index].value is None and computed[index].data_type != "str"
                    row[index] = NoValue(_NOT_COMPUTED) if is_missing else _text(computed[index])
            if filled_width(row):
                reaching = {column: above for column, above in reaching.items() if above[0] >= number}
                for column, (_, text) in reaching.items():
                    row += [""] * (column + 1 - len(row))
                    row[column] = text
                reaching |= {
                    column: (last, row[column]) for column, last in merged.get(number, ()) if column < len(row)
                }
            if width := filled_width(row):
                yield number, row[:width]


def choose_sheet(path: Path, choice: str | None, split: str) -> str:
    """The one that is named, or the only one that shows anything, or the one that is called like the split."""
    with _workbook(path, False) as book:
        names = [sheet.title for sheet in book.worksheets]
        shown = [
            sheet.title
            for sheet in book.worksheets
            if sheet.sheet_state == "visible"
            and any(cell.value is not None for _, row in _cells(sheet, path) for cell in row)
        ]
    if not (choice or shown):
        raise SurestepError(f"{path} has no rows. Give a table with a header line.")
    if choice:
        found = [name for name in names if name.casefold() == choice.casefold()]
    else:
        found = shown if len(shown) == 1 else [name for name in shown if split_named(name) == split]
    if len(found) != 1:
        raise SurestepError(f'{path} has the sheets {some(names, 20)}. Name one, as in "{path}:{(shown or names)[0]}".')
    if not choice and len(shown) > 1:
        log.warning(f'{path}: only the sheet "{found[0]}" is read for this. Another is named as in "{path}:sheet".')
    return found[0]


def sheet_records(path: Path, name: str, known: Collection[str], say: Say) -> Iterator[Record]:
    rows = _rows(path, name)
    if not (start := list(islice(rows, ROWS_TRIED))):
        return
    above, _ = find_header([row for _, row in start], known)
    # A workbook does not store the empty cells at a row's end.
    header = start[above][1]
    even = ((number, (row + [""] * len(header))[: max(len(header), len(row))]) for number, row in chain(start, rows))
    yield from records_under_header(
        even, above, f"{path} row", "Give each column a name, or clear the cells beside them.", say
    )
