"""Decide which example of a `Mix`, a weighted mixture of datasets ("sets"), comes at each point of a run.

Think of the run as one long row of slots, one for each example that it trains on, counted through all steps and epochs.
Of the first t slots, the first set fills floor(t * share + phase). The share is the set's fraction of the examples, and
the phase is a random offset between 0 and 1 that comes from the seed. The next set takes its share of the remaining
slots in the same way, and so on. So any range of slots holds each set's share to within an example or two, and can be
computed without the slots before it. A step's examples thus follow from the step's number alone.

Each set is read in shuffled passes of its own, so none of its examples is repeated before all of them have been used.
"""

import copy
import math
import sys
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple, TypedDict

import numpy as np
from torch.utils.data import IterableDataset

from .. import seeding
from ..errors import SurestepError
from ..stream_position import StreamPosition
from ..user_types import Dataset, Example
from .epochs import find_epoch_aware_datasets
from .mix import Mix
from .plan import BUCKET_STEPS, BatchSizes, ShuffledPlan, Step, Steps
from .stream import StreamPlan, is_stream

# About this many slots are computed at a time. The shuffled order of a set with fewer examples than this depends on the
# value, so changing it would change the data of resumed runs.
BLOCK_SIZE = 4096


class SetSlots(NamedTuple):
    """The slots that one set fills within a range of slots."""

    slots: np.ndarray  # They are counted from the start of the range.
    filled_before: int  # The number of slots that the set has filled before the range.


def assign_slots(mix: Mix, seed: int, start: int, size: int) -> Iterator[SetSlots]:
    """Yield, for each set in turn, which of the `size` slots from `start` on it fills."""
    shares = list(mix.shares.values())
    # The phases stay clear of 0 and 1, so that rounding cannot give a set one example too many in an epoch.
    phases = np.random.RandomState([seed, seeding.MIX]).uniform(0.01, 0.99, len(shares))
    free_slots = np.arange(size)
    for set_index, (share, phase) in enumerate(zip(shares, phases, strict=True)):
        share_of_free = share / math.fsum(shares[set_index:]) if share else 0.0
        filled = np.floor(np.arange(start, start + len(free_slots) + 1) * share_of_free + phase).astype(np.int64)
        is_taken = np.diff(filled) > 0
        filled_before = int(filled[0])
        yield SetSlots(free_slots[is_taken], filled_before)
        # The next set counts only the slots that this one has left free.
        free_slots = free_slots[~is_taken]
        start -= filled_before


def fill_slots(mix: Mix, seed: int, start: int, size: int, *, shuffle: bool) -> np.ndarray:
    """Return the indices into `mix` of the examples in the `size` slots from `start` on."""
    indices = np.empty(size, np.int64)
    offset = 0
    shuffle_seed = seed if shuffle else None
    for set_index, (slots, filled_before) in enumerate(assign_slots(mix, seed, start, size)):
        set_size = mix.cumulative_sizes[set_index] - offset
        indices[slots] = offset + _draw_from_set(set_index, set_size, filled_before, len(slots), shuffle_seed)
        offset += set_size
    return indices


def _draw_from_set(set_index: int, set_size: int, start: int, count: int, seed: int | None) -> np.ndarray:
    """Return `count` indices into one set, beginning at position `start` of the concatenation of its passes.

    Each pass is a permutation of the set. If `seed` is None, the passes are not shuffled.
    """
    if seed is None or not count:
        return np.arange(start, start + count) % set_size
    passes_per_block = max(1, BLOCK_SIZE // set_size)  # A block's passes share an RNG, which is slow to create.
    block_size = passes_per_block * set_size
    passes = []
    first_block = start // block_size
    last_block = (start + count - 1) // block_size
    for block in range(first_block, last_block + 1):
        generator = np.random.RandomState([seed, seeding.MIX, set_index, block])
        passes += [generator.permutation(set_size) for _ in range(passes_per_block)]
    return np.concatenate(passes)[start % block_size :][:count]


class MixedPlan(ShuffledPlan):
    """The plan for a Mix whose sets all have a length.

    An epoch has as many slots as all sets together have examples. If `drop_last` drops its short last step, the next
    epoch begins with the examples that this step would have held.
    """

    def __init__(
        self, mix: Mix, lengths: np.ndarray | None, sizes: BatchSizes, *, group_by_length: bool, shuffle: bool
    ) -> None:
        super().__init__(len(mix), lengths, sizes, group_by_length=group_by_length)
        self.mix = mix
        self.shuffle = shuffle
        self.size = min(self.size, self.steps_per_epoch * sizes.global_batch)

    def _draw_order(self, epoch: int, generator: np.random.RandomState) -> np.ndarray:
        return fill_slots(self.mix, self.sizes.seed, epoch * self.size, self.size, shuffle=self.shuffle)

    def _group_by_length(
        self, order: np.ndarray, lengths: np.ndarray, epoch: int, generator: np.random.RandomState
    ) -> None:
        """Sort each set's examples by length within each bucket, and then shuffle each bucket's steps, in place.

        A bucket is BUCKET_STEPS consecutive steps.

        An example moves only among its set's slots, so every step keeps its shares. It also stays within its pass, or
        the sorting would bring the copies of an example from several passes into one step.
        """
        step_size = self.sizes.global_batch
        assignments = assign_slots(self.mix, self.sizes.seed, epoch * self.size, len(order))
        for dataset, (slots, filled_before) in zip(self.mix.datasets, assignments, strict=True):
            indices = order[slots]
            passes = (filled_before + np.arange(len(slots))) // len(dataset)
            buckets = slots // (BUCKET_STEPS * step_size)
            order[slots] = indices[np.lexsort((lengths[indices], passes, buckets))]  # It sorts by the last key first.
        steps = order.reshape(-1, step_size)
        for start in range(0, len(steps), BUCKET_STEPS):
            generator.shuffle(steps[start : start + BUCKET_STEPS])

    def examples_in(self, num_steps: int) -> list[int]:
        """Return how many examples each set contributes to the run's first `num_steps` steps."""
        epochs, further_steps = divmod(num_steps, self.steps_per_epoch)
        end = epochs * self.size + further_steps * self.sizes.global_batch
        return [assignment.filled_before for assignment in assign_slots(self.mix, self.sizes.seed, end, 0)]


SetProgress = tuple[int, StreamPosition | None]  # The number of examples read from a set, and where reading resumes.


class MixedStreamState(TypedDict):
    """The state of a MixedStream, as a checkpoint stores it."""

    sets: list[SetProgress]


class MixedStream(IterableDataset[Example]):
    """A Mix that has a stream (a dataset without a length) among its sets, read as one endless stream.

    Each set starts again when it ends. It is read through a StreamPlan of its own, whose steps are single examples, so
    it is resumed in the same way as a stream that is not part of a Mix.
    """

    def __init__(self, mix: Mix, seed: int, *, shuffle: bool) -> None:
        self.mix = mix
        self.seed = seed
        self.fingerprint = mix.fingerprint
        self.refusal = ""  # It is handed to each set's plan. See StreamPlan.
        shuffle_seed = seed if shuffle else None
        self._streams = [
            dataset if is_stream(dataset) else _DatasetAsStream(dataset, set_index, shuffle_seed)
            for set_index, dataset in enumerate(mix.datasets)
        ]
        self._progress = self._make_initial_progress()
        self._resume_from = self._make_initial_progress()  # The next iter() begins here.

    def _make_initial_progress(self) -> list[SetProgress]:
        return [(0, None)] * len(self._streams)

    def state_dict(self) -> MixedStreamState:
        return {"sets": self._progress}

    def load_state_dict(self, state: MixedStreamState) -> None:
        self._resume_from = state["sets"]

    def __iter__(self) -> Iterator[Example]:
        progress = copy.deepcopy(self._resume_from)
        self._progress = progress
        self._resume_from = self._make_initial_progress()
        readers = [self._read_set(set_index, set_progress) for set_index, set_progress in enumerate(progress)]
        slots_filled = sum(num_examples for num_examples, _ in progress)
        for start in count(slots_filled, BLOCK_SIZE):
            set_of_slot = np.empty(BLOCK_SIZE, np.int64)
            for set_index, assignment in enumerate(assign_slots(self.mix, self.seed, start, BLOCK_SIZE)):
                set_of_slot[assignment.slots] = set_index
            for set_index in set_of_slot.tolist():
                try:
                    step: Step = next(readers[set_index])
                except SurestepError as error:
                    raise SurestepError(f'In the dataset "{list(self.mix.sets)[set_index]}": {error}') from error
                progress[set_index] = (step.number, step.stream_position)
                yield step.micro_batches[0].items[0]

    def _read_set(self, set_index: int, progress: SetProgress) -> Steps:
        """Return the rest of one set as endless steps of one example each."""
        num_examples, position = progress
        set_seed = self.seed + ((set_index + 1) << 32)  # Each set's seed differs from the others' and from the run's.
        sizes = BatchSizes(global_batch=1, batch_size=1, seed=set_seed, drop_last=False, rank=0, dp_size=1)
        plan = StreamPlan(self._streams[set_index], None, sizes, total_steps=sys.maxsize)
        plan.refusal = self.refusal
        return plan.steps(count(num_examples + 1), position)


class _DatasetAsStream(IterableDataset[Example]):
    """A set with a length, read as a resumable stream. Each pass has its own order, unless `seed` is None."""

    def __init__(self, dataset: Dataset, set_index: int, seed: int | None) -> None:
        self._dataset = dataset
        self._set_index = set_index
        self._seed = seed
        self._epoch = 0
        self._examples_read = 0  # It counts only the current pass.
        self._resume_from = 0  # The next iter() begins here.

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for dataset in find_epoch_aware_datasets(self._dataset):
            dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        return {"at": self._examples_read}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._resume_from = state["at"]

    def __iter__(self) -> Iterator[Example]:
        start = self._resume_from
        self._resume_from = 0
        size = len(self._dataset)
        order = _draw_from_set(self._set_index, size, self._epoch * size, size, self._seed)
        for offset in range(start, size):
            self._examples_read = offset + 1
            yield self._dataset[int(order[offset])]
