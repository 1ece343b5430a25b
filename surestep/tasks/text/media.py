"""Refuses records that are about an image, a sound or a video, since only their text would be trained on.

A column such as "image_url" may be incidental, as a thumbnail is. So it only counts if the text refers to it: with a
placeholder such as <image>, or in a prompt with words such as "this picture". What is attached to a turn always counts.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from ...errors import SurestepError
from ..readers.records import Record

# For each kind of media, the words that name it in a column or a placeholder, and further words for it in a prompt.
_NAMES = {"image": "image|img|picture|photo", "audio": "audio|sound|speech|wav", "video": "video"}
_OTHER_WORDS = {"image": "photograph|screenshot|figure|diagram|chart", "audio": "recording|clip", "video": "clip"}
# These match "images" and "image_url", but not "image_count".
_COLUMN = {
    kind: re.compile(
        rf"(?:(?!has_|num_|n_)\w+_)?(?:{names})s?(?:_?\d+|_(?:url|path|file|name|id|bytes|base64|data)s?)?"
    )
    for kind, names in _NAMES.items()
}
# These match <image>, <image 1>, <|image_pad|>, <start_of_image> and [IMG].
_PLACEHOLDER = {
    kind: re.compile(
        rf"<\|?(?:[a-z]{{1,9}}_){{0,2}}(?:{names})(?:[ _-]?\w{{1,12}})?\|?>|\[(?:{names})\]", re.IGNORECASE
    )
    for kind, names in _NAMES.items()
}
_MENTION = {
    kind: re.compile(
        rf"\b(?:the|this|these|attached|given|provided|following) (?:{names}|{_OTHER_WORDS[kind]})s?\b", re.IGNORECASE
    )
    for kind, names in _NAMES.items()
}


@lru_cache(64)
def find_media_columns(columns: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return each of `columns` whose name says that it holds media, with its kind: image, audio or video."""
    return [(column, kind) for column in columns for kind, pattern in _COLUMN.items() if pattern.fullmatch(column)]


def refuse_mentioned_media(
    record: Record, used_columns: Collection[str], prompts: Sequence[str], texts: Sequence[str]
) -> None:
    """Refuse a record whose text refers to media in a column that is not among `used_columns`.

    `texts` are all the texts that were read from the record, and `prompts` are those of them that ask for an answer.
    """
    place, values = record
    for column, kind in find_media_columns(tuple(values)):
        if column in used_columns or not _has_content(values[column]):
            continue
        match = _PLACEHOLDER[kind].search("\n".join(texts)) or _MENTION[kind].search("\n".join(prompts))
        if match:
            raise SurestepError(
                f'{place}: "{match[0]}" refers to the {kind} in "{column}", but only text is read, so the model would '
                f"learn to answer without it. Keep only the records that have no {kind}. If the text does not need "
                f"that column, give --allow_unused {column}."
            )


def refuse_attached_media(place: str, fields: Mapping[str, object]) -> None:
    """Refuse a turn, or a part of one, that has media among its `fields`."""
    for name, kind in find_media_columns(tuple(fields)):
        if _has_content(fields[name]):
            raise SurestepError(
                f'{place}: "{name}" holds the {kind} of this turn, but only text is read. Remove the record, or that '
                "field if the text does not need it."
            )


def _has_content(value: object) -> bool:
    """Return whether a cell is filled. Tables write a missing image in many ways, such as "[]" or [null]."""
    if isinstance(value, dict):
        return any(map(_has_content, value.values()))
    if isinstance(value, list):
        return any(map(_has_content, value))
    if isinstance(value, str):
        return value.strip().lower() not in ("", "[]", "{}", "null", "none", "nan")
    return value is not None and value is not False and value == value  # Only NaN differs from itself.
