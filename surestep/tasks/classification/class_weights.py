"""`class_weights`: how much each label counts in the loss."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...data.datasets import named_sets
from ...data.mix import Mix
from ...errors import SurestepError, did_you_mean
from ...messages import WrappedLogger, some
from ..text.examples import Streamed
from .problems import MultiLabel, Problem
from .survey import Survey

log = WrappedLogger(__name__)


def _shares_in(dataset: Any, problem: Problem, survey: Survey) -> np.ndarray:
    """The share of its examples that has each label."""
    if isinstance(dataset, Streamed):
        counts = survey.counts[dataset.source]
        return np.array([counts[name] for name in problem.names]) / survey.sizes[dataset.source]
    if isinstance(problem, MultiLabel):
        labels = np.concatenate([each.ids[each.label :] for each in map(dataset.__getitem__, range(len(dataset)))])
    else:
        labels = dataset.store.rows[dataset.indices, 2]
    return np.bincount(labels, minlength=len(problem.names)) / len(dataset)


def _balanced(train: Any, problem: Problem, survey: Survey) -> np.ndarray:
    """By what is trained on: without the held-out part, and with a mix's shares. A label that never comes gets 1."""
    of_sets = list(train.shares.values()) if isinstance(train, Mix) else [1.0]
    shares = np.average([_shares_in(each, problem, survey) for each in named_sets(train).values()], 0, of_sets)
    weights = np.ones(len(shares))
    if isinstance(problem, MultiLabel):
        return np.divide(1 - shares, shares, weights, where=(shares > 0) & (shares < 1))
    return np.divide(1 / np.count_nonzero(shares), shares, weights, where=shares > 0)


def class_weights_for(given: Any, train: Any, problem: Problem, survey: Survey) -> torch.Tensor:
    if isinstance(given, Mapping):
        numbers = {name: number for number, name in enumerate(problem.exported)} | problem.numbers
        weights = np.ones(len(problem.names))
        for name, weight in given.items():
            if name not in numbers:
                raise SurestepError(
                    f'class_weights names "{name}", but the labels are {some(problem.names, 10)}.'
                    f"{did_you_mean(name, numbers)}"
                )
            weights[numbers[name]] = weight
    elif train is None:
        raise SurestepError("class_weights is balanced, which goes by the training set. Give --train_data, or drop it.")
    else:
        weights = _balanced(train, problem, survey)
    listed = [f"{name} {weight:.4g}" for name, weight in zip(problem.exported, weights, strict=True)]
    log.info(f"Class weights: {some(listed, 12)}.")
    return torch.tensor(weights, dtype=torch.float32)
