"""Reads a plain text file ("running text") in pieces.

The pieces are cut at token boundaries, so that tokenizing them one by one gives the same tokens as the whole text.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .records import RUNNING_TEXT, STARTS_FILE, Record

_PIECE_SIZE = 1 << 14  # In characters. Small pieces keep all of the tokenizer's threads busy.
_MAX_PIECE_SIZE = 1 << 18  # A text that gets this long without a safe place to cut is cut anyway.

# The safe places to cut, in order of preference. In common tokenizers, no token spans both the end of a word and the
# white space after it. In a language without spaces, such as Chinese, no token continues into the next line. Each
# pattern is anchored at the start of the text and begins with a greedy `.*`, so it finds the last place in linear time.
_CUT_PATTERNS = (
    re.compile(r"(?s).*[^\W_](?= [^\W_])"),  # After a word that one space separates from the next word.
    re.compile(r"(?s).*[^\W_](?=\s)"),  # After a word.
    re.compile(r"(?s).*\n(?=\S)"),  # At the start of a line.
    re.compile(r"(?s).*\S(?=\s)"),  # Before white space.
)


def read_running_text(file: IO[str], path: Path) -> Iterator[Record]:
    """Yield a `Record` for each piece of `file`, with its text and whether it is the first piece of the file.

    The caller, `DataSource`, adds the field `FOLLOWS_TEXT`, which says whether any piece of any file came before it.
    """
    pending = ""
    starts_file = True
    line = 1
    while True:
        block = file.read(_PIECE_SIZE)
        pending += block
        cut = _find_cut(pending) if len(block) == _PIECE_SIZE else len(pending)
        piece, pending = pending[:cut], pending[cut:]
        if piece:
            yield Record(f"{path} line {line}", {RUNNING_TEXT: piece, STARTS_FILE: starts_file})
            starts_file = False
            line += piece.count("\n")
        if not block:
            return


def _find_cut(text: str) -> int:
    """Return the length of the piece to cut from `text`, or 0 if more should be read first."""
    for pattern in _CUT_PATTERNS:
        if match := pattern.match(text):
            return match.end()
    return 0 if len(text) < _MAX_PIECE_SIZE else len(text)
