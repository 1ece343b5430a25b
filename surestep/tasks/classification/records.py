"""Reads the records of a classification task, and finds the columns of their label and their text or pair of texts.

A `place` is the file and line of a record, for messages.
"""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from ...errors import SurestepError
from ..readers.records import (
    DataWarnings,
    Record,
    normalize_column,
    parse_list,
    parse_text,
    pick_only_candidate,
    require_column,
)
from ..readers.source import DataSource
from ..text.sources import DataSources

# The column names that are recognized if the user names none.
_TEXT_COLUMNS = (
    "text", "sentence", "review", "content", "document", "question", "query", "utterance", "comment", "tweet",
    "message", "input",
)  # fmt: skip
_PAIR_COLUMNS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question", "sentence"),
    ("sentence_1", "sentence_2"),
)
_LABEL_COLUMNS = ("label", "labels", "category", "class", "intent", "target", "sentiment", "topic")
# These names are only taken as the label column if a record has none of `_LABEL_COLUMNS`.
_FALLBACK_LABEL_COLUMNS = ("score", "rating", "similarity", "similarity_score", "tags", "categories", "topics")
CLASSIFICATION_COLUMNS = {*_TEXT_COLUMNS, *_LABEL_COLUMNS, *_FALLBACK_LABEL_COLUMNS}.union(*_PAIR_COLUMNS)

# The names of the columns that only identify a row, such as "id" and "review_id". pandas calls its index "Unnamed: 0".
_ID_COLUMN = re.compile(r"(.*_)?(id|idx|index)|unnamed:.*")
# A column with one of the fallback names is the label if this many records have no better one.
_SEARCHED_RECORDS = 1000

NO_LABEL = re.compile(r"-1(00)?(\.0+)?")  # GLUE, SNLI and others write -1 or -100 for a hidden or unknown label.
# The ways to write whether a label applies, in a column of its own or in a list such as [0, 1, 0].
INDICATOR_VALUES = {
    **dict.fromkeys(("0", "0.", "0.0", "false"), False),
    **dict.fromkeys(("1", "1.", "1.0", "true"), True),
}


class NamedLabels(list[str]):
    """The labels of a record that has no cell which lists them.

    Either the record has a 0/1 column for each label, or it leaves out its list because that is empty.
    """


class Columns(NamedTuple):
    """The columns of a record that are read."""

    labels: Sequence[str]  # One, or a 0/1 column for each label.
    texts: Sequence[str]  # One, or two for a pair.


class ClassificationReader:
    """Finds a record's texts and label, in the columns that the user has named or else in the usual ones.

    `label_column` is the name of one column, or a list with the name of a 0/1 column for each label.
    """

    def __init__(self, text_columns: Sequence[str] | None, label_column: str | list[str] | None) -> None:
        if text_columns and len(text_columns) > 2:
            raise SurestepError(f"text_column is {text_columns}, but should name one column, or two for a pair.")
        self.text_columns = text_columns
        self.label_column = label_column
        self.label_columns = [label_column] if isinstance(label_column, str) else label_column or []
        # What `for_source` finds: the 0/1 columns with the label that each stands for, or else a column of lists.
        self.indicator_columns: dict[str, str] = {}
        self._list_column: str | None = None
        # The next record nearly always has the same columns, so this caches the latest column names and result.
        self._latest_choice: tuple[tuple[str, ...], Columns] | None = None

    def for_source(self, source: DataSource, sources: DataSources) -> "ClassificationReader":
        """Return the reader for one source. With mixed training sets, named columns only apply where they exist."""
        reader = ClassificationReader(
            self.text_columns if sources.columns_apply_to(source, self.text_columns or ()) else None,
            self.label_column if sources.columns_apply_to(source, self.label_columns) else None,
        )
        if source.first_record:
            reader.indicator_columns = reader._find_indicator_columns(source.first_record)
            if not reader.indicator_columns:
                reader._list_column = reader._find_list_column(source)
        return reader

    def _find_indicator_columns(self, record: Record) -> dict[str, str]:
        """Return each 0/1 column with the label that it stands for, which is its name as the file spells it.

        Unless the user has named them, they are taken only if the record has nothing else but a text and ids.
        """
        values = record.values
        if len(self.label_columns) > 1:
            named = {require_column(record, "label_column", name) for name in self.label_columns}
            columns = [column for column in values if column in named]
        elif self.label_columns or _usual_label_columns(record):
            return {}
        else:
            candidates = [column for column in values if not _ID_COLUMN.fullmatch(column)]
            columns = [column for column in candidates if str(values[column]).strip().lower() in INDICATOR_VALUES]
            if len(columns) < 2 or set(candidates) - {*columns, *self.find_text_columns(record, columns)}:
                return {}
        return {column: parse_label(record.place, column, getattr(column, "original", column)) for column in columns}

    def _find_list_column(self, source: DataSource) -> str | None:
        """Return the label column if it holds lists. A record may then leave it out, even the first one."""
        preferred = [normalize_column(name) for name in self.label_columns] or _LABEL_COLUMNS
        fallbacks = () if self.label_columns else _FALLBACK_LABEL_COLUMNS
        first_cells: dict[str, object] = {}
        for number, (_, values) in enumerate(source):
            for column in values.keys() & {*preferred, *fallbacks}:
                first_cells.setdefault(column, values[column])
            if first_cells and (number >= _SEARCHED_RECORDS or not first_cells.keys().isdisjoint(preferred)):
                break
        found = first_cells.keys() & preferred or first_cells.keys()
        if len(found) != 1:
            return None
        (column,) = found
        return None if parse_list(first_cells[column]) is None else column

    def columns(self, record: Record) -> Columns:
        """Return the columns that hold the record's label and texts."""
        names = tuple(record.values)
        if self._latest_choice is None or self._latest_choice[0] != names:
            label_columns = self._find_label_columns(record)
            self._latest_choice = names, Columns(label_columns, self.find_text_columns(record, label_columns))
        return self._latest_choice[1]

    def _find_label_columns(self, record: Record) -> list[str]:
        if self.indicator_columns:
            return [require_column(record, "label_column", column) for column in self.indicator_columns]
        if self._list_column and self._leaves_out_list(record, self._list_column):
            return [self._list_column]
        if self.label_columns:
            return [require_column(record, "label_column", self.label_columns[0])]
        advice = "--label_column, which also takes several columns of 0s and 1s, one for each label"
        return [pick_only_candidate(record, _usual_label_columns(record), "the label", advice)]

    def _leaves_out_list(self, record: Record, list_column: str) -> bool:
        """Return whether the record lacks `list_column`, and has its labels under no other or misspelled name."""
        values = record.values
        if list_column in values or not (self.label_columns or values.keys().isdisjoint(_LABEL_COLUMNS)):
            return False
        lists = [column for column, value in values.items() if parse_list(value)]
        return not get_close_matches(list_column, lists, cutoff=0.8)

    def find_text_columns(self, record: Record, label_columns: Collection[str]) -> Sequence[str]:
        """Return the column of the text, or the two columns of a pair. The record does not need to have a label."""
        if self.text_columns:
            return [require_column(record, "text_column", name) for name in self.text_columns]
        available = record.values.keys() - label_columns
        pairs = [pair for pair in _PAIR_COLUMNS if available.issuperset(pair)]
        singles = [(name,) for name in _TEXT_COLUMNS if name in available]
        return pick_only_candidate(record, pairs or singles, "the text", "--text_column")

    def label_cell(self, record: Record) -> tuple[str, str, object]:
        """Return the place, the column and the unparsed value of the record's label."""
        columns = self.columns(record).labels
        place, values = record
        if not self.indicator_columns:
            column = columns[0]
            return place, column, values[column] if column in values else NamedLabels()
        labels = [self.indicator_columns[column] for column in columns if _applies(place, column, values[column])]
        return place, "label", NamedLabels(labels)

    def read_texts(self, record: Record, warnings: DataWarnings) -> tuple[str, ...]:
        """Return the record's text, or the two texts of its pair."""
        place, values = record
        label_columns, text_columns = self.columns(record)
        if len(values) > len(text_columns) + len(label_columns):
            warnings.add_unused(values, [*label_columns, *text_columns])
        return tuple([parse_text(place, column, values[column]) for column in text_columns])


def _usual_label_columns(record: Record) -> list[str]:
    usual = [name for name in _LABEL_COLUMNS if name in record.values]
    return usual or [name for name in _FALLBACK_LABEL_COLUMNS if name in record.values]


def _applies(place: str, column: str, value: object) -> bool:
    """Return whether the cell of a label's 0/1 column says that the label applies."""
    applies = INDICATOR_VALUES.get(str(value).strip().lower())
    if applies is None:
        raise SurestepError(
            f'{place}: "{column}" is {str(value)[:60]!r}, but each label\'s column should have a 0 or a 1. Correct it, '
            "or name the label's column or columns with --label_column."
        )
    return applies


def parse_label(place: str, column: str, value: object) -> str:
    """Return a label as a string, in Unicode's NFC form and without zero-width spaces or surrounding white space."""
    if value != value:  # Only NaN differs from itself.
        raise missing_label_error(place, f'"{column}" is NaN')
    if value is None or not str(value).strip():
        raise missing_label_error(place, f'"{column}" is empty')
    text = parse_text(place, column, value).replace("\u200b", "")  # That is a zero-width space.
    return unicodedata.normalize("NFC", text.strip())


def missing_label_error(place: str, reason: str) -> SurestepError:
    """Return the error for a row that has no label. `reason` describes the cell, as in "the label is -1"."""
    return SurestepError(
        f"{place}: {reason}, so this row has no label. Fill it in, or remove the row. If this is a test file whose "
        "labels are hidden, it cannot be evaluated, so leave it out."
    )


def check_text_counts(readers: Mapping[DataSource, ClassificationReader], sources: DataSources) -> set[int]:
    """Refuse an evaluation set of pairs if all training sets have single texts, and the other way round.

    Returns how many texts a record has in the training sets: 1, 2 or both. The set is empty without training data.
    """
    text_counts = {
        source: len(reader.columns(source.first_record).texts)
        for source, reader in readers.items()
        if source.first_record
    }
    trained_counts = {text_counts.get(source, 0) for source in sources.train.values()}
    for source, count in text_counts.items():
        if trained_counts and count not in trained_counts:
            mismatch = (
                "pairs, but train_data has single texts" if count == 2 else "single texts, but train_data has pairs"
            )
            raise SurestepError(f"{source.name} has {mismatch}. Give both the same columns.")
    return trained_counts
