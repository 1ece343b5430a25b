"""A trainer's data: the size of a step, the length of the run, and its loaders."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from . import seeding
from .backend import Backend
from .data import Fetcher, collate, load, shifts_labels
from .errors import SurestepError
from .loggers import WrappedLogger
from .loss import Objective
from .memory import largest_that_fits
from .plan import MicroBatch, Plan, Step, as_lengths, eval_steps

log = WrappedLogger(__name__)


def global_batch_size(backend: Backend, stored: int | None) -> int:
    config, world = backend.config, backend.world
    accumulation = config.gradient_accumulation_steps
    if config.batch_size == "auto":
        return config.global_batch_size or stored or 32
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
        self, backend: Backend, objective: Objective, dataset: Any, stored: dict[str, Any], *,
        collate_fn: Callable[..., Any] | None, batch_weight: Callable[..., Any] | None, lengths: Any,
    ) -> None:  # fmt: skip
        self.backend, self.config, self.dataset = backend, backend.config, dataset
        config = self.config
        self.global_batch = global_batch_size(backend, stored.get("identity", {}).get("global_batch_size"))
        self.fetcher = Fetcher(
            dataset, collate_fn or collate, batch_weight, shifts_labels(backend.model), config.seed, seeding.LOAD
        )
        self.size = len(dataset) if dataset is not None else 0
        self.total_steps = self.steps_per_epoch = 0
        self.lengths = as_lengths(getattr(dataset, "lengths", None) if lengths is None else lengths, self.size)
        # A size that was searched for is remembered: the micro-batches, and so the random draws, depend on it.
        self.batch_size: int = (
            config.batch_size if config.batch_size != "auto" else stored.get("batch_size") or self._search(objective)
        )
        if dataset is not None:
            self.plan = Plan(
                self.size, self.lengths,
                global_batch=self.global_batch, batch_size=self.batch_size, seed=config.seed,
                drop_last=config.drop_last, rank=backend.rank, world=backend.world,
            )  # fmt: skip
            self.steps_per_epoch = self.plan.steps_per_epoch
            self.total_steps = config.max_steps or math.ceil(round(config.num_epoch * self.steps_per_epoch, 6))

    def _search(self, objective: Objective) -> int:
        """The largest micro-batch that fits on every rank, tried with the longest examples where those are known."""
        backend, most = self.backend, math.ceil(self.global_batch / self.backend.world)
        if not self.size:
            return most
        items = (
            list(range(min(most, self.size))) if self.lengths is None else self.lengths.argsort()[::-1][:most].tolist()
        )

        def attempt(size: int) -> None:
            step = self.fetcher.__getitems__(Step(0, 1.0, False, False, size, [MicroBatch(0, items[:size])]))
            batch = backend.to_device(step.micro_batches[0].batch)
            for _ in range(2):  # The second pass runs beside the gradients, as under accumulation.
                with autocast:
                    output = objective.call(backend.model, batch, cast=False)
                scalars = objective.scalars(output, batch)
                torch.autograd.backward([scalars[key] for key, _ in objective.terms(scalars)])
                del output, scalars

        with seeding.preserved(backend.generator), backend.rehearsal() as autocast:
            size = min(backend.everywhere(lambda: largest_that_fits(attempt, len(items))))
        log.info(f"batch_size auto: micro-batches of {size}.")
        return size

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
