"""Loads the fixed batches on which loop/loss_probe.py computes its losses, without changing the datasets.

A batch is loaded under fixed seeds, also for the dataset's own random generators, so that the same code and the same
data give the same batch at every launch.
"""

import copy
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
from torch.utils.data import DataLoader

from .. import seeding, snapshot
from ..messages import WrappedLogger
from ..user_types import Batch, Dataset, Example
from .epochs import set_epoch
from .loader import BatchLoader, load_steps
from .pipeline import DataPipeline
from .plan import MicroBatch, ShuffledPlan, Step
from .sampled_plan import SampledPlan
from .sharded_stream import ShardedPlan
from .stream import get_hf_stages, is_stream
from .user_loader import get_worker_init, unpack_eval_loader

log = WrappedLogger(__name__)

_EVAL_EXAMPLES = 2  # A validation set's batch only has to show the code that evaluation alone runs.


class ProbeSource:
    """The dataset and the collator that one fixed batch comes from.

    Attributes:
        is_training: Whether the dataset is the training set.
    """

    def __init__(self, pipeline: DataPipeline, eval_set: Dataset | None = None) -> None:
        """The source is `eval_set`, or without one the training set."""
        self._pipeline = pipeline
        self.is_training = eval_set is None
        self.dataset = pipeline.data.dataset if eval_set is None else eval_set
        self._loader: BatchLoader = pipeline.batch_loader
        self._size = pipeline.sizes.batch_size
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
        try:
            with snapshot.preserved_data(*self.user_objects) as before:
                before.seed_generators()
                return self._load(items)
        except Exception as error:  # A bad example is reported only if training or evaluation reaches it.
            log.debug(f"The probe's batch cannot be loaded: {type(error).__name__}: {error}")
            return None

    def _load(self, items: Sequence[Example]) -> Batch:
        loader = replace(self._loader, dataset=self.dataset, epoch=-1)
        if is_stream(self.dataset):
            if self.is_training:
                set_epoch(self.dataset, loader.seed, 0)
            seeding.reseed(loader.seed, seeding.DRAW)
            items = list(islice(self.dataset, len(items)))
            loader.dataset = None
        return load_outside_training(self._pipeline, loader, items)[0]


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
