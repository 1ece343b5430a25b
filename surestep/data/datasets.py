"""`batch_tokens`: what it needs of the data, and what is said where it cannot hold.

The user's datasets, checked against the options before anything is planned.
"""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from .. import seeding
from ..config import Config
from ..errors import SurestepError
from ..messages import WrappedLogger
from .hashing import fingerprint_of
from .mix import Mix, MixedStream, indices_at, refuse_a_wrapped_eval_mix, refuse_a_wrapped_mix
from .plan import Budget
from .stream import is_stream

log = WrappedLogger(__name__)


def named_sets(datasets: Any) -> dict[str, Any]:
    """Each set by the start of its figures' names: "" for a single one, "name/" for those of a mapping or a Mix."""
    refuse_a_wrapped_eval_mix(datasets)
    datasets = datasets.sets if isinstance(datasets, Mix) else datasets
    if isinstance(datasets, Mapping):
        return {f"{name}/": dataset for name, dataset in datasets.items()}
    return {} if datasets is None else {"": datasets}


def as_lengths(lengths: Any, count: int) -> np.ndarray | None:
    if lengths is None:
        return None
    array = np.asarray(lengths)
    if array.shape != (count,) or array.dtype.kind not in "iuf":
        raise SurestepError(
            f"lengths has shape {array.shape}, but the dataset has {count} examples. Give one number for each."
        )
    return array


class TrainingSet:
    """Owns the training examples, and what is known of their lengths and order. `dataset` is None for eval alone."""

    def __init__(self, dataset: Any, lengths: Any, sampler: Any, config: Config, global_batch: int) -> None:
        self.limit = global_batch if config.overfit_batch else config.max_examples  # Only the first so many are used.
        refuse_a_wrapped_mix(dataset)
        if isinstance(dataset, dict) and dataset and all(isinstance(name, str) for name in dataset) and sampler is None:
            raise SurestepError(
                f"The training set is a dict of {', '.join(list(dataset)[:5])}. For several sets, give Mix(sets)."
            )
        self.mix = dataset if isinstance(dataset, Mix) else None
        if self.mix is not None:
            dataset, lengths = self._of_mix(self.mix, lengths, sampler, config)
        if self.limit and dataset is not None and is_stream(dataset):
            with seeding.preserved():
                seeding.reseed(config.seed, seeding.DRAW)
                dataset = list(islice(dataset, self.limit))
        self.dataset = dataset
        self.is_stream = dataset is not None and is_stream(dataset)
        self.size = 0 if dataset is None or self.is_stream else len(dataset)
        self.sampler = sampler
        if sampler is not None and (self.is_stream or config.group_by_length):
            raise SurestepError("A sampler decides the order, so it goes with neither a stream nor group_by_length.")
        if sampler is not None and not config.shuffle:
            raise SurestepError("shuffle is false, but a sampler decides the order. Drop one.")
        if config.stream_sharding == "own" and self.size and not self.limit:
            raise SurestepError(
                "stream_sharding is own, but the training set has a length and indices, and surestep deals those "
                "among the ranks. Leave the option out, or give an IterableDataset."
            )

        if lengths is None:
            lengths = getattr(dataset, "lengths", None)
        self.length_of = lengths if callable(lengths) else None
        has_list_of_lengths = lengths is not None and self.length_of is None
        if self.is_stream and (not config.max_steps or config.group_by_length or has_list_of_lengths):
            raise SurestepError(
                "The training set is a stream, whose length is unknown. Give max_steps, leave group_by_length off, "
                "and give `lengths`, if at all, as a function of one example."
            )
        if self.length_of:
            lengths = [self.length_of(dataset[index]) for index in range(self.size)]
        self.lengths = as_lengths(lengths, self.size) if self.size else None
        if config.group_by_length and self.size and self.lengths is None:
            raise SurestepError(
                "group_by_length needs each example's length. Give `lengths`, or a dataset that has it."
            )

    def _of_mix(self, mix: Mix, lengths: Any, sampler: Any, config: Config) -> tuple[Any, Any]:
        """What is read in its place, and the lengths of that."""
        if sampler is not None and mix.weights:
            raise SurestepError(
                "A sampler, or a DataLoader that does not shuffle, decides the order, and the Mix would lose its "
                "weights. Give the Mix itself."
            )
        if mix.has_stream and config.stream_sharding == "own":
            raise SurestepError("stream_sharding is own, but a Mix needs every rank to read all of each set. Drop one.")
        if mix.has_stream:
            return MixedStream(mix, config.seed, config.shuffle), lengths
        if not self.limit or (self.limit >= len(mix) and not config.overfit_batch):
            return mix, lengths
        # Its first examples by index would all be of one set.
        indices = indices_at(mix, config.seed, False, 0, self.limit)
        indices = np.resize(indices, len(mix)) if config.overfit_batch else indices
        lengths = mix.lengths if lengths is None else lengths
        known = None if callable(lengths) else as_lengths(lengths, len(mix))
        return Subset(ConcatDataset(mix.datasets), indices.tolist()), lengths if known is None else known[indices]

    def mix_identity(self) -> dict[str, Any]:
        """Without the sets' names, which may follow their files'."""
        if self.mix is None:
            return {}
        sizes = [None if is_stream(each) else len(each) for each in self.mix.datasets]
        return {
            "each set's size": sizes,
            "each set's share": [round(each, 9) for each in self.mix.shares.values()],
            "each set's fingerprint": [fingerprint_of(each) or None for each in self.mix.datasets],
        }

    def first_examples(self, count: int) -> list[Any]:
        if self.is_stream:
            return list(islice(self.dataset, count))
        return [self.dataset[index] for index in range(min(count, self.size))]


def _warn_of_longer(which: str, tokens: int) -> None:
    log.warning(
        f"batch_tokens is {tokens:,}, but {which}. Such an example is a micro-batch of its own, and needs more memory "
        "than the others. Raise batch_tokens, or shorten the examples, as max_length does."
    )


class _WatchedLength:
    """A stream's lengths are known only as they come."""

    def __init__(self, length_of: Callable[[Any], int], tokens: int) -> None:
        self.length_of, self.tokens = length_of, tokens
        self._has_warned = False

    def __call__(self, example: Any) -> int:
        length = self.length_of(example)
        if length > self.tokens and not self._has_warned:
            self._has_warned = True
            _warn_of_longer(f"the stream has an example of {length:,}", self.tokens)
        return length


def budget_of(config: Config, data: TrainingSet) -> Budget | None:
    if not (tokens := config.batch_tokens):
        return None
    if (data.size or data.is_stream) and data.lengths is None and not data.length_of:
        raise SurestepError(
            "batch_tokens needs each example's length. Give `lengths`, or a training set that has it, or batch_size."
        )
    if data.lengths is not None and (longer := np.count_nonzero(data.lengths > tokens)):
        _warn_of_longer(f"{longer:,} training example(s) are longer, up to {data.lengths.max():,}", tokens)
    if data.is_stream and data.length_of:
        data.length_of = _WatchedLength(data.length_of, tokens)
    return Budget(tokens, int(config.batch_size) if config.given("batch_size") else None)


@cache
def say_eval_goes_by_count(because: str, batch_size: int) -> None:
    log.warning(
        f"A set to evaluate {because}, so batch_tokens does not hold for it: its batches have {batch_size} examples. "
        "Give eval_batch_size to choose their size."
    )


def eval_lengths(length_of: Callable[[Any], int] | None, dataset: Any, size: int, batch_size: int) -> np.ndarray | None:
    """For a set without `lengths` of its own."""
    if length_of is None:
        say_eval_goes_by_count("has no `lengths`", batch_size)
        return None
    with seeding.preserved():
        seeding.reseed(0, seeding.EVAL_LOAD)  # All ranks must find the same.
        return np.array([length_of(dataset[index]) for index in range(size)])
