"""Exact figures and predictions over a dataset: every example counts once, on any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch

from . import seeding
from .errors import SurestepError
from .loss import Entry
from .meter import means, to_floats
from .plan import MicroBatch

if TYPE_CHECKING:
    from .engine import Trainer

# One batch's per-example values, with each example's place in the dataset.
Piece = tuple[Sequence[Any], Any]


def named_sets(datasets: Any) -> dict[str, Any]:
    """Each set by the start of its figures' names: "" for a single one, "name/" for those of a mapping."""
    if isinstance(datasets, Mapping):
        return {f"{name}/": dataset for name, dataset in datasets.items()}
    return {} if datasets is None else {"": datasets}


def check_metrics(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    def sound(metric: Any) -> bool:
        return callable(metric) or (isinstance(metric, tuple) and len(metric) == 2 and callable(metric[1]))

    if metrics is not None and not (isinstance(metrics, Mapping) and all(map(sound, metrics.values()))):
        raise SurestepError(
            f"metrics is {metrics!r}, but should map each name to a function(output, batch), or to a pair "
            "(collect, compute)."
        )
    return dict(metrics or {})


def _outputs(trainer: "Trainer", dataset: Any, title: str, cap: int | None) -> Iterator[tuple[MicroBatch, Any, Any]]:
    """This rank's batches with the model's output for each. Fillers are run, and left out."""
    backend, seed, seen = trainer.backend, trainer.config.seed, 0
    steps, size = trainer.feed.eval_steps(dataset, cap)
    with closing(steps), trainer.console.counting(title, size) as advance:  # type: ignore[type-var]
        for step in steps:
            (micro,) = step.micro_batches
            seeding.reseed(seed, seeding.EVAL_FORWARD, 0, micro.place, backend.generator)
            batch = trainer.feed.on_device(micro.batch)
            output = trainer.objective.call(backend.for_eval, batch)
            if isinstance(micro.items, range):  # A stream's examples have no index.
                micro.items = [(micro.place, row) for row in range(len(micro.items))]
            if micro.place >= 0:
                yield micro, batch, output
            del output
            seen += step.examples
            advance(step.examples)
    if not seen:
        raise SurestepError(f"The {title} set is empty. Check the data, or leave the set out.")


def _per_example(value: Any, count: int) -> Any:
    """What of `value` has a row for each example, copied to the host. None if nothing has."""
    if isinstance(value, Mapping):
        return {key: rows for key, each in value.items() if (rows := _per_example(each, count)) is not None} or None
    if isinstance(value, tuple):
        return tuple(rows for each in value if (rows := _per_example(each, count)) is not None) or None
    if isinstance(value, torch.Tensor):
        return value.to("cpu", copy=True) if value.ndim and len(value) == count else None
    return list(value) if hasattr(value, "__getitem__") and hasattr(value, "__len__") and len(value) == count else None


def _in_order(pieces: list[Piece]) -> Any:
    """Join the batches' values in the dataset's order. Rows of unequal shape come as a list."""
    places = [place for piece, _ in pieces for place in piece]
    order = sorted(range(len(places)), key=places.__getitem__)

    def join(parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], dict):
            return {key: join([part[key] for part in parts]) for key in parts[0] if all(key in part for part in parts)}
        if isinstance(parts[0], tuple):
            return tuple(map(join, zip(*parts, strict=True)))
        if isinstance(parts[0], torch.Tensor) and len({part.shape[1:] for part in parts}) == 1:
            return torch.cat(list(parts))[order]
        rows = [row for part in parts for row in part]
        return [rows[index] for index in order]

    return join([values for _, values in pieces])


def _piece(micro: MicroBatch, value: Any, source: str) -> Piece:
    if (rows := _per_example(value, len(micro.items))) is None:
        raise SurestepError(
            f"{source} returned nothing with one row for each of the batch's {len(micro.items)} examples."
        )
    return micro.items, rows


def _from_all_ranks(trainer: "Trainer", mine: list[Any]) -> list[Any]:
    return [
        each for theirs in trainer.accelerator.gather_for_metrics([mine], use_gather_object=True) for each in theirs
    ]


def _exact_sum(values: tuple[float, ...]) -> float:
    # fsum rounds once, so the order of the ranks does not show.
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)


def _score(trainer: "Trainer", dataset: Any, title: str, cap: int | None) -> dict[str, float]:
    objective = trainer.objective
    entries: list[Entry] = []
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for micro, batch, output in _outputs(trainer, dataset, title, cap):
        if micro.weights:
            scalars = objective.scalars(output, batch)
            entries += objective.entries(scalars, objective.terms(scalars), micro.weights)
        for name, metric in trainer.metrics.items():
            if callable(metric):
                values = torch.as_tensor(metric(output, batch))
                if values.ndim == 0:
                    raise SurestepError(
                        f'The metric "{name}" returned one number, and a mean of means is not exact. '
                        "Return a value for each example or token."
                    )
                entries.append((name, values.cpu().double().mean().item(), values.numel(), 1.0))
            elif metric[0]:
                pieces[name].append(_piece(micro, metric[0](output, batch), f'The metric "{name}"'))
        del output
    floats = to_floats([entry[1] for entry in entries])
    mine = [
        (key, value * factor * weight, weight)
        for (key, _, weight, factor), value in zip(entries, floats, strict=True)
        if weight
    ]
    columns = defaultdict(list)
    for key, total, weight in _from_all_ranks(trainer, mine):
        columns[key].append((total, weight))
    figures = means({key: [_exact_sum(column) for column in zip(*rows, strict=True)] for key, rows in columns.items()})
    for name, metric in trainer.metrics.items():
        if not callable(metric):
            given = _in_order(_from_all_ranks(trainer, pieces[name])) if metric[0] else dict(figures)
            result = metric[1](*given) if isinstance(given, tuple) else metric[1](given)
            figures |= {
                key: float(value) for key, value in (result if isinstance(result, Mapping) else {name: result}).items()
            }
    return figures


def score(trainer: "Trainer", datasets: Any, title: str, cap: int | None = None) -> dict[str, float]:
    """The figures of one set, or of several named ones. `cap` limits the batches of each."""
    return {
        start + key: value
        for start, dataset in named_sets(datasets).items()
        for key, value in _score(trainer, dataset, f"{title} {start[:-1]}".strip(), cap).items()
    }


def predict(trainer: "Trainer", dataset: Any) -> Any:
    mine = [_piece(micro, output, "The model") for micro, _, output in _outputs(trainer, dataset, "predict", None)]
    return _in_order(_from_all_ranks(trainer, mine))
