"""A step's examples, one by one: where each comes from, its text, and a batch that holds it alone."""

import copy
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from .. import seeding
from ..data.as_seen import as_seen
from ..data.devices import attributes, has_attributes, map_tensors
from ..data.fetch import Fetcher
from ..data.mix import Mix
from ..data.plan import FILLER, MicroBatch, Step, Weights
from ..data.sharded_stream import ShardedPlan
from .replay import Trainer, standing_in

MOST_VALUES = 12  # A longer array is shown by its shape and range.


@dataclass
class Example:
    """Its figures are those that it has alone, without dropout. They are None if they were not computed."""

    place: str
    index: int | None  # In the training set. A stream's examples have none.
    text: str
    weight: float | None = None  # In the step's mean, such as its number of labels.
    loss: float | None = None
    grad_norm: float | None = None
    fault: str | None = None  # Where a NaN began, or the error that it has raised.


@dataclass
class Single:
    example: Example
    batch: Any
    weights: Weights = field(default_factory=dict)


@dataclass
class _Keeping(Fetcher):
    """Keeps the examples of one step as they were loaded, with their random draws. A collator may change them."""

    wanted: int | None = None  # None for all.
    _is_wanted = False

    def __getitems__(self, step: Step) -> Step:
        self._is_wanted = self.wanted in (None, step.number)
        return super().__getitems__(step)

    def collate(self, micro: MicroBatch, examples: list[Any]) -> Any:
        micro.examples = copy.deepcopy(examples) if self._is_wanted else None
        return super().collate(micro, examples)


@contextmanager
def keeping_examples(trainer: Trainer, step: int) -> Iterator[None]:
    feed = trainer.feed
    is_sharded = isinstance(feed.plan, ShardedPlan)  # Its loader does not know the steps' numbers.
    fetcher = _Keeping(**vars(feed.fetcher), wanted=None if is_sharded else step)
    with ExitStack() as stack:
        for owner in (feed, feed.plan) if is_sharded else (feed,):
            stack.enter_context(standing_in(owner, fetcher=fetcher))
        stack.enter_context(standing_in(feed.left_out, spared=step))
        yield


def _in_words(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray) and getattr(value.dtype, "kind", "f") in "biuf":
        numbers = torch.as_tensor(value).detach().to_dense().cpu()
        if numbers.numel() <= MOST_VALUES and not numbers.is_complex():
            return _in_words(numbers.tolist())
        sizes = numbers.abs() if numbers.is_complex() else numbers.double()
        return f"{list(numbers.shape)} from {sizes.min():.4g} to {sizes.max():.4g}"
    if isinstance(value, Mapping) or has_attributes(value):
        parts = value if isinstance(value, Mapping) else attributes(value)
        return ", ".join(f"{name}: {_in_words(each)}" for name, each in parts.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_in_words, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _text(trainer: Trainer, example: Any, batch: Any) -> str:
    if trainer.tokenizer is not None and isinstance(batch, Mapping) and "input_ids" in batch:
        return as_seen(copy.deepcopy(example), trainer.feed.fetcher.collate_fn, trainer.tokenizer, trainer.model)
    return _in_words(example)


def _place_in(dataset: Any, index: Any) -> str:
    if not isinstance(index, int):
        return f"index {index}"
    if isinstance(dataset, Mix):
        number = bisect_right(dataset.cumulative_sizes, index)
        name, inside = list(dataset.sets.items())[number]
        return f"{name}, {_place_in(inside, index - [0, *dataset.cumulative_sizes][number])}"
    whole = index
    while isinstance(dataset, Subset):
        dataset, whole = dataset.dataset, int(dataset.indices[whole])
    return f"index {index}" + (f" of the Subset, {whole} of its dataset" if whole != index else "")


def _parts(example: Any) -> list[tuple[Any, Any]]:
    """Each with its origin, if a built-in task has made it. Their packed rows are taken apart."""
    if isinstance(example, list) and example and all(callable(getattr(each, "origin", None)) for each in example):
        return [([each], each.origin) for each in example]
    is_ours = type(example).__module__.startswith("surestep.")
    return [(example, example.origin if is_ours else None)]


def _singles_of(trainer: Trainer, step: Step, micro: MicroBatch) -> Iterator[Single]:
    data, fetcher = trainer.feed.data, trainer.feed.fetcher
    for row, (item, whole) in enumerate(zip(micro.items, micro.examples, strict=False)):
        index: Any = item.item() if isinstance(item, torch.Tensor | np.generic) else item
        for example, origin in _parts(whole):
            seeding.reseed(fetcher.seed, seeding.LOAD, step.number, micro.place)
            batch = fetcher.collate_fn([copy.deepcopy(example)])
            if origin:
                place = origin(trainer.tokenizer)
            elif data.is_stream:
                place = f"example {row + 1} of micro-batch {micro.place + 1}"
            else:
                place = _place_in(data.dataset, index)
            has_index = isinstance(index, int) and not data.is_stream
            weights = fetcher.weigh(batch, 1)
            listed = Example(place, index if has_index else None, _text(trainer, example, batch), weights.get("", 0))
            yield Single(listed, map_tensors(torch.Tensor.cpu, batch), weights)


def singles_of(trainer: Trainer, step: Step) -> list[Single]:
    """Of all ranks, in the order of the step's micro-batches. The step must be as `keeping_examples` has loaded it."""
    with seeding.preserved():
        mine = {
            micro.place: list(_singles_of(trainer, step, micro))
            for micro in step.micro_batches
            if micro.place != FILLER
        }
    everyones = {place: singles for theirs in trainer.run.ranks.gather(mine) for place, singles in theirs.items()}
    return [single for place in sorted(everyones) for single in everyones[place]]
