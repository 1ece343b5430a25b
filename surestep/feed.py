"""A trainer's data: the size of a step, the length of the run, and its loaders."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from . import seeding
from .backend import Backend
from .data import Fetcher, collate, load, shifts_labels
from .errors import SurestepError
from .plan import Plan, Step, eval_steps


def global_batch_size(backend: Backend, stored: int | None) -> int:
    config, world = backend.config, backend.world
    accumulation = config.gradient_accumulation_steps
    implied = config.batch_size * (accumulation or 1) * world
    if config.global_batch_size is None:
        return stored or implied
    if accumulation and implied != config.global_batch_size and stored is None:
        raise SurestepError(
            f"global_batch_size is {config.global_batch_size}, but batch_size {config.batch_size} x "
            f"gradient_accumulation_steps {accumulation} x {world} processes is {implied}. Give only one of the two."
        )
    return config.global_batch_size


class Feed:
    def __init__(
        self, backend: Backend, dataset: Any, stored: dict[str, Any], *,
        collate_fn: Callable[..., Any] | None, batch_weight: Callable[..., Any] | None, lengths: Any,
    ) -> None:  # fmt: skip
        self.backend, self.config, self.dataset = backend, backend.config, dataset
        config = self.config
        self.global_batch = global_batch_size(backend, stored.get("identity", {}).get("global_batch_size"))
        self.batch_size = config.batch_size
        self.fetcher = Fetcher(
            dataset, collate_fn or collate, batch_weight, shifts_labels(backend.model), config.seed, seeding.LOAD
        )
        self.size = len(dataset) if dataset is not None else 0
        self.total_steps = self.steps_per_epoch = 0
        if dataset is not None:
            self.plan = Plan(
                self.size, getattr(dataset, "lengths", None) if lengths is None else lengths,
                global_batch=self.global_batch, batch_size=self.batch_size, seed=config.seed,
                drop_last=config.drop_last, rank=backend.rank, world=backend.world,
            )  # fmt: skip
            self.steps_per_epoch = self.plan.steps_per_epoch
            self.total_steps = config.max_steps or math.ceil(round(config.num_epoch * self.steps_per_epoch, 6))

    @property
    def accumulation(self) -> int:
        return math.ceil(self.global_batch / self.batch_size / self.backend.world)

    def identity(self) -> dict[str, Any]:
        """What decides which examples a step holds. A resume must find all of it unchanged."""
        fingerprint = getattr(self.dataset, "fingerprint", None)
        return {
            "seed": self.config.seed,
            "global_batch_size": self.global_batch,
            "drop_last": self.config.drop_last,
            "dataset length": self.size,
            "data fingerprint": fingerprint if isinstance(fingerprint, str) else None,
        }

    def train_steps(self, done: int) -> Iterator[Step]:
        steps = self.plan.steps(done, self.total_steps)
        return load(steps, self.fetcher, self.config.num_workers, self.backend.device)

    def eval_steps(self, dataset: Any) -> tuple[Iterator[Step], int | None]:
        """A pass over `dataset`, and its number of examples."""
        backend, size = self.backend, len(dataset)
        batch_size = self.config.eval_batch_size or self.batch_size
        steps = eval_steps(size, getattr(dataset, "lengths", None), batch_size, backend.rank, backend.world)
        fetcher = replace(self.fetcher, dataset=dataset, purpose=seeding.EVAL_LOAD)
        return load(steps, fetcher, self.config.num_workers, backend.device), size
