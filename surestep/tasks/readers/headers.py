"""Finds a table's header among its first rows, or finds that it has none.

A header is recognized by the column names that the task understands. Whether any other row is data is judged by the
columns whose values are predictable, such as labels and numbers: see `ColumnProfile`. A table without a header has
columns that are named by their numbers, from 1.

A row's width is its number of cells, and a table's usual width is the most common one among its rows.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import NamedTuple

from ...errors import SurestepError
from .records import normalize_column

Row = list[str]
NumberedRow = tuple[int, Row]  # A row with its number in the file.

SAMPLE_ROWS = 1000  # At most this many rows at the start of a table are used to detect its layout.
_HEADER_SEARCH_ROWS = 30  # Known column names are only looked for in this many rows.
_PROFILED_COLUMNS = 200
_NUMBER = re.compile(r"[-+]?\d++([.,]\d++)?([eE][-+]?\d++)?")


@dataclass(frozen=True)
class WantedColumns:
    """The columns that a task looks for, by their normalized names."""

    known: Collection[str]  # Every name that the task understands, such as "text" and "label".
    named: Collection[str] = ()  # What the user has given in options such as `text_column`: names or numbers.
    # Whether a file that may lose rows is refused. It is False for a run that an older surestep began on that file.
    is_strict: bool = True

    @property
    def numbers(self) -> set[int]:
        """The column numbers among `named`."""
        return {int(name) for name in self.named if name.isdecimal()}

    def known_in(self, row: Sequence[str]) -> set[str]:
        """Return the known column names among the cells of `row`. Numbers do not count, since data has them too."""
        names = {normalize_column(cell[:200]) for cell in row}
        return {name for name in names if (name in self.known or name in self.named) and not name.isdecimal()}

    def named_in(self, row: Sequence[str]) -> set[str]:
        """Return the names that the user has given among the cells of `row`."""
        return self.known_in(row).intersection(self.named)


class ColumnProfile:
    """The predictable columns of some rows: those that hold numbers, or a few values that repeat, as labels do."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.categories: dict[int, set[str]] = {}  # The values of each column that repeats them, by its index.
        self.numeric: set[int] = set()
        self.with_spaces: set[int] = set()  # The columns in which some cell has several words.
        for index, column in enumerate(islice(zip_longest(*rows, fillvalue=""), _PROFILED_COLUMNS)):
            cells = [cell.strip() for cell in column if cell.strip()]
            if any(" " in cell for cell in cells):
                self.with_spaces.add(index)
            if 2 * len(cells) <= len(rows):
                continue
            if 2 * len(set(cells)) <= len(cells):
                self.categories[index] = set(cells)
            elif sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= 0.9 * len(cells):
                self.numeric.add(index)
        self.predictable = self.numeric.union(self.categories)

    def fits(self, index: int, cell: str) -> bool:
        """Return whether the column at `index` is predictable, and `cell` is a value like its others."""
        if index in self.numeric:
            return bool(_NUMBER.fullmatch(cell.strip()))
        return cell.strip() in self.categories.get(index, ())

    def fits_any(self, row: Row) -> bool:
        """Return whether some cell of `row` is like the others in its column, which suggests that the row is data."""
        return any(self.fits(index, row[index]) for index in self.predictable if index < len(row))


class TableLayout(NamedTuple):
    """Where a table's data begins, and what it looks like."""

    header_index: int | None  # The header's index among the rows that are not blank. None if there is no header.
    header: Row  # Without a header, these are the numbers of the columns.
    profile: ColumnProfile

    @property
    def width(self) -> int:
        """The number of columns, up to the last one that has a name."""
        return filled_width(self.header)


class TableScore(NamedTuple):
    """How much some rows look like a table. Scores compare as tuples, so an earlier field counts for more."""

    known_names: int  # The number of known column names in the header.
    has_several_columns: bool
    rows_of_usual_width: int


def filled_width(row: Sequence[str]) -> int:
    """Return the number of cells in `row`, without the blank ones at its end."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def score_table(rows: Sequence[Row], wanted: WantedColumns) -> TableScore:
    """Return a score by which the caller can compare the `rows` that different delimiters give."""
    usual_width, row_count = _usual_width(rows)
    known_names = max(len(wanted.known_in(row)) for row in rows[:_HEADER_SEARCH_ROWS])
    return TableScore(known_names, usual_width > 1, row_count)


def find_layout(rows: Sequence[Row], wanted: WantedColumns) -> TableLayout:
    """Return the layout of a table that starts with `rows`, none of which is blank.

    The header is the row with the most known column names. If no row has any, or if the user gives column numbers, only
    the first row below any title can be the header.
    """
    usual_width, _ = _usual_width(rows)
    counts = [(len(wanted.named_in(row)), len(wanted.known_in(row))) for row in rows[:_HEADER_SEARCH_ROWS]]
    named_count, known_count = max(counts)
    if named_count or (known_count and not wanted.numbers):
        index = counts.index((named_count, known_count))
    else:
        full_rows = (
            index
            for index, row in enumerate(rows)
            if len(row) == usual_width and _count_filled(row) >= min(2, usual_width)
        )
        index = next(full_rows, 0)

    header = rows[index]
    profile = ColumnProfile([row for row in rows[index + 1 :] if row != header])
    # A user's own task has no known columns, and no options to give numbers with. So its tables have a header.
    if named_count or not wanted.known or _is_header(header, profile, wanted):
        return TableLayout(index, header, profile)
    return TableLayout(None, [str(number) for number in range(1, usual_width + 1)], ColumnProfile(rows))


def _is_header(row: Row, below: ColumnProfile, wanted: WantedColumns) -> bool:
    """Return whether `row` is a header, and not a row of data. It has none of the names that the user has given."""
    cells = [cell.strip() for cell in row if cell.strip()]
    known_names = wanted.known_in(row)
    # pandas calls unnamed columns 0, 1, 2 and so on. A column may also be called by a year.
    counts_columns = len(cells) > 1 and any(
        cells == [str(number) for number in range(first, first + len(cells))] for first in (0, 1)
    )
    has_number_as_name = any(number > len(row) and str(number) in cells for number in wanted.numbers)
    if len(known_names) == len(cells) or counts_columns or has_number_as_name:
        return True
    has_sentence = any(cell.count(" ") > 3 or cell.endswith((".", "?", "!")) for cell in cells)
    if known_names:  # A label such as "question" is a known name too.
        has_known_label = any(
            wanted.known_in([cell]) for index, cell in enumerate(row) if cell.strip() in below.categories.get(index, ())
        )
        return not has_known_label and not (wanted.numbers and has_sentence)
    if below.fits_any(row):
        return False
    if wanted.numbers:  # The user says that there is no header, so only a row that stands out is taken for one.
        return bool(below.numeric) or (bool(below.categories) and not has_sentence)
    return bool(below.predictable) or not has_sentence


def refuse_data_above_header(top_rows: Sequence[NumberedRow], profile: ColumnProfile, place_prefix: str) -> None:
    """Raise an error if a row above the header may be data, and not a title. The header is the last of `top_rows`."""
    *above, (header_number, header) = top_rows
    column_count = _count_filled(header)
    candidates = [
        (number, row)
        for number, row in above
        if _count_filled(row) >= min(2, column_count) and not (row[0].startswith("# ") or row[0].endswith(":"))
    ]
    doubtful = [(number, row) for number, row in candidates if profile.fits_any(row)]

    # A title may fill every column too, as "Tickets, March" does. A few such rows pass if something speaks for them: a
    # blank line below them, or values unlike those of the data. In a table of one column, every title fills it.
    full_rows = [(number, row) for number, row in candidates if _count_filled(row) >= column_count]
    is_set_apart = header_number > above[-1][0] + 1
    allowed = 1 if column_count == 1 else 0
    if is_set_apart or profile.predictable:
        allowed = 3
    if len(full_rows) > allowed:
        doubtful = full_rows
    if doubtful:
        number, row = doubtful[0]
        raise SurestepError(
            f"{place_prefix} {number}: {' | '.join(row)[:80]!r} looks like data, but is above what looks like the "
            f"header, {' | '.join(header)[:80]!r}. Make the header the first row, and remove any title. If the header "
            "is missing, add one, or give the columns by number, starting at 1."
        )


def _usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """Return the most common width among `rows`, and how many of them have it."""
    return Counter(map(len, rows)).most_common(1)[0]


def _count_filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)
