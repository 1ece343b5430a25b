"""Reads CoNLL files, which have one word with its tags on each line, and a blank line after each sentence.

Each sentence becomes a `Record`: its file and line, and a dict that maps each column's name to a list with one item for
each word.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from ...errors import SurestepError
from .headers import Row, WantedColumns
from .records import RECORD_LIMIT, DataWarnings, Record, normalize_column, read_lines, record_too_large
from .tables import Notify

# A marker, and not a real column name. A task that accepts CoNLL files adds it to the `known_columns` that it passes to
# `DataSource`.
CONLL = "CoNLL files"

# The names that a record gives to its two main columns.
_WORDS = "tokens"
_TAGS = "tags"
_CONLLU_COLUMNS = ("id", _WORDS, "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_HEADERS = ("word", "words", "token", "tokens", "form")
_TAG_HEADERS = ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos", "upos", "entity")
_ENTITY_TAG = re.compile(r"O|[BIES]-.+")
_METADATA_COMMENT = re.compile(r"# ?\w[\w.-]*+( \w++)? = ")  # As in "# sent_id = 1" and "# newdoc id = d1".
_SAMPLE_LINES = 1000  # This many lines at the start of a file are used to detect its delimiter and its columns.


def has_one_word_per_line(file: IO[str], path: Path) -> bool:
    """Return whether a file is in the CoNLL format, and not a table with a sentence in each row."""
    lines = [line for line in _read_sample(file, path) if line and not line.startswith("#")]
    below_header = lines[1:]
    sentence_rows = 0  # Counts the rows in which a cell holds several words, or a list such as ['a', 'b'].
    for line in below_header:
        if any(" " in cell or cell.startswith(("['", '["', '"[')) for cell in line.split("\t")):
            sentence_rows += 1
    return 2 * sentence_rows < len(below_header)


class NumberedColumns(dict[str, object]):
    """The columns of a sentence in a file without a header. Each can be looked up by its name or by its number.

    Iterating gives each column once, under its name.
    """

    def resolve(self, column: str) -> str:
        """Return the name of the column whose number is `column`, counting from 1. Any other text is left as it is."""
        return next((name for number, name in enumerate(self, 1) if str(number) == column), column)

    def __contains__(self, column: object) -> bool:
        if isinstance(column, str) and column.isdigit():
            column = self.resolve(column)
        return super().__contains__(column)

    def __missing__(self, column: str) -> object:
        if column not in self:
            raise KeyError(column)
        return self[self.resolve(column)]


class ConllFile:
    """A CoNLL file. The constructor detects its delimiter, its header, and which columns hold the words and tags."""

    def __init__(self, file: IO[str], path: Path, wanted: WantedColumns) -> None:
        self._path = path
        self._wanted = wanted
        lines = [line for line in _read_sample(file, path) if line and not line.startswith(("#", "-DOCSTART-"))]
        self.has_tabs = 2 * sum("\t" in line for line in lines) > len(lines)
        # A quotation mark is nearly always a word or a part of one, and is kept. Only a file that a spreadsheet program
        # saved uses CSV quoting. Such a file either writes a lone quotation mark as """", or quotes every cell.
        self._is_quoted = self.has_tabs and any(re.match(r'""""\t|".*"\t".+"$', line) for line in lines)
        rows = [self._split_line(line) for line in lines]
        self.width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 1  # The number of columns.
        self._is_conllu = self.width == len(_CONLLU_COLUMNS) and rows[0][0][:1].isdigit()
        self._header = rows[0] if rows and self._is_header(rows[0]) else None
        self._columns = self._name_columns(rows)
        self._last_cells = {row[-1] for row in rows}

    def _is_header(self, row: Row) -> bool:
        names = {normalize_column(cell[:100]) for cell in row}
        has_usual_names = not names.isdisjoint(_WORD_HEADERS) and not names.isdisjoint(_TAG_HEADERS)
        # A single name of the user's could also be the first word, if it is meant for another file.
        has_named_columns = bool(self._wanted.named_in(row)) and len(self._wanted.known_in(row)) > 1
        return len(row) == self.width and (has_usual_names or has_named_columns)

    def _name_columns(self, rows: list[Row]) -> list[str]:
        """Return a name for each column. Without a header, a column of unknown purpose is named by its number."""
        if self._is_conllu:
            return list(_CONLLU_COLUMNS)
        if self._header:
            names = [normalize_column(cell[:100]) for cell in self._header]
            tag_columns = [index for index, name in enumerate(names) if name in _TAG_HEADERS]
            usual_names = [_WORDS if name in _WORD_HEADERS else name for name in names]
            if tag_columns:
                usual_names[tag_columns[-1]] = _TAGS
            return [
                name if name in self._wanted.named else usual for name, usual in zip(names, usual_names, strict=True)
            ]
        if self.width == 2 and _holds_entity_tags(rows, 0) and not _holds_entity_tags(rows, 1):
            return [_TAGS, _WORDS]

        names = [str(number) for number in range(1, self.width + 1)]
        has_index_column = self.width > 2 and all(row[0].isdigit() for row in rows)
        names[1 if has_index_column else 0] = _WORDS
        # The tags are normally in the last column. In a file with a word index and more than three columns, they may be
        # in any column, so the user has to choose one.
        if self.width > 1 and not (has_index_column and self.width > 3):
            names[-1] = _TAGS
        return names

    def records(self, file: IO[str], warnings: DataWarnings, notify: Notify) -> Iterator[Record]:
        """Yield the sentences of `file`, which must be at its start. `notify` logs that a header was skipped."""
        sentence: list[Row] = []
        first_line = 0
        size = 0
        for number, raw_line in enumerate(read_lines(file, self._path), 1):
            line = raw_line.strip(" \t\n")
            cells = self._split_line(line)
            if not line.strip() or cells[0] == "-DOCSTART-":
                if sentence:
                    yield self._make_record(first_line, sentence)
                sentence = []
                size = 0
            elif not sentence and cells == self._header:
                notify(f"{self._path} line {number} is a header, and is left out.")
            elif line[0] == "#" and self._is_comment(line, cells, starts_sentence=not sentence):
                if len(cells) == self.width and not re.match(r"# \S+ = ", line):
                    warnings.differs_from_format_1 = True  # It was read as a word.
            elif len(cells) != self.width:
                raise SurestepError(
                    f"{self._path} line {number}: {line[:60]!r} has {len(cells)} columns, but most lines have "
                    f"{self.width}. Give each line one word with its tags, and leave a blank line after a sentence."
                )
            elif not self._is_conllu or cells[0].isdigit():  # In CoNLL-U, ids such as 3-4 and 5.1 are not words.
                if not sentence:
                    first_line = number
                sentence.append(cells)
                size += len(line)
                if size > RECORD_LIMIT:
                    raise record_too_large(f"{self._path} line {first_line}")
        if sentence:
            yield self._make_record(first_line, sentence)

    def _split_line(self, line: str) -> Row:
        if not (self.has_tabs and "\t" in line):
            return re.split(r"[ \t]+", line)
        cells = [cell.strip(" ") for cell in re.split(r"\t+", line)]
        return [_unquote(cell) for cell in cells] if self._is_quoted else cells

    def _is_comment(self, line: str, cells: Row, starts_sentence: bool) -> bool:
        """Return whether a `line` that starts with # is a comment, and not a data line whose word is # or a hashtag."""
        if _METADATA_COMMENT.match(line):
            return True
        if not starts_sentence:
            return False
        if self.has_tabs and "\t" in line:
            return " " in cells[0] or (len(cells) != self.width and cells[-1] not in self._last_cells)
        if len(cells) != self.width:
            return not re.fullmatch(r"#[^\W\d]\w*", line)  # A hashtag that lacks its tag is an error.
        # The words of a comment can be as many as the columns. Only its last one then shows that it is no data line.
        last = cells[-1]
        is_tag = last in self._last_cells or last == "#" or last.isupper() or _ENTITY_TAG.fullmatch(last)
        return cells[0] == "#" and self.width > 1 and not is_tag

    def _make_record(self, first_line: int, sentence: list[Row]) -> Record:
        columns = map(list, zip(*sentence, strict=True))
        values: dict[str, object] = dict(zip(self._columns, columns, strict=True))
        return Record(f"{self._path} line {first_line}", values if self._header else NumberedColumns(values))


def _read_sample(file: IO[str], path: Path) -> list[str]:
    """Return the first lines of `file`, stripped, and rewind it."""
    file.seek(0)
    lines = [line.strip(" \t\n") for line in islice(read_lines(file, path), _SAMPLE_LINES)]
    file.seek(0)
    return lines


def _unquote(cell: str) -> str:
    if len(cell) > 2 and cell[0] == cell[-1] == '"':
        return cell[1:-1].replace('""', '"')
    return cell


def _holds_entity_tags(rows: list[Row], column: int) -> bool:
    return all(_ENTITY_TAG.fullmatch(row[column]) for row in rows if len(row) > column)
