"""A language model's training, validation and test sets."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...errors import SurestepError
from ...messages import WrappedLogger
from ..readers.records import RUNNING
from ..readers.source import Source
from ..text.datasets import TokenDataset, TokenStream, held_out
from ..text.packing import Blocks, Packed, arrange_rows
from ..text.sources import DataSources
from ..text.token_cache import chunks, tokenized
from .encoder import CALLS, CHATS, PAIRS, PIECES, SAME_RECORD, LanguageEncoder
from .formats import TextRecordReader

log = WrappedLogger(__name__)


def reader_for(source: Source, read: TextRecordReader, sources: DataSources) -> TextRecordReader:
    """In a mix, the named columns and as_chat hold for the sets that they fit."""
    if not sources.columns_for(source, (read.text, read.prompt, read.completion)):
        read = replace(read, text=None, prompt=None, completion=None)
    if sources.is_mix and read.as_chat and (first := source.first) and RUNNING not in first[1]:
        read = replace(read, as_chat=len(read.columns(first)) > 1)
    return read


def split(
    source: Source, encoder: LanguageEncoder, share: float, packing: bool | None = None, is_mixed: bool = False
) -> tuple[Any, Any]:
    """The source's examples, and the last `share` of them apart. `packing` is None unless they are for training."""
    store, length = tokenized(source, encoder), encoder.max_length
    size = len(store.ids) if PIECES in store.counts else len(store.rows)
    kept = size - held_out(size, share, source.name)
    if PIECES in store.counts:
        first = Blocks(store, 0, kept, length, packing is not None)
        if is_mixed:  # So that a step's examples can be sorted.
            first.lengths = np.full(len(first), min(length, kept))
        return first, Blocks(store, kept, size, length, False)
    if not store.counts["labels"]:
        raise SurestepError(
            f"No example of {source.name} has a token to train on within max_length {length}. "
            "Raise it, set truncation to keep_end, or check that the chats have assistant turns."
        )
    while 0 < kept < size and store.rows[kept, 2] == SAME_RECORD:  # No chat is in both sets.
        kept -= 1
    if not kept:
        raise SurestepError(f"{source.name} is too small to hold out a part. Give --val_data, or --val_share 0.")
    rows = TokenDataset(store, np.arange(kept), 1)
    return Packed(rows, length) if packing else rows, TokenDataset(store, np.arange(kept, size), 1)


def streamed(source: Source, encoder: LanguageEncoder, packing: bool, buffer: int, seed: int) -> TokenStream:
    arrange = partial(arrange_rows, length=encoder.max_length, packing=packing)
    return TokenStream(source, encoder, arrange, buffer, seed)


def counts_of(dataset: Any) -> Counter[str]:
    """What kinds of record it has. A stream is judged by its first ones."""
    if not isinstance(dataset, TokenStream):
        return Counter(dataset.store.counts)
    encoder = dataset.encoder
    encoder.counts = Counter()
    if first := next(chunks(dataset.source), None):
        encoder.encode(first)
        if not (encoder.counts["labels"] or encoder.counts[PIECES]):
            log.warning(
                f"None of the first {len(first):,} records of {dataset.source.name} has a token to train on within "
                "max_length. Raise it, or set truncation to keep_end."
            )
    return encoder.counts + Counter({CALLS: encoder.counts[CHATS]})  # Calls may come later.


def end_tokens(counts: Counter[str], encoder: LanguageEncoder) -> list[str]:
    """Those that the examples end with."""
    ends = [encoder.template.ending.token] if counts[CHATS] else []
    ends += [encoder.template.call_ending.token] if counts[CALLS] else []
    has_texts = counts[PAIRS] or (counts["examples"] and not counts[CHATS])
    return [*ends, encoder.tokenizer.eos_token] if has_texts else ends


def makes_the_same(source: Source, one: LanguageEncoder, other: LanguageEncoder, streaming: bool) -> bool:
    """Whether two encoders make the same examples of a source, or of a stream's first records."""

    def made_by(encoder: LanguageEncoder) -> Any:
        if not streaming:
            return tokenized(source, encoder, quietly=True).fingerprint
        return [(each.ids.tolist(), each.loss_mask.tolist()) for each in encoder.encode(next(chunks(source)))]

    try:
        return made_by(one) == made_by(other)
    except SurestepError:
        return False
