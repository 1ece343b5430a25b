"""Reads tables that have a header. Each row becomes a `Record`, which holds its cells as strings, by column name.

The first half of this module finds the header among a table's rows, and checks each row against it. The Excel reader in
sheets.py uses that half too. The second half parses CSV and TSV files, and detects their delimiter and their quoting.

A row's width is its number of cells, and a table's usual width is the most common one among its rows. `known_columns`
are the column names that the task understands, such as "text" and "label".
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Literal, NamedTuple, TypedDict

from ...errors import SurestepError
from .records import (
    RECORD_LIMIT,
    DataWarnings,
    Record,
    RowWithUnnamedColumns,
    normalize_column,
    read_lines,
    record_too_large,
)

Row = list[str]
NumberedRow = tuple[int, Row]  # A row with its number in the file.
Notify = Callable[[str], None]  # Tells the user of a row that is left out.

SAMPLE_ROWS = 200  # This many rows at the start of a table are used to detect its delimiter and its header.
_HEADER_SEARCH_ROWS = 30  # Known column names are only looked for in this many rows.
_SAMPLE_CHARACTERS = 1 << 16
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')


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


def find_header(rows: Sequence[Row], known_columns: Collection[str]) -> tuple[int, TableScore]:
    """Return the header's index among `rows`, and a score by which the caller can compare delimiters.

    The header is the row with the most known column names. If no row has any, it is the first row of the usual width
    that does not look like a title. A title is a row with only one non-blank cell, in a table of several columns.
    """
    usual_width, row_count = Counter(map(len, rows)).most_common(1)[0]
    known_counts = []
    for row in rows[:_HEADER_SEARCH_ROWS]:
        names = {normalize_column(cell[:200]) for cell in row}
        known_counts.append(len(names.intersection(known_columns)))
    score = TableScore(max(known_counts), usual_width > 1, row_count)
    if score.known_names:
        return known_counts.index(score.known_names), score
    for index, row in enumerate(rows):
        filled_cells = sum(bool(cell.strip()) for cell in row)
        if len(row) == usual_width and filled_cells >= min(2, usual_width):
            return index, score
    return 0, score


def rows_to_records(
    rows: Iterator[NumberedRow], header_index: int, place_prefix: str, advice: str, notify: Notify
) -> Iterator[Record]:
    """Yield a record for each row below the header. None of the `rows` may be blank.

    `place_prefix` is followed by a row's number to give its location, as in "a.csv line 12". `advice` ends the error
    message for a row with the wrong number of cells, and says how to fix it.
    """
    top_rows = list(islice(rows, header_index + 1))
    if not top_rows:
        return
    *title_rows, (header_number, header) = top_rows
    if title_rows:
        titles = " / ".join(" ".join(row).strip() for _, row in title_rows)
        notify(f"{place_prefix} {header_number} is the header. Left out above it: {titles[:200]!r}")

    names = [normalize_column(cell) for cell in header[: filled_width(header)]]
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        raise SurestepError(f'{place_prefix} {header_number}: two columns are called "{repeated[0]}". Rename one.')
    # An unnamed first column stays unnamed, since that is how pandas writes its index.
    original_names = [
        header[index] if name or index == 0 else f"column {index + 1}" for index, name in enumerate(names)
    ]
    width = len(names)
    # Concatenated files repeat their header, and such rows are skipped. For speed, a row is only compared in full if
    # its last cell starts with the same letter as the header's. In a table of one column, every row is kept as data.
    last = width - 1
    last_initial = header[last].lstrip()[:1].lower()

    for number, row in rows:
        if len(row) != width and not _fits_width(row, width):
            raise SurestepError(f"{place_prefix} {number}: {len(row)} cells, but the header has {width}. {advice}")
        if width > 1 and row[last].lstrip()[:1].lower() == last_initial and _repeats_header(row, names):
            notify(f"{place_prefix} {number} repeats the header, and is left out.")
            continue
        values: dict[str, object] = dict(zip(names, row, strict=False))
        if "" in values:
            del values[""]
            values = RowWithUnnamedColumns(values)
            values.original = dict(zip(original_names, row, strict=False))
        yield Record(f"{place_prefix} {number}", values)


def _fits_width(row: Row, width: int) -> bool:
    """Return whether `row` has `width` cells, and only blank ones beyond those."""
    return filled_width(row) <= width <= len(row)


def _repeats_header(row: Row, names: list[str]) -> bool:
    # The length is checked first, so that no long text is normalized.
    pairs = zip(row, names, strict=False)
    return all(len(cell) < len(name) + 20 and normalize_column(cell) == name for cell, name in pairs)


# CSV and TSV files


class _CsvOptions(TypedDict, total=False):
    """Keyword arguments for `csv.reader`."""

    delimiter: str
    quoting: Literal[0, 3]  # csv.QUOTE_MINIMAL or csv.QUOTE_NONE.
    skipinitialspace: bool


class CsvFile:
    """A CSV or TSV file. The constructor detects its delimiter, its header row and its quoting."""

    def __init__(self, file: IO[str], path: Path, known_columns: Collection[str]) -> None:
        csv.field_size_limit(max(RECORD_LIMIT, csv.field_size_limit()))
        self._path = path
        sample = _take_sample(read_lines(file, path))
        delimiter, self._header_index, width = _detect_delimiter_and_header(sample, path, known_columns)
        self._options = _CsvOptions(delimiter=delimiter)
        # True if quotes are read as ordinary characters, although the file would also parse with CSV quoting.
        self._has_ambiguous_quotes = False

        if delimiter == "\t" and not _uses_quoting(self._lines_from_header(file), width):
            also_parses_as_quoted = _parses_as_quoted(self._lines_from_header(file), width)
            # With a single column, every line has the right width, so the widths are no evidence against quoting.
            if not (also_parses_as_quoted and width == 1):
                self._options["quoting"] = csv.QUOTE_NONE
                self._has_ambiguous_quotes = also_parses_as_quoted

        # In a header such as `a, b`, the space belongs to the delimiter, and a quote may follow it.
        sample_rows = _parse_sample(sample, path, self._options)
        header = sample_rows[self._header_index] if self._header_index < len(sample_rows) else []
        self._options["skipinitialspace"] = len(header) > 1 and all(cell[0] == " " for cell in header[1:] if cell)

    def _lines_from_header(self, file: IO[str]) -> Iterator[str]:
        """Read the file again, and yield the lines that are not blank, from the header on."""
        file.seek(0)
        lines = read_lines(file, self._path)
        filled_lines = (line for line in chain(_take_sample(lines), lines) if line.strip())
        return islice(filled_lines, self._header_index, None)

    def records(self, file: IO[str], warnings: DataWarnings, notify: Notify) -> Iterator[Record]:
        """Yield the records of `file`, which must be at its start."""
        lines = read_lines(file, self._path)
        if self._has_ambiguous_quotes:
            lines = _warn_of_leading_quotes(lines, warnings)
        rows = self._parse_rows(chain(_take_sample(lines), lines), warnings)
        advice = (
            f"Give every row all its cells, and put quotes around a cell that holds {self._options['delimiter']!r}."
        )
        return rows_to_records(rows, self._header_index, f"{self._path} line", advice, notify)

    def _parse_rows(self, lines: Iterable[str], warnings: DataWarnings) -> Iterator[NumberedRow]:
        """Yield each row that is not blank, with the number of its first line."""
        reader = csv.reader(lines, strict=True, **self._options)
        line = 1
        # The values that the early rows have in their first and last columns. See `_looks_like_several_rows`.
        first_cells: set[str] = set()
        last_cells: set[str] = set()
        try:
            for row in reader:
                if row and line < 1000:
                    first_cells.add(row[0][:100])
                    last_cells.add(row[-1][:100])
                spans_lines = reader.line_num > line
                if spans_lines and _looks_like_several_rows(row, self._options["delimiter"], first_cells, last_cells):
                    warnings.note(
                        f"line {line}",
                        "a quoted cell runs over several lines that each look like a row, and they are read as one. "
                        'If they are rows, put that cell in quotes, and write "" for a quote inside it.',
                    )
                if filled_width(row):
                    yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise record_too_large(f"{self._path} line {line}") from None
            raise SurestepError(
                f"{self._path} line {line}: a quoted cell does not end where it should ({error}). "
                'Close the quote, and write "" for a quote inside a cell.'
            ) from None


def _take_sample(lines: Iterator[str]) -> list[str]:
    """Take the first lines from `lines`. Excel's hint `sep=;` in the first line is replaced by a blank line."""
    sample: list[str] = []
    size = 0
    for line in lines:
        is_hint = not sample and re.fullmatch(r'"?sep=."?\s*', line)
        sample.append("\n" if is_hint else line)
        size += len(line)
        if size > _SAMPLE_CHARACTERS:
            break
    return sample


def _parse_sample(sample: list[str], path: Path, options: _CsvOptions) -> list[Row]:
    """Return the first rows of `sample` that are not blank."""
    try:
        rows = (row for row in csv.reader(sample, **options) if filled_width(row))
        return list(islice(rows, SAMPLE_ROWS))
    except csv.Error:
        raise record_too_large(f"{path} line {len(sample)}") from None


def _detect_delimiter_and_header(sample: list[str], path: Path, known_columns: Collection[str]) -> tuple[str, int, int]:
    """Return the delimiter, the header's index among the rows that are not blank, and the header's width."""
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"  # The earlier one wins a tie.
    scores = {}
    for delimiter in delimiters:
        rows = _parse_sample(sample, path, _CsvOptions(delimiter=delimiter, skipinitialspace=True))
        if rows:
            header_index, score = find_header(rows, known_columns)
            candidate = delimiter, header_index, filled_width(rows[header_index])
            scores[candidate] = score
    if not scores:
        raise SurestepError(f"{path} has no rows. Give a table with a header line.")
    return max(scores, key=scores.__getitem__)


def _uses_quoting(lines: Iterable[str], width: int) -> bool:
    """Return whether quotes enclose the cells of a TSV file, as spreadsheets write it.

    In many public datasets, a quote is instead an ordinary character. A file is taken to be of that kind if splitting
    at tabs gives `width` cells for every line with a quote, and the evidence against quoting is at least as strong as
    the evidence for it. A cell with a stray quote scores 10 against. A cell that is enclosed in quotes scores 10 in
    favor if it has a doubled quote inside, and otherwise only 1, since it may just be a quoted sentence.
    """
    evidence_against = 0
    evidence_for = 0
    for line in lines:
        if '"' not in line:
            continue
        cells = line.removesuffix("\n").split("\t")
        if not _fits_width(cells, width):
            return True
        for cell in cells:
            if _QUOTED_CELL.fullmatch(cell):
                evidence_for += 10 if '"' in cell[1:-1] else 1
            elif '"' in cell:
                evidence_against += 10
    return not evidence_against or evidence_for > evidence_against


def _parses_as_quoted(lines: Iterable[str], width: int) -> bool:
    """Return whether every row of a TSV file has `width` cells when it is parsed with CSV quoting."""
    try:
        return all(_fits_width(row, width) for row in csv.reader(lines, "excel-tab", strict=True) if row)
    except csv.Error:
        return False


def _looks_like_several_rows(row: Row, delimiter: str, first_cells: set[str], last_cells: set[str]) -> bool:
    """Return whether a stray quote seems to have joined several lines into `row`.

    That is suspected if each line, split at the delimiter, has as many cells as the whole row. A real cell of two lines
    often passes this test by chance, so two lines need more evidence: the first must end with a value that other rows
    end with (`last_cells`), such as a label, or the second must start with one that they start with (`first_cells`).
    """
    lines = [line.split(delimiter) for line in delimiter.join(row).split("\n")]
    if len(row) < 2 or any(len(cells) != len(row) for cells in lines):
        return False
    return len(lines) > 2 or lines[0][-1] in last_cells or lines[-1][0] in first_cells


def _warn_of_leading_quotes(lines: Iterator[str], warnings: DataWarnings) -> Iterator[str]:
    """Yield `lines` unchanged, and add a warning for each line in which a cell starts with a quote."""
    for number, line in enumerate(lines, 1):
        if line.startswith('"') or '\t"' in line:
            warnings.note(
                f"line {number}",
                "a cell starts with a quote, which is read as a character, since each line is a whole row. If quotes "
                "enclose this file's cells, save it as CSV.",
            )
        yield line
