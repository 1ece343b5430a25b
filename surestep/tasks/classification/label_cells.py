"""Parses the label cell of a record as one class, or as a list of labels. scores.py parses it as a number.

A list of labels either names them, as in ["sport", "news"] or "sport|news", or is multi-hot, as in [0, 1, 0]. In each
function, `place` and `column` say where the cell is, for error messages.
"""

import re

from ...errors import SurestepError
from ..readers.records import parse_list
from ..readers.source import DataSource
from .records import INDICATOR_VALUES, ClassificationReader, NamedLabels, missing_label_error, parse_label

NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?")
LABEL_SEPARATOR = re.compile(r"[,;|] ?")


def is_missing(value: object) -> bool:
    """Return whether a cell holds None or NaN."""
    return value is None or value != value  # Only NaN differs from itself.


def parse_class(place: str, column: str, value: object) -> str:
    """Return the one label of a record. With a 0/1 column for each class, that is the column which has the 1."""
    if not isinstance(value, NamedLabels):
        return parse_label(place, column, value)
    if len(value) != 1:
        raise SurestepError(
            f"{place}: this row has {len(value)} labels, but single_label needs one. Correct it, or set problem to "
            "multi_label."
        )
    return value[0]


def multi_hot_width(source: DataSource, reader: ClassificationReader) -> int:
    """Return the number of labels if every record has a multi-hot list of that length, and 0 otherwise."""
    if reader.indicator_columns:
        return 0
    width = 0
    for record in source:
        _, _, value = reader.label_cell(record)
        if isinstance(value, NamedLabels):
            continue  # The record has left out its list.
        items = parse_list(value) or []
        is_multi_hot = len(items) >= 2 and all(str(item).lower() in INDICATOR_VALUES for item in items)
        if not is_multi_hot or width not in (0, len(items)):
            return 0
        width = len(items)
    return width


def parse_labels(place: str, column: str, value: object, is_multi_hot: bool) -> list[str]:
    """Return the names of the labels in a cell. In a multi-hot list, a label's name is its position."""
    if isinstance(value, NamedLabels):
        if is_multi_hot:
            raise missing_label_error(place, f'"{column}" is missing')
        return value
    items = parse_list(value)
    if items is None:
        items = list(_split_text(place, column, value))
    if is_multi_hot:
        return [str(position) for position, item in enumerate(items) if INDICATOR_VALUES[str(item).lower()]]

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
        raise missing_label_error(place, f'"{column}" is empty (write [] for a row to which no label applies)')
    if not str(value).strip():
        return []
    text = parse_label(place, column, value)
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    return [part for part in LABEL_SEPARATOR.split(text) if part.strip()]
