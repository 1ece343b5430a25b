"""JSON Lines, read line by line, or one JSON document, read whole. The start tells which, not the name."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ...config.files import shallow_json
from ...errors import SurestepError
from .records import RECORD_LIMIT, Number, Record, as_record, bounded_lines, too_large

_BLANK = "\ufeff\x1a \t\n"
_TRIED = 1 << 20  # The characters of a document that are tried before all of it is read.


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'the key "{key[:60]}" appears twice')
    return record


_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_once
)


def _only_ends_early(error: ValueError) -> bool:
    """A cut may fall inside a text, or inside a word or an escape, of which -Infinity is the longest."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip()) - len("-Infinity")
    )


def _fault(error: ValueError, path: Path, line: int) -> SurestepError:
    if not isinstance(error, json.JSONDecodeError):
        return SurestepError(f"{path} line {line}: {error}. Correct the JSON.")
    place = f"{path} line {line + error.lineno - 1}"
    if error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip()):
        return SurestepError(f"{place}: the JSON is cut off. Complete or remove that record, or copy the file again.")
    hint = " Write one record a line, or one list of them." if error.msg == "Extra data" else ""
    near = error.doc[error.pos : error.pos + 20]
    return SurestepError(f"{place}: {error.msg.removesuffix(' at')} at {near!r}. Correct the JSON.{hint}")


def decoded(text: str, path: Path, line: int) -> Any:
    try:
        return shallow_json(text, _DECODER)
    except ValueError as error:
        raise _fault(error, path, line) from None


def _error_in(text: str) -> ValueError | None:
    try:
        shallow_json(text, _DECODER)
    except ValueError as error:
        return error
    return None


def _unpacked(value: Any, place: str) -> Iterator[Record]:
    """A record, a list of them, or an object that holds one such list, as in {"data": [...]}."""
    if isinstance(value, dict):
        others = (each for key, each in value.items() if key != "segments")  # That is a column of Axolotl's.
        lists = [each for each in others if isinstance(each, list) and each and isinstance(each[0], dict)]
        if len(lists) == 1 and not {"role", "from"} & {key.lower() for key in lists[0][0]}:
            value = lists[0]
    if isinstance(value, list):
        yield from (as_record(f"{place} record {number}", each) for number, each in enumerate(value, 1))
    else:
        yield as_record(place, value)


@dataclass(frozen=True)
class JsonStart:
    """What has been read of a file, from its first line that is not blank."""

    line: int
    text: str
    is_document: bool


def read_start(file: IO[str], path: Path) -> JsonStart:
    """A fault in it is refused here, however large the rest is."""
    lines = enumerate(iter(lambda: file.readline(RECORD_LIMIT + 2), ""), 1)
    number, text = next(((number, text) for number, text in lines if text.strip(_BLANK)), (1, "[]"))
    is_whole, text = len(text) <= RECORD_LIMIT + 1, text.lstrip("\ufeff")
    if not is_whole and ".json" not in (suffix.lower() for suffix in path.suffixes):
        raise too_large(f"{path} line {number}")
    in_line = _error_in(text.rstrip(_BLANK)) if is_whole else None
    if is_whole and not in_line:
        return JsonStart(number, text.rstrip(_BLANK), False)
    more = file.read(_TRIED)
    error = _error_in((text[:_TRIED] if len(text) > _TRIED else text + more).rstrip("\x1a"))
    if error and not _only_ends_early(error):
        # What follows a damaged first record of JSON Lines is read as a part of it, and fails a line or two later.
        at = getattr(error, "lineno", 4)
        is_of_lines = at <= 3 and text.strip() != "{" and text.startswith("{") and more.lstrip("\n").startswith('{"')
        raise _fault(in_line if in_line and (at == 1 or is_of_lines) else error, path, number)
    return JsonStart(number, text + more, True)


def json_records(file: IO[str], path: Path) -> Iterator[Record]:
    start = read_start(file, path)
    if start.is_document:
        try:
            document = decoded((start.text + file.read()).rstrip("\x1a"), path, start.line)
        except MemoryError:
            raise SurestepError(
                f"{path} is one JSON document, which is read whole and does not fit in memory. Save it as JSON Lines."
            ) from None
        yield from _unpacked(document, str(path))
        return
    lines = enumerate(bounded_lines(file, path, start.line + 1), start.line + 1)
    filled = ((number, text) for number, line in lines if (text := line.rstrip(_BLANK)))
    if (second := next(filled, None)) is None:
        yield from _unpacked(decoded(start.text, path, start.line), f"{path} line {start.line}")
        return
    for number, text in chain([(start.line, start.text), second], filled):
        yield as_record(f"{path} line {number}", decoded(text, path, number))
