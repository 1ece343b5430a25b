"""A run's data: the size of a step, the length of the run, and its loaders."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import seeding
from ..config import Config
from . import stream, user_loader
from .datasets import TrainingSet, as_lengths
from .devices import to_device
from .fetch import Fetcher, load, step_numbers
from .plan import Plan, ShuffledPlan, Sizes, Step, eval_steps


@dataclass(frozen=True)
class Placer:
    """Takes a loaded batch to the device, and through the user's `batch_fn`."""

    device: torch.device
    batch_fn: Callable[[Any], Any] | None

    def __call__(self, batch: Any) -> Any:
        batch = to_device(batch, self.device)
        return batch if self.batch_fn is None else self.batch_fn(batch)


class Feed:
    """Owns the plan, and hands out loaded steps for training and for eval."""

    def __init__(self, config: Config, data: TrainingSet, sizes: Sizes, fetcher: Fetcher, place: Placer) -> None:
        self.config = config
        self.data = data
        self.sizes = sizes
        self.fetcher = fetcher
        self.place = place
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
            return stream.StreamPlan(data.dataset, data.length_of, self.sizes, config.max_steps or 0)
        if isinstance(data.sampler, user_loader.OwnBatches) or (data.sampler is not None and not data.limit):
            return user_loader.SampledPlan(data, self.sizes)
        return ShuffledPlan(self.size, data.lengths, self.sizes, config.group_by_length, config.overfit_batch)

    def identity(self) -> dict[str, Any]:
        """What decides which examples a step holds. A resume must find all of it unchanged."""
        fingerprint = getattr(self.data.dataset, "fingerprint", None)
        return {
            "seed": self.config.seed,
            "global_batch_size": self.sizes.global_batch,
            "drop_last": self.config.drop_last,
            "group_by_length": self.config.group_by_length,
            "dataset length": self.size,
            "data fingerprint": fingerprint if isinstance(fingerprint, str) else None,
        }

    def show_next_step_to(self, watcher: Callable[[Step], None]) -> None:
        self._watchers.append(watcher)

    def train_steps(self, done: int, stream_position: Any) -> Generator[Step, None, None]:
        assert self.plan is not None
        steps = self.plan.steps(step_numbers(done, self.total_steps), stream_position)
        with closing(load(steps, self.fetcher, self.config.num_workers, self.place.device)) as loaded:
            for step in loaded:
                while self._watchers:
                    self._watchers.pop()(step)
                yield step

    def eval_steps(self, dataset: Any, most_batches: int | None) -> tuple[Generator[Step, None, None], int | None]:
        """A pass over `dataset`, and its number of examples if that is known."""
        collate_fn = self.fetcher.collate_fn
        batch_size, first = None, self.first_in_eval.get(id(dataset), {})
        if isinstance(dataset, DataLoader):
            dataset, collate_fn, batch_size = user_loader.for_eval(dataset)
        batch_size = batch_size or self.config.eval_batch_size or self.sizes.batch_size
        size = most_batches and most_batches * batch_size
        if stream.is_stream(dataset):
            steps = stream.eval_steps(dataset, size, batch_size, self.sizes, first)
            dataset = None
        else:
            size = min(len(dataset), size or len(dataset))
            lengths = as_lengths(getattr(dataset, "lengths", None), len(dataset))
            steps = eval_steps(size, lengths, batch_size, self.sizes.rank, self.sizes.world)
        fetcher = replace(self.fetcher, dataset=dataset, collate_fn=collate_fn, purpose=seeding.EVAL_LOAD)
        return load(steps, fetcher, self.config.num_workers, self.place.device), size
