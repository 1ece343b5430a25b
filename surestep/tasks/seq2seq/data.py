"""An encoder-decoder's batches.

From records with a source and a target to examples.

An example holds the source's tokens, and then the target's, which are marked. Its label is a hash of the source.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...data.batches import IGNORED
from ...errors import SurestepError
from ...losses.hf_caller import PLACES
from ..generate import Prompt
from ..generation_metrics import Question, with_questions
from ..readers.records import DataWarnings, Record, as_list, as_text, column_name, named, only
from ..readers.source import Source
from ..text.datasets import Collator, TokenDataset, held_out, padded, records_at, with_mask
from ..text.sources import DataSources
from ..text.token_cache import Encoded, TokenCache

PAIRS = (
    ("source", "target"), ("src", "tgt"), ("source_text", "target_text"), ("input", "output"), ("input", "target"),
    ("inputs", "targets"), ("input_text", "target_text"), ("prompt", "completion"), ("prompt", "response"),
    ("question", "answer"), ("text", "summary"), ("document", "summary"), ("dialogue", "summary"),
    ("article", "summary"), ("article", "highlights"), ("mr", "ref"),
)  # fmt: skip
KNOWN = {name for pair in PAIRS for name in pair}
_FLAGS = "--source_column and --target_column"
_LISTED = (
    "targets look like lists, and each is taken as one text, with its brackets. "
    "If they hold several references, give each a row of its own, with the same source."
)


def _opened(record: Record) -> Record:
    """Translation sets keep their languages in one column, as in {"translation": {"en": ..., "de": ...}}."""
    place, values = record
    if not isinstance(inside := values.get("translation"), dict):
        return record
    others = {name: value for name, value in values.items() if name != "translation"}
    return place, others | {column_name(name): value for name, value in inside.items()}


@dataclass(frozen=True)
class Seq2SeqReader:
    """Owns the user's choice of columns."""

    source: str | None
    target: str | None

    def fitted_to(self, source: Source, sources: DataSources) -> "Seq2SeqReader":
        is_nested = source.first and _opened(source.first) is not source.first
        return (
            self if is_nested or sources.columns_for(source, (self.source, self.target)) else Seq2SeqReader(None, None)
        )

    def _column(self, record: Record, side: int, needs_both: bool) -> str:
        if given := (self.source, self.target)[side]:
            return named(record, ("source_column", "target_column")[side], given)
        other, values = (self.target, self.source)[side], record[1]
        there = [pair for pair in PAIRS if pair[side] in values and pair[side] != column_name(other or "")]
        found = [pair for pair in there if pair[1 - side] in values] or (there if other or not needs_both else [])
        return only(record, list({pair[side]: 0 for pair in found}), ("the source", "the target")[side], _FLAGS)

    def source_of(self, record: Record) -> str:
        place, values = record = _opened(record)
        column = self._column(record, 0, False)
        return as_text(place, column, values[column])

    def __call__(self, record: Record, findings: DataWarnings) -> tuple[str, str]:
        place, values = record = _opened(record)
        source, target = columns = self._column(record, 0, True), self._column(record, 1, True)
        findings.unused(values, columns)
        texts = as_text(place, source, values[source]), as_text(place, target, values[target])
        if as_list(texts[1]):
            findings.note(place, _LISTED)
        return texts


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.strip().encode()).digest()[:8], signed=True)


class Seq2SeqEncoder:
    def __init__(
        self,
        tokenizer: Any,
        read: Seq2SeqReader,
        prefix: str,
        lengths: tuple[int, int],
        truncation: str,
        languages: Any,
    ) -> None:
        """`lengths` are the most tokens of a source and of a target."""
        self.tokenizer, self.read, self.prefix = tokenizer, read, prefix
        self.lengths, self.truncation = lengths, truncation
        self.settings = "seq2seq", vars(read), prefix, lengths, truncation, languages
        self.counts: Counter[str] = Counter()
        self.findings = DataWarnings()
        self.edition = 1

    def _tokens(
        self, records: Sequence[Record], texts: list[str], side: int, findings: DataWarnings
    ) -> list[list[int]]:
        """Through transformers' own call, which knows how a target differs from a source."""
        tokenizer, most = self.tokenizer, self.lengths[side]
        key, what, option = (("text", "sources", "max_length"), ("text_target", "targets", "max_target_length"))[side]
        found = tokenizer(**{key: texts}, verbose=False).input_ids
        tokenizer.truncation_side = "left" if self.truncation == "keep_end" and not side else "right"
        for index, (place, _) in enumerate(records):
            if tokenizer.unk_token_id in found[index] and tokenizer.unk_token_id != tokenizer.eos_token_id:
                can = "write" if side else "read"
                findings.note(place, f"{what} have characters that the tokenizer lacks, and the model cannot {can}.")
            if len(found[index]) > most:
                findings.note(place, f"{what} are cut to {most} tokens. Raise {option} to keep them whole.")
                found[index] = self._cut(key, texts[index], most, side)
        tokenizer.truncation_side = "right"
        return found

    def _cut(self, key: str, text: str, most: int, side: int) -> list[int]:
        if side or self.truncation == "keep_start" or not self.prefix:
            return self.tokenizer(**{key: text}, truncation=True, max_length=most).input_ids
        # The prefix stays, and the source loses its start.
        whole, start = self.tokenizer(text, verbose=False).input_ids, self.tokenizer(self.prefix.rstrip()).input_ids
        kept = min(most - 1, next((at for at, token in enumerate(start) if token != whole[at]), len(start)))
        return whole[:kept] + whole[kept - most :]

    def prompts(self, records: Sequence[Record], findings: DataWarnings) -> list[Prompt]:
        texts = [self.prefix + self.read.source_of(record) for record in records]
        return list(map(tuple, self._tokens(records, texts, 0, findings)))

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        pairs = [self.read(record, self.findings) for record in records]
        sources = self._tokens(records, [self.prefix + source for source, _ in pairs], 0, self.findings)
        targets = self._tokens(records, [target for _, target in pairs], 1, self.findings)
        labels = sum(map(len, targets))
        self.counts.update({"examples": len(pairs), "tokens": sum(map(len, sources)) + labels, "labels": labels})
        return [
            Encoded(source + target, [0] * len(source) + [1] * len(target), _hash(text))
            for source, target, (text, _) in zip(sources, targets, pairs, strict=True)
        ]


def sides(example: Encoded) -> tuple[Any, Any]:
    size = len(example.ids) - np.count_nonzero(example.loss_mask)
    return example.ids[:size], example.ids[size:]


def length_of(example: Encoded) -> int:
    return len(example.ids)


class Seq2SeqDataset(TokenDataset):
    @property
    def counts(self) -> dict[str, int]:
        labels = sum(len(sides(self[index])[1]) for index in range(len(self)))
        return super().counts | {"labels": labels, "sources": len(np.unique(self.store.rows[self.indices, 2]))}


def split(store: TokenCache, share: float, name: str) -> tuple[Seq2SeqDataset, Seq2SeqDataset]:
    """By their sources, so that none is in both sets. The order of their hashes is as good as a random one."""
    of_rows = store.rows[:, 2]
    sources = np.unique(of_rows)
    if share and len(sources) == 1 < len(of_rows):
        raise SurestepError(f"All rows of {name} have the same source. Check --source_column.")
    is_apart = np.isin(of_rows, sources[: held_out(len(sources), share, name)])
    return Seq2SeqDataset(store, np.flatnonzero(~is_apart)), Seq2SeqDataset(store, np.flatnonzero(is_apart))


def questions(source: Source, rows: TokenDataset, read: Seq2SeqReader) -> Iterator[Question]:
    """References are the file's own texts. Tokens would have lost what is cut, or unknown to the tokenizer."""
    for index, record in enumerate(records_at(source, rows.indices.tolist())):
        (prompt, target), reference = sides(rows[index]), read(record, DataWarnings())[1].strip()
        yield Question(record[0], rows[index].label, tuple(prompt.tolist()), reference, len(target))


def _start_token(model: Any) -> int | None:
    """With which the decoder begins. None for mBART, which begins with its target's last token."""
    if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.config.decoder_start_token_id
    one, other = model.prepare_decoder_input_ids_from_labels(labels=torch.tensor([[5, 6, 7], [5, 6, 8]])).tolist()
    if one[1:] != [5, 6] or (one != other and one[0] != 7):
        raise SurestepError(f"{type(model).__name__} shifts its labels in a way of its own. Write a task for it.")
    return one[0] if one == other else None


class Seq2SeqCollator(Collator):
    """The model is given no labels, or it would compute the loss too, and in 16 bits under ZeRO."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.padding, self.start = tokenizer.pad_token_id, _start_token(model)

    def _batch(self, examples: list[Encoded]) -> dict[str, Any]:
        sources, targets = zip(*map(sides, examples), strict=True)
        shifted = [[target[-1] if self.start is None else self.start, *target[:-1]] for target in targets]
        of_decoder = {"decoder_input_ids": padded(shifted, self.padding), "shift_labels": padded(targets, IGNORED)}
        labelled = (of_decoder["shift_labels"].flatten() != IGNORED).nonzero()[:, 0]
        return with_mask(sources, self.padding) | of_decoder | {PLACES: labelled, "use_cache": False}

    def __call__(self, examples: list[Encoded]) -> dict[str, Any]:
        return with_questions(examples, self._batch)

    def describe(self, example: Encoded, tokenizer: Any) -> str:
        source, target = (tokenizer.decode(list(each), clean_up_tokenization_spaces=False) for each in sides(example))
        return f"{source} ⟦{target}⟧"
