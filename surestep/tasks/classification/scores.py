"""Reads the scores of a regression, with a decimal point or a decimal comma, and with or without thousands separators.

Most scores can be read in only one way, such as 4.75, 2,8 and 1.250,5. A score such as 1,250 or 1.250 can be read in
two, so the other scores of its column decide. In each function, `place` and `column` say where a cell is, for messages.
"""

import re
from collections.abc import Iterable

from ...errors import SurestepError
from ..readers.records import JsonNumber
from .records import parse_label

# The values of the `decimal_mark` option.
POINT = "point"
COMMA = "comma"

_MARKS = {POINT: ".", COMMA: ","}
_SPACES = " '\u2019\u00a0\u2009\u202f"  # Spaces and apostrophes separate thousands beside either decimal mark.
_MAX_SCORE = 1e18
_PLAIN_SCORE = re.compile(r"-?\d{1,17}(?:\.\d+)?")


def _number_pattern(mark: str, separator: str) -> re.Pattern[str]:
    """Return the pattern of a number with these characters. In India, all groups but the last have two digits."""
    grouped = rf"[1-9]\d{{0,2}}([{separator}{_SPACES}])(?:(?:\d{{3}}\1)*|(?:\d\d\1)+)\d{{3}}"
    return re.compile(rf"[-+\u2212]?(?:(?:{grouped}|\d++)(?:[{mark}]\d*+)?|[{mark}]\d++)(?:[eE][-+]?\d++)?")


_PATTERNS = {POINT: _number_pattern(".", ","), COMMA: _number_pattern(",", ".")}


def read_number(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal mark with which it is a number. Other text gives an empty dict."""
    values = {}
    for mark, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(text):
            digits = text.replace(match[1], "") if match[1] else text
            values[mark] = float(digits.replace(_MARKS[mark], ".").replace("\u2212", "-"))
    return values


def infer_decimal_mark(cells: Iterable[str], default: str | None = None) -> str | None:
    """Return the decimal mark by which a column's scores such as 1,250 or 1.250 are read, or None if that is in doubt.

    `default` is the mark of the training data. It applies if the column itself shows none.
    """
    shown: set[str] = set()  # The marks of the scores that can be read in only one way.
    largest = 0.0  # The largest of those scores, and of the whole numbers.
    in_doubt: set[str] = set()  # The marks that stand in the scores that can be read in two ways.
    has_padded_fraction = False
    for cell in cells:
        values = read_number(cell)
        if len(set(values.values())) == 2:
            in_doubt.add(COMMA if "," in cell else POINT)
            has_padded_fraction |= cell.endswith("0")
        elif values:
            largest = max(largest, *map(abs, values.values()))
            if len(values) == 1:
                shown.update(values)

    if len(shown) > 1:
        return None
    if shown:
        # Among scores below ten, 1,250 is as likely to have the wrong decimal mark as to be over a thousand.
        return None if in_doubt - shown and largest < 10 else shown.pop()
    if default or COMMA in in_doubt:
        return default
    # A point is a decimal point, except in a column like 980 and 1.250: with three decimals, 980 would be 980.000.
    return None if has_padded_fraction and largest >= 100 else POINT


def parse_score(place: str, column: str, value: object, decimal_mark: str | None) -> float:
    """Return the cell as a number. `decimal_mark` decides a text that can be read in two ways."""
    text = parse_label(place, column, value)
    if decimal_mark == POINT and _PLAIN_SCORE.fullmatch(text):  # Nearly every score takes this quick path.
        return float(text)
    values = read_number(text)
    if not values or max(map(abs, values.values())) >= _MAX_SCORE:
        raise SurestepError(
            f'{place}: "{column}" is {str(value)[:60]!r}, but a regression needs a number such as 1250.5. Correct it, '
            "or set problem to single_label if these are classes."
        )
    if isinstance(value, float | JsonNumber):
        return values[POINT]
    if decimal_mark in values:
        return values[decimal_mark]
    if len(set(values.values())) == 2:
        raise SurestepError(
            f'{place}: "{column}" is {value!r}, and the other scores do not show whether that is {values[POINT]:g} or '
            f"{values[COMMA]:g}. Give --decimal_mark point for the first, or --decimal_mark comma for the second. If "
            "these are not scores, set problem to single_label or multi_label."
        )
    return next(iter(values.values()))
