"""Exact figures over a dataset: every example counts once, on any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from . import seeding
from .errors import SurestepError
from .loss import Entry
from .meter import means, to_floats
from .plan import MicroBatch

if TYPE_CHECKING:
    from .engine import Trainer


def outputs(trainer: "Trainer", dataset: Any, title: str) -> Iterator[tuple[MicroBatch, Any, Any]]:
    """This rank's batches with the model's output for each. Fillers are run, and left out."""
    backend, seed = trainer.backend, trainer.config.seed
    steps, size = trainer.feed.eval_steps(dataset)
    if size == 0:
        raise SurestepError(f"The {title} set is empty. Check the data, or leave the set out.")
    with closing(steps), trainer.console.counting(title, size) as advance:  # type: ignore[type-var]
        for step in steps:
            (micro,) = step.micro_batches
            batch = backend.to_device(micro.batch)
            seeding.reseed(seed, seeding.EVAL_FORWARD, 0, micro.place, backend.generator)
            output = trainer.objective.call(backend.for_eval, batch)
            if micro.place >= 0:
                yield micro, batch, output
            del output
            advance(step.examples)


def score(trainer: "Trainer", dataset: Any, title: str) -> dict[str, float]:
    objective = trainer.objective
    entries: list[Entry] = []
    for micro, batch, output in outputs(trainer, dataset, title):
        if micro.weights:
            scalars = objective.scalars(output, batch)
            entries += objective.entries(scalars, objective.terms(scalars), micro.weights)
        del output
    values = to_floats([entry[1] for entry in entries])
    mine = [
        (key, value * factor * weight, weight)
        for (key, _, weight, factor), value in zip(entries, values, strict=True)
        if weight
    ]
    columns = defaultdict(list)
    for rows in trainer.accelerator.gather_for_metrics([mine], use_gather_object=True):
        for key, total, weight in rows:
            columns[key].append((total, weight))
    return means({key: [_exact_sum(column) for column in zip(*rows, strict=True)] for key, rows in columns.items()})


def _exact_sum(values: tuple[float, ...]) -> float:
    # fsum rounds once, so the order of the ranks does not show.
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
