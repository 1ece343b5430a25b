"""CSV and TSV as people save them. Every cell stays text.

From a table's rows to records, for CSV and spreadsheets alike: finding the header, and holding each row to it.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from ...errors import SurestepError
from .records import RECORD_LIMIT, DataWarnings, Record, WithUnnamed, bounded_lines, column_name, too_large

Row = list[str]
Say = Callable[[str], None]  # Tells the user of a row that is left out.
HEADER_WITHIN, ROWS_TRIED = 30, 200


def filled_width(row: Sequence[str]) -> int:
    """Without empty cells at its end."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def find_header(rows: Sequence[Row], known: Collection[str]) -> tuple[int, tuple[int, bool, int]]:
    """The row with most of the `known` names, else the first full one. And how much the rows look like a table."""
    width, agreeing = Counter(map(len, rows)).most_common(1)[0]
    named = [len({column_name(cell[:200]) for cell in row}.intersection(known)) for row in rows[:HEADER_WITHIN]]
    full = (
        index
        for index, row in enumerate(rows)
        if len(row) == width and sum(bool(cell.strip()) for cell in row) >= min(2, width)
    )
    return named.index(max(named)) if max(named) else next(full, 0), (max(named), width > 1, agreeing)


def records_under_header(
    rows: Iterator[tuple[int, Row]], above: int, where: str, way_out: str, say: Say
) -> Iterator[Record]:
    """`rows` are numbered, and none is blank. `where` is a place without its number, as in "a.csv line"."""
    if not (top := list(islice(rows, above + 1))):
        return
    *titles, (at, header) = top
    if titles:
        words = " / ".join(" ".join(row).strip() for _, row in titles)
        say(f"{where} {at} is the header. Left out above it: {words[:200]!r}")
    names = [column_name(cell) for cell in header[: filled_width(header)]]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise SurestepError(f'{where} {at}: two columns are called "{twice[0]}". Rename one.')
    last = len(names) - 1
    written = [header[at] if name or not at else f"column {at + 1}" for at, name in enumerate(names)]
    initial = header[last].lstrip()[:1].lower()  # It tells nearly every row from the header.
    for number, row in rows:
        if len(row) != len(names) and (len(row) < len(names) or filled_width(row) > len(names)):
            raise SurestepError(f"{where} {number}: {len(row)} cells, but the header has {len(names)}. {way_out}")
        if last and row[last].lstrip()[:1].lower() == initial and _repeats(row, names):
            say(f"{where} {number} repeats the header, and is left out.")
        else:
            values: dict[str, Any] = dict(zip(names, row, strict=False))
            if values.pop("", None) is not None:  # Such as the index that pandas writes.
                values = WithUnnamed(values)
                values.written = dict(zip(written, row, strict=False))
            yield f"{where} {number}", values


def _repeats(row: Row, names: list[str]) -> bool:
    return all(len(cell) < len(name) + 20 and column_name(cell) == name for cell, name in zip(row, names, strict=False))


Dialect = dict[str, Any]
_SAMPLE = 1 << 16
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')


def _first_lines(lines: Iterator[str]) -> list[str]:
    start: list[str] = []
    size = 0
    for text in lines:
        start.append("\n" if not start and re.fullmatch(r'"?sep=."?\s*', text) else text)  # Excel's hint.
        if (size := size + len(text)) > _SAMPLE:
            break
    return start


def _filled_rows(start: list[str], path: Path, **dialect: Any) -> list[Row]:
    try:
        return list(islice(filter(filled_width, csv.reader(start, **dialect)), ROWS_TRIED))
    except csv.Error:
        raise too_large(f"{path} line {len(start)}") from None


def _layout(start: list[str], path: Path, known: Collection[str]) -> tuple[str, int, int]:
    """The delimiter, the number of filled rows above the header, and the header's width."""
    found = []
    for delimiter in "\t,;|" if ".tsv" in path.name.lower() else ",;\t|":
        if rows := _filled_rows(start, path, delimiter=delimiter, skipinitialspace=True):
            above, likeness = find_header(rows, known)
            found.append((likeness, (delimiter, above, filled_width(rows[above]))))
    if not found:
        raise SurestepError(f"{path} has no rows. Give a table with a header line.")
    return max(found, key=lambda each: each[0])[1]


def _is_whole(row: Row, width: int) -> bool:
    return filled_width(row) <= width <= len(row)


def _quotes_cells(lines: Iterable[str], width: int) -> bool:
    """Spreadsheets quote a TSV's cells. Many data sets do not, and a quote in them is only a character.

    They do not if every line that has a quote is a whole row as it stands, and the quotes that enclose no cell outweigh
    those that do. A cell with a doubled quote inside weighs more, since a sentence in quotes has none.
    """
    stray = enclosing = 0
    for line in lines:
        if '"' in line:
            cells = line.removesuffix("\n").split("\t")
            if not _is_whole(cells, width):
                return True
            for cell in cells:
                if _QUOTED.fullmatch(cell):
                    enclosing += 10 if '"' in cell[1:-1] else 1
                elif '"' in cell:
                    stray += 10
    return not stray or enclosing > stray


def _is_whole_if_quoted(lines: Iterable[str], width: int) -> bool:
    try:
        return all(_is_whole(row, width) for row in csv.reader(lines, "excel-tab", strict=True) if row)
    except csv.Error:
        return False


def _has_swallowed_rows(row: Row, delimiter: str, firsts: set[str], lasts: set[str]) -> bool:
    """Many texts have two lines and one comma. So two must also end or start as other rows do, as with a label."""
    parts = [part.split(delimiter) for part in delimiter.join(row).split("\n")]
    if len(row) < 2 or any(len(part) != len(row) for part in parts):
        return False
    return len(parts) > 2 or parts[0][-1] in lasts or parts[-1][0] in firsts


def _rows(lines: Iterable[str], path: Path, dialect: Dialect, findings: DataWarnings) -> Iterator[tuple[int, Row]]:
    reader, line = csv.reader(lines, strict=True, **dialect), 1
    firsts: set[str] = set()
    lasts: set[str] = set()
    try:
        for row in reader:
            if row and line < 1000:
                firsts.add(row[0][:100])
                lasts.add(row[-1][:100])
            if reader.line_num > line and _has_swallowed_rows(row, dialect["delimiter"], firsts, lasts):
                findings.note(
                    f"line {line}",
                    "a quoted cell runs over several lines that each look like a row, and they are read as one. "
                    'If they are rows, put that cell in quotes, and write "" for a quote inside it.',
                )
            if filled_width(row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{path} line {line}") from None
        raise SurestepError(
            f"{path} line {line}: a quoted cell does not end where it should ({error}). "
            'Close the quote, and write "" for a quote inside a cell.'
        ) from None


def _noting_quotes(lines: Iterator[str], findings: DataWarnings) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if line.startswith('"') or '\t"' in line:
            findings.note(
                f"line {number}",
                "a cell starts with a quote, which is read as a character, since each line is a whole row. If quotes "
                "enclose this file's cells, save it as CSV.",
            )
        yield line


class Table:
    """Owns what has been found out about one file's layout."""

    def __init__(self, file: IO[str], path: Path, known: Collection[str]) -> None:
        csv.field_size_limit(max(RECORD_LIMIT, csv.field_size_limit()))
        self.path, start = path, _first_lines(bounded_lines(file, path))
        delimiter, self.above, width = _layout(start, path, known)
        self.dialect: Dialect = {"delimiter": delimiter}
        self._is_in_doubt = False  # Whether its quotes are taken as characters, though they could enclose cells.
        if delimiter == "\t":
            quotes = _quotes_cells(self._below_titles(file), width)
            if not quotes and _is_whole_if_quoted(self._below_titles(file), width):
                quotes, self._is_in_doubt = width == 1, width > 1  # In one column, any line is a whole row.
            self.dialect["quoting"] = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
        # `a, b` in the header: the space belongs to the separator, and a quote may follow it.
        header = next(islice(_filled_rows(start, path, **self.dialect), self.above, None), [])
        self.dialect["skipinitialspace"] = len(header) > 1 and all(cell[0] == " " for cell in header[1:] if cell)

    def _below_titles(self, file: IO[str]) -> Iterator[str]:
        file.seek(0)
        lines = bounded_lines(file, self.path)
        return islice((line for line in chain(_first_lines(lines), lines) if line.strip()), self.above, None)

    def records(self, file: IO[str], findings: DataWarnings, say: Say) -> Iterator[Record]:
        lines = bounded_lines(file, self.path)
        if self._is_in_doubt and self.dialect["quoting"] == csv.QUOTE_NONE:
            lines = _noting_quotes(lines, findings)
        rows = _rows(chain(_first_lines(lines), lines), self.path, self.dialect, findings)
        way_out = (
            f"Give every row all its cells, and put quotes around a cell that holds {self.dialect['delimiter']!r}."
        )
        return records_under_header(rows, self.above, f"{self.path} line", way_out, say)
