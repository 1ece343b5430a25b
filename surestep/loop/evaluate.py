"""Exact figures and predictions over a dataset: every example counts once, on any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from fractions import Fraction
from typing import Any

from .. import seeding
from ..backend import Backend
from ..backend.collectives import SyncContext
from ..data.datasets import named_sets
from ..data.eval_loader import eval_pass
from ..data.pipeline import DataPipeline
from ..data.plan import DUMMY, MicroBatch
from ..errors import SurestepError
from ..loggers.console import Console
from .loss_normalization import LossNormalizationCheck
from .meter import Entry, entries_of, means, to_floats
from .metrics import Tallies, is_torchmetric, mean_by_shares
from .objective import Objective, explaining_no_grad
from .outputs import joined, piece_of


def _exact(value: float) -> Fraction | float:
    """Fractions add without rounding, so neither the order of the batches nor that of the ranks shows."""
    return Fraction(value) if math.isfinite(value) else value


class Evaluator:
    """Owns the metrics. Its calls belong inside `Trainer.evaluating()`."""

    def __init__(
        self,
        backend: Backend,
        data_pipeline: DataPipeline,
        objective: Objective,
        metrics: dict[str, Any],
        console: Console,
        tries: bool,
    ) -> None:
        self.backend = backend
        self.ranks = backend.ranks
        self.data_pipeline = data_pipeline
        self.objective = objective
        self.metrics = metrics
        self.console = console
        self._told: set[str] = set()
        self._reads_logits = tries and any(
            callable(each) or each[0] or is_torchmetric(each[1]) for each in metrics.values()
        )
        is_known = objective.sums or (objective.stock and data_pipeline.place.batch_fn is None)
        self._trial = (
            LossNormalizationCheck(backend, objective, data_pipeline.place, self.forward)
            if tries and not is_known
            else None
        )

    def try_the_call(self) -> None:
        """Once, when the model can first be run."""
        if (call := self.objective.call).needs_trial:
            with self.backend.evaluating():
                call.settle(self.ranks.gather(call.try_out(self.forward, self.ranks.device)), self._reads_logits)

    def score(self, datasets: Any, title: str, most_batches: int | None = None) -> dict[str, float]:
        """The figures of one set, or of several named ones."""
        with explaining_no_grad(), self.objective.call.keeping_logits() if self._reads_logits else nullcontext():
            figures = {
                start + key: value
                for start, dataset in named_sets(datasets).items()
                for key, value in self._score_one(dataset, f"{title} {start[:-1]}".strip(), most_batches).items()
            }
        self._trial = self._trial if title == "sanity eval" else None
        return mean_by_shares(datasets, figures, self.metrics) | figures

    def predict(self, dataset: Any) -> Any:
        outputs = self._outputs(dataset, "predict", None, False)
        with self.objective.call.keeping_logits():
            pieces = [
                piece_of(each, output, "The model", self.ranks.dp_size) for each, _, output in outputs if each.items
            ]
        return joined(self.ranks, pieces, "The model")

    def forward(self, batch: Any) -> Any:
        backend = self.backend
        return backend.cast_output(self.objective.call(backend.for_eval, backend.cast_inputs(batch)))

    def _outputs(
        self, dataset: Any, title: str, most: int | None, halves: bool
    ) -> Iterator[tuple[MicroBatch, Any, Any]]:
        """This rank's batches with the model's output for each. A filler has no items and no weights."""
        steps, size = eval_pass(self.data_pipeline, dataset, most, halves)
        seen = 0
        with closing(steps), self.console.counting(title, size) as advance:
            for step in steps:
                (micro,) = step.micro_batches
                seeding.reseed(self.data_pipeline.sizes.seed, seeding.EVAL_FORWARD, 0, micro.place)
                if micro.place == DUMMY:
                    micro.items, micro.weights = (), {}
                elif isinstance(micro.items, range):  # A stream's examples have no index.
                    micro.items = [(micro.place, row) for row in range(len(micro.items))]
                with SyncContext(self.ranks, micro.place == DUMMY):
                    batch = self.data_pipeline.place(micro.batch)
                    yield micro, batch, self.forward(batch)
                seen += step.examples
                advance(step.examples)
        if not seen:
            raise SurestepError(f"The {title} set is empty. Check the data, or leave the set out.")

    def _score_one(self, dataset: Any, title: str, most_batches: int | None) -> dict[str, float]:
        entries: list[Entry] = []
        tried: list[Any] = []
        objective, weight = self.objective, 0.0
        tallies = Tallies(self.metrics, objective, self.ranks, self._told, self.backend.config.bitwise)
        for micro, batch, output in self._outputs(dataset, title, most_batches, self._trial is not None):
            if micro.weights:
                scalars = objective.scalars(output, batch)
                weights = {"": 1.0} if objective.sums else objective.weights_for(micro.weights)
                entries += entries_of(self.ranks, scalars, objective.terms(scalars), weights)
                weight += 1
            elif self.ranks.dp_size > 1:
                with suppress(Exception):  # Its value does not count, but loss_fn may gather across the ranks.
                    objective.scalars(output, batch)
            entries += tallies.add(micro, output, batch)
            tried += micro.halves or []
            del output
        figures = self._exact_means(entries)
        if objective.sums and "loss" in figures:  # Each batch had the weight 1.
            figures["loss"] *= sum(self.ranks.gather(weight))
        if self._trial and self._trial.run(tried, figures.get("loss", 0.0)):
            self._trial = None
        return tallies.figures(figures)

    def _exact_means(self, entries: list[Entry]) -> dict[str, float]:
        mine: dict[str, list[Any]] = {}
        for (key, _, weight, factor), value in zip(entries, to_floats([entry[1] for entry in entries]), strict=True):
            if weight:
                sums = mine.setdefault(key, [0, 0])
                sums[0] += _exact(value * factor * weight)
                sums[1] += _exact(weight)
        by_key = defaultdict(list)
        for theirs in self.ranks.accelerator.gather_for_metrics([mine], use_gather_object=True):
            for key, sums in theirs.items():
                by_key[key].append(sums)
        return means({key: [float(sum(column)) for column in zip(*rows, strict=True)] for key, rows in by_key.items()})
