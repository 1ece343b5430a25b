"""Count what a batch's loss averages over, such as its labelled tokens.

A loss is a mean, so the losses of a step's micro-batches cannot simply be averaged: one with 10 labels would count as
much as one with 1,000. Each is weighted by its count (its "loss weight") instead, which gives the same gradient as
running the whole step as one batch. The counting is done while the batch is still on the CPU, so that it never has to
wait for a GPU.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from ..errors import SurestepError
from ..user_types import Batch, ModelOutput
from .containers import get_fields, is_dataclass_like
from .plan import LossWeights

IGNORE_INDEX = -100  # A label with this value is left out of the loss, as in torch's cross_entropy.


@dataclass(frozen=True)
class BatchWeigher:
    """Returns a batch's loss weights: what `batch_weight` says, or else the number of its labels or of its examples."""

    batch_weight: Callable[[Batch], ModelOutput] | None  # It returns a number, or a mapping with one for each loss.
    shift: bool  # Whether the model predicts each label from the tokens before it, so a row's first label has no loss.
    # In a tuple batch, the labels are the last item. If other items follow them, such as ids, this is their index.
    last_label_index: float = math.inf
    # Whether surestep itself supplied `batch_weight`, for a torch.nn loss. It may then return None to count examples.
    is_built_in: bool = False

    def __call__(self, batch: Batch, num_examples: int) -> LossWeights:
        """Return the weight of each loss by its name, or an empty dict if there is nothing to average over.

        The first key is "". It holds the weight of every loss that has no entry of its own.
        """
        if self.batch_weight is not None:
            return self._check_weights(self.batch_weight(batch), num_examples)
        num_labels = self.count_labels(batch)
        if num_labels is None:
            return {"": float(num_examples)}
        return {"": float(num_labels)} if num_labels else {}

    def _check_weights(self, result: ModelOutput, num_examples: int) -> LossWeights:
        """Turn the `result` of `batch_weight` into loss weights. Losses that it omits get `num_examples`."""
        if result is None and self.is_built_in:
            result = num_examples
        by_key = result if isinstance(result, Mapping) else {"": result}
        weights = {"": float(num_examples)} | {key: float(by_key[key]) for key in sorted(by_key)}
        if not all(0 <= weight < math.inf for weight in weights.values()):
            raise SurestepError(f"batch_weight returned {result}. Return finite numbers of 0 or more.")
        has_loss = any(weights[key] for key in by_key)
        return weights if has_loss else {}

    def count_labels(self, batch: Batch) -> int | None:
        """Return the number of labels that the loss covers, or None if the batch has no integer labels."""
        if is_dataclass_like(batch):  # A field that is not in use holds None.
            batch = {name: value for name, value in get_fields(batch).items() if value is not None}
        labels = None
        skips_first_label = self.shift
        if isinstance(batch, tuple | list):
            index = min(len(batch) - 1, self.last_label_index)
            if index > 0:  # The first item is always an input.
                labels = batch[int(index)]
        elif isinstance(batch, Mapping):
            labels = batch.get("shift_labels", batch.get("labels"))
            skips_first_label = self.shift and "shift_labels" not in batch

        if not (isinstance(labels, torch.Tensor) and labels.ndim and labels.dtype in (torch.int64, torch.int32)):
            return None
        array = labels.numpy(force=True)
        if skips_first_label and array.ndim > 1:
            array = array[..., 1:]
        return int(np.count_nonzero(array != IGNORE_INDEX))


def shifts_labels(model: torch.nn.Module) -> bool:
    """Whether `model` is, or wraps, a transformers model that predicts each label from the tokens before it."""
    for module in model.modules():
        base_names = {base.__name__ for base in type(module).__mro__}  # This avoids the slow import of transformers.
        if "PreTrainedModel" in base_names:
            return "GenerationMixin" in base_names and not getattr(module.config, "is_encoder_decoder", False)
    return False
