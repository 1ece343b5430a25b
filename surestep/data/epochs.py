"""Support datasets that change between epochs, through `set_epoch` or through a callback's epoch hooks.

A DataLoader reads ahead, and its workers hold copies of the dataset, so they would miss such a change. For these
datasets, the plan (which yields the steps to load) therefore inserts a marker before each epoch: an empty `Step` at
which loading stops. The training loop runs the hooks when it gets the marker, and only then does a new DataLoader start
on the epoch.
"""

from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import chain, groupby

from torch.utils.data import ChainDataset, ConcatDataset, Subset

from .. import seeding
from ..errors import SurestepError
from ..user_types import Dataset
from .generators import OwnGenerators
from .plan import ShuffledPlan, Step, Steps


def epoch_marker(number: int, epoch: float, *, ends_epoch: bool = False) -> Step:
    """Return the marker that precedes step `number`, the first of an epoch. `epoch` and `ends_epoch` are that step's.

    The epoch hooks thus see the same values as they would on the step itself.
    """
    return Step(
        number, epoch, starts_epoch=True, ends_epoch=ends_epoch, examples=0, micro_batches=[], is_epoch_marker=True
    )


def plan_with_markers(plan: ShuffledPlan, numbers: Iterable[int], begin_epoch: Callable[[int], None]) -> Steps:
    """Yield the steps with these `numbers`, with a marker before each epoch.

    `begin_epoch` is called after the marker and before the epoch is shuffled. If the run resumes in the middle of an
    epoch, that epoch gets no marker, but `begin_epoch` is still called.
    """
    for epoch, epoch_numbers in groupby(numbers, lambda number: plan.locate(number).epoch):
        first = next(epoch_numbers)
        place = plan.locate(first)
        if place.step_in_epoch == 0:
            yield epoch_marker(first, place.epochs_done, ends_epoch=place.ends_epoch)
        begin_epoch(epoch)
        yield from plan.steps(chain([first], epoch_numbers))  # noqa: B031


def load_between_markers(steps: Iterable[Step], load: Callable[[Iterable[Step]], Steps]) -> Steps:
    """Yield the markers as they are, and the steps between two markers through one call of `load`."""
    # groupby reads as far as the marker that ends a group, so no loader can read ahead into the next epoch.
    for is_marker, group in groupby(steps, lambda step: step.is_epoch_marker):
        if is_marker:
            yield from group
        else:
            with closing(load(group)) as loaded:
                yield from loaded


def set_epoch(dataset: Dataset, seed: int, epoch: int, seeds_own_generators: bool = False) -> None:
    """Call `set_epoch` on the dataset, or on those inside it, under a seed that is the same in every process."""
    for index, part in enumerate(find_epoch_aware_datasets(dataset)):
        seeding.reseed(seed, seeding.EPOCH, epoch, index)
        generators = OwnGenerators({"dataset": part} if seeds_own_generators else {})
        with generators.seeded(seed, seeding.EPOCH, epoch, index):
            part.set_epoch(epoch)


def find_epoch_aware_datasets(dataset: Dataset) -> list[Dataset]:
    """Return the dataset if it has `set_epoch`. Otherwise look for such datasets inside torch's wrappers."""
    if hasattr(dataset, "set_epoch"):
        return [dataset]
    if isinstance(dataset, Subset):
        return find_epoch_aware_datasets(dataset.dataset)
    # A ChainDataset may hold a generator of datasets, which a search would use up.
    if not isinstance(dataset, ConcatDataset | ChainDataset) or not isinstance(dataset.datasets, list | tuple):
        return []
    by_id = {}  # Several Subsets may wrap the same dataset.
    for part in dataset.datasets:
        for inner in find_epoch_aware_datasets(part):
            by_id[id(inner)] = inner
    return list(by_id.values())


def check_length(dataset: Dataset, planned_length: int, epoch: int) -> None:
    """Raise an error if the dataset no longer has the length that the run's steps were planned from."""
    length = _measure_length(dataset)
    if length != planned_length:
        raise SurestepError(
            f"The training set had {planned_length} examples at the start, but has {length} in epoch {epoch + 1}. The "
            "steps and the schedule were planned from the first number. Keep the length constant, and map each index "
            "to an example that is in use, as in examples[index % in_use]. Or make it an IterableDataset, whose passes "
            "may have any length."
        )


def _measure_length(dataset: Dataset) -> int:
    if type(dataset) is ConcatDataset:  # Its own len() still has the lengths that its parts had when it was made.
        return sum(map(_measure_length, dataset.datasets))
    return len(dataset)
