"""Classification's records: which columns hold the texts and the label."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import SurestepError
from ..readers.records import DataWarnings, Record, as_text, named, only
from ..readers.source import Source
from ..text.sources import DataSources

TEXTS = (
    "text",
    "sentence",
    "review",
    "content",
    "document",
    "question",
    "query",
    "utterance",
    "comment",
    "tweet",
    "message",
    "input",
)
PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question", "sentence"),
    ("sentence_1", "sentence_2"),
)
LABELS = ("label", "labels", "category", "class", "intent", "target", "sentiment", "topic")
OTHER_LABELS = ("score", "rating", "similarity", "similarity_score", "tags", "categories", "topics")  # Without those.
NO_LABEL = re.compile(r"-1(00)?(\.0+)?")  # As GLUE, SNLI and others mark a row whose label is hidden or unknown.
KNOWN = {*TEXTS, *LABELS, *OTHER_LABELS, *(name for pair in PAIRS for name in pair)}


def no_label(place: str, sign: str) -> SurestepError:
    return SurestepError(
        f"{place}: {sign}, so this row has no label. Fill it in, or remove the row. A file whose labels are hidden "
        "cannot be scored, so leave it out."
    )


def label_text(place: str, column: str, value: Any) -> str:
    if value is None or value != value or not str(value).strip():
        raise no_label(place, f'"{column}" is empty')
    return unicodedata.normalize("NFC", as_text(place, column, value).replace("\u200b", "").strip())


class LabelledTextReader:
    def __init__(self, texts: Sequence[str] | None, label: str | None) -> None:
        if texts and len(texts) > 2:
            raise SurestepError(f"text_column is {texts}, but should name one column, or two for a pair.")
        self.texts, self.label = texts, label
        self._found: dict[tuple[str, ...], tuple[str, Sequence[str]]] = {}

    def fitted_to(self, source: Source, sources: DataSources) -> "LabelledTextReader":
        return LabelledTextReader(
            self.texts if sources.columns_for(source, self.texts or ()) else None,
            self.label if sources.columns_for(source, [self.label]) else None,
        )

    def _columns(self, record: Record) -> tuple[str, Sequence[str]]:
        """Of the label, and of the texts."""
        values = record[1]
        if self.label:
            label = named(record, "label_column", self.label)
        else:
            found = [name for name in LABELS if name in values] or [name for name in OTHER_LABELS if name in values]
            label = only(record, found, "the label", "--label_column")
        return label, self.text_columns(record, label)

    def text_columns(self, record: Record, label: str | None) -> Sequence[str]:
        values = record[1]
        if self.texts:
            return [named(record, "text_column", name) for name in self.texts]
        pairs = [pair for pair in PAIRS if pair[0] in values and pair[1] in values]
        singles = [(name,) for name in TEXTS if name in values and name != label]
        return only(record, pairs or singles, "the text", "--text_column")

    def columns(self, record: Record) -> tuple[str, Sequence[str]]:
        if (found := self._found.get(key := tuple(record[1]))) is None:
            self._found = {key: (found := self._columns(record))}  # The next record nearly always has the same.
        return found

    def label_cell(self, record: Record) -> tuple[str, str, Any]:
        """Its place, column and value."""
        column = self.columns(record)[0]
        return record[0], column, record[1][column]

    def texts_of(self, record: Record, findings: DataWarnings) -> tuple[str, ...]:
        (place, values), (label, columns) = record, self.columns(record)
        if len(values) > len(columns) + 1:
            findings.unused(values, [label, *columns])
        return tuple([as_text(place, column, values[column]) for column in columns])


def check_pairs(readers: Mapping[Source, LabelledTextReader], sources: DataSources) -> set[int]:
    """A set to be scored has pairs or single texts as some training set does. Returns their numbers of texts."""
    sizes = {source: len(read.columns(source.first)[1]) for source, read in readers.items() if source.first}
    trained = {sizes.get(source, 0) for source in sources.train.values()}
    for source, size in sizes.items():
        if trained and size not in trained:
            kinds = ("pairs", "single texts") if size == 2 else ("single texts", "pairs")
            raise SurestepError(
                f"{source.name} has {kinds[0]}, but train_data has {kinds[1]}. Give both the same columns."
            )
    return trained
