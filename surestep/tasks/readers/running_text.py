"""Text without records, in pieces that give the tokens of the whole."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .records import RUNNING, STARTS, Record


@dataclass(frozen=True)
class Cutting:
    """A piece ends where the first pattern that matches does. Each is tried from the start alone, in linear time."""

    size: int
    patterns: tuple[str, ...]


# No usual tokenizer has a token that reaches from a word across the white space after it. In a script without
# spaces, none reaches from a line into the next. Small pieces keep all of the tokenizer's threads busy.
BETWEEN_WORDS = Cutting(
    1 << 14, (r"(?s).*[^\W_](?= [^\W_])", r"(?s).*[^\W_](?=\s)", r"(?s).*\n(?=\S)", r"(?s).*\S(?=\s)")
)
FIRST_RELEASES = Cutting(1 << 18, (r"(?s).*\S(?=\n)",))
_LONGEST = 1 << 18  # A piece that has no such place is cut anywhere.


def running_text(file: IO[str], path: Path, cutting: Cutting) -> Iterator[Record]:
    rest, starts, line = "", True, 1
    while True:
        read = file.read(cutting.size)
        text, end = rest + read, None
        if len(read) == cutting.size:
            found = next(filter(None, (re.match(pattern, text) for pattern in cutting.patterns)), None)
            end = found.end() if found else 0 if len(text) < _LONGEST else None
        text, rest = (text, "") if end is None else (text[:end], text[end:])
        if text:
            yield f"{path} line {line}", {RUNNING: text, STARTS: starts}
            starts, line = False, line + text.count("\n")
        if not read:
            return
