"""Reads the records of a classification task, and finds the columns of their label and their text or pair of texts.

A `place` is the file and line of a record, for messages.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...errors import SurestepError
from ..readers.records import DataWarnings, Record, parse_text, pick_only_candidate, require_column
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

NO_LABEL = re.compile(r"-1(00)?(\.0+)?")  # GLUE, SNLI and others write -1 or -100 for a hidden or unknown label.


class Columns(NamedTuple):
    """The columns of a record that are read."""

    label: str
    texts: Sequence[str]  # One, or two for a pair.


class ClassificationReader:
    """Finds a record's texts and label, in the columns that the user has named or else in the usual ones."""

    def __init__(self, text_columns: Sequence[str] | None, label_column: str | None) -> None:
        if text_columns and len(text_columns) > 2:
            raise SurestepError(f"text_column is {text_columns}, but should name one column, or two for a pair.")
        self.text_columns = text_columns
        self.label_column = label_column
        # The next record nearly always has the same columns, so this caches the latest column names and result.
        self._latest_choice: tuple[tuple[str, ...], Columns] | None = None

    def for_source(self, source: DataSource, sources: DataSources) -> "ClassificationReader":
        """Return the reader for one source. With mixed training sets, named columns only apply where they exist."""
        return ClassificationReader(
            self.text_columns if sources.columns_apply_to(source, self.text_columns or ()) else None,
            self.label_column if sources.columns_apply_to(source, [self.label_column]) else None,
        )

    def columns(self, record: Record) -> Columns:
        """Return the columns that hold the record's label and texts."""
        names = tuple(record.values)
        if self._latest_choice is None or self._latest_choice[0] != names:
            label_column = self._find_label_column(record)
            self._latest_choice = names, Columns(label_column, self.find_text_columns(record, label_column))
        return self._latest_choice[1]

    def _find_label_column(self, record: Record) -> str:
        if self.label_column:
            return require_column(record, "label_column", self.label_column)
        usual = [name for name in _LABEL_COLUMNS if name in record.values]
        fallbacks = [name for name in _FALLBACK_LABEL_COLUMNS if name in record.values]
        return pick_only_candidate(record, usual or fallbacks, "the label", "--label_column")

    def find_text_columns(self, record: Record, label_column: str | None) -> Sequence[str]:
        """Return the column of the text, or the two columns of a pair. The record does not need to have a label."""
        if self.text_columns:
            return [require_column(record, "text_column", name) for name in self.text_columns]
        available = record.values.keys() - {label_column}
        pairs = [pair for pair in _PAIR_COLUMNS if available.issuperset(pair)]
        singles = [(name,) for name in _TEXT_COLUMNS if name in available]
        return pick_only_candidate(record, pairs or singles, "the text", "--text_column")

    def label_cell(self, record: Record) -> tuple[str, str, object]:
        """Return the place, the column and the unparsed value of the record's label."""
        column = self.columns(record).label
        return record.place, column, record.values[column]

    def read_texts(self, record: Record, warnings: DataWarnings) -> tuple[str, ...]:
        """Return the record's text, or the two texts of its pair."""
        place, values = record
        label_column, text_columns = self.columns(record)
        if len(values) > len(text_columns) + 1:
            warnings.add_unused(values, [label_column, *text_columns])
        return tuple([parse_text(place, column, values[column]) for column in text_columns])


def parse_label(place: str, column: str, value: object) -> str:
    """Return a label as a string, in Unicode's NFC form and without zero-width spaces or surrounding white space."""
    if value is None or value != value or not str(value).strip():  # Only NaN differs from itself.
        raise missing_label_error(place, f'"{column}" is empty')
    text = parse_text(place, column, value).replace("\u200b", "")  # That is a zero-width space.
    return unicodedata.normalize("NFC", text.strip())


def missing_label_error(place: str, reason: str) -> SurestepError:
    """Return the error for a row that has no label. `reason` describes the cell, as in "the label is -1"."""
    return SurestepError(
        f"{place}: {reason}, so this row has no label. Fill it in, or remove the row. A file whose labels are hidden "
        "cannot be scored, so leave it out."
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
