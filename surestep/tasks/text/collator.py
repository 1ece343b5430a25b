"""What the built-in tasks' collators share: padding, and showing an example."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


class Collator(ABC):
    """A `collate_fn` that can say what it trains on."""

    task_in_words = ""  # A line of the banner.

    @abstractmethod
    def __call__(self, examples: list[Any]) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self, example: Any, tokenizer: Any) -> str:
        """For `--dry_run`: as the model will see it, with the trained-on part in ⟦⟧."""


def padded(rows: Sequence[Any], filling: int) -> torch.Tensor:
    """On the right."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    values = np.full(real.shape, filling, np.int64)
    values[real] = np.concatenate(rows)
    return torch.from_numpy(values)


def with_mask(rows: Sequence[Any], padding: int) -> dict[str, Any]:
    lengths = np.array([len(row) for row in rows])
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    return {"input_ids": padded(rows, padding), "attention_mask": torch.from_numpy(mask)}
