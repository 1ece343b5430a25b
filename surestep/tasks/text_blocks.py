"""Running text as examples of a fixed length."""

import math
from typing import Any

import numpy as np
import torch

from ..data import IGNORED


class Blocks:
    """Block i reads `length` tokens and predicts each one's successor, so a pass predicts every token but the first.

    With `jitter`, a block starts at a random place within its stretch, so that epochs do not repeat the same cuts.
    """

    def __init__(self, tokens: np.ndarray, length: int, jitter: bool, fingerprint: str) -> None:
        self.tokens, self.length, self.jitter, self.fingerprint = tokens, length, jitter, fingerprint

    def __len__(self) -> int:
        return math.ceil(max(0, len(self.tokens) - 1) / self.length)

    def __getitem__(self, index: int) -> dict[str, Any]:
        start = index * self.length
        if self.jitter:
            start = max(0, min(start + np.random.randint(self.length), len(self.tokens) - self.length - 1))
        window = self.tokens[start : start + self.length + 1]
        return {"input_ids": window[:-1], "targets": window[1:]}


def pad(examples: list[dict[str, Any]]) -> dict[str, Any]:
    """Pad on the right. No token attends to later ones, so no mask is needed."""
    shape = len(examples), max(len(example["input_ids"]) for example in examples)
    inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
    for row, example in enumerate(examples):
        inputs[row, : len(example["input_ids"])] = example["input_ids"]
        targets[row, : len(example["targets"])] = example["targets"]
    return {"input_ids": torch.from_numpy(inputs), "shift_labels": torch.from_numpy(targets), "use_cache": False}


def next_token_loss(output: Any, batch: dict[str, Any]) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(output.logits.float().flatten(0, 1), batch["shift_labels"].flatten())
