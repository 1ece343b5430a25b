"""Finding the columns that a task needs, and reading their values. A doubt is an error that lists the columns.

What was noticed while one source was read. Each kind of thing is said once, however many records have it.

What every reader gives: records, each a place and {column: value}. No row is dropped or retyped.
"""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from ...errors import SurestepError, did_you_mean
from ...messages import some

Record = tuple[str, Mapping[str, Any]]
# The one column of a piece of running text. Two more mark a piece that starts a file, and every piece but the first.
RUNNING, STARTS, FOLLOWS = "running text", "starts a file", "follows other text"
# In characters. A longer record is nearly always a quote that was never closed, or a file of another kind.
RECORD_LIMIT = 16 << 20


class Number(str):
    """A JSON number as it was written. As a text or a label, 1.10 is not 1.1."""

    __slots__ = ()


class NoValue(str):
    """Stands in a cell that has none, and says why. It is an error only in a column that is used."""

    __slots__ = ()


def with_numbers(value: Any) -> Any:
    """For data that is handed on as JSON, such as a tool's arguments. Python reads no number of 5,000 digits."""
    if isinstance(value, dict):
        return {key: with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_numbers(each) for each in value]
    return json.loads(value) if isinstance(value, Number) and len(value) < 4000 else value


class Column(str):
    """A column's name as tasks know it."""

    written: str  # As the file has it.


class WithUnnamed(dict[str, Any]):
    """A row of a table that has columns without a name. Tasks do not see those."""

    written: dict[str, Any]


@lru_cache(256)
def column_name(name: str) -> str:
    column = Column(re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower()))
    column.written = name
    return column


def as_written(values: Mapping[str, Any]) -> dict[str, Any]:
    """A record with all its columns, under the file's own names."""
    if isinstance(values, WithUnnamed):
        return values.written
    return {getattr(name, "written", name): value for name, value in values.items()}


def as_record(place: str, values: Any) -> Record:
    if not isinstance(values, dict):
        raise SurestepError(f'{place}: {str(values)[:40]!r} is not a record. Write each as {{"text": ...}}.')
    named = {column_name(key): value for key, value in values.items()}
    if len(named) < len(values):
        raise SurestepError(f"{place}: two of the keys {list(values)} differ only in case or spaces. Rename one.")
    return place, named


def too_large(place: str) -> SurestepError:
    return SurestepError(
        f"{place}: this record is longer than the limit of {RECORD_LIMIT:,} characters. "
        "Look for a quote that is never closed, or split the record."
    )


def bounded_lines(file: IO[str], path: Path, first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(RECORD_LIMIT + 2), ""), first):
        if len(line) > RECORD_LIMIT + 1:
            raise too_large(f"{path} line {number}")
        # Joined files have byte-order marks inside, and old Windows programs end a file with Ctrl+Z.
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | list | dict) and not value)


class DataWarnings:
    def __init__(self) -> None:
        self._unused: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def unused(self, values: Mapping[str, Any], used: Collection[str], where: str = "") -> None:
        """Whatever else `values` holds. `where` words a part of a record, as in " of a turn"."""
        for name, value in values.items():
            if name not in used and is_filled(value):
                self._unused[f'"{name}"{where}'] = None

    def forget_unused(self) -> None:
        self._unused = {}

    def note(self, place: str, text: str) -> None:
        self._counts[text] += 1
        # Findings are cached by the file's content, so its name may be another one by the time they are shown.
        found = re.search(r"(line|record|row) \d+", place)
        self._first.setdefault(text, found[0] if found else "the start")

    def warnings(self) -> list[str]:
        """Each follows the source's name."""
        return list(self.by_kind().values())

    def by_kind(self) -> dict[str, str]:
        """The warnings, by their words without a count."""
        unused = [f"these are not used: {some(list(self._unused), 20)}."] if self._unused else []
        return {text: text for text in unused} | {
            text: f"{text} (Records: {self._counts[text]:,}, first at {place}.)" for text, place in self._first.items()
        }


# Of a list in a cell: a text in quotes, or a number or a switch, and then a comma or white space.
_ITEM = re.compile(r"""\s*+('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|-?\d[\d.e+-]*+|(?i:true|false))\s*+,?""")


class EmptyCell(SurestepError):
    def __init__(self, place: str, column: str) -> None:
        super().__init__(f'{place}: "{column}" is empty. Fill it in, or remove the row.')
        self.place, self.column = place, column

    def __reduce__(self) -> tuple[Any, ...]:
        return EmptyCell, (self.place, self.column)


def named(record: Record, option: str, name: str) -> str:
    """The column that the user named."""
    place, values = record
    if column_name(name) not in values:
        raise SurestepError(
            f'{place}: {option} is "{name}", but the columns are {", ".join(values)}.{did_you_mean(name, values)}'
        )
    return column_name(name)


def only(record: Record, found: Sequence[Any], what: str, flags: str) -> Any:
    """The one candidate that the record has."""
    if len(found) != 1:
        doubt = f"several could be {what}" if found else f"none is clearly {what}"
        raise SurestepError(
            f"{record[0]}: the columns are {', '.join(record[1])}, and {doubt}. Say which with {flags}."
        )
    return found[0]


def as_text(place: str, column: str, value: Any, may_be_empty: bool = False) -> str:
    if type(value) is str and value.isascii() and 0 < len(value) <= RECORD_LIMIT and not value.isspace():
        return value  # Nearly always.
    if value is None or value != value or (not may_be_empty and isinstance(value, str) and not value.strip()):
        raise EmptyCell(place, column)
    if isinstance(value, NoValue):
        raise SurestepError(f'{place}: "{column}" {value}')
    if not isinstance(value, str | int | float):
        raise SurestepError(f'{place}: "{column}" is a {type(value).__name__}, but should be text: {str(value)[:60]}')
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if len(text) > RECORD_LIMIT:
        raise too_large(place)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SurestepError(
                f'{place}: "{column}" holds half a character, {text[error.start]!r}. Remove it.'
            ) from None
    return text


def _unquoted(item: str) -> str:
    if item[0] not in "'\"":
        return item
    if "\\" not in item:
        return item[1:-1]
    try:
        return json.loads(item)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(item)


def as_list(value: Any) -> list[Any] | None:
    """A table's cell holds a list as JSON, Python or NumPy writes it. None if this is no list."""
    if isinstance(value, list):
        return value
    if not (isinstance(value, str) and (text := value.strip()).startswith("[") and text.endswith("]")):
        return None
    inside, items, at = text[1:-1].strip(), [], 0
    while found := _ITEM.match(inside, at):
        items.append(found[1])
        at = found.end()
    try:
        return list(map(_unquoted, items)) if at == len(inside) else None
    except (ValueError, SyntaxError):
        return None
