"""A tagger's records: which columns hold the words and their tags."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import SurestepError
from ...messages import WrappedLogger
from ..readers.columns import EmptyCell, as_list, as_text, named, only
from ..readers.conll import CONLL
from ..readers.findings import Findings
from ..readers.records import Record
from ..readers.source import Source
from ..text.sets import Sources

log = WrappedLogger(__name__)

WORDS, TEXTS = ("tokens", "words"), ("text", "sentence")
# Entities come first, since many sets have other tags beside them.
TAGS = (("ner_tags", "ner"), ("tags", "labels", "label"), ("upos",), ("pos_tags", "pos"))
KNOWN = {CONLL, *WORDS, *TEXTS, *(name for names in TAGS for name in names)}


def _texts(place: str, column: str, value: Any, may_be_empty: bool) -> list[str]:
    """A list, or a text with white space between its items."""
    if (items := as_list(value)) is None:
        return as_text(place, column, value).split()
    if not items:
        raise EmptyCell(place, column)
    return [as_text(place, column, each, may_be_empty) for each in items]


@dataclass(frozen=True)
class Reader:
    """Owns the user's choice of columns."""

    text: str | None
    label: str | None

    def fitted_to(self, source: Source, sources: Sources) -> "Reader":
        return Reader(*(name if sources.columns_for(source, [name]) else None for name in (self.text, self.label)))

    def _column(self, record: Record, option: str, name: str | None, usual: Any, what: str) -> str:
        if name:
            return named(record, option, name)
        found = ([name for name in names if name in record[1]] for names in usual)
        return only(record, next(filter(None, found), []), what, f"--{option}")

    def words(self, record: Record) -> tuple[str, list[str]]:
        """With their column."""
        column = self._column(record, "text_column", self.text, (WORDS, TEXTS), "the words")
        return column, _texts(record[0], column, record[1][column], True)

    def __call__(self, record: Record, findings: Findings) -> tuple[list[str], list[str]]:
        (place, values), (of_words, words) = record, self.words(record)
        of_tags = self._column(record, "label_column", self.label, TAGS, "the tags")
        tags = [tag.strip() for tag in _texts(place, of_tags, values[of_tags], False)]
        if len(tags) != len(words):
            raise SurestepError(
                f'{place}: "{of_words}" has {len(words)} words, but "{of_tags}" has {len(tags)}. Give a tag for each.'
            )
        findings.unused(values, (of_words, of_tags))
        return words, tags


def first_places(readers: Mapping[Source, Reader]) -> dict[str, str]:
    """Each tag of the training sets, with the sentence that first has it."""
    places: dict[str, str] = {}
    for source, read in readers.items():
        sentences = longest = 0
        for record in source:
            tags = read(record, Findings())[1]
            places |= {tag: record[0] for tag in tags if tag not in places}
            sentences, longest = sentences + 1, max(longest, len(tags))
        if longest == 1 and sentences > 1:
            log.warning(
                f"Each sentence of {source.name} has one word. If its rows are words, save it as a CoNLL file, with "
                "a blank line only after each sentence."
            )
    if readers and len(places) < 2:
        raise SurestepError(f"train_data has the tags {list(places)}, but needs at least two. Check --label_column.")
    return places
