"""The datasets of the text tasks.

`TokenDataset` is a selection of the examples in a token cache, which holds a tokenized data set on disk. `TokenStream`
tokenizes records (the rows of a data file) as it reads them, for data that is too large to cache.
"""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, TypedDict

import numpy as np
from torch.utils.data import IterableDataset

from ...extension import named_sets
from ...user_types import Dataset
from ..readers.records import Record
from ..readers.source import DataSource
from .accounts import TRAINED, describe_uses
from .examples import Encoder, FixedOrigin, TokenizedExample, chunk_records
from .ledger import Ledger
from .token_cache import TokenCache, log_statistics

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

StreamItem = TokenizedExample | list[TokenizedExample]  # A list is a row of packed examples.


class TokenDataset:
    """The examples of a token cache at `indices`, or all of them.

    The engine reads `lengths` to group examples into batches, and `fingerprint` to notice that the data has changed.
    """

    def __init__(self, cache: TokenCache, indices: np.ndarray | None = None) -> None:
        self.cache = cache
        self.indices = np.arange(len(cache)) if indices is None else indices
        self.lengths = np.maximum(1, cache.lengths[self.indices])
        self.fingerprint = hashlib.sha256(cache.fingerprint.encode() + self.indices.tobytes()).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> TokenizedExample:
        return self.cache[self.indices[index]]

    @property
    def counts(self) -> dict[str, int]:
        """The sizes that `--dry_run` shows."""
        tokens = int(self.cache.lengths[self.indices].sum())
        return {"examples": len(self), "tokens": tokens, "labels": self._count_labels()}

    def _count_labels(self) -> int:
        """Return the number of targets that the loss covers. By default, each example has one."""
        return len(self)


class LabelledTokenDataset(TokenDataset):
    """A dataset whose examples have several labels each, such as a tag for each word.

    An example's `ids` holds its tokens, followed by its labels. Its `task_value` field is the number of tokens.
    """

    def __init__(self, cache: TokenCache, indices: np.ndarray | None = None) -> None:
        super().__init__(cache, indices)
        self.lengths = cache.task_values[self.indices]

    @property
    def counts(self) -> dict[str, int]:
        tokens = int(self.lengths.sum())
        labels = int(self.cache.lengths[self.indices].sum()) - tokens
        return {"examples": len(self), "tokens": tokens, "labels": labels}


def tokens_before_labels(example: TokenizedExample) -> int:
    """Return the number of tokens in an example whose `ids` end with its labels, as in `LabelledTokenDataset`."""
    return example.task_value


class StreamState(TypedDict):
    """What a checkpoint stores of a `TokenStream`."""

    at: tuple[int, int]  # The number of the current buffer, and how many of its items have been yielded.


class TokenStream(IterableDataset[StreamItem]):
    """Tokenizes a source one buffer of records at a time, and shuffles within each buffer.

    When a run resumes, the stream skips the earlier buffers without tokenizing them.

    Args:
        source: The file or dataset to read records from.
        encoder: Tokenizes the records into examples.
        ledger: Decides which records are left out.
        arrange: Makes the items to yield from the examples of one buffer, for example by packing them.
        buffer_size: The number of records in a buffer.
        seed: Decides the shuffling, together with the epoch and the number of the buffer. With None, the stream is not
            shuffled, and logs nothing.
    """

    def __init__(
        self,
        source: DataSource,
        encoder: Encoder,
        ledger: Ledger,
        arrange: Callable[[list[TokenizedExample]], Iterable[StreamItem]],
        buffer_size: int,
        seed: int | None,
    ) -> None:
        self.source = source
        self.encoder = copy.copy(encoder)  # Several streams may be read alternately, and each needs its own counts.
        self.seed = seed
        self.epoch = 0
        fingerprint_inputs: tuple[object, ...] = source.digest(), encoder.settings, buffer_size
        if encoder.warnings.differs_from_format_1:  # The ledger has encoded the first records, which shows that.
            fingerprint_inputs += ("corrected",)
        self.fingerprint = hashlib.sha256(repr(fingerprint_inputs).encode()).hexdigest()[:16]
        self._find_uses = ledger.uses_in_stream
        self._uses: Counter[str] = Counter()  # How the records of the current pass have been used so far.
        self._arrange = arrange
        self._buffer_size = buffer_size
        self._position = (0, 0)
        self._resume_position = (0, 0)
        self._reported: set[str] = set()

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def state_dict(self) -> StreamState:
        return {"at": self._position}

    def load_state_dict(self, state: StreamState) -> None:
        """Make the next pass start where `state` was taken."""
        self._resume_position = state["at"]

    def __iter__(self) -> Iterator[StreamItem]:
        first_buffer, first_item = self._resume_position
        self._resume_position = (0, 0)
        self.encoder.reset_statistics()
        self._uses = Counter()
        buffers = enumerate(chunk_records(self.source, self._buffer_size))
        for number, records in islice(buffers, first_buffer, None):
            items = list(self._arrange(self._encode(records)))
            is_first = number == first_buffer
            if self.seed is not None:
                self._report(is_first)
                np.random.RandomState([self.seed, self.epoch, number]).shuffle(items)  # type: ignore[arg-type]
            for index in range(first_item if is_first else 0, len(items)):
                self._position = number, index + 1
                yield items[index]

    def _encode(self, records: list[Record]) -> list[TokenizedExample]:
        """Tokenize `records`, and set each example's `origin` to the file and line that it comes from."""
        examples = []
        for chunk in chunk_records(records):
            encoded = self.encoder.encode_or_leave_out(chunk)
            uses = self._find_uses(encoded)
            self._uses.update(uses)
            for record, result, use in zip(chunk, encoded, uses, strict=True):
                for example in result.examples if use == TRAINED else ():
                    example.origin = FixedOrigin(record.place)
                    examples.append(example)
        return examples

    def _report(self, is_first: bool) -> None:
        """Log the counts after a pass's first buffer, and after a later one if it has a new warning or reason."""
        warnings = self.source.warnings.keyed_messages() | self.encoder.warnings.keyed_messages()
        new_warnings = [message for key, message in warnings.items() if key not in self._reported]
        has_new_use = not self._reported.issuperset(self._uses)
        self._reported.update(warnings, self._uses)
        if is_first or new_warnings or has_new_use:
            title = f"{self.source.name}, {self._uses.total():,} streamed records ({describe_uses(self._uses)})"
            log_statistics(title, self.encoder.counts, new_warnings)


def select_records(source: Iterable[Record], indices: Collection[int]) -> Iterator[Record]:
    """Yield the records at `indices`, in the order of the source. Reading stops after the last of them."""
    wanted = set(indices)
    for index, record in enumerate(islice(source, max(wanted, default=-1) + 1)):
        if index in wanted:
            yield record


def required_embedding_rows(datasets: Iterable[Dataset], tokenizer: "PreTrainedTokenizerBase", rows: int) -> int:
    """Return how many rows the embedding needs for the tokens in `datasets`.

    `rows` is the embedding's current size. If that covers the whole tokenizer, it is returned without reading the data.
    """
    if len(tokenizer) <= rows:
        return rows
    required = 0
    for dataset in datasets:
        for part in named_sets(dataset).values():
            # A stream has no cache to look at, and may hold any token.
            rows_for_part = int(part.cache.ids.max()) + 1 if hasattr(part, "cache") else len(tokenizer)
            required = max(required, rows_for_part)
    return required
