"""The user's metrics. For one pass, each becomes a tally, which sees every batch and then gives its figures.

torchmetrics objects. They are known by their classes' names, so surestep does not depend on the package.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..backend import Ranks
from ..data.batches import IGNORED
from ..data.containers import map_tensors, to_device
from ..data.mix import Mix
from ..data.plan import MicroBatch
from ..errors import SurestepError
from ..losses.torch_losses import target_in
from ..messages import WrappedLogger
from .meter import Entry
from .objective import Objective
from .outputs import Piece, joined, piece_of

log = WrappedLogger(__name__)


MOST_VALUES = 1000


def _is_a(value: Any, name: str) -> bool:
    return any(each.__name__ == name and each.__module__.startswith("torchmetrics") for each in type(value).__mro__)


def is_torchmetric(value: Any) -> bool:
    return _is_a(value, "Metric") or _is_a(value, "MetricCollection")


def _merge(metric: Any, states: list[Mapping[str, Any]]) -> None:
    """As torchmetrics' own sync does. That needs every rank to have had a batch, and goes through the devices."""
    for name, reduce in metric._reductions.items():
        parts = [map_tensors(lambda each: each.to(metric.device), state[name]) for state in states]
        if isinstance(parts[0], list):
            setattr(metric, name, [each for part in parts for each in part])
        elif len(parts) > 1:
            setattr(metric, name, reduce(torch.stack(parts)) if reduce else torch.stack(parts))


def _flat(name: str, result: Any) -> Iterator[tuple[str, float]]:
    if isinstance(result, Mapping):
        for key, value in result.items():
            yield from _flat(f"{name}_{key}" if name else str(key), value)
    elif not torch.is_tensor(result) or result.numel() > MOST_VALUES:
        raise SurestepError(
            f'The metric "{name}" gives a curve or more than {MOST_VALUES} values, which are no figures to log. '
            "Compute it from trainer.predict() instead."
        )
    elif result.numel() == 1:
        yield name, float(result)
    else:
        for index, value in enumerate(result):
            yield from _flat(f"{name}_{index}", value)


def merged_figures(name: str, metric: Any, has_batches: bool, ranks: Ranks) -> dict[str, float]:
    """Over all ranks' batches. One with several values gives name_0, name_1 and so on."""
    if _is_a(metric, "MetricCollection"):
        metric.items()  # Those that share a state get it now.
    parts = [each for each in metric.modules() if _is_a(each, "Metric")]
    mine = [map_tensors(torch.Tensor.cpu, {key: getattr(part, key) for key in part._reductions}) for part in parts]
    everyones = list(filter(None, ranks.gather(mine if has_batches else None)))

    def compute() -> dict[str, float]:
        for index, part in enumerate(parts):
            _merge(part, [states[index] for states in everyones])
            part._to_sync = part.sync_on_compute = False
        return dict(_flat(name, metric.compute()))

    return ranks.on_rank0(compute)


def _is_sound(metric: Any) -> bool:
    return callable(metric) or (isinstance(metric, tuple) and len(metric) == 2 and callable(metric[1]))


def check_metrics(metrics: Any) -> dict[str, Any]:
    if is_torchmetric(metrics) and hasattr(metrics, "items"):
        return {"": metrics}  # A MetricCollection names its own figures.
    if metrics is not None and not (isinstance(metrics, Mapping) and all(map(_is_sound, metrics.values()))):
        raise SurestepError(
            f"metrics is {metrics!r}, but should map each name to a function(output, batch), to a pair "
            "(collect, compute), or to a torchmetrics object."
        )
    return dict(metrics or {})


def _figures_of(name: str, result: Any) -> dict[str, float]:
    return {key: float(value) for key, value in (result if isinstance(result, Mapping) else {name: result}).items()}


def mean_by_shares(datasets: Any, figures: Mapping[str, float], metrics: Mapping[str, Any]) -> dict[str, float]:
    """Of a Mix, for the figures that all its sets have. One such as perplexity follows from the other means."""
    if not isinstance(datasets, Mix):
        return {}
    shares = {f"{name}/": share for name, share in datasets.shares.items() if share}
    first = next(iter(shares))
    keys = [key.removeprefix(first) for key in figures if key.startswith(first)]
    means = {
        key: sum(share * figures[start + key] for start, share in shares.items())
        for key in keys
        if all(start + key in figures for start in shares)
    }
    for name, metric in metrics.items():
        if means and isinstance(metric, tuple) and metric[0] is None and not is_torchmetric(metric[1]):
            means |= _figures_of(name, metric[1](dict(means)))
    return means


class Tallies:
    """Owns what the metrics have seen of one pass."""

    def __init__(
        self, metrics: Mapping[str, Any], objective: Objective, ranks: Ranks, told: set[str], in_order: bool
    ) -> None:
        """`in_order`, rank 0's torchmetrics objects see every batch, as those of one process do."""
        self.in_order = in_order and ranks.dp_size > 1
        self.objective = objective
        self.ranks = ranks
        self.told = told  # The metrics of which the log has said that labels are left out.
        self.metrics = {name: self._for_this_pass(metric) for name, metric in metrics.items()}
        self.pieces: dict[str, list[Piece]] = {name: [] for name in metrics}
        self.has_batches = False

    def _for_this_pass(self, metric: Any) -> Any:
        collect, compute = metric if isinstance(metric, tuple) else (None, metric)
        if not is_torchmetric(compute):
            return metric
        fresh = copy.deepcopy(compute).to(self.ranks.device)
        fresh.reset()
        return collect or self._output_and_target, fresh

    def _output_and_target(self, output: Any, batch: Any) -> tuple[Any, Any]:
        predictions = output.get("logits") if isinstance(output, Mapping) else output
        target = target_in(batch, self.objective.call)
        if not (torch.is_tensor(predictions) and torch.is_tensor(target)):
            raise SurestepError(
                "A torchmetrics object alone gets the model's output or its \"logits\", and the batch's target, but "
                "one of them is not there. Give (lambda output, batch: (predictions, target), metric)."
            )
        if predictions.ndim > 2 and predictions.shape[:-1] == target.shape and self.objective.stock is None:
            return predictions.movedim(-1, 1), target  # A token model has its classes last, and torchmetrics second.
        return predictions, target

    def add(self, micro: MicroBatch, output: Any, batch: Any) -> list[Entry]:
        """Returns the entries of the metrics that are means."""
        entries: list[Entry] = []
        self.has_batches |= self.ranks.rank == 0 if self.in_order else bool(micro.items)
        for name, metric in self.metrics.items():
            if self.in_order and not callable(metric) and is_torchmetric(metric[1]):
                self._update_in_order(name, metric[1], metric[0](output, batch) if micro.items else None)
            elif not micro.items:
                continue
            elif callable(metric):
                values = self._values(name, metric, output, batch)
                entries.append((name, values.cpu().double().mean().item(), values.numel(), 1.0))
            elif is_torchmetric(metric[1]):
                self._update(name, metric[1], metric[0](output, batch))
            elif metric[0]:
                piece = piece_of(micro, metric[0](output, batch), f'The metric "{name}"', self.ranks.dp_size)
                self.pieces[name].append(piece)
        return entries

    def _update_in_order(self, name: str, metric: Any, mine: Any) -> None:
        everyones = self.ranks.gather(map_tensors(lambda each: each.detach().cpu(), mine))

        def update() -> None:
            for given in (each for each in everyones if each is not None):
                self._update(name, metric, to_device(given, self.ranks.device))

        self.ranks.on_rank0(update)

    def _update(self, name: str, metric: Any, given: Any) -> None:
        given = given if isinstance(given, tuple) else (given,)
        try:
            with torch.no_grad():
                metric.update(*given)
        except (RuntimeError, ValueError) as error:
            shapes = [list(each.shape) for each in given if torch.is_tensor(each)]
            raise SurestepError(
                f'The metric "{name or type(metric).__name__}" was given tensors of the shapes {shapes}, and says: '
                f"{error} Give it an ignore_index for labels that do not count, or choose its arguments with "
                "(lambda output, batch: (predictions, target), metric)."
            ) from None

    def _values(self, name: str, metric: Callable[..., Any], output: Any, batch: Any) -> torch.Tensor:
        values = torch.as_tensor(metric(output, batch)).detach()
        if values.ndim == 0:
            raise SurestepError(
                f'The metric "{name}" returned one number, and a mean of means is not exact. '
                "Return a value for each example or token."
            )
        labels, stock = target_in(batch, self.objective.call), self.objective.stock
        if not torch.is_tensor(labels) or labels.is_floating_point() or labels.dtype == torch.bool:
            return values
        void = stock.setting("ignore_index") if stock else None
        void = IGNORED if void is None else void
        labels = labels.flatten() if values.shape == (labels.numel(),) else labels
        # A causal model's predictions are compared with the labels after the first.
        labels = labels[..., 1:] if labels.ndim > 1 and values.shape == labels[..., 1:].shape else labels
        if values.shape != labels.shape or (counts := labels.long() != void).all():
            return values
        if name not in self.told:
            self.told.add(name)
            log.info(f'The metric "{name}" has a value for each label. Those of the label {void} are left out.')
        return values[counts.to(values.device)]

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        """`means` and the other metrics' figures. All ranks call it together."""
        figures = dict(means)
        for name, metric in self.metrics.items():
            if callable(metric):
                continue
            collect, compute = metric
            if is_torchmetric(compute):
                figures |= merged_figures(name, compute, self.has_batches, self.ranks)
                continue
            given = joined(self.ranks, self.pieces[name], f'The metric "{name}"') if collect else dict(figures)
            figures |= _figures_of(name, compute(*given) if isinstance(given, tuple) else compute(given))
        return figures
