"""Defines `Record`, the common form of a row in every file format, and the helpers that tasks use to read its values.

The file readers never drop a row of data or guess a value's type: the label `007` stays the string "007". Column names
are normalized, so that their case and spacing make no difference. Throughout, a `place` is a record's location for
messages, such as "train.csv line 12".
"""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple, TypeVar
from warnings import catch_warnings

from ...errors import SurestepError, did_you_mean
from ...messages import list_names, shorten

Candidate = TypeVar("Candidate")

# The maximum number of characters in a record. A longer record nearly always means that a quote is never closed, or
# that the file is in another format.
RECORD_LIMIT = 16 << 20

# A plain text file ("running text") has no rows, so it is read in pieces. Each piece is a record with these columns.
RUNNING_TEXT = "running text"  # The text of the piece.
STARTS_FILE = "starts a file"  # True for the first piece of each file.
FOLLOWS_TEXT = "follows other text"  # True for every piece but the first of the first file.


class Record(NamedTuple):
    """One row of a table, one JSON object, one CoNLL sentence, or one piece of a plain text file."""

    place: str  # Where it is, for messages. For example, "train.csv line 12".
    values: Mapping[str, object]  # The keys are the normalized column names.


class JsonNumber(str):
    """A JSON number, kept as it was written, since 1.10 and 1.1 are different as texts or labels."""

    __slots__ = ()


class JsonNaN(float):
    """JSON's NaN, which pandas writes for a missing value. Like null, it is false, and counts as an empty cell."""

    def __bool__(self) -> bool:
        return False


class InvalidCell(str):
    """Stands for a spreadsheet cell without a usable value, such as #DIV/0!. The string says what is wrong with it.

    It only causes an error if a task reads its column.
    """

    __slots__ = ()


class ColumnName(str):
    """A normalized column name, which remembers how the file spells it."""

    original: str


class RowWithUnnamedColumns(dict[str, object]):
    """The values of a table's row, without the columns that have no name. `original` has all of the columns."""

    original: dict[str, object]


class HeaderlessRow(dict[str, object]):
    """The values of a row in a table that has no header. The columns are named by their numbers, from 1."""


@lru_cache(256)
def normalize_column(name: str) -> str:
    """Return `name` in lower case, with an underscore for each run of spaces, hyphens and underscores."""
    column = ColumnName(re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower()))
    column.original = name
    return column


def restore_columns(values: Mapping[str, object]) -> dict[str, object]:
    """Return a record's values with all of the file's columns, under the names that the file gives them."""
    if isinstance(values, RowWithUnnamedColumns):
        return values.original
    return {getattr(name, "original", name): value for name, value in values.items()}


def make_record(place: str, values: object) -> Record:
    """Make a record of a decoded JSON object or an Arrow row. Anything but a dict is an error."""
    if not isinstance(values, dict):
        raise SurestepError(
            f'{place}: {str(values)[:40]!r} is not a record. Write each as a JSON object, such as {{"text": ...}}.'
        )
    normalized = {normalize_column(key): value for key, value in values.items()}
    if len(normalized) < len(values):
        raise SurestepError(f"{place}: two of the keys {list(values)} differ only in case or spaces. Rename one.")
    return Record(place, normalized)


def parse_numbers(value: object) -> object:
    """Turn every `JsonNumber` in `value` into an int or a float, for data that is written as JSON again."""
    if isinstance(value, dict):
        return parse_numbers_in_dict(value)
    if isinstance(value, list):
        return [parse_numbers(item) for item in value]
    if isinstance(value, JsonNumber) and len(value) < 4000:  # Python refuses to parse more than 4,300 digits.
        return json.loads(value)
    return None if isinstance(value, JsonNaN) else value


def parse_numbers_in_dict(values: Mapping[str, object]) -> dict[str, object]:
    """Like `parse_numbers`, for a JSON object such as the arguments of a tool call."""
    return {key: parse_numbers(value) for key, value in values.items()}


def is_nonempty(value: object) -> bool:
    """Return whether `value` is neither None, NaN nor an empty text, list or dict. So 0 and False are filled."""
    if isinstance(value, str | list | dict):
        return bool(value)
    return value is not None and value == value  # Only NaN differs from itself.


def record_too_large(place: str) -> SurestepError:
    """Return the error for a record that is longer than `RECORD_LIMIT`."""
    return SurestepError(
        f"{place}: this record is longer than the limit of {RECORD_LIMIT:,} characters. "
        "Look for a quote that is never closed, or split the record."
    )


def read_lines(file: IO[str], path: Path, first_line: int = 1) -> Iterator[str]:
    """Yield the lines of `file`. One that is longer than `RECORD_LIMIT` is refused before it is all in memory."""
    # A line may have RECORD_LIMIT characters and a line break. Reading one character more shows that it is too long.
    lines = iter(lambda: file.readline(RECORD_LIMIT + 2), "")
    for number, line in enumerate(lines, first_line):
        if len(line) > RECORD_LIMIT + 1:
            raise record_too_large(f"{path} line {number}")
        # Concatenated files have byte-order marks inside, and old Windows programs end a file with Ctrl+Z.
        yield line.lstrip("\ufeff").removesuffix("\x1a")


# Finding a task's columns. If a column is missing or the choice is ambiguous, the error lists the record's columns.


def require_column(record: Record, option: str, name: str) -> str:
    """Return the normalized `name`, which the user gave with `option`. The record must have that column."""
    place, values = record
    column = normalize_column(name)
    if column not in values:
        if isinstance(values, HeaderlessRow):
            raise _missing_header_error(record, f'{option} is "{name}"', f"--{option}")
        hint = did_you_mean(name, values)
        if column.isdecimal() and _may_be_table_row(record):
            hint = " The first row looks like a header, so give a name. If that row is data, add a header above it."
        raise SurestepError(f'{place}: {option} is "{name}", but the columns are {", ".join(values)}.{hint}')
    return column


def pick_only_candidate(record: Record, candidates: Sequence[Candidate], role: str, flags: str) -> Candidate:
    """Return the only one of the `candidates`, which are the columns that could play a `role` such as "the label".

    If there is none or several, raise an error that asks the user to choose with the command-line options in `flags`.
    """
    if len(candidates) != 1:
        place, values = record
        if isinstance(values, HeaderlessRow):
            raise _missing_header_error(record, f"no column is clearly {role}", flags)
        doubt = f"several could be {role}" if candidates else f"none is clearly {role}"
        message = f"{place}: the columns are {', '.join(values)}, and {doubt}. Choose with {flags}."
        if not candidates and _may_be_table_row(record):
            message += " If the file has no header and that row is data, give column numbers, starting at 1."
        raise SurestepError(message)
    return candidates[0]


def _may_be_table_row(record: Record) -> bool:
    return ".json" not in record.place and all(isinstance(value, str) for value in record.values.values())


def _missing_header_error(record: Record, problem: str, flags: str) -> SurestepError:
    columns = [f"{number} ({shorten(str(cell), 40)!r})" for number, cell in record.values.items()]
    return SurestepError(
        f"{record.place}: {problem}. The header is missing, so the columns are {list_names(columns, 10)}. "
        f"Give a column's number with {flags}, or add a header."
    )


# Reading a cell


class EmptyCell(SurestepError):
    """A column that is needed has no value in one record. `--predict` catches this, and skips the record."""

    def __init__(self, place: str, column: str, content: str = "empty") -> None:
        super().__init__(
            f'{place}: "{column}" is {content}. Fill it in, or remove the row. Such rows are not skipped in training '
            "or evaluation, so filter out any others too, for example with dropna() in pandas."
        )
        self.place = place
        self.column = column
        self.content = content

    def __reduce__(self) -> tuple[type["EmptyCell"], tuple[str, str, str]]:
        return EmptyCell, (self.place, self.column, self.content)


def parse_text(place: str, column: str, value: object, may_be_empty: bool = False) -> str:
    """Return a cell's value as text. `may_be_empty` allows a blank text, but not a missing value."""
    if type(value) is str and value.isascii() and 0 < len(value) <= RECORD_LIMIT and not value.isspace():
        return value  # Nearly every cell takes this quick path.
    if isinstance(value, float) and not math.isfinite(value):
        if math.isnan(value):
            raise EmptyCell(place, column, "NaN")
        raise SurestepError(
            f'{place}: "{column}" is {json.dumps(value)}, which is not a finite number. Correct it, or remove the row.'
        )
    if value is None or (not may_be_empty and isinstance(value, str) and not value.strip()):
        raise EmptyCell(place, column)
    if isinstance(value, InvalidCell):
        raise SurestepError(f'{place}: "{column}" {value}')
    if not isinstance(value, str | int | float):
        raise SurestepError(f'{place}: "{column}" is a {type(value).__name__}, but should be text: {str(value)[:60]}')
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if len(text) > RECORD_LIMIT:
        raise record_too_large(place)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:  # JSON can escape a lone surrogate, which tokenizers cannot take.
            raise SurestepError(
                f'{place}: "{column}" contains half of a Unicode character (the lone surrogate {text[error.start]!r}). '
                "Remove it."
            ) from None
    return text


# One item of a list in a cell: a quoted text, a number or a boolean, and then a comma or white space.
_LIST_ITEM = re.compile(r"""\s*+('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|-?\d[\d.e+-]*+|(?i:true|false))\s*+,?""")


def parse_list(value: object) -> list[object] | None:
    """Return the items of a list, or of a list as JSON, Python or NumPy prints it. For anything else, return None."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        return None
    text = value.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return None
    inside = text[1:-1].strip()
    items = []
    position = 0
    while match := _LIST_ITEM.match(inside, position):
        items.append(match[1])
        position = match.end()
    if position < len(inside):
        return None
    try:
        return [_unquote(item) for item in items]
    except (ValueError, SyntaxError):
        return None


def _unquote(item: str) -> str:
    if item[0] not in "'\"":
        return item
    if "\\" not in item:
        return item[1:-1]
    try:
        return json.loads(item)
    except ValueError:
        with catch_warnings(action="ignore"):  # Python warns of escapes that it does not know.
            return ast.literal_eval(item)


# Warnings


# How the message about unused fields begins. Most files have one, such as an id, so it is not shown as a warning.
UNUSED_FIELDS = "these fields are not used: "


class DataWarnings:
    """Collects the warnings about one data source, so that each is shown once, however many records cause it."""

    def __init__(self) -> None:
        self._unused: dict[str, None] = {}  # The names of the unused columns, as an ordered set.
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}
        # Set this where a record gets other tokens or labels than it did in format 1. A run of that format may then
        # resume although its data differs. See run/reader_changes.py.
        self.differs_from_format_1 = False

    def note(self, place: str, message: str) -> None:
        """Count the record at `place` as one that `message` applies to."""
        self._counts[message] += 1
        # The file's name is left out: warnings are cached by the file's content, and it may be renamed later.
        position = re.search(r"(line|record|row) \d+", place)
        self._first_places.setdefault(message, position[0] if position else "the start")

    def add_unused(self, values: Mapping[str, object], used: Collection[str], suffix: str = "") -> None:
        """Add each column of `values` that is neither empty nor in `used` to the warning about unused columns.

        If `values` is only a part of a record, `suffix` says which part, as in " of a user turn". It follows each name.
        """
        for name, value in values.items():
            if name not in used and is_nonempty(value):
                self._unused[f'"{name}"{suffix}'] = None

    def forget_unused(self) -> None:
        """Drop the warning about unused columns, and keep the others."""
        self._unused = {}

    def messages(self) -> list[str]:
        """Return the messages. Each is worded to follow the name of the source and a colon."""
        return list(self.keyed_messages().values())

    def keyed_messages(self) -> dict[str, str]:
        """Return the messages in a dict, whose keys are the same messages without their record counts.

        The counts grow as more records are read, so a caller uses the keys to tell which warnings it has already shown.
        """
        messages = {}
        if self._unused:
            message = f"{UNUSED_FIELDS}{list_names(list(self._unused), 20)}."
            messages[message] = message
        for message, place in self._first_places.items():
            messages[message] = f"{message} (Records: {self._counts[message]:,}, first at {place}.)"
        return messages
