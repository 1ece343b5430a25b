"""Decide which examples each step holds, in the order that a user's sampler or batch sampler gives.

Each epoch is drawn from the sampler all at once, under that epoch's seed. A batch sampler's `len()` is often only an
estimate, as when it fills batches up to a number of tokens. So its epochs are drawn ahead and counted, and each gets as
many steps as it needs. If an epoch later has another number of batches than was counted, which can happen when hooks
change the sampler, its batches are spread over the planned steps. None is ever left out for that reason.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from .. import seeding, snapshot
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..stream_position import StreamPosition
from ..user_types import Example
from .datasets import TrainingSet, UserBatchSampler
from .generators import OwnGenerators
from .plan import BatchSizes, ShuffledPlan, Step, StepPlace, Steps

log = WrappedLogger(__name__)

# A batch sampler whose len() has been right for this many epochs, or for this many indices, is believed from then on.
_EPOCHS_TO_TRUST = 32
_INDICES_TO_TRUST = 2_000_000


class SampledPlan(ShuffledPlan):
    """The plan for a training set with a sampler. With a batch sampler, the sizes count batches and not examples."""

    def __init__(self, training_set: TrainingSet, sizes: BatchSizes) -> None:
        if training_set.limit:
            raise SurestepError(
                "overfit_batch and max_examples count examples, and cannot split the batches of a batch_sampler. "
                "Remove either the option or the batch_sampler."
            )
        sampler: Any = training_set.sampler
        self.yields_batches = isinstance(sampler, UserBatchSampler)
        self.sampler = sampler.batch_sampler if self.yields_batches else sampler
        self._dataset = training_set.dataset
        self._epochs_drawn = 0
        self._epoch_ends = [0]  # For each epoch that has been counted, the number of steps up to its end. 0 is first.
        self._trusts_length = not self.yields_batches  # Whether the later epochs have `steps_per_epoch` steps.

        self._samplers = [self.sampler]
        inner_sampler = getattr(self.sampler, "sampler", None)  # A batch sampler usually wraps one.
        if inner_sampler is not None:
            self._samplers.append(inner_sampler)
        is_distributed = any(getattr(part, "num_replicas", 1) > 1 for part in self._samplers)
        if is_distributed or not hasattr(self.sampler, "__len__"):
            raise SurestepError(
                f"The sampler, a {type(self.sampler).__name__}, must have a length and give the whole epoch on every "
                "rank. surestep distributes the examples among the ranks itself, so leave out any DistributedSampler."
            )
        super().__init__(len(self.sampler), None if self.yields_batches else training_set.lengths, sizes)
        log.info("Your sampler decides the order. Its random generators are seeded for each epoch from `seed`.")

    # Drawing from the sampler

    def draw(self, epoch: int, seeds_own_generators: bool = True) -> list[Example]:
        """Return the indices, or the batches of indices, that the sampler yields when it is set to `epoch`."""
        seeding.reseed(self.sizes.seed, seeding.ORDER, epoch)
        if seeds_own_generators:
            OwnGenerators({"sampler": self.sampler}, self._dataset).seed(self.sizes.seed, seeding.ORDER, epoch)
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            generator = getattr(sampler, "generator", None)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(int(torch.randint(2**31, ())))
        # A batch sampler may yield one list again and again, which it empties and fills.
        return [sample.copy() if type(sample) is list else sample for sample in self.sampler]

    def _draw_for_training(self, epoch: int) -> list[Example]:
        """Draw `epoch`, and first any earlier ones that this process has missed because it has resumed.

        A sampler may count its epochs, or shuffle one list again in each. torch's own keep no such state.
        """
        is_stateless = all(type(part).__module__.startswith(("torch.", "builtins")) for part in self._samplers)
        if not is_stateless:
            for missed in range(self._epochs_drawn, epoch):
                self.draw(missed)
        self._epochs_drawn = epoch + 1
        return self.draw(epoch)

    def order(self, epoch: int) -> np.ndarray:
        indices = self._draw_for_training(epoch)
        if len(indices) != self.size:
            raise SurestepError(
                f"The sampler gave {len(indices)} items in epoch {epoch + 1}, but its len() was {self.size}."
            )
        return np.asarray(indices)

    # Counting a batch sampler's steps

    def count_steps(self, num_epoch: float) -> int:
        self._count_epochs(lambda ends: len(ends) - 1 >= num_epoch)
        whole_epochs = math.floor(num_epoch)
        if whole_epochs + 1 >= len(self._epoch_ends):
            counted = len(self._epoch_ends) - 1
            return self._epoch_ends[-1] + super().count_steps(num_epoch - counted)
        start, end = self._epoch_ends[whole_epochs : whole_epochs + 2]
        return start + math.ceil(round((num_epoch - whole_epochs) * (end - start), 6))

    def plan_length(self, max_steps: int | None, num_epoch: float) -> None:
        """Count the epochs of the whole run now, while the sampler is still as the user has made it."""
        if max_steps:
            self.locate(max_steps)
        else:
            self.count_steps(num_epoch)
        if len(self._epoch_ends) > 1:
            self.steps_per_epoch = self._epoch_ends[1]

    def locate(self, number: int) -> StepPlace:
        self._count_epochs(lambda ends: ends[-1] >= number)
        if number > self._epoch_ends[-1]:  # Every epoch so far has had as many batches as len() says.
            return super().locate(number)
        epoch = bisect_left(self._epoch_ends, number) - 1
        start, end = self._epoch_ends[epoch : epoch + 2]
        length = end - start
        return StepPlace(epoch, number - start - 1, length, (epoch * length + number - start) / length)

    def _count_epochs(self, is_enough: Callable[[list[int]], bool]) -> None:
        """Fill in `_epoch_ends` until it `is_enough`, or until len() can be believed. The sampler is left unchanged."""
        if self._trusts_length or is_enough(self._epoch_ends):
            return
        ends = [0]
        num_indices = 0
        is_regular = True
        with snapshot.preserved_data(self.sampler, exclude=self._dataset) as before:
            self._trusts_length = not before.is_complete  # Drawing ahead might use the sampler up.
            while not (self._trusts_length or is_enough(ends)):
                batches = self.draw(len(ends) - 1)
                rounding = math.floor if self.sizes.drop_last else math.ceil
                ends.append(ends[-1] + max(1, rounding(len(batches) / self.sizes.global_batch)))
                num_indices += sum(map(len, batches))
                is_regular &= len(batches) == self.size
                self._trusts_length = is_regular and (len(ends) > _EPOCHS_TO_TRUST or num_indices > _INDICES_TO_TRUST)
        self._epoch_ends = ends

    # The steps

    def steps(self, numbers: Iterable[int], position: StreamPosition | None = None) -> Steps:
        if not self.yields_batches:
            yield from super().steps(numbers)
            return
        batches = None
        for number in numbers:
            place = self.locate(number)
            if batches is None or place.step_in_epoch == 0:
                batches = self._draw_for_training(place.epoch)
                if not batches:
                    raise SurestepError(
                        f"The batch sampler gave no batch in epoch {place.epoch + 1}. Each call of iter() must restart "
                        "it from the beginning."
                    )
            yield self._make_step(number, place, self._select_batches(batches, place))

    def _select_batches(self, batches: list[list[Example]], place: StepPlace) -> list[list[Example]]:
        """Return those of an epoch's `batches` that belong to the step at `place`."""
        step_size = self.sizes.global_batch
        index = place.step_in_epoch
        rounding = math.floor if self.sizes.drop_last else math.ceil
        if rounding(len(batches) / step_size) == place.steps_in_epoch:
            return batches[index * step_size : (index + 1) * step_size]
        if index == 0:
            log.info(
                f"The batch sampler gives {len(batches):,} batches in epoch {place.epoch + 1}, which is not what was "
                f"counted at the start. They are spread over the {place.steps_in_epoch:,} steps that were planned."
            )
        start, end = (math.ceil(len(batches) * edge / place.steps_in_epoch) for edge in (index, index + 1))
        return batches[start:end]

    def _make_step(self, number: int, place: StepPlace, batches: list[list[Example]]) -> Step:
        starts_epoch = place.step_in_epoch == 0
        if not batches:  # The epoch has fewer batches than steps.
            return Step(number, place.epochs_done, starts_epoch, place.ends_epoch, 0, [], is_skipped=True)
        # `batch_size` is 1, so each of the sampler's batches becomes the one item of a micro-batch.
        step = self.sizes.make_step(number, place.epochs_done, starts_epoch, place.ends_epoch, batches, None)
        step.examples = sum(map(len, batches))
        for micro in step.micro_batches:
            micro.items = list(micro.items[0])
        return step
