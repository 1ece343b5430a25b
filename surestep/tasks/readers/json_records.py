"""Reads a JSON file as records. Each `Record` is one JSON object, with its location for error messages.

JSON Lines is read line by line, and a single JSON document is read all at once. The content decides between these two
forms, and not the file's name: a file whose first line is complete JSON is read as JSON Lines.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ...config import files as config_files
from ...errors import SurestepError
from .records import (
    RECORD_LIMIT,
    JsonNaN,
    JsonNumber,
    Record,
    make_record,
    normalize_column,
    read_lines,
    record_too_large,
)

# White space, the byte-order mark, and the Ctrl+Z that old Windows programs write at the end of a file.
_BLANK = "\ufeff\x1a \t\n"
_CHECKED_CHARACTERS = 1 << 20  # This much of a document is checked for syntax errors before the rest is read.


@dataclass(frozen=True)
class JsonStart:
    """The start of a file, which has been read to find out whether the file is JSON Lines or a single document."""

    line: int  # The number of the first line that is not blank.
    text: str  # What has been read, from that line on.
    is_document: bool  # False for JSON Lines.


def read_json_records(file: IO[str], path: Path) -> Iterator[Record]:
    """Yield the records of a file in either form."""
    start = read_json_start(file, path)
    if start.is_document:
        try:
            document = decode_json((start.text + file.read()).rstrip("\x1a"), path, start.line)
        except MemoryError:
            raise SurestepError(
                f"{path} is one JSON document, which has to be read all at once and does not fit in memory. Save it as "
                "JSON Lines."
            ) from None
        yield from _unpack_document(document, str(path))
        return

    first_place = f"{path} line {start.line}"
    first_value = decode_json(start.text, path, start.line)
    has_more_lines = False
    for number, line in enumerate(read_lines(file, path, start.line + 1), start.line + 1):
        text = line.rstrip(_BLANK)
        if not text:
            continue
        if not has_more_lines:
            has_more_lines = True
            yield make_record(first_place, first_value)
        yield make_record(f"{path} line {number}", decode_json(text, path, number))
    if not has_more_lines:  # The only line may be a whole document.
        yield from _unpack_document(first_value, first_place)


def read_json_start(file: IO[str], path: Path) -> JsonStart:
    """Read enough of the file to detect its form. A syntax error in that part is raised without reading the rest."""
    number, text = _read_first_nonblank_line(file)
    is_whole_line = len(text) <= RECORD_LIMIT + 1  # The 1 is the line break. A longer line was only read in part.
    text = text.lstrip("\ufeff")
    line_error = None
    if is_whole_line:
        line_error = _find_error(text.rstrip(_BLANK))
        if line_error is None:
            return JsonStart(number, text.rstrip(_BLANK), is_document=False)
    elif ".json" not in [suffix.lower() for suffix in path.suffixes]:
        raise record_too_large(f"{path} line {number}")

    following = file.read(_CHECKED_CHARACTERS)
    checked = text[:_CHECKED_CHARACTERS] if len(text) > _CHECKED_CHARACTERS else text + following
    error = _find_error(checked.rstrip("\x1a"))
    if error is None or _may_be_cut_off(error):
        return JsonStart(number, text + following, is_document=True)

    # If the first line of a JSON Lines file is malformed, the parser may continue into the next lines and only fail
    # there. The error from parsing the first line alone then has the right position, so that one is reported.
    if line_error and isinstance(error, json.JSONDecodeError):
        looks_like_lines = text.startswith("{") and text.strip() != "{" and following.lstrip("\n").startswith('{"')
        if error.lineno == 1 or (error.lineno <= 3 and looks_like_lines):
            error = line_error
    raise _explain_error(error, path, number)


def read_first_keys(file: IO[str]) -> set[str]:
    """Return the normalized keys of the first record, if `file` is JSON Lines, and rewind it."""
    _, text = _read_first_nonblank_line(file)
    file.seek(0)
    try:
        values = config_files.decode_json(text.strip(_BLANK), _DECODER)
    except ValueError:
        return set()
    return set(map(normalize_column, values)) if isinstance(values, dict) else set()


def _read_first_nonblank_line(file: IO[str]) -> tuple[int, str]:
    """Return the number and the text of the first line that is not blank. A blank file reads as an empty list."""
    for number, line in enumerate(iter(lambda: file.readline(RECORD_LIMIT + 2), ""), 1):
        if line.strip(_BLANK):
            return number, line
    return 1, "[]"


def _unpack_document(document: object, place: str) -> Iterator[Record]:
    """Yield the records of a document. `place` is the document's location, for error messages.

    The document may be one record, a list of records, or an object that wraps one such list, like {"data": [...]}.
    """
    if isinstance(document, dict):
        lists = [value for key, value in document.items() if _is_list_of_objects(value) and key != "segments"]
        # Two kinds of list are a field of a single record, and are not unwrapped: "segments" in Axolotl's format, and
        # the turns of a chat, which have the key "role" or "from".
        if len(lists) == 1 and {"role", "from"}.isdisjoint(key.lower() for key in lists[0][0]):
            document = lists[0]
    if isinstance(document, list):
        for number, values in enumerate(document, 1):
            yield make_record(f"{place} record {number}", values)
    else:
        yield make_record(place, document)


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _refuse_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f'the key "{repeated[:60]}" appears twice')
    return values


# Numbers are kept as strings (`JsonNumber`), so that the labels 1.10 and 1.1 differ.
_DECODER = json.JSONDecoder(
    parse_int=JsonNumber,
    parse_float=JsonNumber,
    parse_constant=lambda name: JsonNaN(name) if name == "NaN" else float(name),
    object_pairs_hook=_refuse_duplicate_keys,
)


def decode_json(text: str, path: Path, line: int) -> object:
    """Decode `text`, which starts at `line` of the file `path`. Numbers become `JsonNumber`s."""
    try:
        return config_files.decode_json(text, _DECODER)
    except ValueError as error:
        raise _explain_error(error, path, line) from None


def _find_error(text: str) -> ValueError | None:
    try:
        config_files.decode_json(text, _DECODER)
    except ValueError as error:
        return error
    return None


def _may_be_cut_off(error: ValueError) -> bool:
    """Return whether `error` may be due only to the fact that just the start of the document was parsed.

    The parsed part may end inside a string, an escape or a keyword. So an error counts if it is an unterminated string,
    or if it is no further from the end than the length of the longest keyword, -Infinity.
    """
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip()) - len("-Infinity")


def _explain_error(error: ValueError, path: Path, first_line: int) -> SurestepError:
    if not isinstance(error, json.JSONDecodeError):
        return SurestepError(f"{path} line {first_line}: {error}. Correct the JSON.")
    place = f"{path} line {first_line + error.lineno - 1}"
    if error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip()):
        return SurestepError(f"{place}: the JSON is cut off. Complete or remove that record, or copy the file again.")
    hint = " Write one record per line, or a single list of records." if error.msg == "Extra data" else ""
    excerpt = error.doc[error.pos : error.pos + 20]
    return SurestepError(f"{place}: {error.msg.removesuffix(' at')} at {excerpt!r}. Correct the JSON.{hint}")
