"""A run's data: the size of a step, the length of the run, and its loader."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..config import Config
from . import stream, user_loader
from .containers import to_device
from .datasets import TrainingSet
from .loader import BatchLoader, check_length, load, loaded_between_pauses, step_numbers, with_pauses, with_set_epoch
from .mix import Mix, MixedPlan
from .plan import BatchSizes, Plan, ShuffledPlan, SkippedSteps, Step
from .sharded_stream import Gather, ShardedPlan
from .stream_checks import SameOnAllRanks


@dataclass(frozen=True)
class BatchToDevice:
    """Takes a loaded batch to the device, and through the user's `batch_fn`."""

    device: torch.device
    batch_fn: Callable[[Any], Any] | None
    train_batch_fn: Callable[[Any], Any] | None

    def __call__(self, batch: Any, for_training: bool = False) -> Any:
        batch = to_device(batch, self.device)
        batch = batch if self.batch_fn is None else self.batch_fn(batch)
        return self.train_batch_fn(batch) if for_training and self.train_batch_fn else batch


class DataPipeline:
    """Owns the plan, and hands out loaded steps for training."""

    def __init__(
        self,
        config: Config,
        data: TrainingSet,
        sizes: BatchSizes,
        batch_loader: BatchLoader,
        place: BatchToDevice,
        gather: Gather,
    ) -> None:
        self.config = config
        self.data = data
        self.sizes = sizes
        self.batch_loader = batch_loader
        self.place = place
        self.gather = gather
        self.left_out = SkippedSteps(config.skip_steps)
        self.compared: set[int] = set()  # The id() of each eval set that the ranks have compared.
        self._watchers: list[Callable[[Step], None]] = []
        self.first_in_eval: dict[int, dict[str, str]] = {}  # The digest of each validation stream, by its id().
        self.size = min(data.size, config.max_examples or data.size)
        self.plan = None if data.dataset is None else self._plan()
        self.steps_per_epoch = self.plan.steps_per_epoch if self.plan else 0
        self.total_steps = self.steps_for(config.max_steps, config.num_epoch)

    def steps_for(self, max_steps: int | None, num_epoch: float) -> int:
        return max_steps or math.ceil(round(num_epoch * self.steps_per_epoch, 6))

    def _plan(self) -> Plan:
        config, data = self.config, self.data
        if data.is_stream:
            plan = stream.StreamPlan(data.dataset, data.length_of, self.sizes, config.max_steps or 0)
            is_own = config.stream_sharding == "own"
            return (
                ShardedPlan(plan, self.batch_loader, config.num_workers, self.place.device, self.gather)
                if is_own
                else plan
            )
        if isinstance(data.sampler, user_loader.UserBatchSampler) or (data.sampler is not None and not data.limit):
            return user_loader.SampledPlan(data, self.sizes)
        if isinstance(data.dataset, Mix):
            return MixedPlan(data.dataset, data.lengths, self.sizes, config.group_by_length, config.shuffle)
        period = self.sizes.global_batch if config.overfit_batch else None if config.shuffle else self.size
        return ShuffledPlan(self.size, data.lengths, self.sizes, config.group_by_length, period)

    def identity(self) -> dict[str, Any]:
        """What decides which examples a step holds. A resume must find all of it unchanged."""
        fingerprint = getattr(self.data.dataset, "fingerprint", None)
        return {
            "seed": self.config.seed,
            "global_batch_size": self.sizes.global_batch,
            "drop_last": self.config.drop_last,
            "group_by_length": self.config.group_by_length,
            **({} if self.config.shuffle or self.data.is_stream else {"shuffle": False}),
            "dataset length": self.size,
            "data fingerprint": fingerprint if isinstance(fingerprint, str) else None,
            **self.data.mix_identity(),
        }

    def show_next_step_to(self, watcher: Callable[[Step], None]) -> None:
        self._watchers.append(watcher)

    def train_steps(self, done: int, stream_position: Any, has_epoch_hooks: bool) -> Generator[Step, None, None]:
        """Where the dataset may change between epochs, each one begins with a pause."""
        plan, numbers = self.plan, step_numbers(done, self.total_steps)
        assert plan is not None
        loading = partial(
            load, batch_loader=self.batch_loader, workers=self.config.num_workers, device=self.place.device
        )
        if isinstance(plan, stream.StreamPlan):
            plan.pauses = has_epoch_hooks
            plan.watcher = SameOnAllRanks(plan, not done, self.gather) if self.sizes.dp_size > 1 else None
        if isinstance(plan, ShuffledPlan) and (has_epoch_hooks or with_set_epoch(self.data.dataset)):
            steps = with_pauses(plan, numbers, self._enter)
        else:
            steps = plan.steps(numbers, stream_position)
        steps = self.left_out.emptying(steps)
        loaded: Any = steps if isinstance(plan, ShardedPlan) else loaded_between_pauses(steps, loading)
        with closing(loaded):
            for step in loaded:
                while self._watchers and not (step.is_pause or step.is_left_out):
                    self._watchers.pop()(step)
                yield step

    def _enter(self, epoch: int) -> None:
        self.batch_loader.enter(epoch)
        if not isinstance(self.plan, user_loader.SampledPlan):  # A sampler's own length is checked.
            check_length(self.data.dataset, self.data.size, epoch)
