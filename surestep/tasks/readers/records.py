"""What every reader gives: records, each a place and {column: value}. No row is dropped or retyped."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from ...errors import SurestepError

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
