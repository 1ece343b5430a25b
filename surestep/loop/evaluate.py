"""Exact figures and predictions over a dataset: every example counts once, on any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from fractions import Fraction
from typing import Any

import torch

from .. import seeding
from ..backend import Backend
from ..data.datasets import named_sets
from ..data.feed import Feed
from ..data.plan import FILLER, MicroBatch
from ..errors import SurestepError
from ..loggers.console import Console
from .meter import Entry, entries_of, means, to_floats
from .objective import Objective
from .rows import Piece, in_order, piece_of


def check_metrics(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    def sound(metric: Any) -> bool:
        return callable(metric) or (isinstance(metric, tuple) and len(metric) == 2 and callable(metric[1]))

    if metrics is not None and not (isinstance(metrics, Mapping) and all(map(sound, metrics.values()))):
        raise SurestepError(
            f"metrics is {metrics!r}, but should map each name to a function(output, batch), or to a pair "
            "(collect, compute)."
        )
    return dict(metrics or {})


@contextmanager
def eval_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        # Through train(), which a module may override. Parents come first, so each child has the last word.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)


def _exact(value: float) -> Fraction | float:
    """Fractions add without rounding, so neither the order of the batches nor that of the ranks shows."""
    return Fraction(value) if math.isfinite(value) else value


class Evaluator:
    """Owns the metrics. Its calls belong inside `Trainer.evaluating()`."""

    def __init__(
        self, backend: Backend, feed: Feed, objective: Objective, metrics: dict[str, Any], console: Console
    ) -> None:
        self.backend = backend
        self.feed = feed
        self.objective = objective
        self.metrics = metrics
        self.console = console

    def score(self, datasets: Any, title: str, most_batches: int | None = None) -> dict[str, float]:
        """The figures of one set, or of several named ones."""
        return {
            start + key: value
            for start, dataset in named_sets(datasets).items()
            for key, value in self._score_one(dataset, f"{title} {start[:-1]}".strip(), most_batches).items()
        }

    def predict(self, dataset: Any) -> Any:
        outputs, world = self._outputs(dataset, "predict", None), self.backend.ranks.world
        return self._joined([piece_of(micro, output, "The model", world) for micro, _, output in outputs], "The model")

    def forward(self, batch: Any) -> Any:
        backend = self.backend
        return backend.cast_output(self.objective.call(backend.for_eval, backend.cast_inputs(batch)))

    def _outputs(self, dataset: Any, title: str, most_batches: int | None) -> Iterator[tuple[MicroBatch, Any, Any]]:
        """This rank's batches with the model's output for each. Fillers are run, and left out."""
        steps, size = self.feed.eval_steps(dataset, most_batches)
        seen = 0
        with closing(steps), self.console.counting(title, size) as advance:
            for step in steps:
                (micro,) = step.micro_batches
                seeding.reseed(self.feed.sizes.seed, seeding.EVAL_FORWARD, 0, micro.place)
                batch = self.feed.place(micro.batch)
                output = self.forward(batch)
                if isinstance(micro.items, range):  # A stream's examples have no index.
                    micro.items = [(micro.place, row) for row in range(len(micro.items))]
                if micro.place != FILLER:
                    yield micro, batch, output
                del output
                seen += step.examples
                advance(step.examples)
        if not seen:
            raise SurestepError(f"The {title} set is empty. Check the data, or leave the set out.")

    def _score_one(self, dataset: Any, title: str, most_batches: int | None) -> dict[str, float]:
        entries: list[Entry] = []
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for micro, batch, output in self._outputs(dataset, title, most_batches):
            if micro.weights:
                scalars = self.objective.scalars(output, batch)
                entries += entries_of(self.backend.ranks, scalars, self.objective.terms(scalars), micro.weights)
            for name, metric in self.metrics.items():
                if callable(metric):
                    values = torch.as_tensor(metric(output, batch))
                    if values.ndim == 0:
                        raise SurestepError(
                            f'The metric "{name}" returned one number, and a mean of means is not exact. '
                            "Return a value for each example or token."
                        )
                    entries.append((name, values.cpu().double().mean().item(), values.numel(), 1.0))
                elif collect := metric[0]:
                    source, world = f'The metric "{name}"', self.backend.ranks.world
                    pieces[name].append(piece_of(micro, collect(output, batch), source, world))
            del output
        figures = self._exact_means(entries)
        for name, metric in self.metrics.items():
            if not callable(metric):
                collect, compute = metric
                given = self._joined(pieces[name], f'The metric "{name}"') if collect else dict(figures)
                result = compute(*given) if isinstance(given, tuple) else compute(given)
                results = result if isinstance(result, Mapping) else {name: result}
                figures |= {key: float(value) for key, value in results.items()}
        return figures

    def _exact_means(self, entries: list[Entry]) -> dict[str, float]:
        mine: dict[str, list[Any]] = {}
        for (key, _, weight, factor), value in zip(entries, to_floats([entry[1] for entry in entries]), strict=True):
            if weight:
                sums = mine.setdefault(key, [0, 0])
                sums[0] += _exact(value * factor * weight)
                sums[1] += _exact(weight)
        by_key = defaultdict(list)
        for theirs in self.backend.ranks.accelerator.gather_for_metrics([mine], use_gather_object=True):
            for key, sums in theirs.items():
                by_key[key].append(sums)
        return means({key: [float(sum(column)) for column in zip(*rows, strict=True)] for key, rows in by_key.items()})

    def _joined(self, mine: list[Piece], source: str) -> Any:
        """Between the hosts: gather_for_metrics would take each example's values through every GPU."""
        return in_order([each for theirs in self.backend.ranks.gather(mine) for each in theirs], source)
