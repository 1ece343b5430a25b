"""A user's own DataLoader or sampler: it decides the order, and the engine still seeds, deals and weighs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .. import seeding
from ..config import Config
from ..errors import SurestepError
from ..messages import WrappedLogger
from .datasets import TrainingSet
from .plan import BatchSizes, ShuffledPlan, Step
from .stream import is_stream

log = WrappedLogger(__name__)

HOLDS = (
    "Your sampler decides the order. A run resumes to the same bits, and agrees across layouts, as long as that order "
    "comes from the global generators, the sampler's `generator` or set_epoch(), and not from the rank."
)


def _single(convert: Callable[[Any], Any], examples: list[Any]) -> Any:
    return convert(examples[0])


def _collate_of(loader: data.DataLoader[Any]) -> Callable[..., Any]:
    # With batch_size=None, the dataset's items are batches already.
    return loader.collate_fn if loader.batch_sampler is not None else partial(_single, loader.collate_fn)


def _has_own_batches(loader: data.DataLoader[Any]) -> bool:
    return loader.batch_sampler is not None and type(loader.batch_sampler) is not data.BatchSampler


def _is_plain_shuffle(sampler: Any, dataset: Any) -> bool:
    return type(sampler) is data.RandomSampler and not sampler.replacement and len(sampler) == len(dataset)


@dataclass(frozen=True)
class UserBatchSampler:
    """Stands for a sampler that gives whole micro-batches."""

    batch_sampler: Any


def with_options_of(loader: data.DataLoader[Any], config: Config) -> Config:
    """The options, with a training loader's settings for those that the user has not given."""
    batcher: Any = loader.batch_sampler
    settings = {"num_workers": loader.num_workers, "drop_last": getattr(batcher, "drop_last", loader.drop_last)}
    changes = {name: value for name, value in settings.items() if not config.given(name)}
    if batcher is None or _has_own_batches(loader):
        if config.batch_tokens:
            raise SurestepError("batch_tokens is given, but your loader makes its own batches. Drop one.")
        changes["batch_size"] = 1  # One of the loader's own batches.
    elif not config.given("batch_size"):
        changes["batch_size"] = batcher.batch_size
    return config.changed(changes)


def take_apart(loader: data.DataLoader[Any], sampler: Any, shuffle: bool) -> tuple[Any, Callable[..., Any], Any]:
    """A training loader's dataset, collator and sampler. A `sampler` that was given beside it wins."""
    batcher: Any = loader.batch_sampler
    batched = _has_own_batches(loader)
    if batched or batcher is None:
        log.info("Your loader makes its own batches, so global_batch_size and the banner count batches, not examples.")
    its_sampler = batcher if batched else loader.sampler if batcher is None else batcher.sampler
    if loader.worker_init_fn is not None:
        log.warning(
            "Your loader's worker_init_fn is not called. surestep seeds every batch itself. Move anything else that it "
            "does, such as opening files or choosing a worker's shards, into the dataset."
        )
    if is_stream(loader.dataset):
        log.info("surestep uses your loader's stream, collator and settings.")
    elif _is_plain_shuffle(its_sampler, loader.dataset):
        if not shuffle:
            raise SurestepError("shuffle is false, but your loader shuffles. Drop one.")
        log.info(
            "surestep uses your loader's dataset, collator and settings, and orders it by `seed`. Every promise holds."
        )
    elif sampler is None and (shuffle or type(its_sampler) is not data.SequentialSampler):
        sampler = its_sampler
    return loader.dataset, _collate_of(loader), UserBatchSampler(sampler) if batched else sampler


def for_eval(loader: data.DataLoader[Any]) -> tuple[Any, Callable[..., Any], int | None]:
    """An eval loader's examples, each once, its collator, and its batch size."""
    dataset, batcher = loader.dataset, loader.batch_sampler
    whole = isinstance(loader.sampler, data.SequentialSampler | data.DistributedSampler) or _is_plain_shuffle(
        loader.sampler, dataset
    )
    if not is_stream(dataset) and (_has_own_batches(loader) or not whole):
        indices = loader.sampler if batcher is None else [index for batch in batcher for index in batch]
        dataset = data.Subset(dataset, sorted({int(index) for index in indices}))
    return dataset, _collate_of(loader), 1 if batcher is None else getattr(batcher, "batch_size", None)


class SampledPlan(ShuffledPlan):
    """Each epoch's order is drawn whole from the sampler, under that epoch's seed."""

    def __init__(self, training_set: TrainingSet, sizes: BatchSizes) -> None:
        if training_set.limit:
            raise SurestepError(
                "overfit_batch and max_examples count examples, and cannot cut a batch_sampler's batches. Drop one."
            )
        self.batched = isinstance(training_set.sampler, UserBatchSampler)
        self.sampler = sampler = training_set.sampler.batch_sampler if self.batched else training_set.sampler
        self.parts = [sampler, *filter(None, [getattr(sampler, "sampler", None)])]
        if any(getattr(part, "num_replicas", 1) > 1 for part in self.parts) or not hasattr(sampler, "__len__"):
            raise SurestepError(
                f"The sampler, a {type(sampler).__name__}, must have a length and give the whole epoch on every rank. "
                "surestep deals the examples among the ranks itself, so leave out any DistributedSampler."
            )
        super().__init__(len(sampler), None if self.batched else training_set.lengths, sizes)
        log.info(HOLDS)

    def order(self, epoch: int) -> np.ndarray:
        seeding.reseed(self.sizes.seed, seeding.ORDER, epoch)
        for part in self.parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(int(torch.randint(2**31, ())))
        self.drawn = list(self.sampler)
        if len(self.drawn) != self.size:
            raise SurestepError(
                f"The sampler gave {len(self.drawn)} items in epoch {epoch + 1}, but its len() was {self.size}."
            )
        return np.arange(self.size) if self.batched else np.asarray(self.drawn)

    def steps(self, numbers: Iterable[int], position: Any = None) -> Iterator[Step]:
        for step in super().steps(numbers):
            if self.batched:
                first = (step.number - 1) % self.steps_per_epoch * self.sizes.global_batch
                step.examples = sum(map(len, self.drawn[first : first + step.examples]))
                for micro in step.micro_batches:
                    micro.items = list(self.drawn[micro.items[0]])
            yield step
