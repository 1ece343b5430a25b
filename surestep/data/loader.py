"""Load the batches of each optimizer step: fetch the examples, collate them, and compute their loss weights.

The steps come from a plan (plan.py), which has chosen each micro-batch's examples. A micro-batch's loss weight is the
number of things that its loss averages over, such as labelled tokens.

The work is done by an ordinary DataLoader, used in an unusual way. Its batch sampler yields the planned steps, so each
"batch of indices" is a whole `Step`, and its dataset is a `BatchLoader`, whose `__getitems__` fills that step in. Every
micro-batch is loaded under its own seed, so the result is the same with any number of workers. That includes the
generators that the dataset and the collator keep for themselves (generators.py).
"""

import copy
import math
import traceback
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import TypeVar

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import prepare_data_loader
from torch.utils import data

from .. import seeding, snapshot
from ..messages import WrappedLogger
from ..signals import ignore_stop_signals
from ..user_types import Batch, Dataset, Example
from .collators import CollateFn
from .containers import holds_device_tensors, take_row
from .edits import load_following_edits
from .epochs import set_epoch
from .generators import OwnGenerators
from .hashing import content_hash
from .loss_weights import BatchWeigher
from .plan import MicroBatch, Step, Steps

log = WrappedLogger(__name__)

Item = TypeVar("Item")

EVERY_STEP = -1  # As `BatchLoader.inspected_step`, this keeps the examples of all steps.
STEP_NUMBERS_PER_BATCH = 256


@dataclass(frozen=True)
class WorkerInit:
    """The `worker_init_fn` of a user's DataLoader, with that loader's dataset and number of workers."""

    function: Callable[[int], None]
    dataset: Dataset
    num_workers: int

    def __call__(self, worker_id: int) -> None:
        # The function looks for the user's dataset in the worker's info, which is frozen and holds surestep's wrapper.
        object.__setattr__(data.get_worker_info(), "dataset", self.dataset)
        self.function(worker_id)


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
    worker_init: WorkerInit | None = None
    # If this is false, the caller has given the dataset's and the collator's own generators fixed seeds.
    seeds_own_generators: bool = True
    _generators: OwnGenerators | None = field(default=None, init=False)  # They are looked for at the next load.

    @property
    def user_objects(self) -> dict[str, object]:
        """The objects whose code and state decide a batch, by the names that begin the paths of their attributes."""
        return {"dataset": self.dataset, "collator": self.collate_fn}

    def forget_generators(self) -> None:
        """Look for the user's generators anew at the next load, since a transform may have been replaced."""
        self._generators = None

    def begin_epoch(self, epoch: int) -> None:
        """Call the dataset's `set_epoch`. This method has another name so that Accelerate does not call it."""
        self.epoch = epoch
        set_epoch(self.dataset, self.seed, epoch, self.seeds_own_generators)
        self.forget_generators()

    def begin_worker(self, worker_id: int) -> None:
        """Prepare this copy in a new loader worker."""
        ignore_stop_signals()
        seeding.set_device_generator(None)  # A worker must not touch the GPU, not even to seed it.
        self.forget_generators()
        if self.worker_init:
            self.worker_init(worker_id)
            if not self.seeds_own_generators:  # The function may have replaced the caller's seeds.
                snapshot.Snapshot(self.user_objects.values(), enters_libraries=True).seed_generators()

    def __getitems__(self, step: Step) -> Step:
        """Set the `batch` and the `weights` of each of the step's micro-batches, and return the step."""
        if self.seed_purpose == seeding.LOAD:
            # `step.epoch` counts the epochs that are done after the step, so 0.5 and 1.0 both lie in epoch 0.
            epoch = math.ceil(step.epoch) - 1
            if epoch != self.epoch:
                self.begin_epoch(epoch)
        if self._generators is None:
            self._generators = OwnGenerators(self.user_objects if self.seeds_own_generators else {})
            if self._generators.count and step.micro_batches:
                self._warm_up(step.micro_batches[0], self._generators)
        seeded_step = 0 if self.repeats_random_draws else step.number
        is_inspected = self.inspected_step in (step.number, EVERY_STEP)
        for micro in step.micro_batches:
            load = partial(self._load, micro, is_inspected)
            self._generators.call_seeded(load, self.seed, self.seed_purpose, seeded_step, micro.index)
            if is_inspected and self._is_collated_at_random(micro, self._generators):
                micro.rows = [(row, self.weigh(row, 1)) for row in self._split_into_rows(micro)]
            if self.dataset is None:
                micro.items = range(len(micro.items))  # This saves a worker from sending the raw examples back.
        return step

    def _warm_up(self, micro: MicroBatch, generators: OwnGenerators) -> None:
        """Load a batch with the generators as the user has seeded them, and drop it.

        What the code draws once and keeps, such as a random projection, is then the same in every process.
        """
        with generators.preserved():
            seeding.reseed(self.seed, self.seed_purpose)
            self._load(replace(micro), is_inspected=False)

    def _load(self, micro: MicroBatch, is_inspected: bool) -> None:
        dataset = self.dataset
        if dataset is None:  # A collator may take keys out of the examples, and this may be called twice.
            examples = [dict(item) if type(item) is dict else item for item in micro.items]
        elif getattr(dataset, "__getitems__", None):
            examples = dataset.__getitems__(micro.items)
        else:
            examples = [dataset[index] for index in micro.items]
        if is_inspected:
            micro.examples = copy.deepcopy(examples)  # The collator may change the originals.
        micro.batch = self.collate(micro, examples)
        micro.weights = self.weigh(micro.batch, len(micro.items))

    def _is_collated_at_random(self, micro: MicroBatch, generators: OwnGenerators) -> bool:
        """Return whether the same examples make another batch under other seeds, as with masked language modelling."""

        def hash_batch() -> str:
            return content_hash(self.collate_fn(copy.deepcopy(list(micro.examples))))

        trained = content_hash(micro.batch)
        with snapshot.preserved_data(self.collate_fn):
            hashes = (generators.call_seeded(hash_batch, self.seed, seeding.LOAD, 0, draw) for draw in range(8))
            return any(other != trained for other in hashes)

    def _split_into_rows(self, micro: MicroBatch) -> list[Batch]:
        """Return each example's part of the batch, or no parts if the batch has not a row for each example."""
        try:
            with snapshot.preserved_data(self.collate_fn):
                single = self.collate_fn(copy.deepcopy(list(micro.examples[:1])))
            count = len(micro.examples)
            return [take_row(micro.batch, single, row, count) for row in range(count)]
        except Exception as error:  # A collator that mixes examples may need several.
            log.debug(f"The batch cannot be split into its examples: {type(error).__name__}: {error}")
            return []

    def collate(self, micro: MicroBatch, examples: list[Example]) -> Batch:
        """Return the batch for `micro`. A subclass can override this to do more with the examples."""
        return self.collate_fn(examples)


def load_steps(steps: Iterable[Step], batch_loader: BatchLoader, num_workers: int, device: torch.device) -> Steps:
    """Yield the `steps` with their batches filled in. Close the generator to end its workers."""
    if num_workers and device.type != "cpu" and holds_device_tensors(batch_loader.dataset):
        log.warning(
            "The dataset is on the training device, where DataLoader workers cannot read it, so it is loaded in the "
            "main process."
        )
        num_workers = 0
    load = partial(_load_steps, batch_loader=batch_loader, num_workers=num_workers, device=device)
    if batch_loader.seed_purpose == seeding.LOAD and batch_loader.dataset is not None:
        yield from load_following_edits(steps, load, batch_loader.user_objects)
    else:
        yield from load(steps)


def _load_steps(steps: Iterable[Step], batch_loader: BatchLoader, num_workers: int, device: torch.device) -> Steps:
    batch_loader.forget_generators()
    first_number = 0
    if num_workers and batch_loader.worker_init:
        steps = iter(steps)
        first = list(islice(steps, 1))
        first_number = first[0].number if first else 0
        steps = chain(first, steps)
    try:
        yield from _prepare(_make_data_loader(batch_loader, batch_loader, num_workers, device, steps, first_number))
    except Exception as error:
        # A worker's error is in a reference cycle with torch's iterator, whose workers would live on until that is
        # collected. They ignore SIGTERM, so the process could then hang when it exits.
        if num_workers:
            traceback.clear_frames(error.__traceback__)
        raise


def load_sharded(
    dataset: data.IterableDataset[Item], batch_loader: BatchLoader, num_workers: int, device: torch.device, epoch: int
) -> Generator[Item, None, None]:
    """Yield the items of an IterableDataset that shards itself by rank and worker, in the pass `epoch`.

    The loader is not prepared by Accelerate, which would have rank 0 read for all ranks.
    """
    yield from _make_data_loader(dataset, batch_loader, num_workers, device, steps=None, start=epoch)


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
    dataset: data.Dataset[Item],
    batch_loader: BatchLoader,
    num_workers: int,
    device: torch.device,
    steps: Iterable[Step] | None,
    start: int,
) -> data.DataLoader[Item]:
    """Return a DataLoader that gives `dataset` one of the `steps` at a time. Without steps, it iterates over it.

    `start` is the number of the step or the pass that the loader begins with.
    """
    generator = torch.Generator()  # Without one, starting the loader would draw from the global generator.
    # It decides the workers' seeds, from which a `worker_init_fn` usually seeds a generator of its own.
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    generator.manual_seed(seeding.mix(batch_loader.seed, seeding.WORKER, start, rank))
    return data.DataLoader(
        dataset,
        batch_size=None if steps is None else 1,  # With a batch sampler, a DataLoader requires its default of 1.
        batch_sampler=steps,  # type: ignore[arg-type]
        collate_fn=_identity,
        num_workers=num_workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=batch_loader.begin_worker,
        generator=generator,
    )


def _prepare(loader: data.DataLoader[Item]) -> data.DataLoader[Item]:
    # The plan has distributed the micro-batches among the ranks already, so Accelerate must not shard them again.
    return prepare_data_loader(loader, num_processes=1, process_index=0)


def _identity(item: Item) -> Item:
    return item
