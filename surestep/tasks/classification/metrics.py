"""Classification and regression metrics. They match scikit-learn's and SciPy's, but need neither package."""

import math

import numpy as np
import torch


def class_metrics(predicted: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
    """Return accuracy and macro-F1 from each example's class id.

    Macro-F1 is the mean over the classes that occur in `true` or in `predicted`.
    """
    num_classes = int(max(predicted.max(), true.max())) + 1
    true_positives = true[predicted == true].bincount(minlength=num_classes).double()
    occurrences = torch.cat([predicted, true]).bincount(minlength=num_classes)
    f1 = 2 * true_positives / occurrences
    return {"accuracy": true_positives.sum().item() / len(true), "macro_f1": f1[occurrences > 0].mean().item()}


def multi_label_metrics(predicted: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
    """Return accuracy, micro-F1 and macro-F1 from two boolean tensors of shape (examples, labels).

    An example counts for the accuracy only if all its labels are right. Macro-F1 is the mean over all labels.
    """
    true_positives = (predicted & true).sum(0).double()
    occurrences = predicted.sum(0) + true.sum(0)
    return {
        "accuracy": (predicted == true).all(1).double().mean().item(),
        "micro_f1": 2 * true_positives.sum().item() / max(1, int(occurrences.sum())),
        "macro_f1": (2 * true_positives / occurrences.clamp(min=1)).mean().item(),
    }


def regression_metrics(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Return the mean squared error, and Pearson's and Spearman's correlation."""
    can_rank = np.isfinite(predicted).all()
    return {
        "mse": ((predicted - true) ** 2).mean(),
        "pearson": _correlation(predicted, true),
        "spearman": _correlation(_rank(predicted), _rank(true)) if can_rank else math.nan,
    }


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Return Pearson's correlation, or NaN if either side is constant."""
    x = x - x.mean()
    y = y - y.mean()
    norm = math.sqrt((x * x).sum() * (y * y).sum())
    return (x * y).sum() / norm if norm else math.nan


def _rank(values: np.ndarray) -> np.ndarray:
    """Return the rank of each value, counted from 1. Equal values share the mean of their ranks."""
    _, group_of_value, group_sizes = np.unique(values, return_inverse=True, return_counts=True)
    mean_ranks = group_sizes.cumsum() - (group_sizes - 1) / 2
    return mean_ranks[group_of_value]
