"""From a tagger's sentences to examples, batches, the loss and predictions.

An example holds its tokens, and then each word's tag. Marks tell a word's first token, and the words that have one.

A tagger's records: which columns hold the words and their tags.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...data.batches import IGNORED
from ...errors import SurestepError
from ...messages import WrappedLogger
from ..models.pretrained import ModelLoader
from ..predict import Predictor, from_outputs
from ..readers.records import DataWarnings, EmptyCell, Record, as_list, as_text, named, only
from ..readers.source import Source
from ..readers.text import CONLL
from ..text.datasets import Collator, padded, with_mask
from ..text.sources import DataSources
from ..text.token_cache import Encoded, encodings
from .tags import UNREAD, Tags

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
class SentenceReader:
    """Owns the user's choice of columns."""

    text: str | None
    label: str | None

    def fitted_to(self, source: Source, sources: DataSources) -> "SentenceReader":
        return SentenceReader(
            *(name if sources.columns_for(source, [name]) else None for name in (self.text, self.label))
        )

    def _column(self, record: Record, option: str, name: str | None, usual: Any, what: str) -> str:
        if name:
            return named(record, option, name)
        found = ([name for name in names if name in record[1]] for names in usual)
        return only(record, next(filter(None, found), []), what, f"--{option}")

    def words(self, record: Record) -> tuple[str, list[str]]:
        """With their column."""
        column = self._column(record, "text_column", self.text, (WORDS, TEXTS), "the words")
        return column, _texts(record[0], column, record[1][column], True)

    def __call__(self, record: Record, findings: DataWarnings) -> tuple[list[str], list[str]]:
        (place, values), (of_words, words) = record, self.words(record)
        of_tags = self._column(record, "label_column", self.label, TAGS, "the tags")
        tags = [tag.strip() for tag in _texts(place, of_tags, values[of_tags], False)]
        if len(tags) != len(words):
            raise SurestepError(
                f'{place}: "{of_words}" has {len(words)} words, but "{of_tags}" has {len(tags)}. Give a tag for each.'
            )
        findings.unused(values, (of_words, of_tags))
        return words, tags


def first_places(readers: Mapping[Source, SentenceReader]) -> dict[str, str]:
    """Each tag of the training sets, with the sentence that first has it."""
    places: dict[str, str] = {}
    for source, read in readers.items():
        sentences = longest = 0
        for record in source:
            tags = read(record, DataWarnings())[1]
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


if TYPE_CHECKING:
    from ...engine import Trainer

OF_WORDS = "words"  # A batch's key for each word's tag and first token, or IGNORED and UNREAD.


def tokenizer_for_words(pretrained: ModelLoader) -> Any:
    """RoBERTa's kind takes a list of words only if it may put a space before each. The export keeps that."""
    tokenizer = pretrained.tokenizer()
    if getattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", None) is False:
        tokenizer = pretrained.tokenizer(add_prefix_space=True)
        tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True  # One without a class of its own ignores it.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _first_tokens(words: list[str], encoding: Any) -> dict[int, int]:
    """By word. A token that starts at the space before a word is that word's."""
    ends = list(accumulate((len(word) + 1 for word in words), initial=-1))[1:-1]
    firsts: dict[int, int] = {}
    for token, (part, (start, _)) in enumerate(zip(encoding.sequence_ids, encoding.offsets, strict=True)):
        if part is not None:
            firsts.setdefault(bisect_right(ends, start), token)
    return firsts


class TagEncoder:
    """A sentence is tokenized as one text, as it will be when the model is used."""

    def __init__(self, tokenizer: Any, read: SentenceReader, tags: Tags, max_length: int) -> None:
        self.tokenizer, self.read, self.tags, self.max_length = tokenizer, read, tags, max_length
        self.settings = "token_classification", vars(read), tags.numbers, max_length
        self.counts: Counter[str] = Counter()
        self.findings = DataWarnings()
        self.edition = 1

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        sentences = []
        for record in records:
            words, tags = self.read(record, self.findings)
            sentences.append((record[0], words, [self.tags.number_of(record[0], tag) for tag in tags]))
        return self.examples(sentences)

    def examples(self, sentences: Sequence[tuple[str, list[str], list[int]]]) -> list[Encoded]:
        """Of places, words and tags."""
        texts, most = [" ".join(words) for _, words, _ in sentences], self.max_length
        found = encodings(self.tokenizer.backend_tokenizer, texts, True, with_offsets=True, max_length=most)
        examples = []
        for (place, words, tags), encoding in zip(sentences, found, strict=True):
            firsts, ids = _first_tokens(words, encoding), encoding.ids or [self.tokenizer.pad_token_id]
            marks = np.zeros(len(ids) + len(words), np.uint8)
            marks[[*firsts.values(), *(len(ids) + word for word in firsts)]] = 1
            examples.append(Encoded(np.array(ids + tags, np.int32), marks, len(ids)))
            beyond = len(words) - 1 - max(firsts, default=-1) if len(ids) >= most else 0
            if beyond:
                self.findings.note(
                    place, f"words past max_length {most} are not read, and count as missed. Raise it, or split them."
                )
            self.counts.update({"examples": 1, "tokens": len(ids), "words": len(words), "past max_length": beyond})
            self.counts["without a token"] += len(words) - len(firsts) - beyond
        return examples


def _by_word(example: Encoded) -> tuple[np.ndarray, np.ndarray]:
    """Each word's tag, and the place of its first token."""
    size = example.label
    firsts = np.full(len(example.ids) - size, UNREAD)
    firsts[example.loss_mask[size:] > 0] = np.flatnonzero(example.loss_mask[:size])
    return example.ids[size:], firsts


class TagCollator(Collator):
    def __init__(self, tokenizer: Any, tags: Tags) -> None:
        self.padding, self.names, self.task_in_words = tokenizer.pad_token_id, tags.exported, tags.in_words()

    def __call__(self, examples: list[Encoded]) -> dict[str, Any]:
        batch = with_mask([each.ids[: each.label] for each in examples], self.padding)
        labels, words = np.full(batch["input_ids"].shape, IGNORED, np.int64), list(map(_by_word, examples))
        for row, (tags, firsts) in zip(labels, words, strict=True):
            row[firsts[firsts != UNREAD]] = tags[firsts != UNREAD]
        tags, firsts = zip(*words, strict=True)
        of_words = torch.stack([padded(tags, IGNORED), padded(firsts, UNREAD)], -1)
        return batch | {"labels": torch.from_numpy(labels), OF_WORDS: of_words}

    def describe(self, example: Encoded, tokenizer: Any) -> str:
        pieces = tokenizer.convert_ids_to_tokens(example.ids[: example.label].tolist())
        for tag, first in zip(*_by_word(example), strict=True):
            if first != UNREAD:
                pieces[first] += f"⟦{self.names[tag]}⟧"
        return " ".join(pieces)


def tag_loss(output: Any, batch: dict[str, Any], smoothing: float) -> torch.Tensor:
    logits, labels = output.logits.flatten(0, 1).float(), batch["labels"].flatten()
    return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)


def guesses(output: Any, batch: dict[str, Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each sentence's, with its true tags. They have all its words, also those that the model has not read."""
    true, firsts = batch[OF_WORDS].cpu().unbind(-1)
    guessed = output.logits.argmax(-1).cpu().gather(1, firsts.clamp(min=0)).where(firsts != UNREAD, UNREAD)
    return [(row[tags != IGNORED], tags[tags != IGNORED]) for row, tags in zip(guessed, true, strict=True)]


class TagPredictor(Predictor):
    def __init__(self, known: Collection[str], encoder: TagEncoder) -> None:
        super().__init__(known)
        self.encoder, encoder.findings = encoder, self.findings

    def prepare(self, trainer: "Trainer", source: Source) -> None:
        if source.has_spaced_columns and source.first:
            (place, values), tags = source.first, self.encoder.tags
            last = list(values.values())[-1]
            if {*tags.numbers, *tags.exported, "_", "-", "?"}.isdisjoint(last):
                raise SurestepError(
                    f'{place}: "{last[0][:40]}" is none of the model\'s tags, so this is no CoNLL file of words and '
                    'tags. For a sentence a line, give a .csv or .jsonl file with a column "text".'
                )

    def look_at(self, record: Record) -> None:
        self.encoder.read.words(record)

    def __call__(self, trainer: "Trainer", records: Sequence[Record]) -> list[dict[str, Any]]:
        tags, read = self.encoder.tags, [self.encoder.read.words(record) for record in records]
        sentences = [(record[0], words, [0] * len(words)) for record, (_, words) in zip(records, read, strict=True)]
        examples = self.encoder.examples(sentences)
        results = from_outputs(trainer, examples, [each.label for each in examples], guesses)
        numbers = (tags.filled(results[index][0]).tolist() for index in range(len(records)))
        return [{"prediction": [None if each == UNREAD else tags.exported[each] for each in row]} for row in numbers]
