"""Loads batches that hold only copies of one example, to show which dimension of an output grows with the batch.

loop/per_example.py asks for them after a pass over a dataset, if the shapes of that pass leave it open.
"""

from collections.abc import Iterator
from contextlib import closing

import torch

from .. import snapshot
from ..user_types import Batch, Example
from .containers import map_tensors
from .loader import BatchLoader, load_steps
from .plan import MicroBatch, Step, Steps

PROBE_SIZES = (2, 3)  # A batch of one would lose its dimension to a `squeeze()`.


class RowProbe:
    """Remembers the first example of a pass, since an iterable dataset may be readable only once."""

    _first_item: Example  # An index into the dataset, or an iterable dataset's example.
    _batch_loader: BatchLoader

    def watch(self, rounds: Steps, batch_loader: BatchLoader) -> Steps:
        """Yield the planned `rounds` of a pass, which `batch_loader` is going to load."""
        self._batch_loader = batch_loader
        with closing(rounds):
            for number, step in enumerate(rounds):
                if number == 0:
                    self._first_item = _copy_containers(step.micro_batches[0].items[0])
                yield step

    def load(self, num_workers: int, device: torch.device) -> list[Batch]:
        """Return a batch for each of the `PROBE_SIZES`. The dataset and the collator are left as they were."""
        loader = self._batch_loader

        def plan() -> Iterator[Step]:
            for size in PROBE_SIZES:
                yield Step.unnumbered(size, [MicroBatch(0, [_copy_containers(self._first_item) for _ in range(size)])])

        with snapshot.preserved_data(loader.dataset, loader.collate_fn):
            return [step.micro_batches[0].batch for step in load_steps(plan(), loader, min(num_workers, 1), device)]


def _copy_containers(example: Example) -> Example:
    """Return a copy that shares the example's tensors. A collator may take keys out of the mappings that it gets."""
    return map_tensors(lambda tensor: tensor, example)
