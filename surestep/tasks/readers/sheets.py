"""Reads a sheet of an Excel workbook through openpyxl.

Each row of data becomes a `Record`, which holds the row's cells as strings, by column name.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from warnings import catch_warnings

from ...errors import SurestepError, require
from ...messages import WrappedLogger, list_names
from .folders import NOTES_NAME, TRAIN, infer_split
from .headers import SAMPLE_ROWS, NumberedRow, Row, WantedColumns, filled_width, find_layout
from .records import InvalidCell, Record
from .tables import Notify, rows_to_records

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

log = WrappedLogger(__name__)

_MAX_ROWS = 1 << 20  # Excel's own limit.
# Values of a cell's `data_type` in openpyxl.
_FORMULA = "f"
_ERROR = "e"
_TEXT_RESULT = "str"  # The cell is a formula whose saved result is a string.
_NOT_COMPUTED = "is a formula that has never been computed. Open the file in a spreadsheet program, and save it."


class _SheetSummary(NamedTuple):
    """What the first rows of a sheet show about it."""

    name: str
    is_visible: bool
    header: Row  # Without a header, these are the numbers of the columns.
    known_names: int  # The number of known column names in the header.


def choose_sheet(path: Path, requested: str | None, split: str, wanted: WantedColumns) -> str:
    """Return the name of the sheet to read.

    That is the `requested` sheet, or else the only one that may hold data, or else the one whose name indicates
    `split`, as "Dev" indicates "validation". The names of all the others must then indicate other splits.
    """
    with _open_workbook(path, formula_results=False) as book:
        names = [sheet.title for sheet in book.worksheets]
        summaries = [] if requested else [_summarize(sheet, path, wanted) for sheet in book.worksheets]
    filled = [summary for summary in summaries if summary]
    candidates = [
        sheet.name for sheet in filled if _may_hold_data(sheet, filled) and (sheet.is_visible or wanted.is_strict)
    ]
    if requested:
        matches = [name for name in names if name.casefold() == requested.casefold()]
    elif not filled:
        raise SurestepError(f"{path} has no rows. Give a table with a header line.")
    elif len(candidates) == 1:
        matches = candidates
    elif all(map(infer_split, candidates)) or split != TRAIN or not wanted.is_strict:
        matches = [name for name in candidates if infer_split(name) == split]
    else:
        matches = []
    if len(matches) != 1:
        hidden = [sheet.name for sheet in filled if not sheet.is_visible]
        listed = list_names([f"{name} (hidden)" if name in hidden else name for name in names], 20)
        example = (candidates or names)[0]
        raise SurestepError(
            f'{path} has the sheets {listed}. Name one, as in "{path}:{example}". To read several, list each that way.'
        )
    if others := [sheet.name for sheet in filled if sheet.name != matches[0]]:
        log.info(f'{path}: the sheet "{matches[0]}" is read, and not {list_names(others)}.')
    return matches[0]


def _summarize(sheet: "ReadOnlyWorksheet", path: Path, wanted: WantedColumns) -> _SheetSummary | None:
    """Return the summary of a sheet, or None if it is empty."""
    rows = ([_cell_text(cell) for cell in cells] for _, cells in _stored_rows(sheet, path))
    sample = list(islice((row[: filled_width(row)] for row in rows if filled_width(row)), 50))
    if not sample:
        return None
    header = find_layout(sample, wanted).header
    return _SheetSummary(sheet.title, sheet.sheet_state == "visible", header, len(wanted.known_in(header)))


def _may_hold_data(sheet: _SheetSummary, sheets: Sequence[_SheetSummary]) -> bool:
    """Return whether `sheet` may hold data, and not just notes on another one of `sheets`, or its list of labels."""
    others = [other for other in sheets if other is not sheet and other.is_visible]
    if not others or any(other.header == sheet.header for other in others):
        return True
    best = max(others, key=lambda other: other.known_names)
    if not sheet.is_visible:
        return sheet.known_names >= max(1, best.known_names)
    if NOTES_NAME.search(sheet.name):
        return sheet.known_names > best.known_names
    return bool(sheet.known_names or not best.known_names or len(sheet.header) >= len(best.header))


def read_sheet(path: Path, sheet_name: str, wanted: WantedColumns, notify: Notify) -> Iterator[Record]:
    """Yield a record for each row of data in a sheet.

    The header is recognized by the `wanted` columns. `notify` is called with a message about any rows that are skipped,
    such as a title above the header.
    """
    rows = _read_rows(path, sheet_name)
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        return
    # A workbook does not store the empty cells at the end of a row.
    layout = find_layout([row for _, row in sample], wanted)
    if layout.header_index is None:
        width = max(len(row) for _, row in sample)
        layout = layout._replace(header=[str(number) for number in range(1, width + 1)])
    padded_rows = ((number, row + [""] * (len(layout.header) - len(row))) for number, row in chain(sample, rows))
    advice = "Give each column a name, or clear the cells outside the named columns."
    yield from rows_to_records(padded_rows, layout, f"{path} row", advice, notify, wanted.is_strict)


@contextmanager
def _open_workbook(path: Path, formula_results: bool) -> Iterator["Workbook"]:
    """Open a workbook. With `formula_results`, a formula's cell holds its saved result, and otherwise the formula."""
    openpyxl = require("openpyxl", "excel")
    try:
        with catch_warnings(action="ignore"):  # openpyxl warns of styles and extensions that it does not keep.
            book = openpyxl.load_workbook(path, read_only=True, data_only=formula_results, keep_links=False)
        with closing(book):
            yield book
    except SurestepError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have errors of their own.
        raise SurestepError(
            f"{path} is not a readable Excel workbook: {error}. Save it again as .xlsx without a password, or as CSV."
        ) from None


def _stored_rows(sheet: "ReadOnlyWorksheet", path: Path) -> Iterator[tuple[int, Sequence["ReadOnlyCell"]]]:
    """Yield the number and the cells of each row that the file stores."""
    sheet.reset_dimensions()  # Many programs write a wrong size, and the rows beyond it would be lost.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        # openpyxl yields every empty row on the way to a stored one, so a huge row number would take hours.
        if number > _MAX_ROWS:
            raise SurestepError(
                f'{path}: the sheet "{sheet.title}" has more than {_MAX_ROWS:,} rows, which is Excel\'s limit too. '
                "Save the data as CSV."
            )
        if cells:
            yield number, cells


def _read_rows(path: Path, sheet_name: str) -> Iterator[NumberedRow]:
    """Yield the rows that are not blank, as text.

    openpyxl gives either a sheet's formulas or their saved results. In the results, a formula that was never computed
    looks like an empty cell. So the sheet is read with its formulas, and at the first formula a second reader is opened
    for the results.
    """
    with ExitStack() as stack:
        sheet = stack.enter_context(_open_workbook(path, formula_results=False))[sheet_name]
        merged_cells = _MergedCells(sheet)
        result_rows = None
        for number, cells in _stored_rows(sheet, path):
            row = ["" if cell.data_type == _FORMULA else _cell_text(cell) for cell in cells]
            formula_columns = [column for column, cell in enumerate(cells) if cell.data_type == _FORMULA]
            if formula_columns:
                if result_rows is None:
                    result_book = stack.enter_context(_open_workbook(path, formula_results=True))
                    result_rows = _stored_rows(result_book[sheet_name], path)
                results = next(result_cells for row_number, result_cells in result_rows if row_number == number)
                for column in formula_columns:
                    row[column] = _result_text(results[column])
            if filled_width(row):  # A blank row stays blank, even if a merged cell covers it.
                merged_cells.fill(number, row)
            if width := filled_width(row):
                yield number, row[:width]


def _result_text(cell: "ReadOnlyCell") -> str:
    """Return the saved result of a formula as text, or an `InvalidCell` if the file has no result for it."""
    # openpyxl gives None both for a missing result and for an empty text, as from ="". Only the type tells them apart.
    if cell.value is None and cell.data_type != _TEXT_RESULT:
        return InvalidCell(_NOT_COMPUTED)
    return _cell_text(cell)


def _cell_text(cell: "ReadOnlyCell") -> str:
    """Return a cell's value as text. Its number format is ignored, except for leading zeros as in 007."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type == _ERROR:
        return InvalidCell(f"holds the error {value}. Correct the cell.")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        text = str(value) if isinstance(value, int) else f"{value:.15g}"
        if value % 1 == 0 and re.fullmatch("0+", cell.number_format or ""):
            return text.zfill(len(cell.number_format))
        return text
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(value)


class _MergedCells:
    """Copies the text of a merged cell into each row that the cell covers.

    The file stores the text only in the top left cell of a merged range. It is copied down the range's first column,
    and the range's other columns stay empty.
    """

    def __init__(self, sheet: "ReadOnlyWorksheet") -> None:
        from openpyxl.utils import range_boundaries

        # openpyxl only knows merged cells if it holds the whole sheet in memory, so the XML is searched for them.
        ranges = set()
        overlap = b""
        with sheet._get_source() as file:
            while block := file.read(1 << 20):
                ranges.update(re.findall(rb'mergeCell ref="([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})"', overlap + block))
                overlap = block[-50:]  # This is longer than any match, so one that spans two blocks is still found.
        # Maps a row number to the merged ranges that start in that row, each as (column index, last row number).
        self._by_first_row: dict[int, list[tuple[int, int]]] = {}
        for cell_range in ranges:
            first_column, first_row, _, last_row = range_boundaries(cell_range.decode())
            column_index = first_column - 1  # openpyxl counts columns from 1.
            self._by_first_row.setdefault(first_row, []).append((column_index, last_row))
        # The ranges that have started in earlier rows. Maps a column index to (last row number, text).
        self._active: dict[int, tuple[int, str]] = {}

    def fill(self, number: int, row: Row) -> None:
        """Fill `row` from the merged ranges that began in earlier rows, and remember the ranges that begin in it.

        `number` is the row's number in the sheet. Rows must be passed from top to bottom.
        """
        for column, (last_row, text) in list(self._active.items()):
            if last_row < number:
                del self._active[column]
            else:
                row += [""] * (column + 1 - len(row))
                row[column] = text
        for column, last_row in self._by_first_row.get(number, ()):
            if column < len(row):
                self._active[column] = last_row, row[column]
