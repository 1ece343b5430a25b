"""Loads the fixed batches of loop/loss_probe.py and loop/loss_check.py, without changing the datasets.

A batch is loaded under fixed seeds, also for the dataset's own random generators, so that the same code and the same
data give the same batch at every launch. A "cut" is a batch together with two parts into which it is divided.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader

from .. import seeding, snapshot
from ..messages import WrappedLogger
from ..user_types import Batch, Dataset, Example
from .collators import CollateFn
from .containers import map_tensors
from .epochs import set_epoch
from .loader import BatchLoader, load_steps
from .loss_counts import find_tensors, list_paths
from .loss_weights import BatchWeigher
from .memory_hash import hash_value
from .pipeline import DataPipeline
from .plan import MicroBatch, ShuffledPlan, Step
from .sampled_plan import SampledPlan
from .sharded_stream import ShardedPlan
from .stream import get_hf_stages, is_stream
from .user_loader import get_worker_init, unpack_eval_loader

log = WrappedLogger(__name__)

_EVAL_EXAMPLES = 2  # A validation set's batch only has to show the code that evaluation alone runs.
MAX_CUT_EXAMPLES = 8
_MAX_CUTS = 32

LoadedCut = list[tuple[int, Batch]]  # The whole batch and its two parts, each with its number of examples.


class ProbeSource:
    """The dataset and the collator that one fixed batch comes from.

    Attributes:
        is_training: Whether the dataset is the training set.
        has_random_collator: Whether `load_cuts` has seen the collator make other batches under another seed.
    """

    def __init__(self, pipeline: DataPipeline, eval_set: Dataset | None = None) -> None:
        """The source is `eval_set`, or without one the training set."""
        self._pipeline = pipeline
        self.is_training = eval_set is None
        self.has_random_collator = False
        self.dataset = pipeline.data.dataset if eval_set is None else eval_set
        self._loader: BatchLoader = pipeline.batch_loader
        self._size = pipeline.sizes.batch_size
        # Without gradients, twice a micro-batch fits in memory, but the size that "auto" has found is a known limit.
        # Under a token budget, one example may fill a micro-batch.
        most_examples = max(self._size, 2) if pipeline.config.batch_size == "auto" else 2 * self._size
        self._cut_size = 2 if pipeline.sizes.budget else min(most_examples, MAX_CUT_EXAMPLES)
        if eval_set is not None:
            self._size = min(pipeline.config.eval_batch_size or self._size, _EVAL_EXAMPLES)
            self._loader = replace(self._loader, seed_purpose=seeding.EVAL_LOAD, worker_init=get_worker_init(eval_set))
        if isinstance(eval_set, DataLoader):
            with snapshot.preserved_data(eval_set.sampler, eval_set.batch_sampler, exclude=eval_set.dataset):
                self.dataset, collate_fn, loader_size = unpack_eval_loader(eval_set)
            self._size = min(loader_size or 1, _EVAL_EXAMPLES)
            self._loader = replace(self._loader, collate_fn=collate_fn)

    @property
    def user_objects(self) -> list[object]:
        """The objects whose code and state decide the batch."""
        return [self.dataset, self._loader.collate_fn]

    def can_read(self) -> bool:
        """Return whether examples can be read now, and still be there for the run. A generator's cannot."""
        if not is_stream(self.dataset):
            return True
        if isinstance(self._pipeline.plan, ShardedPlan) or hasattr(self.dataset, "__next__"):
            return False  # A stream that shards itself by rank would give each rank another batch.
        mix = self._pipeline.data.mix if self.is_training else None
        return all(
            not is_stream(part) or get_hf_stages(part) or snapshot.Snapshot([part], enters_libraries=True).is_complete
            for part in (mix.datasets if mix is not None else [self.dataset])
        )

    def choose_items(self) -> Sequence[Example]:
        """Return the indices of the batch's examples. For the training set, they are the run's first micro-batch."""
        plan = self._pipeline.plan
        if is_stream(self.dataset):
            return list(range(1 if self._pipeline.sizes.budget else self._size))
        if self.is_training and isinstance(plan, ShuffledPlan):
            sampler = plan.sampler if isinstance(plan, SampledPlan) else None
            with snapshot.preserved_data(sampler, exclude=self.dataset) as before:
                if before.is_complete:
                    plan = copy.copy(plan)
                    plan.sizes = plan.sizes.for_one_rank()
                    items = next(plan.steps([1])).micro_batches[0].items
                    return [item.item() if isinstance(item, np.generic) else item for item in items]
        return spread_indices(len(self.dataset), 1 if self._pipeline.sizes.budget else self._size)

    def load(self, items: Sequence[Example]) -> Batch | None:
        """Return the batch of the examples with these indices, or None if it cannot be loaded."""
        return self._without_trace(lambda: self._load(self._loader, items))

    def load_cuts(self, numbers: range) -> list[LoadedCut] | None:
        """Return the cuts with these `numbers`, or None if no two examples can be read now and put into one batch."""
        return self._without_trace(lambda: self._load_cuts(numbers)) if self.can_read() else None

    def _without_trace(self, load: Callable[[], Batch]) -> Batch | None:
        try:
            with snapshot.preserved_data(*self.user_objects) as before:
                before.seed_generators()
                return load()
        except Exception as error:  # A bad example is reported only if training or evaluation reaches it.
            log.debug(f"The batch for checking the loss cannot be loaded: {type(error).__name__}: {error}")
            return None

    def _load(self, loader: BatchLoader, items: Sequence[Example]) -> Batch:
        """Return the batch of `items`. For a stream, these are ascending positions from its start."""
        loader = replace(loader, dataset=self.dataset, epoch=-1)
        if is_stream(self.dataset):
            if self.is_training:
                set_epoch(self.dataset, loader.seed, 0)
            seeding.reseed(loader.seed, seeding.DRAW)
            items = list(islice(self.dataset, items[0], items[0] + len(items)))
            loader.dataset = None
        return load_outside_training(self._pipeline, loader, items)[0]

    def _load_cuts(self, numbers: range) -> list[LoadedCut] | None:
        groups = self._choose_groups()[numbers.start : numbers.stop]
        if not groups:
            return None
        # The examples are collated where they are read, which may be in a worker.
        collate = partial(_collate_cuts, self._loader.collate_fn, list(map(len, groups)), numbers, self._loader.seed)
        loader = replace(self._loader, collate_fn=collate, weigh=BatchWeigher(len, shift=False))
        cuts, is_random = self._load(loader, [item for group in groups for item in group])
        self.has_random_collator |= is_random
        return [[(size, batch) for size, batch in cut] for cut in cuts] or None

    def _choose_groups(self) -> list[Sequence[Example]]:
        """Return the indices of each cut's examples. They do not depend on the number of ranks."""
        plan = self._pipeline.plan
        size = self._cut_size
        if is_stream(self.dataset):
            return [range(start, start + size) for start in range(0, _MAX_CUTS * size, size)]
        if self.is_training and isinstance(plan, SampledPlan):  # The sampler may keep some examples out, or apart.
            with snapshot.preserved_data(plan.sampler, exclude=self.dataset) as before:
                if not before.is_complete:
                    return []
                plan = copy.copy(plan)
                plan.sizes = plan.sizes.for_one_rank()
                steps = plan.steps(range(1, min(plan.steps_per_epoch, 2 * _MAX_CUTS) + 1))
                batches = [list(micro.items) for step in steps for micro in step.micro_batches]
            groups = [batch[:MAX_CUT_EXAMPLES] for batch in batches if len(batch) > 1]
            groups = groups or [first + second for first, second in zip(batches[::2], batches[1::2], strict=False)]
            return list((groups * _MAX_CUTS)[:_MAX_CUTS])
        # They are drawn from all over the set. In one that is sorted by class, neighbours would be too much alike.
        total = self._pipeline.size if self.is_training else len(self.dataset)
        generator = np.random.default_rng(0)
        return [generator.choice(total, min(size, total), replace=False).tolist() for _ in range(_MAX_CUTS)]


def choose_boundary(size: int, number: int) -> int:
    """Return the number of examples in the first part of a cut. Uneven parts show more about a count than halves."""
    if size >= 6:  # A part of a single example is avoided, since many models cannot take one.
        return (2, size - 3, size - 2, 3)[number % 4]
    return (1, size - 1, size // 2)[number % 3]


def _collate_cuts(
    collate_fn: CollateFn, sizes: Sequence[int], numbers: range, seed: int, examples: list[Example]
) -> tuple[list[LoadedCut], bool]:
    """Return the cuts of consecutive `examples`, and whether the collator is random."""

    def collate(group: list[Example], draw: int) -> tuple[int, Batch]:
        seeding.reseed(seed, seeding.LOAD, 0, draw)
        # A collator may change its examples, or fill the same buffer for every batch.
        return len(group), copy_batch(collate_fn(_copy_examples(group)))

    cuts = []
    is_random = False
    remaining = iter(examples)
    for size, number in zip(sizes, numbers, strict=False):
        group = list(islice(remaining, size))
        if len(group) < 2:
            continue
        boundary = choose_boundary(len(group), number)
        cut = [collate(group, number), collate(group[:boundary], number), collate(group[boundary:], number)]
        whole_hash = hash_value(cut[0][1])
        if whole_hash != hash_value(cut[1][1]):  # Otherwise the dataset's items are batches, of which one is taken.
            cuts.append(cut)
            is_random = is_random or whole_hash != hash_value(collate(group, number + _MAX_CUTS)[1])
    return cuts, is_random


def _copy_examples(examples: list[Example]) -> list[Example]:
    """Return a deep copy. Tensors are cloned, since for a view deepcopy would copy the whole underlying storage."""
    clones: dict[int, torch.Tensor] = {}
    map_tensors(lambda tensor: clones.setdefault(id(tensor), tensor.clone()), examples)
    return copy.deepcopy(examples, memo=clones)


def copy_batch(batch: Batch) -> Batch:
    """Return a copy that the user's code may change in place."""
    return map_tensors(lambda item: item.clone() if torch.is_tensor(item) else copy.deepcopy(item), batch, "to")


def may_point_at_rows(batch: Batch, num_examples: int) -> bool:
    """Return whether the batch holds an ordering of its own rows, as the labels of in-batch negatives are."""
    tensors: list[torch.Tensor] = []
    map_tensors(tensors.append, batch)
    vectors = [tensor for tensor in tensors if tensor.shape == (num_examples,) and tensor.dtype == torch.int64]
    return any(sorted(vector.tolist()) == list(range(num_examples)) for vector in vectors)


def take_rows(batch: Batch, num_examples: int, rows: slice) -> Batch | None:
    """Return some examples of a collated batch, or None unless each of its tensors has one row for each example."""
    tensors: list[torch.Tensor] = []
    map_tensors(tensors.append, batch)
    with_rows = [tensor for tensor in tensors if tensor.ndim and tensor.numel() > 1]
    if not with_rows or any(len(tensor) != num_examples or tensor.layout != torch.strided for tensor in with_rows):
        return None
    taken = map_tensors(lambda tensor: tensor[rows] if tensor.ndim and tensor.numel() > 1 else tensor, batch)
    # A tensor that is still whole lies in an object that `map_tensors` does not enter.
    for path in list_paths(taken):
        if all(kind != "each" for kind, _ in path):
            tensor = find_tensors(taken, path)[0]
            if tensor.numel() > 1 and len(tensor) != len(range(num_examples)[rows]):
                return None
    return taken


def spread_indices(size: int, count: int) -> list[int]:
    """Return up to `count` indices into a dataset of `size` examples, evenly spaced from its first to its last."""
    return np.linspace(0, size - 1, min(size, count)).round().astype(int).tolist()


def load_outside_training(
    pipeline: DataPipeline, loader: BatchLoader, items: Sequence[Example], times: int = 1
) -> list[Batch]:
    """Load the batch of `items` so many `times`, as the first epoch would. The caller restores the dataset's state."""
    steps = [Step.unnumbered(len(items), [MicroBatch(0, items)]) for _ in range(times)]
    for step in steps:
        step.epoch = 1.0
    # If the run has workers, one of them reads. A file that the dataset opened in this process would be inherited by
    # all of the run's workers, which would then share its offset.
    num_workers = min(1, pipeline.config.num_workers)
    loader = replace(loader, seeds_own_generators=False)  # Stored hashes and losses come from the callers' fixed seeds.
    with closing(load_steps(steps, loader, num_workers, pipeline.to_device.device)) as loaded:
        return [step.micro_batches[0].batch for step in loaded]
