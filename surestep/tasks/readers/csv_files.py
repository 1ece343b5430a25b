"""Parses CSV and TSV files, and detects their delimiter and their quoting.

A quote at the start of a cell either encloses the cell, as spreadsheets write it, or is an ordinary character, as in
many public datasets. Taken the wrong way, it joins several rows into one or breaks one up. So a file that leaves this
in doubt is refused, and the option `quotes` settles it.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Literal, TypedDict

from ...errors import SurestepError
from .headers import SAMPLE_ROWS, NumberedRow, Row, WantedColumns, filled_width, find_layout, score_table
from .records import RECORD_LIMIT, Record, read_lines, record_too_large
from .tables import Notify, fits_width, rows_to_records

_SAMPLE_CHARACTERS = 1 << 16
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
# A delimiter that is more likely punctuation: one before a space, a dash or a quote, or inside a number such as 1,000.
_PUNCTUATION = re.compile(r"""[,;|]( |--|['"])|\d,\d{3}\b""")
_QUOTES_ADVICE = (
    "If quotes enclose the cells of this file, give --quotes enclose. If they are ordinary characters, give --quotes "
    "literal."
)


class _CsvOptions(TypedDict, total=False):
    """Keyword arguments for `csv.reader`."""

    delimiter: str
    quoting: Literal[0, 3]  # csv.QUOTE_MINIMAL or csv.QUOTE_NONE.
    skipinitialspace: bool


def is_table_with_named_columns(file: IO[str], path: Path, wanted: WantedColumns) -> bool:
    """Return whether a file whose name does not tell its format is a table with a column that the user has named."""
    file.seek(0)
    try:
        sample = _take_sample(read_lines(file, path))
    except SurestepError:  # A line is too long for a record. Running text may be all in one line.
        return False
    finally:
        file.seek(0)
    _, rows = _detect_delimiter(sample, path, wanted, quotes=None)
    if not rows:
        return False
    layout = find_layout(rows, wanted)
    is_regular = 2 * sum(fits_width(row, layout.width) for row in rows) > len(rows)
    if layout.header_index is not None and wanted.named_in(layout.header):
        return is_regular or layout.header_index == 0
    return is_regular and layout.width > 1 and bool(wanted.numbers)


class CsvFile:
    """A CSV or TSV file. The constructor detects its delimiter, its header row and its quoting.

    `quotes` is the option of that name: "enclose", "literal", or None to let the file decide.
    """

    def __init__(self, file: IO[str], path: Path, wanted: WantedColumns, quotes: str | None) -> None:
        self._path = path
        self._checks_quotes = quotes is None and wanted.is_strict
        self._is_strict = wanted.is_strict
        sample = _take_sample(read_lines(file, path))
        self._options, rows = _detect_delimiter(sample, path, wanted, quotes)
        if not rows:
            raise SurestepError(f"{path} has no rows. Give a table with a header line.")
        self._delimiter = self._options["delimiter"]
        self._layout = find_layout(rows, wanted)
        if quotes is None and self._delimiter == "\t" and self._has_literal_quotes(file):
            self._options["quoting"] = csv.QUOTE_NONE

        # In a header such as `a, b`, the space belongs to the delimiter, and a quote may follow it. Without a header,
        # every row must be written like that.
        self._options["skipinitialspace"] = False
        rows = _parse_sample(sample, path, self._options)
        header_index = self._layout.header_index
        telling_rows = rows if header_index is None else rows[header_index : header_index + 1]
        later_cells = [cell for row in telling_rows for cell in row[1:] if cell]
        if later_cells and all(cell[0] == " " for cell in later_cells):
            self._options["skipinitialspace"] = True
            rows = _parse_sample(sample, path, self._options)
        self._layout = find_layout(rows, wanted)
        self._has_spilled_texts = self._find_spilled_texts(file)

    def records(self, file: IO[str], notify: Notify) -> Iterator[Record]:
        """Yield the records of `file`."""
        rows = self._parse_rows(file)
        if self._has_spilled_texts:
            rows = self._join_spilled_texts(rows, notify)
        advice = f"Give every row all its cells, and put quotes around a cell that holds {self._delimiter!r}."
        if len(self._layout.header) > self._layout.width:
            advice += " If the extra cells are a column of their own, give it a name in the header."
        return rows_to_records(rows, self._layout, f"{self._path} line", advice, notify, self._is_strict)

    def _lines(self, file: IO[str]) -> Iterator[str]:
        """Yield the lines of `file`, from its start."""
        file.seek(0)
        lines = read_lines(file, self._path)
        return chain(_take_sample(lines), lines)

    def _parse_rows(self, file: IO[str]) -> Iterator[NumberedRow]:
        """Yield each row that is not blank, with the number of its first line."""
        reader = csv.reader(self._lines(file), strict=True, **self._options)
        line = 1
        multiline_rows = 0
        try:
            for row in reader:
                if reader.line_num > line and self._checks_quotes:
                    if self._looks_like_several_rows(row, are_multiline_cells_usual=multiline_rows > 10):
                        raise self._swallowed_rows_error(line, reader.line_num)
                    multiline_rows += 1
                if filled_width(row):
                    yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise record_too_large(f"{self._path} line {line}") from None
            raise SurestepError(
                f"{self._path} line {line}: a quoted cell does not end where it should ({error}). Close the quote, and "
                'write "" for a quote inside a cell. If the quotes in this file are ordinary characters, give --quotes '
                "literal."
            ) from None

    # Quotes

    def _looks_like_several_rows(self, row: Row, are_multiline_cells_usual: bool) -> bool:
        """Return whether a stray quote seems to have joined several lines of the file into `row`.

        The best evidence is that most of the lines have a usual value, such as a label, in each predictable column.
        Failing that, nearly every line must split into a whole row. A real cell can do so by chance, so that does not
        count in a file with many cells of several lines, nor for just two lines whose values are unusual.
        """
        quoted_index = next((index for index, cell in enumerate(row) if "\n" in cell), 0)
        if len(row) < 2 or self._delimiter not in row[quoted_index]:
            return False
        lines = [line for line in self._delimiter.join(row).split("\n") if line.strip()]
        predictable = [index for index in self._layout.profile.predictable if index != quoted_index]
        if predictable:
            usual_lines = sum(self._has_usual_values(line, row, quoted_index) for line in lines)
            if usual_lines > max(1, len(lines) / 2):
                return True
        if are_multiline_cells_usual or len(lines) < (3 if predictable else 2):
            return False
        return sum(self._is_whole_row(line, row) for line in lines) > 0.8 * len(lines)

    def _has_usual_values(self, line: str, row: Row, quoted_index: int) -> bool:
        """Return whether `line`, which is one of the lines of `row`, has a usual value in each predictable column."""
        cells = line.split(self._delimiter)
        if len(cells) < len(row):
            return False
        del cells[quoted_index : quoted_index + len(cells) - len(row)]  # The quoted cell may hold delimiters.
        profile = self._layout.profile
        # The row's own value counts too, since the start of a file that is sorted by label has only some labels.
        return all(
            profile.fits(index, cells[index]) or cells[index] == row[index] != ""
            for index in profile.predictable
            if index != quoted_index and index < len(row)
        )

    def _is_whole_row(self, line: str, row: Row) -> bool:
        """Return whether `line` fills the same columns as `row`, with delimiters that are not just punctuation."""
        cells = line.split(self._delimiter)
        if len(cells) != len(row) or any(own and not cell for own, cell in zip(row, cells, strict=True)):
            return False
        has_punctuation = any(self._delimiter in match[0] for match in _PUNCTUATION.finditer(line))
        return self._options["skipinitialspace"] or not has_punctuation

    def _swallowed_rows_error(self, first_line: int, last_line: int) -> SurestepError:
        return SurestepError(
            f"{self._path} line {first_line}: a quote opens a cell that only ends in line {last_line}, and these lines "
            'look like rows of their own. If they are, put that cell in quotes, and write "" for a quote inside it. '
            f"{_QUOTES_ADVICE}"
        )

    def _has_literal_quotes(self, file: IO[str]) -> bool:
        """Return whether the quotes of a TSV file are ordinary characters. Raise an error if that cannot be told."""
        width = self._layout.width
        if _uses_quoting(self._lines_below_title(file), width):
            return False
        reader = csv.reader(self._lines_below_title(file), "excel-tab", strict=True)
        line = 1
        first_joined_line = None
        try:
            for row in reader:
                if filled_width(row) and not fits_width(row, width):
                    return True
                if reader.line_num > line:
                    first_joined_line = first_joined_line or line
                line = reader.line_num + 1
        except csv.Error:
            return True

        # Both readings give a whole table. With a single column they always do, so that is no evidence against quoting.
        if width == 1:
            return False
        if not self._is_strict:
            return True
        escaping_lines = (
            number
            for number, text in enumerate(self._lines_below_title(file), 1)
            if '""' in text and any(map(_has_escaped_quote, text.removesuffix("\n").split("\t")))
        )
        if doubtful_line := first_joined_line or next(escaping_lines, None):
            raise SurestepError(
                f"{self._path} line {doubtful_line}: a cell starts with a quote, and the file can be read in two ways, "
                f"which give different rows. {_QUOTES_ADVICE}"
            )
        return True

    def _lines_below_title(self, file: IO[str]) -> Iterator[str]:
        """Yield the lines of `file`, with a blank one in place of each line above the header."""
        titles_left = self._layout.header_index or 0
        for line in self._lines(file):
            if titles_left and line.strip():
                titles_left -= 1
                yield "\n"
            else:
                yield line

    # Texts that have spilled into unnamed columns

    def _find_spilled_texts(self, file: IO[str]) -> bool:
        """Return whether unnamed columns at the end, as in the header `v1,v2,,,`, hold the rest of the last named one.

        A spreadsheet program saves such a file after it has split some texts at their commas. The sign of that is an
        extra cell that starts with a space. No other column may hold free text, since that could have spilled instead.
        """
        header_index, header, profile = self._layout
        width = self._layout.width
        last = width - 1
        free_text_columns = (profile.with_spaces - profile.predictable).intersection(range(last))
        if header_index is None or len(header) == width or free_text_columns:
            return False
        if last in profile.predictable and last not in profile.with_spaces:
            return False
        data_rows = islice(self._parse_rows(file), header_index + 1, None)
        return any(cell.startswith(" ") and cell.strip() for _, row in data_rows for cell in row[width:])

    def _join_spilled_texts(self, rows: Iterator[NumberedRow], notify: Notify) -> Iterator[NumberedRow]:
        """Yield `rows`, with the cells of the unnamed columns joined to the last named one again."""
        last = self._layout.width - 1
        name = self._layout.header[last].strip()
        notify(f'{self._path}: cells in the unnamed columns are read as the rest of "{name}".')
        yield from islice(rows, (self._layout.header_index or 0) + 1)
        for number, row in rows:
            if filled_width(row) > last + 1:
                yield number, [*row[:last], self._delimiter.join(row[last : filled_width(row)])]
            else:
                yield number, row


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
    csv.field_size_limit(max(RECORD_LIMIT, csv.field_size_limit()))
    try:
        rows = (row for row in csv.reader(sample, **options) if filled_width(row))
        return list(islice(rows, SAMPLE_ROWS))
    except csv.Error:
        raise record_too_large(f"{path} line {len(sample)}") from None


def _detect_delimiter(
    sample: list[str], path: Path, wanted: WantedColumns, quotes: str | None
) -> tuple[_CsvOptions, list[Row]]:
    """Return the options with the delimiter that makes `sample` look most like a table, and the rows that they give."""
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"  # The earlier one wins a tie.
    candidates = []
    for delimiter in delimiters:
        options = _CsvOptions(delimiter=delimiter, skipinitialspace=True)
        if quotes == "literal":
            options["quoting"] = csv.QUOTE_NONE
        if rows := _parse_sample(sample, path, options):
            candidates.append((options, rows))
    return max(candidates, key=lambda candidate: score_table(candidate[1], wanted), default=(_CsvOptions(), []))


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
        if not fits_width(cells, width):
            return True
        for cell in cells:
            if _QUOTED_CELL.fullmatch(cell):
                evidence_for += 10 if '"' in cell[1:-1] else 1
            elif '"' in cell:
                evidence_against += 10
    return not evidence_against or evidence_for > evidence_against


def _has_escaped_quote(cell: str) -> bool:
    return bool(_QUOTED_CELL.fullmatch(cell)) and '"' in cell[1:-1]
