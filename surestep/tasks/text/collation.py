"""The base class and the padding helpers that the collate functions of the text tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...user_types import Batch
from .examples import TokenizedExample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Rows = Sequence[np.ndarray | Sequence[int]]  # Rows of integers, of different lengths.


class Collator(ABC):
    """A `collate_fn` that can also show the user what it trains on."""

    # A phrase such as "one of 77 classes", for the summary that is logged when a run starts. The trainer also checks
    # for this attribute to tell a `Collator` from a plain collate function.
    task_description = ""

    @abstractmethod
    def __call__(self, examples: list[TokenizedExample]) -> Batch:
        """Return the model's keyword arguments for `examples`, with whatever the loss needs."""

    @abstractmethod
    def describe(self, example: TokenizedExample, tokenizer: "PreTrainedTokenizerBase") -> str:
        """Return the example as the model will see it, with the part that is trained on in ⟦⟧, for `--dry_run`."""


def pad_rows(rows: Rows, pad_value: int, on_left: bool = False) -> torch.Tensor:
    """Pad `rows`, by default on the right, and return them as one int64 tensor."""
    is_real = _padding_mask(rows, on_left)
    padded = np.full(is_real.shape, pad_value, np.int64)
    padded[is_real] = np.concatenate(rows)
    return torch.from_numpy(padded)


def pad_inputs(rows: Rows, pad_token_id: int, on_left: bool = False) -> dict[str, torch.Tensor]:
    """Return `input_ids` that are padded, by default on the right, and their `attention_mask`."""
    attention_mask = torch.from_numpy(_padding_mask(rows, on_left).astype(np.int64))
    return {"input_ids": pad_rows(rows, pad_token_id, on_left), "attention_mask": attention_mask}


def _padding_mask(rows: Rows, on_left: bool) -> np.ndarray:
    """Return a matrix that is True where a row has a value, and False where it is padded."""
    lengths = np.array([len(row) for row in rows])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    return is_real[:, ::-1] if on_left else is_real
