"""Load the batches of each optimizer step: fetch the examples, collate them, and compute their loss weights.

The steps come from a plan (plan.py), which has chosen each micro-batch's examples. A micro-batch's loss weight is the
number of things that its loss averages over, such as labelled tokens.

The work is done by an ordinary DataLoader, used in an unusual way. Its batch sampler yields the planned steps, so each
"batch of indices" is a whole `Step`, and its dataset is a `BatchLoader`, whose `__getitems__` fills that step in. Every
micro-batch is loaded under its own seed, so the result is the same with any number of workers.
"""

import copy
import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeVar

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import prepare_data_loader
from torch.utils import data

from .. import seeding
from ..messages import WrappedLogger
from ..signals import ignore_stop_signals
from ..user_types import Batch, Dataset, Example
from .collators import CollateFn
from .containers import holds_device_tensors
from .epochs import set_epoch
from .loss_weights import BatchWeigher
from .plan import MicroBatch, Step, Steps

log = WrappedLogger(__name__)

Item = TypeVar("Item")

EVERY_STEP = -1  # As `BatchLoader.inspected_step`, this keeps the examples of all steps.
STEP_NUMBERS_PER_BATCH = 256


@dataclass
class BatchLoader(data.Dataset[Step]):
    """Fills in the micro-batches of a planned step. Each loader worker has a copy of it."""

    dataset: Dataset | None  # It is None for an iterable dataset, whose steps hold examples instead of indices.
    collate_fn: CollateFn
    weigh: BatchWeigher  # It returns a collated batch's loss weights.
    seed: int
    seed_purpose: int  # It goes into every seed: seeding.LOAD for training, and seeding.EVAL_LOAD for an evaluation.
    repeats_random_draws: bool = False  # Whether every step gets the same random draws, as `overfit_batch` needs.
    epoch: int = -1  # The epoch that this copy of the dataset was last set to, or -1 before the first.
    inspected_step: int | None = None  # The step whose micro-batches keep copies of their examples, for `explain`.

    def begin_epoch(self, epoch: int) -> None:
        """Call the dataset's `set_epoch`. This method has another name so that Accelerate does not call it."""
        self.epoch = epoch
        set_epoch(self.dataset, self.seed, epoch)

    def __getitems__(self, step: Step) -> Step:
        """Set the `batch` and the `weights` of each of the step's micro-batches, and return the step."""
        if self.seed_purpose == seeding.LOAD:
            # `step.epoch` counts the epochs that are done after the step, so 0.5 and 1.0 both lie in epoch 0.
            epoch = math.ceil(step.epoch) - 1
            if epoch != self.epoch:
                self.begin_epoch(epoch)
        dataset = self.dataset
        seeded_step = 0 if self.repeats_random_draws else step.number
        for micro in step.micro_batches:
            seeding.reseed(self.seed, self.seed_purpose, seeded_step, micro.index)
            if dataset is None:
                examples = list(micro.items)
            elif getattr(dataset, "__getitems__", None):
                examples = dataset.__getitems__(micro.items)
            else:
                examples = [dataset[index] for index in micro.items]
            if self.inspected_step in (step.number, EVERY_STEP):
                micro.examples = copy.deepcopy(examples)  # The collator may change the originals.
            micro.batch = self.collate(micro, examples)
            micro.weights = self.weigh(micro.batch, len(micro.items))
            if dataset is None:
                micro.items = range(len(examples))  # This saves a worker from sending the raw examples back.
        return step

    def collate(self, micro: MicroBatch, examples: list[Example]) -> Batch:
        """Return the batch for `micro`. A subclass can override this to do more with the examples."""
        return self.collate_fn(examples)


def load_steps(steps: Iterable[Step], batch_loader: BatchLoader, num_workers: int, device: torch.device) -> Steps:
    """Yield the `steps` with their batches filled in. Close the generator to end its workers."""
    if num_workers and device.type != "cpu" and holds_device_tensors(batch_loader.dataset):
        log.warning("The dataset is on the device, where workers cannot read it. It is loaded in the main process.")
        num_workers = 0
    yield from _prepare(_make_data_loader(batch_loader, num_workers, device, steps))


def load_sharded(
    dataset: data.IterableDataset[Item], num_workers: int, device: torch.device
) -> Generator[Item, None, None]:
    """Yield the items of an IterableDataset that shards itself by rank and worker.

    The loader is not prepared by Accelerate, which would have rank 0 read for all ranks.
    """
    yield from _make_data_loader(dataset, num_workers, device, steps=None)


def remaining_step_numbers(steps_done: int, total_steps: int) -> Iterable[int]:
    """Return the step numbers after `steps_done`.

    Accelerate's `skip_first_batches` skips over these numbers and not over data, so a resume loads no unused example.
    """
    # The numbers come in large batches. A DataLoader's overhead for each one would be 5% of a small model's step.
    loader: data.DataLoader[int] = data.DataLoader(
        range(1, total_steps + 1),  # type: ignore[arg-type]
        batch_size=STEP_NUMBERS_PER_BATCH,
        collate_fn=_identity,
        generator=torch.Generator(),
    )
    batches_done, remainder = divmod(steps_done, STEP_NUMBERS_PER_BATCH)
    batches = skip_first_batches(_prepare(loader), batches_done)
    return islice(chain.from_iterable(batches), remainder, None)


def _make_data_loader(
    dataset: data.Dataset[Item], num_workers: int, device: torch.device, steps: Iterable[Step] | None
) -> data.DataLoader[Item]:
    """Return a DataLoader that gives `dataset` one of the `steps` at a time. Without steps, it iterates over it."""
    return data.DataLoader(
        dataset,
        batch_size=None if steps is None else 1,  # With a batch sampler, a DataLoader requires its default of 1.
        batch_sampler=steps,  # type: ignore[arg-type]
        collate_fn=_identity,
        num_workers=num_workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_init_worker,
        generator=torch.Generator(),  # Without one, starting the loader would draw from the global generator.
    )


def _prepare(loader: data.DataLoader[Item]) -> data.DataLoader[Item]:
    # The plan has distributed the micro-batches among the ranks already, so Accelerate must not shard them again.
    return prepare_data_loader(loader, num_processes=1, process_index=0)


def _identity(item: Item) -> Item:
    return item


def _init_worker(worker_id: int) -> None:
    ignore_stop_signals()
    seeding.set_device_generator(None)  # A worker must not touch the GPU, not even to seed it.
