"""Builds a language model's datasets from its data sources.

Running text (a plain text file) is cut into blocks of `max_length` tokens. Any other record becomes one example. The
exception is a chat whose template rewrites earlier turns, or whose turns cannot form one token sequence for another
reason: it becomes several examples. With the `packing` option, several examples share a row of the batch.
"""

from collections import Counter
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ...errors import SurestepError
from ...messages import WrappedLogger
from ..context import TaskContext
from ..models.pretrained import embedding_rows
from ..readers.records import RUNNING_TEXT
from ..readers.source import DataSource
from ..text.datasets import TokenDataset, TokenStream, count_held_out
from ..text.examples import chunk_records
from ..text.packing import PackedDataset, TokenBlocks, arrange_rows
from ..text.sources import DataSources
from ..text.template import template_writes_date
from ..text.token_cache import TokenCache, load_or_tokenize
from .encoder import CHAT_COUNT_KEY, PAIR_COUNT_KEY, PIECE_COUNT_KEY, SAME_RECORD, TOOL_CALL_COUNT_KEY, CausalLMEncoder
from .formats import CausalLMReader
from .vocabulary import stop_token_ids

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

log = WrappedLogger(__name__)


class NextTokenDataset(TokenDataset):
    """A language model's examples. The last token of each is only predicted, so it is not part of the input."""

    def __init__(self, cache: TokenCache, indices: np.ndarray) -> None:
        super().__init__(cache, indices)
        self.lengths = np.maximum(1, cache.lengths[indices] - 1)

    def _count_labels(self) -> int:
        # An example's first token is never a target, since no token comes before it.
        return sum(int(self[index].loss_mask[1:].sum()) for index in range(len(self)))


def create_encoder(
    context: TaskContext,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    reader: CausalLMReader,
    max_length: int,
    truncation: str,
) -> CausalLMEncoder:
    """Return the encoder for `model`. It makes the same tokens whenever the run is resumed."""
    start_time = None
    if template_writes_date(tokenizer):
        # Some chat templates write today's date into the prompt. A resume on a later day would then get other tokens,
        # and be refused because its data has changed. So the template is always given the time at which the run began.
        start_time = datetime.fromisoformat(context.persist("date", context.read_start_time().isoformat()))
    stop_ids = [token_id for token_id in stop_token_ids(model) if 0 <= token_id < len(tokenizer)]
    stop_tokens = tokenizer.convert_ids_to_tokens(stop_ids)
    # `persist` returns the stored value after a resume, and False in a new run. storage/migrate.py stores True for a
    # run that an older surestep began. Its data may have records that are errors now, so they are skipped with a
    # warning.
    drops_invalid_records = context.persist("drops invalid records", False)
    return CausalLMEncoder(
        tokenizer, reader, max_length, truncation, stop_tokens, start_time, embedding_rows(model), drops_invalid_records
    )


def adapt_reader(source: DataSource, reader: CausalLMReader, sources: DataSources) -> CausalLMReader:
    """Return the reader for one source.

    If several training sets are mixed, the user's column names only apply to the sets that have those columns, and
    `as_chat` only to the sets that have a prompt and a completion.
    """
    if not sources.columns_apply_to(source, (reader.text, reader.prompt, reader.completion)):
        reader = CausalLMReader(None, None, None, reader.separator, reader.as_chat)
    if sources.is_mix and reader.as_chat and source.first_record and RUNNING_TEXT not in source.first_record.values:
        has_prompt_and_completion = len(reader.columns(source.first_record)) == 2
        reader = replace(reader, as_chat=has_prompt_and_completion)
    return reader


def split_source(
    source: DataSource, encoder: CausalLMEncoder, val_share: float, packing: bool | None = None, is_mixed: bool = False
) -> tuple[TokenBlocks | PackedDataset | TokenDataset, TokenBlocks | TokenDataset]:
    """Tokenize `source`, and return two datasets: the main part, and the last part, which is held out for validation.

    Args:
        source: The records.
        encoder: Turns the records into examples.
        val_share: The fraction to hold out: of the tokens for running text, and otherwise of the examples. With 0, the
            second dataset is empty.
        packing: The `packing` option, if the main part is for training. None means that the main part is for
            evaluation: it is then not packed, and running text is cut into blocks without a random offset.
        is_mixed: Whether the main part will be mixed with other training sets.
    """
    cache = load_or_tokenize(source, encoder)
    max_length = encoder.max_length
    is_running_text = PIECE_COUNT_KEY in cache.counts
    if is_running_text:
        token_count = len(cache.ids)
        boundary = token_count - count_held_out(token_count, val_share, source.name)
        is_for_training = packing is not None
        blocks = TokenBlocks(cache, 0, boundary, max_length, jitter=is_for_training)
        if is_mixed:  # A mix sorts the examples of a step by length, so it needs the lengths of all its sets.
            blocks.lengths = np.full(len(blocks), min(max_length, boundary))
        return blocks, TokenBlocks(cache, boundary, token_count, max_length, jitter=False)

    boundary = len(cache) - count_held_out(len(cache), val_share, source.name)
    trained_token_count = cache.counts["labels"]
    if not trained_token_count:
        raise SurestepError(
            f"No example of {source.name} has a token to train on within max_length {max_length}. "
            "Raise it, set truncation to keep_end, or check that the chats have assistant turns."
        )
    # No chat may be in both parts, so a boundary inside a chat moves back to the chat's first example.
    # `cache.task_values` holds no targets here, but a flag for each example: SAME_RECORD if it continues the previous
    # example's chat.
    while 0 < boundary < len(cache) and cache.task_values[boundary] == SAME_RECORD:
        boundary -= 1
    if not boundary:
        raise SurestepError(f"{source.name} is too small to hold out a part. Give --val_data, or --val_share 0.")
    examples = NextTokenDataset(cache, np.arange(boundary))
    held_out = NextTokenDataset(cache, np.arange(boundary, len(cache)))
    if packing:
        return PackedDataset(examples, max_length), held_out
    return examples, held_out


def stream_source(source: DataSource, encoder: CausalLMEncoder, packing: bool, buffer: int, seed: int) -> TokenStream:
    """Return a stream over `source`, which makes its blocks or packed rows from `buffer` records at a time."""
    arrange = partial(arrange_rows, length=encoder.max_length, packing=packing)
    return TokenStream(source, encoder, arrange, buffer, seed)


def count_record_kinds(dataset: TokenBlocks | PackedDataset | TokenDataset | TokenStream) -> Counter[str]:
    """Return how many chats, tool calls and so on a training set has. For a stream, only the first records count."""
    if not isinstance(dataset, TokenStream):
        return Counter(dataset.cache.counts)
    encoder = dataset.encoder
    encoder.counts = Counter()
    if first_records := next(chunk_records(dataset.source), None):
        encoder.encode(first_records)
        if not (encoder.counts["labels"] or encoder.counts[PIECE_COUNT_KEY]):
            log.warning(
                f"None of the first {len(first_records):,} records of {dataset.source.name} has a token to train on "
                "within max_length. Raise it, or set truncation to keep_end."
            )
    # A stream of chats may have tool calls after its first records, and the model must then stop at the token that ends
    # a call. So one call is assumed for each chat. The number is made up: `find_end_tokens` only tests it for zero.
    assumed_calls = Counter({TOOL_CALL_COUNT_KEY: encoder.counts[CHAT_COUNT_KEY]})
    return encoder.counts + assumed_calls


def find_end_tokens(counts: Counter[str], encoder: CausalLMEncoder) -> list[str]:
    """Return the tokens that the examples with these `counts` end in, at which the trained model must stop."""
    end_tokens = []
    if counts[CHAT_COUNT_KEY]:
        end_tokens.append(encoder.template.ending.token)
    if counts[TOOL_CALL_COUNT_KEY]:
        end_tokens.append(encoder.template.call_ending.token)
    if counts[PAIR_COUNT_KEY] or (counts["examples"] and not counts[CHAT_COUNT_KEY]):
        end_tokens.append(encoder.tokenizer.eos_token)
    return end_tokens
