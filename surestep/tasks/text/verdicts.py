"""Refuses records whose answer is marked as a bad one, as in KTO's data, since the model would learn to write it."""

from collections.abc import Collection

from ...errors import SurestepError
from ..readers.records import Record
from .turns import parse_boolean

VERDICT_COLUMNS = ("label", "kto_tag")  # Each of these says whether a record's answer is good.


def refuse_unwanted_answer(record: Record, used_columns: Collection[str]) -> None:
    """Refuse a record that has false or 0 in a verdict column that is not among `used_columns`."""
    place, values = record
    for name in VERDICT_COLUMNS:
        if name in values and name not in used_columns and parse_boolean(values[name]) is False:
            raise SurestepError(
                f'{place}: "{name}" is {values[name]}, which marks an unwanted answer, but the model would be trained '
                f"to write it. Keep only the good records. If the column means something else, give --allow_unused "
                f"{name}."
            )
