"""Finding the columns that a task needs, and reading their values. A doubt is an error that lists the columns."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from ...errors import SurestepError, did_you_mean
from .records import RECORD_LIMIT, NoValue, Record, column_name, too_large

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
