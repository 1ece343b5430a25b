"""Text without records, in pieces that give the tokens of the whole.

CoNLL files: a word a line with its tags, and a blank line after each sentence.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from ...errors import SurestepError
from .records import RECORD_LIMIT, RUNNING, STARTS, Record, bounded_lines, column_name, too_large
from .tables import Say

CONLL = "CoNLL files"  # Among a task's known columns, it says that the task reads them.
WORDS, TAGS = "tokens", "tags"
_UNIVERSAL = ("id", WORDS, "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_HEADS = ("word", "words", "token", "tokens", "form")
_HEADS_OF_TAGS = ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos", "upos", "entity")
_TRIED = 1000  # The lines that decide the layout.


def _first_lines(file: IO[str], path: Path) -> list[str]:
    file.seek(0)
    lines = [line.strip(" \t\n") for line in islice(bounded_lines(file, path), _TRIED)]
    file.seek(0)
    return lines


def has_a_word_a_line(file: IO[str], path: Path) -> bool:
    """For a .tsv file, which may also have a sentence a row."""
    rows = [line.split("\t") for line in _first_lines(file, path) if line and not line.startswith("#")]
    return (
        2 * sum(any(" " in cell or cell.startswith(("['", '["', '"[')) for cell in row) for row in rows[1:])
        < len(rows) - 1
    )


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if len(cell) > 2 and cell[0] == cell[-1] == '"' else cell


def _spell_entities(rows: list[list[str]], column: int) -> bool:
    return all(re.fullmatch(r"O|[BIES]-.+", row[column]) for row in rows if len(row) > column)


class Conll:
    """Owns what has been found out about one file's layout."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.path, lines = path, _first_lines(file, path)
        tried = [line for line in lines if line and not line.startswith(("#", "-DOCSTART-"))]
        self.has_tabs = 2 * sum("\t" in line for line in tried) > len(tried)
        # A quote is nearly always a word or a part of one. But a spreadsheet writes that word as four of them.
        self.is_quoted = self.has_tabs and any(re.match(r'""""\t|".*"\t".+"$', line) for line in tried)
        rows = list(map(self._cells, tried))
        self.width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 1
        self.is_universal = self.width == len(_UNIVERSAL) and rows[0][0][:1].isdigit()
        heads = [column_name(cell[:100]) for cell in rows[0]] if rows else []
        of_tags = [at for at, name in enumerate(heads) if name in _HEADS_OF_TAGS]
        is_header = len(heads) == self.width and bool(of_tags) and not set(heads).isdisjoint(_HEADS)
        self.header = rows[0] if is_header else None

        # Columns are called by their numbers, from 1. Many files count the words of a sentence in the first.
        self.names = [str(number) for number in range(1, self.width + 1)]
        is_counted = self.width > 2 and all(row[0].isdigit() for row in rows[is_header:])
        if self.is_universal:
            self.names = list(_UNIVERSAL)
        elif is_header:
            self.names = [WORDS if name in _HEADS else name for name in heads]
            self.names[of_tags[-1]] = TAGS
        elif self.width == 2 and _spell_entities(rows, 0) and not _spell_entities(rows, 1):
            self.names = [TAGS, WORDS]
        else:
            self.names[is_counted] = WORDS
            if self.width > 1 and not (is_counted and self.width > 3):  # Those have their tags in any column.
                self.names[-1] = TAGS

    def _cells(self, line: str) -> list[str]:
        if self.has_tabs and "\t" in line:
            cells = [cell.strip(" ") for cell in re.split(r"\t+", line)]
            return list(map(_unquoted, cells)) if self.is_quoted else cells
        return re.split(r"[ \t]+", line)

    def _is_comment(self, line: str, cells: list[str]) -> bool:
        """A word may be # or a hashtag too."""
        looks_so = len(cells) != self.width or cells[0].startswith("# ") or re.match(r"# \S+ = ", line)
        return line.startswith("#") and bool(looks_so)

    def _record(self, start: int, rows: list[list[str]]) -> Record:
        return f"{self.path} line {start}", dict(zip(self.names, map(list, zip(*rows, strict=True)), strict=True))

    def records(self, file: IO[str], say: Say) -> Iterator[Record]:
        rows: list[list[str]] = []
        start = size = 0
        for number, whole in enumerate(bounded_lines(file, self.path), 1):
            line = whole.strip(" \t\n")
            cells = self._cells(line)
            if not line.strip() or cells[0] == "-DOCSTART-":
                if rows:
                    yield self._record(start, rows)
                rows, size = [], 0
            elif cells == self.header and not rows:
                say(f"{self.path} line {number} is a header, and is left out.")
            elif not rows and self._is_comment(line, cells):
                continue
            elif len(cells) != self.width:
                raise SurestepError(
                    f"{self.path} line {number}: {line[:60]!r} has {len(cells)} columns, and most lines have "
                    f"{self.width}. Give each line one word with its tags, and leave a blank line after a sentence."
                )
            elif not self.is_universal or cells[0].isdigit():  # Not 3-4 or 5.1, which are no words of the sentence.
                start = start if rows else number
                rows.append(cells)
                if (size := size + len(line)) > RECORD_LIMIT:
                    raise too_large(f"{self.path} line {start}")
        if rows:
            yield self._record(start, rows)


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
