"""Turns records (the rows of a data file) with a source and a target into an encoder-decoder's examples and batches.

An example holds the source's tokens and then the target's, and its `loss_mask` covers the target. Its `task_value` is a
hash of the source, which identifies the records that give several references for one source.

"Source" here means the input text of an example. A `DataSource` is a file or a dataset.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ...errors import SurestepError
from ...extension import IGNORE_INDEX, LABEL_INDICES, probing
from ...user_types import Batch
from ..generate import Prompt
from ..generation_metrics import Question, collate_with_questions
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
from ..text.chats import common_prefix_length
from ..text.collation import Collator, pad_inputs, pad_rows
from ..text.datasets import TokenDataset, select_records
from ..text.examples import Cut, EncodedRecord, Encoder, TokenizedExample
from ..text.media import refuse_mentioned_media
from ..text.sources import DataSources
from ..text.splits import Groups, count_held_out
from ..text.verdicts import refuse_unwanted_answer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# The usual column names of a source and its target.
_COLUMN_PAIRS = (
    ("source", "target"), ("src", "tgt"), ("source_text", "target_text"), ("input", "output"), ("input", "target"),
    ("inputs", "targets"), ("input_text", "target_text"), ("prompt", "completion"), ("prompt", "response"),
    ("question", "answer"), ("text", "summary"), ("document", "summary"), ("dialogue", "summary"),
    ("article", "summary"), ("article", "highlights"), ("mr", "ref"),
)  # fmt: skip
SEQ2SEQ_COLUMNS = {name for pair in _COLUMN_PAIRS for name in pair}
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*['"]""")
_UNKNOWN_CHARACTERS = "the tokenizer lacks some characters, which become its unknown token."


# Reading records


@dataclass(frozen=True)
class Seq2SeqReader:
    """Reads a record's source and target, from the columns that the user has named or else from the usual ones."""

    source_column: str | None
    target_column: str | None
    list_targets: bool = False
    allow_unused: tuple[str, ...] = ()  # Columns that may go unread, although a record seems to depend on them.

    def for_source(self, source: DataSource, sources: DataSources) -> "Seq2SeqReader":
        """Return the reader for one of the run's data sources.

        If several training sets are mixed, the user's column names only apply to the sets that have those columns. The
        other sets are read by the usual column names.
        """
        is_translation_set = source.first_record and isinstance(source.first_record.values.get("translation"), dict)
        if is_translation_set or sources.columns_apply_to(source, (self.source_column, self.target_column)):
            return self
        return replace(self, source_column=None, target_column=None)

    def __call__(self, record: Record, warnings: DataWarnings) -> tuple[str, str]:
        """Return the source and the target."""
        record = _flatten_translation(record)
        place, values = record
        source_column = self._find_column(record, "source", needs_partner=True)
        target_column = self._find_column(record, "target", needs_partner=True)
        used_columns = (source_column, target_column, *self.allow_unused)
        warnings.add_unused(values, used_columns)
        source = parse_text(place, source_column, values[source_column])
        target = parse_text(place, target_column, values[target_column])
        refuse_mentioned_media(record, used_columns, [source], [source, target])
        refuse_unwanted_answer(record, used_columns)
        if not self.list_targets and _LIST_OF_TEXTS.match(target) and parse_list(target):
            raise SurestepError(
                f'{place}: "{target_column}" looks like a list: {target[:60]}. If it holds several references, give '
                "each a row of its own, with the same source. If the model is to write such lists, give --list_targets."
            )
        return source, target

    def read_source(self, record: Record) -> str:
        """Return the source of a record that need not have a target."""
        record = _flatten_translation(record)
        column = self._find_column(record, "source", needs_partner=False)
        return parse_text(record.place, column, record.values[column])

    def _find_column(self, record: Record, side: str, needs_partner: bool) -> str:
        """Return the column of the "source" or the "target".

        The usual column names come in pairs of partners, such as "article" and "summary". A name is preferred if the
        record also has its partner. With `needs_partner`, a name without its partner is not accepted, unless the user
        has named the other side's column.
        """
        if side == "source":
            named, other_named = self.source_column, self.target_column
            usual_pairs = list(_COLUMN_PAIRS)
        else:
            named, other_named = self.target_column, self.source_column
            usual_pairs = [(target, source) for source, target in _COLUMN_PAIRS]
        if named:
            return require_column(record, f"{side}_column", named)

        taken = normalize_column(other_named or "")
        present = [(name, partner) for name, partner in usual_pairs if name in record.values and name != taken]
        candidates = [name for name, partner in present if partner in record.values]
        if not candidates and (other_named or not needs_partner):
            candidates = [name for name, _ in present]
        distinct = list(dict.fromkeys(candidates))
        return pick_only_candidate(record, distinct, f"the {side}", "--source_column and --target_column")


def _flatten_translation(record: Record) -> Record:
    """Return a record with a column for each language, if it is like {"translation": {"en": ..., "de": ...}}."""
    translation = record.values.get("translation")
    if not isinstance(translation, dict):
        return record
    others = {name: value for name, value in record.values.items() if name != "translation"}
    return Record(record.place, others | {normalize_column(name): text for name, text in translation.items()})


# Examples


class SourceAndTarget(NamedTuple):
    """The token ids of an example's two parts."""

    source: np.ndarray
    target: np.ndarray


def split_example(example: TokenizedExample) -> SourceAndTarget:
    source_length = len(example.ids) - np.count_nonzero(example.loss_mask)
    return SourceAndTarget(example.ids[:source_length], example.ids[source_length:])


def example_length(example: TokenizedExample) -> int:
    return len(example.ids)


class TargetFix(NamedTuple):
    """How the tokenizer's ids for a target are corrected, so that the decoder has one start token and one end token."""

    drops_first: bool  # Whether the tokenizer puts the token in front that the decoder starts with anyway.
    end_id: int | None  # The end token to append, if the tokenizer adds none.

    @property
    def changes_targets(self) -> bool:
        return self.drops_first or self.end_id is not None

    def apply(self, ids: list[int]) -> list[int]:
        return ids[self.drops_first :] + ([] if self.end_id is None else [self.end_id])


def find_target_fix(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", decoder_start_id: int | None
) -> TargetFix:
    """Compare the special tokens that the tokenizer puts around a target with those that the model needs."""
    probe = tokenizer(text_target="a", return_special_tokens_mask=True)
    drops_first = bool(probe.special_tokens_mask[0]) and probe.input_ids[0] == decoder_start_id
    model_end = model.generation_config.eos_token_id
    end_ids = model_end if isinstance(model_end, list) else [model_end]
    if model_end is None:
        end_ids = [tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id]
    if end_ids == [None]:
        raise SurestepError(
            "Neither the model nor its tokenizer has an end token, so it could not learn to stop. Set eos_token in its "
            "tokenizer_config.json."
        )
    has_end = any(token_id in end_ids for token_id in probe.input_ids[1:])
    end_id = tokenizer.eos_token_id if tokenizer.eos_token_id in end_ids else end_ids[0]
    return TargetFix(drops_first, None if has_end else end_id)


class Seq2SeqEncoder(Encoder):
    """Tokenizes each record into an example. (An `Encoder` is a preprocessor, and not a part of the model.)

    It calls the transformers tokenizer instead of its Rust back end, since only the former handles `text_target`.

    Args:
        tokenizer: The model's tokenizer.
        reader: Reads a record's source and target.
        prefix: A text that goes before each source, such as "summarize: ".
        max_lengths: The maximum number of tokens in a source, and in a target.
        truncation: "keep_start" or "keep_end", for the source. A target always keeps its start.
        languages: The languages that the tokenizer is set to. They only go into the key of the on-disk token cache.
        target_fix: The correction of each target's start and end.
        context_length: The largest number of tokens that the model reads. A target is scored up to that length.
        check_characters: For training data, it is given any sources and targets that have the unknown token, and may
            refuse them.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        reader: Seq2SeqReader,
        prefix: str,
        max_lengths: tuple[int, int],
        truncation: str,
        languages: object,
        target_fix: TargetFix,
        context_length: int,
        check_characters: Callable[[list[tuple[str, str]]], None] | None = None,
    ) -> None:
        super().__init__(tokenizer)
        self.cache_version = (3, context_length, reader.list_targets, reader.allow_unused, check_characters is None)
        self._context_length = context_length
        self._check_characters = check_characters
        self._reader = reader
        self._prefix = prefix
        self._max_source_length, self._max_target_length = max_lengths
        self._truncation = truncation
        self._languages = languages
        self._target_fix = target_fix

    @property
    def settings(self) -> tuple[object, ...]:
        columns = {"source": self._reader.source_column, "target": self._reader.target_column}
        max_lengths = self._max_source_length, self._max_target_length
        settings = "seq2seq", columns, self._prefix, max_lengths, self._truncation, self._languages
        return (*settings, tuple(self._target_fix)) if self._target_fix.changes_targets else settings

    def encode(self, records: Sequence[Record]) -> list[EncodedRecord]:
        pairs = [self._reader(record, self.warnings) for record in records]
        sources = [self._prefix + source for source, _ in pairs]
        targets = [target for _, target in pairs]
        all_source_ids = self.tokenizer(sources, verbose=False).input_ids
        all_target_ids = list(map(self._target_fix.apply, self.tokenizer(text_target=targets, verbose=False).input_ids))
        encoded = []
        with_unknown_token = []
        for record, pair, source_ids, target_ids in zip(records, pairs, all_source_ids, all_target_ids, strict=True):
            if self._has_unknown_token(source_ids) or self._has_unknown_token(target_ids):
                with_unknown_token.append(pair)
                self.warnings.note(record.place, _UNKNOWN_CHARACTERS)
            encoded.append(self._fit(*pair, source_ids, target_ids))
        if with_unknown_token and self._check_characters:
            self._check_characters(with_unknown_token)
        examples = [record.examples[0] for record in encoded]
        self.counts["examples"] += len(examples)
        self.counts["tokens"] += sum(len(example.ids) for example in examples)
        self.counts["labels"] += sum(min(len(ids), self._max_target_length) for ids in all_target_ids)
        return encoded

    def _fit(self, source: str, target: str, source_ids: list[int], target_ids: list[int]) -> EncodedRecord:
        """Return the record with these untruncated ids. A target that is cut for training is still scored whole."""
        record = EncodedRecord((), source, target)
        if len(source_ids) > self._max_source_length:
            source_ids = self._truncate_source(self._prefix + source, source_ids)
            record.cut = Cut.INPUT
            record.cuts_eval_examples = True

        def make_example(target_length: int) -> TokenizedExample:
            kept_ids = self._truncate_target(target, target_length) if len(target_ids) > target_length else target_ids
            ids = np.array(source_ids + kept_ids, np.int32)
            return TokenizedExample(ids, np.arange(len(ids)) >= len(source_ids), _hash_source(source))

        record.examples = [make_example(self._max_target_length)]
        if len(target_ids) > self._max_target_length:
            record.cut = Cut.END_OF_ANSWER
            record.full_length = len(target_ids)
            if self._context_length > self._max_target_length:
                record.eval_examples = [make_example(self._context_length)]
        return record

    def prompts(self, records: Sequence[Record], warnings: DataWarnings) -> list[Prompt]:
        """Return the token ids of each record's source, to generate from."""
        texts = [self._prefix + self._reader.read_source(record) for record in records]
        max_length = self._max_source_length
        prompts = []
        for record, text, ids in zip(records, texts, self.tokenizer(texts, verbose=False).input_ids, strict=True):
            if self._has_unknown_token(ids):
                warnings.note(record.place, _UNKNOWN_CHARACTERS)
            if len(ids) > max_length:
                warnings.note(record.place, f"sources are truncated to max_length {max_length}.")
            prompts.append(tuple(self._truncate_source(text, ids) if len(ids) > max_length else ids))
        return prompts

    def _truncate_source(self, text: str, whole_ids: list[int]) -> list[int]:
        max_length = self._max_source_length
        if self._truncation == "keep_start" or not self._prefix:
            self.tokenizer.truncation_side = "left" if self._truncation == "keep_end" else "right"
            ids = self.tokenizer(text, truncation=True, max_length=max_length).input_ids
            self.tokenizer.truncation_side = "right"  # Targets must be truncated on the right.
            return ids
        # Keep the prefix, and truncate the source text after it from the left.
        prefix_ids = self.tokenizer(self._prefix.rstrip()).input_ids
        prefix_length = min(max_length - 1, common_prefix_length(prefix_ids, whole_ids))
        tail_length = max_length - prefix_length  # This is at least 1.
        return whole_ids[:prefix_length] + whole_ids[-tail_length:]

    def _truncate_target(self, text: str, max_length: int) -> list[int]:
        fix = self._target_fix
        length_before_fix = max_length + fix.drops_first - (fix.end_id is not None)
        self.tokenizer.truncation_side = "right"
        return fix.apply(self.tokenizer(text_target=text, truncation=True, max_length=length_before_fix).input_ids)

    def _has_unknown_token(self, ids: list[int]) -> bool:
        unk_token_id = self.tokenizer.unk_token_id
        return unk_token_id in ids and unk_token_id != self.tokenizer.eos_token_id


def _hash_source(source: str) -> int:
    return int.from_bytes(hashlib.sha256(source.strip().encode()).digest()[:8], signed=True)


# Datasets


class Seq2SeqDataset(TokenDataset):
    """An encoder-decoder's examples. Its counts include the number of different sources."""

    @property
    def counts(self) -> dict[str, int]:
        return super().counts | {"sources": len(np.unique(self.cache.task_values[self.indices]))}

    def _count_labels(self) -> int:
        return sum(len(split_example(self[index]).target) for index in range(len(self)))


def hold_out_by_hash(groups: Groups, share: float) -> np.ndarray:
    """Pick the fraction `share` of the source texts. Sorting them by their hashes gives a random but fixed order."""
    hashes = np.unique(groups.task_values)
    if len(hashes) == 1 and len(groups.task_values) > 1:
        raise SurestepError(f"All rows of {groups.data_name} have the same source. Check --source_column.")
    return np.flatnonzero(np.isin(groups.task_values, hashes[: count_held_out(len(hashes), share, groups.data_name)]))


def read_questions(source: DataSource, dataset: TokenDataset, reader: Seq2SeqReader) -> Iterator[Question]:
    """Yield the prompt and the reference of each example in `dataset`, for metrics such as BLEU that generate text.

    The references are read from the file again, since decoding their tokens would lose truncated and unknown text.
    """
    for index, record in enumerate(select_records(source, dataset.cache.record_of_example[dataset.indices].tolist())):
        example = dataset[index]
        source_ids, target_ids = split_example(example)
        _, reference = reader(record, DataWarnings())
        yield Question(record.place, example.task_value, tuple(source_ids.tolist()), reference.strip(), len(target_ids))


# Batches


class Seq2SeqCollator(Collator):
    """Pads the sources, and shifts the targets to give the decoder's inputs.

    The batch has no `labels`. Its `shift_labels` hold the token that each decoder position must predict, and the
    trainer computes the loss from those. Given `labels`, the model would compute the loss a second time, and under
    ZeRO would do so in 16-bit precision.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", decoder_start_id: int | None) -> None:
        self._pad_token_id = tokenizer.pad_token_id
        self._decoder_start_id = decoder_start_id

    def __call__(self, examples: list[TokenizedExample]) -> Batch:
        return collate_with_questions(examples, self._collate)

    def _collate(self, examples: list[TokenizedExample]) -> Batch:
        sources, targets = zip(*map(split_example, examples), strict=True)
        width = max(map(len, targets))
        decoder_inputs = []
        for target in targets:
            start_id = target[-1] if self._decoder_start_id is None else self._decoder_start_id
            # As in transformers, a shorter row keeps its end token. It matters where experts have a limited capacity.
            decoder_inputs.append([start_id, *target][:width])
        shift_labels = pad_rows(targets, IGNORE_INDEX)
        return {
            **pad_inputs(sources, self._pad_token_id),
            "decoder_input_ids": pad_rows(decoder_inputs, self._pad_token_id),
            "shift_labels": shift_labels,
            LABEL_INDICES: (shift_labels.flatten() != IGNORE_INDEX).nonzero()[:, 0],
            "use_cache": False,
        }

    def describe(self, example: TokenizedExample, tokenizer: "PreTrainedTokenizerBase") -> str:
        source, target = (
            tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False) for ids in split_example(example)
        )
        return f"{source} ⟦{target}⟧"


def probe_decoder_start(model: "PreTrainedModel") -> int | None:
    """Return the token that the decoder starts with, or None for mBART, which starts with its target's last token."""
    if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
        start_id = getattr(model.config, "decoder_start_token_id", None)
        return model.generation_config.decoder_start_token_id if start_id is None else start_id
    # Let the model shift two targets that differ only in their last token. If the shifted rows are equal, they start
    # with a fixed token. If the first row starts with 7, the model has moved the target's last token to the front.
    labels = torch.tensor([[5, 6, 7], [5, 6, 8]])
    with probing(model):
        first_row, second_row = model.prepare_decoder_input_ids_from_labels(labels=labels).tolist()
    if first_row[1:] == [5, 6]:
        if first_row == second_row:
            return first_row[0]
        if first_row[0] == 7:
            return None
    raise SurestepError(
        f"{type(model).__name__} makes its decoder inputs from its labels in a way that seq2seq does not support. "
        "Write your own task for it."
    )
