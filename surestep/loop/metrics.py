"""The user's `metrics`, accumulated over one pass through a dataset.

Each entry of `metrics` has one of these forms, which docs/guides/losses.md describes with examples:

- `function(output, batch)` returns a value for each example or token. Their mean is accumulated like a loss.
- `(collect, compute)`: `collect(output, batch)` returns small values, in any number of rows. Those of the whole
  dataset are passed to `compute`, in the dataset's order.
- `(None, compute)`: `compute` derives the metric from the other metrics, as perplexity is derived from the loss.
- A torchmetrics object, alone or as the `compute` of a pair.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import torch

from ..backend import Ranks
from ..data.containers import map_tensors, to_device
from ..data.loss_weights import IGNORE_INDEX
from ..data.mix import Mix
from ..data.plan import MicroBatch
from ..errors import SurestepError
from ..losses.torch_losses import find_target
from ..messages import WrappedLogger
from ..user_types import Batch, Dataset, ModelOutput
from .meter import Entry
from .objective import Objective
from .per_example import BatchOutput, gather_in_order, take_output
from .torch_metrics import TorchMetric, compute_over_ranks, is_metric_collection, is_torchmetric

log = WrappedLogger(__name__)

BatchFunction: TypeAlias = Callable[[ModelOutput, Batch], ModelOutput]
Compute: TypeAlias = Callable[..., float | Mapping[str, float]]
Metric: TypeAlias = BatchFunction | tuple[BatchFunction | None, Compute]  # A torchmetrics object is callable too.


def check_metrics(metrics: object) -> dict[str, Metric]:
    """Return the Trainer's `metrics` argument as a dict, or raise if it has none of the forms above."""
    if metrics is None:
        return {}
    if is_metric_collection(metrics):
        return {"": metrics}  # A collection names its values itself.
    if not isinstance(metrics, Mapping) or not all(map(_is_metric, metrics.values())):
        raise SurestepError(
            f"metrics is {metrics!r}, but should map each name to a function(output, batch), to a pair "
            "(collect, compute), or to a torchmetrics object."
        )
    return dict(metrics)


def _is_metric(value: object) -> bool:
    return callable(value) or (isinstance(value, tuple) and len(value) == 2 and callable(value[1]))


def reads_model_output(metric: Metric) -> bool:
    """Return whether `metric` looks at the batches. Only one that is derived from other metrics does not."""
    if not isinstance(metric, tuple):
        return True
    collect, compute = metric
    return collect is not None or is_torchmetric(compute)


def average_over_mix(datasets: Dataset, values: Mapping[str, float], metrics: Mapping[str, Metric]) -> dict[str, float]:
    """If `datasets` is a `Mix` of named sets, return each metric's mean over the sets, weighted by their proportions.

    `values` has the sets' metrics, under keys such as "name/loss". Only metrics that all sets have are averaged. A
    derived one, such as perplexity, is derived again from the means.
    """
    if not isinstance(datasets, Mix):
        return {}
    shares = {f"{name}/": share for name, share in datasets.shares.items() if share}
    first_prefix = next(iter(shares))
    keys = [key.removeprefix(first_prefix) for key in values if key.startswith(first_prefix)]
    means = {}
    for key in keys:
        if all(prefix + key in values for prefix in shares):
            means[key] = sum(share * values[prefix + key] for prefix, share in shares.items())
    for name, metric in metrics.items():
        if means and isinstance(metric, tuple) and not reads_model_output(metric):
            _, compute = metric
            means |= _name_values(name, compute(dict(means)))
    return means


def _name_values(name: str, result: float | Mapping[str, float]) -> dict[str, float]:
    """Return what a `compute` function has returned as floats by name. One number gets the metric's own name."""
    if isinstance(result, Mapping):
        return {key: float(value) for key, value in result.items()}
    return {name: float(result)}


class MetricAccumulator:
    """Accumulates the metrics over one pass through a dataset. All ranks call its methods together.

    The first time that a metric's values for ignored labels are dropped, a note is logged and the metric's name is
    added to `masked_metrics`. The caller keeps that set across passes, so that the note is not repeated.

    `bitwise` is the option that asks for bit-identical results on any number of ranks. With it, rank 0's torchmetrics
    objects are updated with every rank's batches, in the order in which a single process would run them.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        objective: Objective,
        ranks: Ranks,
        masked_metrics: set[str],
        *,
        bitwise: bool,
    ) -> None:
        self._objective = objective
        self._ranks = ranks
        self._masked_metrics = masked_metrics
        self._updates_on_rank0 = bitwise and ranks.dp_size > 1
        self._has_updates = False  # Whether this rank's torchmetrics objects have seen a batch.
        self._metrics = {name: self._prepare(metric) for name, metric in metrics.items()}
        self._collected: dict[str, list[BatchOutput]] = {name: [] for name in metrics}

    def _prepare(self, metric: Metric) -> Metric:
        """Replace a torchmetrics object with a pair that has a fresh copy of it. Leave any other metric as it is."""
        collect, compute = metric if isinstance(metric, tuple) else (None, metric)
        if not is_torchmetric(compute):
            return metric
        fresh = copy.deepcopy(compute).to(self._ranks.device)
        fresh.reset()
        return (collect or self._predictions_and_target), fresh

    def add_batch(self, micro: MicroBatch, output: ModelOutput, batch: Batch) -> list[Entry]:
        """Update all metrics with one batch.

        The caller accumulates the metrics that are means, so (name, mean, number of values, 1.0) is returned for each.
        """
        is_dummy = not micro.items  # This rank has run the batch only to join the others' collectives.
        if self._updates_on_rank0:
            self._has_updates |= self._ranks.rank == 0
        else:
            self._has_updates |= not is_dummy
        entries: list[Entry] = []
        for name, metric in self._metrics.items():
            if not isinstance(metric, tuple):
                if not is_dummy:
                    values = self._values_to_average(name, metric, output, batch)
                    entries.append((name, values.cpu().double().mean().item(), values.numel(), 1.0))
                continue
            collect, compute = metric
            if collect is None:
                continue
            if is_torchmetric(compute) and self._updates_on_rank0:
                self._update_on_rank0(name, compute, None if is_dummy else collect(output, batch))
            elif is_dummy:
                continue
            elif is_torchmetric(compute):
                self._update(name, compute, collect(output, batch))
            else:
                self._collected[name].append(take_output(micro, collect(output, batch)))
        return entries

    def compute(
        self, means: Mapping[str, float], probe: Callable[[BatchFunction], Sequence[ModelOutput]]
    ) -> dict[str, float]:
        """Return all metrics. `means` has the losses and the metrics that are means, which the caller has added up.

        `probe` returns what a `collect` function gives for the probes that loop/per_example.py describes.
        """
        values = dict(means)
        for name, metric in self._metrics.items():
            if not isinstance(metric, tuple):
                continue
            collect, compute = metric
            if is_torchmetric(compute):
                values |= compute_over_ranks(name, compute, self._ranks, has_updates=self._has_updates)
            elif collect is None:
                values |= _name_values(name, compute(dict(values)))
            else:
                source = f'The metric "{name}"'
                batches = self._collected[name]
                collected = gather_in_order(self._ranks, batches, partial(probe, collect), source, keeps_all=True)
                values |= _name_values(name, compute(*_as_arguments(collected)))
        return values

    # Metrics that are means

    def _values_to_average(self, name: str, metric: BatchFunction, output: ModelOutput, batch: Batch) -> torch.Tensor:
        """Return the metric's values on one batch. If there is one for each label, drop those of ignored labels."""
        values = torch.as_tensor(metric(output, batch)).detach()
        if values.ndim == 0:
            raise SurestepError(
                f'The metric "{name}" returned one number for the batch, but a mean of batch means is not exact. '
                "Return one value for each example or token."
            )
        labels = find_target(batch, self._objective.call_model)
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or labels.dtype == torch.bool:
            return values
        if values.shape == (labels.numel(),):
            labels = labels.flatten()
        elif labels.ndim > 1 and values.shape == labels[..., 1:].shape:
            labels = labels[..., 1:]  # A causal model's predictions are compared with the labels after the first.
        if values.shape != labels.shape:
            return values

        torch_loss = self._objective.torch_loss
        ignore_index = torch_loss.setting("ignore_index") if torch_loss else None
        if ignore_index is None:
            ignore_index = IGNORE_INDEX
        mask = labels.long() != ignore_index
        if mask.all():
            return values
        if name not in self._masked_metrics:
            self._masked_metrics.add(name)
            log.info(
                f'The metric "{name}" returns one value for each label. The values where the label is {ignore_index} '
                "are ignored."
            )
        return values[mask.to(values.device)]

    # torchmetrics objects

    def _predictions_and_target(self, output: ModelOutput, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Serve as `collect` for a torchmetrics object that was given without one."""
        predictions = output.get("logits") if isinstance(output, Mapping) else output
        target = find_target(batch, self._objective.call_model)
        if not (isinstance(predictions, torch.Tensor) and isinstance(target, torch.Tensor)):
            raise SurestepError(
                "A torchmetrics object on its own is called with the model's output or its \"logits\", and the batch's "
                "target, but one of them is missing. Select them yourself with a pair: (lambda output, batch: "
                "(predictions, target), metric)."
            )
        # Per-token logits have the classes in the last dimension. torchmetrics wants them second, as torch's losses do.
        has_classes_last = predictions.ndim > 2 and predictions.shape[:-1] == target.shape
        if has_classes_last and self._objective.torch_loss is None:
            return predictions.movedim(-1, 1), target
        return predictions, target

    def _update_on_rank0(self, name: str, metric: TorchMetric, collected: ModelOutput) -> None:
        """Update rank 0's metric with what each rank has `collected`. A rank with a dummy batch passes None."""
        collected_by_rank = self._ranks.gather(map_tensors(lambda tensor: tensor.detach().cpu(), collected))

        def update() -> None:
            for rank_collected in collected_by_rank:
                if rank_collected is not None:
                    self._update(name, metric, to_device(rank_collected, self._ranks.device))

        self._ranks.on_rank0(update)

    def _update(self, name: str, metric: TorchMetric, collected: ModelOutput) -> None:
        arguments = _as_arguments(collected)
        try:
            with torch.no_grad():
                metric.update(*arguments)
        except (RuntimeError, ValueError) as error:
            shapes = [list(argument.shape) for argument in arguments if isinstance(argument, torch.Tensor)]
            raise SurestepError(
                f'The metric "{name or type(metric).__name__}" was given tensors of the shapes {shapes}, and raised: '
                f"{error} Give it an ignore_index for labels that do not count, or choose its arguments with (lambda "
                "output, batch: (predictions, target), metric)."
            ) from None


def _as_arguments(collected: ModelOutput) -> tuple[ModelOutput, ...]:
    """Return what `collect` has returned as positional arguments: a tuple is several, and anything else is one."""
    return collected if isinstance(collected, tuple) else (collected,)
