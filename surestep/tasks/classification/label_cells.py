"""Parses the label cell of a record as a number, for a regression, or as a list of labels.

A list of labels either names them, as in ["sport", "news"] or "sport|news", or is multi-hot, as in [0, 1, 0]. In each
function, `place` and `column` say where the cell is, for error messages.
"""

import re

from ...errors import SurestepError
from ..readers.records import parse_list
from ..readers.source import DataSource
from .records import ClassificationReader, missing_label_error, parse_label

NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?")
LABEL_SEPARATOR = re.compile(r"[,;|] ?")
_AMBIGUOUS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # "1,250" may be 1250 or 1.25.
_MULTI_HOT_VALUES = {
    **dict.fromkeys(("0", "0.", "0.0", "false"), False),
    **dict.fromkeys(("1", "1.", "1.0", "true"), True),
}


def is_missing(value: object) -> bool:
    """Return whether a cell holds None or NaN."""
    return value is None or value != value  # Only NaN differs from itself.


def parse_number(place: str, column: str, value: object) -> float:
    """Return the cell as a number. A comma is read as a decimal point, unless it could also separate thousands."""
    text = parse_label(place, column, value)
    if not _AMBIGUOUS_COMMA.fullmatch(text):
        text = text.replace(",", ".", 1)
    if not NUMBER.fullmatch(text) or abs(float(text)) >= 1e18:
        raise SurestepError(
            f'{place}: "{column}" is {str(value)[:60]!r}, but a regression needs a number such as 1250.5. Correct it, '
            "or set problem to single_label if these are classes."
        )
    return float(text)


def multi_hot_width(source: DataSource, reader: ClassificationReader) -> int:
    """Return the number of labels if every record has a multi-hot list of that length, and 0 otherwise."""
    width = 0
    for record in source:
        _, _, value = reader.label_cell(record)
        items = parse_list(value) or []
        is_multi_hot = len(items) >= 2 and all(str(item).lower() in _MULTI_HOT_VALUES for item in items)
        if not is_multi_hot or width not in (0, len(items)):
            return 0
        width = len(items)
    return width


def parse_labels(place: str, column: str, value: object, is_multi_hot: bool) -> list[str]:
    """Return the names of the labels in a cell. In a multi-hot list, a label's name is its position."""
    items = parse_list(value)
    if items is None:
        items = list(_split_text(place, column, value))
    if is_multi_hot:
        return [str(position) for position, item in enumerate(items) if _MULTI_HOT_VALUES[str(item).lower()]]

    names = [parse_label(place, column, item) for item in items]
    # Numbers that repeat, or fractions, are not names. They are more likely scores, or a malformed multi-hot list.
    are_numbers = all(map(NUMBER.fullmatch, names))
    if are_numbers and (len(set(names)) < len(names) or any(name.startswith("0.") for name in names)):
        raise SurestepError(
            f'{place}: "{column}" is {str(value)[:60]}. Give each row the names of its labels, or give all rows a 0 '
            "or a 1 for every label, in brackets, as in [0, 1, 0]. Several scores for one text are not supported."
        )
    return list(dict.fromkeys(names))


def _split_text(place: str, column: str, value: object) -> list[str]:
    """Split a cell such as "a, b" or "[a|b]" into its labels. An empty text has none."""
    if is_missing(value):
        raise missing_label_error(place, f'"{column}" is empty, and not []')
    if not str(value).strip():
        return []
    text = parse_label(place, column, value)
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    return [part for part in LABEL_SEPARATOR.split(text) if part.strip()]
