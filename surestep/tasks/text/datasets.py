"""What the built-in tasks' collators share: padding, and showing an example.

The built-in tasks' datasets: rows of a token store, or a stream that tokenizes as it goes.
"""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ...data.datasets import named_sets
from ...errors import SurestepError
from ..readers.records import DataWarnings, Record
from ..readers.source import Source
from .token_cache import Encoded, Encoder, TokenCache, chunks, encoded, report


class TokenDataset:
    def __init__(self, store: TokenCache, indices: Any = None, spare: int = 0) -> None:
        """`spare` tokens of each example are not inputs: a language model's last token is only predicted."""
        self.store, self.indices = store, np.arange(len(store.rows)) if indices is None else indices
        self.lengths = np.maximum(1, store.rows[self.indices, 1] - spare)
        self.fingerprint = hashlib.sha256(store.fingerprint.encode() + self.indices.tobytes()).hexdigest()[:16]
        self.spare = spare

    @property
    def counts(self) -> dict[str, int]:
        rows = self.store.rows[self.indices]
        labels = sum(int(self[index].loss_mask[1:].sum()) for index in range(len(self))) if self.spare else len(rows)
        return {"examples": len(rows), "tokens": int(rows[:, 1].sum()), "labels": labels}

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Encoded:
        return self.store[self.indices[index]]


def records_at(source: Source, numbers: Collection[int]) -> Iterator[Record]:
    """In the source's order."""
    wanted = set(numbers)
    return (record for number, record in islice(enumerate(source), max(wanted, default=-1) + 1) if number in wanted)


class LabelledTokenDataset(TokenDataset):
    """Each example's labels follow its tokens, and its `label` is the number of those tokens."""

    def __init__(self, store: TokenCache, indices: Any = None) -> None:
        super().__init__(store, indices)
        self.lengths = store.rows[self.indices, 2]

    @property
    def counts(self) -> dict[str, int]:
        whole, tokens = self.store.rows[self.indices, 1:].sum(0).tolist()
        return {"examples": len(self), "tokens": tokens, "labels": whole - tokens}


def tokens_before_labels(example: Encoded) -> int:
    return example.label


class TokenStream(IterableDataset[Any]):
    """Reads `buffer` records at a time and shuffles within them. A resume tokenizes none of the earlier ones."""

    def __init__(
        self,
        source: Source,
        encoder: Encoder,
        arrange: Callable[[list[Encoded]], list[Any]],
        buffer: int,
        seed: int | None,
    ) -> None:
        self.source, self.arrange, self.buffer, self.seed = source, arrange, buffer, seed
        self.encoder = copy.copy(encoder)  # With counts of its own, since several streams may be read in turns.
        self.fingerprint = hashlib.sha256(repr((source.digest(), encoder.settings, buffer)).encode()).hexdigest()[:16]
        self.epoch = 0
        self._at = self._resume_at = (0, 0)
        self._said: set[str] = set()

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        return {"at": self._at}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resume_at = state["at"]

    def __iter__(self) -> Iterator[Any]:
        (first, skip), self._resume_at = self._resume_at, (0, 0)
        self.encoder.counts, self.encoder.findings = Counter(), DataWarnings()
        for number, chunk in islice(enumerate(chunks(self.source, self.buffer)), first, None):
            examples = self.arrange([example for part in chunks(chunk) for example in encoded(self.encoder, part)])
            self._report(len(chunk), number == first)
            if self.seed is not None:
                np.random.RandomState([self.seed, self.epoch, number]).shuffle(examples)
            for index in range(skip if number == first else 0, len(examples)):
                self._at = number, index + 1
                yield examples[index]

    def _report(self, records: int, is_first: bool) -> None:
        """The first buffer's counts, and after that only what is new."""
        warnings = self.source.findings.by_kind() | self.encoder.findings.by_kind()
        new = [text for kind, text in warnings.items() if kind not in self._said]
        self._said.update(warnings)
        if self.seed is not None and (is_first or new):
            name = f"{self.source.name}, {records:,} streamed records" if is_first else f"{self.source.name}, so far"
            report(name, self.encoder.counts, new)


def tokens_needed(datasets: Iterable[Any], tokenizer: Any, rows: int) -> int:
    """The rows that an embedding must have for them. The data is only looked at if `rows` might be too few."""
    if len(tokenizer) <= rows:
        return rows
    sets = [each for dataset in datasets for each in named_sets(dataset).values()]
    return max(
        (int(each.store.ids.max()) + 1 if hasattr(each, "store") else len(tokenizer) for each in sets), default=0
    )


def held_out(count: int, share: float, name: str) -> int:
    """How many of `count` go to validation."""
    if share and count < 2:
        raise SurestepError(f"{name} is too small to hold out a part. Give --val_data, or --val_share 0.")
    return min(count - 1, count - int(round(count * (1 - share), 6))) if share else 0


def spread_share(labels: np.ndarray, count: int) -> np.ndarray:
    """`count` examples, spread evenly over the labels. The last ones would not do: files come sorted by label."""
    order = np.random.RandomState(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    return np.sort(order[((np.arange(count) + 0.5) * len(labels) / max(1, count)).astype(int)])


def split_evenly(
    store: TokenCache, kind: type[TokenDataset], share: float, name: str
) -> tuple[TokenDataset, TokenDataset]:
    """For training and for validation, with the same spread of each example's `label`."""
    apart = spread_share(store.rows[:, 2], held_out(len(store.rows), share, name))
    return kind(store, np.setdiff1d(np.arange(len(store.rows)), apart)), kind(store, apart)


class Collator(ABC):
    """A `collate_fn` that can say what it trains on."""

    task_in_words = ""  # A line of the banner.

    @abstractmethod
    def __call__(self, examples: list[Any]) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self, example: Any, tokenizer: Any) -> str:
        """For `--dry_run`: as the model will see it, with the trained-on part in ⟦⟧."""


def padded(rows: Sequence[Any], filling: int) -> torch.Tensor:
    """On the right."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    values = np.full(real.shape, filling, np.int64)
    values[real] = np.concatenate(rows)
    return torch.from_numpy(values)


def with_mask(rows: Sequence[Any], padding: int) -> dict[str, Any]:
    lengths = np.array([len(row) for row in rows])
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    return {"input_ids": padded(rows, padding), "attention_mask": torch.from_numpy(mask)}
