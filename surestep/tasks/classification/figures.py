"""Figures of a whole set, as scikit-learn and SciPy define them."""

import math

import numpy as np
import torch


def of_classes(guessed: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
    """Macro-F1 is over the labels that are true or guessed at least once."""
    size = int(max(guessed.max(), true.max())) + 1
    hits, seen = (
        true[guessed == true].bincount(minlength=size).double(),
        torch.cat([guessed, true]).bincount(minlength=size),
    )
    return {"accuracy": hits.sum().item() / len(true), "macro_f1": (2 * hits / seen)[seen > 0].mean().item()}


def of_sets(guessed: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
    """Macro-F1 is over all labels. A row is right for the accuracy only if all its labels are."""
    hits, seen = (guessed & true).sum(0).double(), guessed.sum(0) + true.sum(0)
    return {
        "accuracy": (guessed == true).all(1).double().mean().item(),
        "micro_f1": 2 * hits.sum().item() / max(1, int(seen.sum())),
        "macro_f1": (2 * hits / seen.clamp(min=1)).mean().item(),
    }


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of theirs."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[which]


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    one, other = one - one.mean(), other - other.mean()
    spread = math.sqrt((one * one).sum() * (other * other).sum())
    return (one * other).sum() / spread if spread else math.nan


def of_numbers(guessed: np.ndarray, true: np.ndarray) -> dict[str, float]:
    return {
        "mse": ((guessed - true) ** 2).mean(),
        "pearson": _correlation(guessed, true),
        "spearman": _correlation(_ranks(guessed), _ranks(true)) if np.isfinite(guessed).all() else math.nan,
    }
