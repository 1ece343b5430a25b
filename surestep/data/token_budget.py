"""`batch_tokens`: what it needs of the data, and what is said where it cannot hold."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .. import seeding
from ..config import Config
from ..errors import SurestepError
from ..messages import WrappedLogger
from .cuts import Budget
from .datasets import TrainingSet

log = WrappedLogger(__name__)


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
