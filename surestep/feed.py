"""A trainer's data: the size of a step, the length of the run, and its loaders."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from . import own_loader, seeding, stream
from .backend import Backend
from .data import Fetcher, collate, load, shifts_labels
from .errors import SurestepError
from .loggers import WrappedLogger
from .loss import Objective
from .memory import largest_that_fits
from .plan import MicroBatch, Plan, Sizes, Step, as_lengths, eval_steps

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
        collate_fn: Callable[..., Any] | None, batch_fn: Callable[[Any], Any] | None,
        batch_weight: Callable[..., Any] | None, lengths: Any, sampler: Any,
    ) -> None:  # fmt: skip
        self.backend, self.config, self.batch_fn = backend, backend.config, batch_fn
        config, batched = self.config, False
        if isinstance(dataset, DataLoader):
            dataset, its_collate, its_sampler, batched = own_loader.take_apart(dataset, config)
            collate_fn, sampler = collate_fn or its_collate, its_sampler if sampler is None else sampler
        self.global_batch = global_batch_size(backend, stored.get("identity", {}).get("global_batch_size"))
        few = self.global_batch if config.overfit_batch else config.max_examples
        if few and dataset is not None and stream.is_stream(dataset):
            seeding.reseed(config.seed, seeding.DRAW)
            dataset = list(islice(dataset, few))
        self.dataset, self.streams = dataset, dataset is not None and stream.is_stream(dataset)
        if sampler is not None and (self.streams or config.group_by_length):
            raise SurestepError("A sampler decides the order, so it goes with neither a stream nor group_by_length.")
        self.size = 0 if dataset is None or self.streams else len(dataset)
        self.fetcher = Fetcher(
            None if self.streams else dataset, collate_fn or collate, batch_weight, shifts_labels(backend.model),
            config.seed, seeding.LOAD, config.overfit_batch,
        )  # fmt: skip
        lengths = getattr(dataset, "lengths", None) if lengths is None else lengths
        if self.streams and (
            not config.max_steps or config.group_by_length or not (lengths is None or callable(lengths))
        ):
            raise SurestepError(
                "The training set is a stream, whose length is unknown. Give max_steps, leave group_by_length off, "
                "and give `lengths`, if at all, as a function of one example."
            )
        if callable(lengths) and self.size:
            lengths = [lengths(dataset[index]) for index in range(self.size)]
        self.lengths = as_lengths(lengths, self.size) if self.size else None
        if config.group_by_length and self.size and self.lengths is None:
            raise SurestepError(
                "group_by_length needs each example's length. Give `lengths`, or a dataset that has it."
            )

        # A size that was searched for is remembered: the micro-batches, and so the random draws, depend on it.
        self.batch_size: int = (
            config.batch_size if config.batch_size != "auto" else stored.get("batch_size") or self._search(objective)
        )
        self.sizes = Sizes(
            self.global_batch, self.batch_size, config.seed, config.drop_last, backend.rank, backend.world
        )
        self.total_steps, self.steps_per_epoch = config.max_steps or 0, 0
        self.plan: Any = None
        if self.streams:
            self.plan = stream.StreamPlan(dataset, lengths, self.sizes)
        elif dataset is not None:
            self.size = min(self.size, config.max_examples or self.size)
            if sampler is not None and (batched or not few):
                self.plan = own_loader.SampledPlan(sampler, batched, self.lengths, self.sizes, few)
            else:
                self.plan = Plan(self.size, self.lengths, self.sizes, config.group_by_length, config.overfit_batch)
            self.steps_per_epoch = self.plan.steps_per_epoch
            self.total_steps = config.max_steps or math.ceil(round(config.num_epoch * self.steps_per_epoch, 6))

    def on_device(self, batch: Any) -> Any:
        batch = self.backend.to_device(batch)
        return batch if self.batch_fn is None else self.batch_fn(batch)

    def first_examples(self, count: int) -> list[Any]:
        return (
            list(islice(self.dataset, count))
            if self.streams
            else [self.dataset[i] for i in range(min(count, self.size))]
        )

    def _search(self, objective: Objective) -> int:
        """The largest micro-batch that fits on every rank, tried with the longest examples where those are known."""
        backend, most = self.backend, math.ceil(self.global_batch / self.backend.world)
        if self.dataset is None:
            return most
        if self.lengths is not None:
            items = self.lengths.argsort()[::-1][:most].tolist()
        else:
            items = self.first_examples(most) if self.streams else list(range(min(most, self.size)))

        def attempt(size: int) -> None:
            step = self.fetcher.__getitems__(Step(0, 1.0, False, False, size, [MicroBatch(0, items[:size])]))
            batch = self.on_device(step.micro_batches[0].batch)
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
            "group_by_length": self.config.group_by_length,
            "dataset length": self.size,
            "data fingerprint": fingerprint if isinstance(fingerprint, str) else None,
        }

    def train_steps(self, done: int, position: Any) -> Iterator[Step]:
        self.plan.position = position or self.plan.position
        steps = self.plan.steps(done, self.total_steps)
        return load(steps, self.fetcher, self.config.num_workers, self.backend.device)

    def eval_steps(self, dataset: Any, cap: int | None) -> tuple[Iterator[Step], int | None]:
        """A pass over at most `cap` batches of `dataset`, and its number of examples if that is known."""
        collate_fn, batch_size = self.fetcher.collate_fn, None
        if isinstance(dataset, DataLoader):
            dataset, collate_fn, batch_size = own_loader.for_eval(dataset)
        batch_size = batch_size or self.config.eval_batch_size or self.batch_size
        size = cap and cap * batch_size
        if stream.is_stream(dataset):
            steps, dataset = stream.eval_steps(dataset, size, batch_size, self.sizes), None
        else:
            size, lengths = min(len(dataset), size or len(dataset)), getattr(dataset, "lengths", None)
            steps = eval_steps(size, as_lengths(lengths, len(dataset)), batch_size, self.sizes.rank, self.sizes.world)
        fetcher = replace(self.fetcher, dataset=dataset, collate_fn=collate_fn, purpose=seeding.EVAL_LOAD)
        return load(steps, fetcher, self.config.num_workers, self.backend.device), size
