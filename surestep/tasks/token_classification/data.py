"""Turns a tagger's sentences into examples, batches, a loss and predictions.

Only the first token of a word is trained on and scored. A word may have no token at all, because it was truncated or
the tokenizer drops its characters. The metrics must still count such a word, so an example keeps the tag of every word:

    ids        the sentence's token ids, and then the tag of each word
    loss_mask  1 for each token that starts a word, and then 1 for each word that has a token
    label      the number of tokens

A record is one sentence as it is read from a data file, and its `place` is its file and line, for messages.
"""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ...errors import SurestepError
from ...extension import IGNORE_INDEX
from ...messages import WrappedLogger
from ...user_types import ModelOutput
from ..models.pretrained import ModelLoader
from ..predict import Predictor, map_model_outputs
from ..readers.conll import CONLL, NumberedColumns
from ..readers.records import (
    DataWarnings,
    EmptyCell,
    Record,
    parse_list,
    parse_text,
    pick_only_candidate,
    require_column,
)
from ..readers.source import DataSource
from ..text.collation import Collator, pad_inputs, pad_rows
from ..text.examples import EncodedRecord, Encoder, TokenizedExample, tokenize_batch
from ..text.sources import DataSources
from .tags import NO_TOKEN, SentenceTags, TagSet

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerBase

    from ...engine import Trainer

log = WrappedLogger(__name__)

# The usual column names, in groups by priority: the first group that matches one of a record's columns is used. Named
# entities have the highest priority among the tags, since many sets also have other kinds of tag.
_WORD_COLUMNS = (("tokens", "words"), ("text", "sentence"))
_TAG_COLUMNS = (("ner_tags", "ner"), ("tags", "labels", "label"), ("upos",), ("pos_tags", "pos"))
TAGGING_COLUMNS = {CONLL}.union(*_WORD_COLUMNS, *_TAG_COLUMNS)

# The batch key of a tensor of shape (sentences, words, 2), with each word's tag and the index of its first token.
# Tags are padded with IGNORE_INDEX, and indices with NO_TOKEN. The tensor is for the metrics, and not for the model.
WORDS_KEY = "words"


# Reading records


@dataclass(frozen=True)
class TaggingReader:
    """Reads a sentence's words and tags, from the columns that the user has named or else from the usual ones."""

    text_column: str | None
    label_column: str | None

    def for_source(self, source: DataSource, sources: DataSources) -> "TaggingReader":
        """Return the reader for one of the run's data sources.

        If several training sets are mixed, the user's column names only apply to the sets that have those columns. The
        other sets are read by the usual column names.
        """
        return TaggingReader(
            self.text_column if sources.columns_apply_to(source, [self.text_column]) else None,
            self.label_column if sources.columns_apply_to(source, [self.label_column]) else None,
        )

    def __call__(self, record: Record, warnings: DataWarnings) -> tuple[list[str], list[str]]:
        """Return the words and their tags."""
        word_column = self._find_word_column(record)
        words = _read_items(record, word_column, may_be_empty=True)
        tag_column = _find_column(record, "label_column", self.label_column, _TAG_COLUMNS, "the tags")
        tags = [tag.strip() for tag in _read_items(record, tag_column, may_be_empty=False)]
        if len(tags) != len(words):
            raise SurestepError(
                f'{record.place}: "{word_column}" has {len(words)} words, but "{tag_column}" has {len(tags)}. '
                "Give a tag for each."
            )
        warnings.add_unused(record.values, (word_column, tag_column))
        return words, tags

    def read_words(self, record: Record) -> list[str]:
        """Return the words of a record that need not have tags."""
        return _read_items(record, self._find_word_column(record), may_be_empty=True)

    def _find_word_column(self, record: Record) -> str:
        return _find_column(record, "text_column", self.text_column, _WORD_COLUMNS, "the words")


def _find_column(record: Record, option: str, named: str | None, usual: Sequence[Sequence[str]], role: str) -> str:
    """Return the column that the user has `named` with `option`, or else one from the groups of `usual` names.

    `role` describes the column in error messages, as in "the tags".
    """
    if named:
        column = require_column(record, option, named)
        return record.values.resolve(column) if isinstance(record.values, NumberedColumns) else column
    candidates: list[str] = []
    for group in usual:
        candidates = [name for name in group if name in record.values]
        if candidates:
            break
    return pick_only_candidate(record, candidates, role, f"--{option}")


def _read_items(record: Record, column: str, may_be_empty: bool) -> list[str]:
    """Read a cell that holds a list, or a text with white space between its items.

    `may_be_empty` allows blank items in a list. The cell itself must never be empty.
    """
    place, values = record
    items = parse_list(values[column])
    if items is None:
        return parse_text(place, column, values[column]).split()
    if not items:
        raise EmptyCell(place, column)
    return [parse_text(place, column, item, may_be_empty) for item in items]


def collect_tags(readers: Mapping[DataSource, TaggingReader]) -> dict[str, str]:
    """Read the training sets, and return each of their tags with the place of the first sentence that has it."""
    first_places: dict[str, str] = {}
    for source, reader in readers.items():
        sentence_count = 0
        max_words = 0
        for record in source:
            _, tags = reader(record, DataWarnings())
            for tag in tags:
                first_places.setdefault(tag, record.place)
            sentence_count += 1
            max_words = max(max_words, len(tags))
        if max_words == 1 and sentence_count > 1:
            log.warning(
                f"Each sentence of {source.name} has one word. If its rows are words, save it as a CoNLL file, with "
                "a blank line only after each sentence."
            )
    if readers and len(first_places) < 2:
        raise SurestepError(
            f"train_data has the tags {list(first_places)}, but needs at least two. Check --label_column."
        )
    return first_places


# Examples


class Sentence(NamedTuple):
    """A sentence that is ready to be tokenized."""

    place: str
    words: list[str]
    tag_ids: list[int]


class TaggedTokens(NamedTuple):
    """The parts of an example."""

    token_ids: np.ndarray
    tag_ids: np.ndarray  # One for each word.
    first_tokens: np.ndarray  # For each word, the index of its first token, or NO_TOKEN.


def _unpack(example: TokenizedExample) -> TaggedTokens:
    token_count = example.task_value
    tag_ids = example.ids[token_count:]
    word_has_token = example.loss_mask[token_count:] > 0
    first_tokens = np.full(len(tag_ids), NO_TOKEN)
    first_tokens[word_has_token] = np.flatnonzero(example.loss_mask[:token_count])
    return TaggedTokens(example.ids[:token_count], tag_ids, first_tokens)


def load_word_tokenizer(loader: ModelLoader) -> "PreTrainedTokenizerBase":
    """Load a tokenizer that can also be given a list of words.

    Tokenizers such as RoBERTa's only accept a list of words with `add_prefix_space`. The tokenizer that is saved with
    the trained model keeps that setting.
    """
    tokenizer = loader.tokenizer()
    if getattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", None) is False:
        tokenizer = loader.tokenizer(add_prefix_space=True)
        # A generic tokenizer, which has no model-specific class, ignores that argument.
        tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


class TaggingEncoder(Encoder):
    """Tokenizes each sentence into an example. Its words are joined into one text first, as they are at inference."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", reader: TaggingReader, tags: TagSet, max_length: int
    ) -> None:
        super().__init__(tokenizer)
        self.reader = reader
        self.tags = tags
        self._max_length = max_length

    @property
    def settings(self) -> tuple[object, ...]:
        columns = {"text": self.reader.text_column, "label": self.reader.label_column}
        return "token_classification", columns, self.tags.ids_by_name, self._max_length

    def encode(self, records: Sequence[Record]) -> list[EncodedRecord]:
        sentences = []
        for record in records:
            words, tags = self.reader(record, self.warnings)
            sentences.append(Sentence(record.place, words, [self.tags.find_id(record.place, tag) for tag in tags]))
        examples = self.encode_sentences(sentences)
        return [
            EncodedRecord([example], " ".join(sentence.words))
            for sentence, example in zip(sentences, examples, strict=True)
        ]

    def encode_sentences(self, sentences: Sequence[Sentence]) -> list[TokenizedExample]:
        encodings = tokenize_batch(
            self.tokenizer.backend_tokenizer,
            [" ".join(sentence.words) for sentence in sentences],
            add_special_tokens=True,
            with_offsets=True,
            max_length=self._max_length,
        )
        return [self._make_example(sentence, encoding) for sentence, encoding in zip(sentences, encodings, strict=True)]

    def _make_example(self, sentence: Sentence, encoding: "Encoding") -> TokenizedExample:
        token_ids = encoding.ids or [self.tokenizer.pad_token_id]  # A model cannot run on an empty row.
        word_count = len(sentence.words)
        first_tokens = _find_first_tokens(sentence.words, encoding)
        loss_mask = np.zeros(len(token_ids) + word_count, np.uint8)
        # The mask has an entry for each token, and then one for each word. See the module's docstring.
        word_entries = [len(token_ids) + word_index for word_index in first_tokens]
        loss_mask[[*first_tokens.values(), *word_entries]] = 1

        truncated_words = 0
        if len(token_ids) >= self._max_length:
            words_reached = max(first_tokens, default=-1) + 1  # Up to and including the last word that has a token.
            truncated_words = word_count - words_reached
        if truncated_words:
            self.warnings.note(
                sentence.place,
                f"words past max_length {self._max_length} are not read, and count as missed. Raise it, or split them.",
            )
        self.counts["examples"] += 1
        self.counts["tokens"] += len(token_ids)
        self.counts["words"] += word_count
        self.counts["past max_length"] += truncated_words
        self.counts["without a token"] += word_count - len(first_tokens) - truncated_words
        return TokenizedExample(np.array(token_ids + sentence.tag_ids, np.int32), loss_mask, len(token_ids))


def _find_first_tokens(words: list[str], encoding: "Encoding") -> dict[int, int]:
    """Map the index of each word that has a token to the index of its first token."""
    # These are the positions of the spaces between the words. A token that starts at one belongs to the word after it.
    spaces = [end - 1 for end in accumulate(len(word) + 1 for word in words[:-1])]
    first_tokens: dict[int, int] = {}
    for token, (sequence_id, (start, _)) in enumerate(zip(encoding.sequence_ids, encoding.offsets, strict=True)):
        if sequence_id is not None:  # It is None for a special token.
            first_tokens.setdefault(bisect_right(spaces, start), token)
    return first_tokens


# Batches, the loss and predictions


class TaggingCollator(Collator):
    """Pads sentences. `labels` has each word's tag at its first token, and `WORDS_KEY` has what the metrics need."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", tags: TagSet) -> None:
        self._pad_token_id = tokenizer.pad_token_id
        self._tag_names = tags.exported_names
        self.task_description = tags.describe()

    def __call__(self, examples: list[TokenizedExample]) -> dict[str, torch.Tensor]:
        sentences = [_unpack(example) for example in examples]
        batch = pad_inputs([sentence.token_ids for sentence in sentences], self._pad_token_id)
        labels = np.full(batch["input_ids"].shape, IGNORE_INDEX, np.int64)
        for row, sentence in zip(labels, sentences, strict=True):
            has_token = sentence.first_tokens != NO_TOKEN
            row[sentence.first_tokens[has_token]] = sentence.tag_ids[has_token]
        tag_ids = pad_rows([sentence.tag_ids for sentence in sentences], IGNORE_INDEX)
        first_tokens = pad_rows([sentence.first_tokens for sentence in sentences], NO_TOKEN)
        return batch | {"labels": torch.from_numpy(labels), WORDS_KEY: torch.stack([tag_ids, first_tokens], dim=-1)}

    def describe(self, example: TokenizedExample, tokenizer: "PreTrainedTokenizerBase") -> str:
        sentence = _unpack(example)
        tokens = tokenizer.convert_ids_to_tokens(sentence.token_ids.tolist())
        for tag_id, first_token in zip(sentence.tag_ids, sentence.first_tokens, strict=True):
            if first_token != NO_TOKEN:
                tokens[first_token] += f"⟦{self._tag_names[tag_id]}⟧"
        return " ".join(tokens)


def tag_loss(output: ModelOutput, batch: Mapping[str, torch.Tensor], smoothing: float) -> torch.Tensor:
    """Return the mean cross-entropy over the first tokens of all words, in fp32."""
    logits = output.logits.flatten(0, 1).float()
    return torch.nn.functional.cross_entropy(logits, batch["labels"].flatten(), label_smoothing=smoothing)


def predict_tags(output: ModelOutput, batch: Mapping[str, torch.Tensor]) -> list[SentenceTags]:
    """Return the predicted and the true tags of each sentence. For a word without a token, NO_TOKEN is predicted."""
    true_tags, first_tokens = batch[WORDS_KEY].cpu().unbind(-1)
    by_token = output.logits.argmax(-1).cpu()
    by_word = by_token.gather(1, first_tokens.clamp(min=0)).where(first_tokens != NO_TOKEN, NO_TOKEN)
    is_word = true_tags != IGNORE_INDEX
    return [(by_word[row][is_word[row]], true_tags[row][is_word[row]]) for row in range(len(true_tags))]


class TaggingPredictor(Predictor):
    """Predicts a tag for each word of each record, for `--predict`."""

    def __init__(self, known_columns: Collection[str], encoder: TaggingEncoder) -> None:
        super().__init__(known_columns)
        self._encoder = encoder
        encoder.warnings = self.warnings

    def prepare(self, trainer: "Trainer", source: DataSource) -> None:
        """Raise an error for plain text with a sentence on each line, which would be misread as CoNLL.

        Such a file is recognized by its last column, which holds neither a tag nor a placeholder such as "_".
        """
        if not source.has_spaced_columns or not source.first_record:
            return
        place, values = source.first_record
        last_column = _read_items(source.first_record, list(values)[-1], may_be_empty=True)
        tags = self._encoder.tags
        if {*tags.ids_by_name, *tags.exported_names, "_", "-", "?"}.isdisjoint(last_column):
            raise SurestepError(
                f'{place}: "{last_column[0][:40]}" is none of the model\'s tags, so this is no CoNLL file of words and '
                'tags. For a sentence a line, give a .csv or .jsonl file with a column "text".'
            )

    def check_record(self, record: Record) -> None:
        self._encoder.reader.read_words(record)

    def __call__(self, trainer: "Trainer", records: Sequence[Record]) -> list[dict[str, object]]:
        sentences = []
        for record in records:
            words = self._encoder.reader.read_words(record)
            sentences.append(Sentence(record.place, words, tag_ids=[0] * len(words)))  # These are dummy tags.
        examples = self._encoder.encode_sentences(sentences)
        token_counts = [example.task_value for example in examples]
        results = map_model_outputs(trainer, examples, token_counts, predict_tags)
        tags = self._encoder.tags
        rows: list[dict[str, object]] = []
        for index in range(len(records)):
            predicted, _ = results[index]
            tag_ids = tags.fill_missing(predicted).tolist()
            rows.append(
                {"prediction": [None if tag_id == NO_TOKEN else tags.exported_names[tag_id] for tag_id in tag_ids]}
            )
        return rows
