"""Notices weights that a forward pass changes, as a codebook's moving average does, also through `.data`."""

from collections.abc import Mapping
from typing import Any

import torch


def _figures(weight: torch.Tensor) -> list[float]:
    values = weight.detach()
    return torch.stack([values.sum(), torch.linalg.vector_norm(values)]).nan_to_num().tolist()


class Watched:
    """By two figures of each, since a copy could be as large as the model. It makes the host wait."""

    def __init__(self, weights: Mapping[Any, torch.Tensor]) -> None:
        self._seen = {key: (each, _figures(each)) for key, each in weights.items() if each.is_floating_point()}

    def changed(self) -> list[Any]:
        return [key for key, (weight, figures) in self._seen.items() if _figures(weight) != figures]
