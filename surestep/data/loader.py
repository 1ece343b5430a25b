"""Loading: from a planned step to collated, weighed batches. It gives the same in any process.

Loading epoch by epoch, for a dataset that may change between two of them.

A loader reads ahead, and its workers hold copies of the dataset. So each epoch gets a loader of its own, which starts
after the hooks and `set_epoch` have run.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, groupby, islice, takewhile
from typing import Any

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, Subset

from .. import seeding
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..signals import ignore_in_worker
from .batches import BatchWeigher
from .containers import holds_device_tensors
from .plan import MicroBatch, ShuffledPlan, Step

log = WrappedLogger(__name__)


def pause_before(number: int, epoch: float, ends_epoch: bool) -> Step:
    return Step(number, epoch, True, ends_epoch, 0, [], is_pause=True)


def with_set_epoch(dataset: Any) -> list[Any]:
    """The dataset if it has that method. Else those inside torch's wrappers, such as random_split's, that have it."""
    if hasattr(dataset, "set_epoch"):
        return [dataset]
    if isinstance(dataset, Subset):
        return with_set_epoch(dataset.dataset)
    parts = dataset.datasets if isinstance(dataset, ConcatDataset | ChainDataset) else ()
    parts = parts if isinstance(parts, list | tuple) else ()
    return list({id(each): each for part in parts for each in with_set_epoch(part)}.values())


def set_epoch(dataset: Any, seed: int, epoch: int) -> None:
    for place, each in enumerate(with_set_epoch(dataset)):
        seeding.reseed(seed, seeding.EPOCH, epoch, place)
        each.set_epoch(epoch)


def _length(dataset: Any) -> int:
    """A ConcatDataset measures its parts only when it is made."""
    return sum(map(_length, dataset.datasets)) if type(dataset) is ConcatDataset else len(dataset)


def check_length(dataset: Any, planned: int, epoch: int) -> None:
    if (length := _length(dataset)) != planned:
        raise SurestepError(
            f"The training set had {planned} examples, and has {length} in epoch {epoch + 1}. The steps and the "
            "schedule were planned from the first number. Keep the length, and map each index to an example that is "
            "in use, as in examples[index % in_use]. Or make it an IterableDataset, whose passes may have any length."
        )


def with_pauses(plan: ShuffledPlan, numbers: Iterable[int], enter: Callable[[int], None]) -> Iterator[Step]:
    """`enter` is called before an epoch's order is drawn, also by a resume in its middle."""
    per_epoch = plan.steps_per_epoch
    for epoch, its_numbers in groupby(numbers, lambda number: (number - 1) // per_epoch):
        first = next(its_numbers)
        if first == epoch * per_epoch + 1:
            yield pause_before(first, first / per_epoch, per_epoch == 1)
        enter(epoch)
        yield from plan.steps(chain([first], its_numbers))  # noqa: B031


def loaded_between_pauses(
    steps: Iterable[Step], load: Callable[[Iterable[Step]], Generator[Step, None, None]]
) -> Iterator[Step]:
    # groupby reads the pause that ends a stretch, and nothing beyond it.
    for is_pause, stretch in groupby(steps, lambda step: step.is_pause):
        with closing((step for step in stretch) if is_pause else load(stretch)) as loaded:  # noqa: B031
            yield from loaded


_NUMBERS = 256


@dataclass
class BatchLoader(Dataset[Step]):
    """Fills a step's micro-batches, each under its own seed. A loader's workers each get a copy."""

    dataset: Any  # None when the steps carry a stream's examples.
    collate_fn: Callable[[list[Any]], Any]
    weigh: BatchWeigher
    seed: int
    purpose: int
    same_draws: bool = False  # For overfitting one batch.
    epoch: int = -1

    def enter(self, epoch: int) -> None:
        self.epoch = epoch
        set_epoch(self.dataset, self.seed, epoch)

    def collate(self, micro: MicroBatch, examples: list[Any]) -> Any:
        return self.collate_fn(examples)

    def __getitems__(self, step: Step) -> Step:
        dataset = self.dataset
        if self.purpose == seeding.LOAD and (epoch := math.ceil(step.epoch) - 1) != self.epoch:
            self.enter(epoch)
        for micro in step.micro_batches:
            seeding.reseed(self.seed, self.purpose, 0 if self.same_draws else step.number, micro.place)
            if dataset is None:
                examples = list(micro.items)
            elif getattr(dataset, "__getitems__", None):
                examples = dataset.__getitems__(micro.items)
            else:
                examples = [dataset[index] for index in micro.items]
            micro.batch = self.collate(micro, examples)
            micro.weights = self.weigh(micro.batch, len(micro.items))
            if dataset is None:
                micro.items = range(len(examples))  # A worker need not send the examples back.
        return step


def _unchanged(step: Any) -> Any:
    return step


def _start_worker(worker: int) -> None:
    ignore_in_worker()
    seeding.include_device(None)


def _prepared(dataset: Any, **settings: Any) -> Iterable[Any]:
    loader = DataLoader(dataset, generator=torch.Generator(), **settings)  # Else starting it draws from the global one.
    # The plan deals the micro-batches among the ranks, so Accelerate must not shard them again.
    return prepare_data_loader(loader, num_processes=1, process_index=0)


def _items(loader: Iterable[Any]) -> Iterable[Any]:
    """For a loader that is empty, older releases of Accelerate yield None, and fail if they are asked for more."""
    return takewhile(lambda item: item is not None, loader)


def step_numbers(done: int, total: int) -> Iterable[int]:
    """Those of the steps that are left. Only numbers are skipped, so a resume loads no example that it does not use."""
    # Many numbers to a batch: a loader's own work for each would be a twentieth of a small model's step.
    batches = _prepared(range(1, total + 1), batch_size=_NUMBERS, collate_fn=_unchanged)
    return islice(chain.from_iterable(_items(skip_first_batches(batches, done // _NUMBERS))), done % _NUMBERS, None)


def load(
    steps: Iterable[Step], batch_loader: BatchLoader, workers: int, device: torch.device
) -> Generator[Step, None, None]:
    """The steps with their batches filled in. Close the generator to end its workers."""
    if workers and device.type != "cpu" and holds_device_tensors(batch_loader.dataset):
        log.warning(f"The dataset is on the device, where workers cannot read it. It is loaded without the {workers}.")
        workers = 0
    yield from _items(_prepared(batch_loader, batch_sampler=steps, **_settings(workers, device)))


def load_own(reader: Any, workers: int, device: torch.device) -> Generator[Any, None, None]:
    """The items of an IterableDataset that deals itself. Accelerate would have rank 0 read for all."""
    yield from DataLoader(reader, batch_size=None, generator=torch.Generator(), **_settings(workers, device))


def _settings(workers: int, device: torch.device) -> dict[str, Any]:
    pins = device.type == "cuda"
    return {"collate_fn": _unchanged, "num_workers": workers, "pin_memory": pins, "worker_init_fn": _start_worker}
