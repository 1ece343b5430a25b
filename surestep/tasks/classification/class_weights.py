"""Turns the `class_weights` option into a weight for each label: the user's own, or weights that balance the labels."""

from collections.abc import Mapping

import numpy as np
import torch

from ...errors import SurestepError, did_you_mean
from ...extension import Mix, named_sets
from ...messages import WrappedLogger, list_names
from ...user_types import Dataset
from ..text.datasets import TokenDataset, TokenStream
from .labels import LabelStats
from .problems import MultiLabel, Problem

log = WrappedLogger(__name__)


def resolve_class_weights(
    option: str | Mapping[str, float], train: Dataset, problem: Problem, label_stats: LabelStats
) -> torch.Tensor:
    """Return each label's weight, in the order of the logits. `option` is "balanced", or maps labels to weights."""
    if isinstance(option, Mapping):
        weights = _named_weights(option, problem)
    elif train is None:
        raise SurestepError(
            "class_weights is balanced, which needs the class counts of the training set. Give --train_data, or remove "
            "class_weights."
        )
    else:
        weights = _balanced_weights(train, problem, label_stats)
    listed = [f"{name} {weight:.4g}" for name, weight in zip(problem.exported_names, weights, strict=True)]
    log.info(f"Class weights: {list_names(listed, 12)}.")
    return torch.tensor(weights, dtype=torch.float32)


def _named_weights(weight_by_label: Mapping[str, float], problem: Problem) -> np.ndarray:
    """Return the user's weights, and 1 for the other labels.

    The user may name a label as the data writes it, or as the model's `id2label` does.
    """
    label_ids = {name: label_id for label_id, name in enumerate(problem.exported_names)} | problem.ids
    weights = np.ones(len(problem.names))
    for name, weight in weight_by_label.items():
        if name not in label_ids:
            raise SurestepError(
                f'class_weights names "{name}", but the labels are {list_names(problem.names, 10)}.'
                f"{did_you_mean(name, label_ids)}"
            )
        weights[label_ids[name]] = weight
    return weights


def _balanced_weights(train: Dataset, problem: Problem, label_stats: LabelStats) -> np.ndarray:
    """Return weights that make up for how rare each label is. A label that never occurs gets 1.

    Labels are counted without the part that is held out for validation. If several training sets are mixed, each set
    counts by its share of the mix. A single-label problem gets scikit-learn's "balanced" weights. In a multi-label
    problem, a label's weight is the ratio of its negative to its positive examples.
    """
    mix_shares = list(train.shares.values()) if isinstance(train, Mix) else [1.0]
    by_dataset = [_label_frequencies(dataset, problem, label_stats) for dataset in named_sets(train).values()]
    frequencies = np.average(by_dataset, axis=0, weights=mix_shares)
    weights = np.ones(len(frequencies))
    if isinstance(problem, MultiLabel):
        return np.divide(1 - frequencies, frequencies, out=weights, where=(frequencies > 0) & (frequencies < 1))
    return np.divide(1 / np.count_nonzero(frequencies), frequencies, out=weights, where=frequencies > 0)


def _label_frequencies(dataset: TokenDataset | TokenStream, problem: Problem, label_stats: LabelStats) -> np.ndarray:
    """Return, for each label, the share of the dataset's examples that have it."""
    if isinstance(dataset, TokenStream):  # No part of a stream is held out, so its source's counts apply.
        counts = label_stats.counts[dataset.source]
        return np.array([counts[name] for name in problem.names]) / label_stats.sizes[dataset.source]
    if isinstance(problem, MultiLabel):
        label_ids = np.concatenate([problem.label_ids_of(dataset[index]) for index in range(len(dataset))])
    else:
        label_ids = dataset.cache.task_values[dataset.indices]
    return np.bincount(label_ids, minlength=len(problem.names)) / len(dataset)
