"""Splits a training step into its examples, so that `explain` can show and measure them one by one.

Each example gets a description of where it comes from, its text, and a batch that holds it alone. Where the
collator draws random numbers, such as masks, that batch is cut out of the one that was trained on.
"""

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import Subset

from .. import seeding
from ..engine import Trainer
from ..extension import (
    DUMMY,
    LossWeights,
    MicroBatch,
    Mix,
    Step,
    format_batch_of_one,
    get_fields,
    is_dataclass_like,
    map_tensors,
)
from ..user_types import Batch, Dataset, Example
from .explanation import ExampleReport

MAX_VALUES_SHOWN = 12  # A longer array is shown by its shape and its range.

# The `origin` method of a built-in task's example. Given the tokenizer, it says where the example comes from.
DescribeOrigin = Callable[[object], str]


@dataclass
class IsolatedExample:
    """An example in a batch of its own, with the report that its measurements go into."""

    report: ExampleReport
    batch: Batch
    weights: LossWeights  # What each loss divides by, such as the number of labels. It is empty without a label.


def isolate_examples(trainer: Trainer, step: Step) -> list[IsolatedExample]:
    """Return the examples that `step` holds on all ranks, in the order of its micro-batches.

    The step's micro-batches must have kept their uncollated `examples`, as they do when it is loaded for `explain`. All
    ranks must call this together.
    """
    local = {}
    with seeding.preserved():
        for micro_batch in step.micro_batches:
            if micro_batch.index != DUMMY:  # A dummy batch only keeps the ranks in sync, and is no part of the step.
                local[micro_batch.index] = list(_split_micro_batch(trainer, step, micro_batch))
    by_micro_batch: dict[int, list[IsolatedExample]] = {}
    for of_one_rank in trainer.runtime.gather(local):
        by_micro_batch.update(of_one_rank)
    return [example for index in sorted(by_micro_batch) for example in by_micro_batch[index]]


def _split_micro_batch(trainer: Trainer, step: Step, micro_batch: MicroBatch) -> Iterator[IsolatedExample]:
    data = trainer.runtime.data
    for row, (item, loaded) in enumerate(zip(micro_batch.items, micro_batch.examples, strict=False)):
        key = item.item() if isinstance(item, torch.Tensor | np.generic) else item  # A sampler may yield tensors.
        index = key if isinstance(key, int) and not data.is_stream else None
        parts = _unpack(loaded)
        for example, describe_origin in parts:
            if micro_batch.rows and len(parts) == 1:
                batch, weights = micro_batch.rows[row]
                text = _describe_row(trainer, batch)
            else:
                # The collator gets the seed that it had in the step, and a copy, because it may change the example.
                seeding.reseed(trainer.config.seed, seeding.LOAD, step.number, micro_batch.index)
                batch, weights = data.collate_and_weigh([copy.deepcopy(example)])
                text = _describe_example(trainer, example, batch)
            if describe_origin:
                place = describe_origin(trainer.tokenizer)
            elif data.is_stream:
                place = f"example {row + 1} of micro-batch {micro_batch.index + 1}"
            else:
                place = _describe_index(data.dataset, key)
            main_weight = weights.get("", 0)  # The weight of the main loss has the empty key.
            report = ExampleReport(place, index, text, main_weight)
            yield IsolatedExample(report, map_tensors(torch.Tensor.cpu, batch), weights)


def _unpack(example: Example) -> list[tuple[Example, DescribeOrigin | None]]:
    """Return the examples in one item of the dataset, each with its `origin` method if a built-in task made it.

    With packing, a built-in task's item is a list of several examples. Each of them becomes a list of one.
    """
    is_packed_row = isinstance(example, list) and all(callable(getattr(part, "origin", None)) for part in example)
    if is_packed_row and example:
        return [([part], part.origin) for part in example]
    is_built_in = type(example).__module__.startswith("surestep.")
    return [(example, example.origin if is_built_in else None)]


def _describe_index(dataset: Dataset, index: object) -> str:
    """Say which example `index` is, also in terms of the dataset inside a Subset or a Mix of several datasets."""
    if not isinstance(index, int):
        return f"index {index}"
    if isinstance(dataset, Mix):
        set_number = bisect_right(dataset.cumulative_sizes, index)
        name, inner_dataset = list(dataset.sets.items())[set_number]
        first_index = dataset.cumulative_sizes[set_number - 1] if set_number else 0
        return f"{name}, {_describe_index(inner_dataset, index - first_index)}"

    inner_index = index
    while isinstance(dataset, Subset):
        inner_index = int(dataset.indices[inner_index])
        dataset = dataset.dataset
    if inner_index == index:
        return f"index {index}"
    return f"index {index} of the Subset, {inner_index} of its dataset"


def _describe_example(trainer: Trainer, example: Example, batch: Batch) -> str:
    """Return the example as decoded text if it has tokens, and otherwise as its values."""
    if trainer.tokenizer is not None and isinstance(batch, Mapping) and "input_ids" in batch:
        return trainer.runtime.describe_example(copy.deepcopy(example), trainer.tokenizer)
    return _describe_value(example)


def _describe_row(trainer: Trainer, batch: Batch) -> str:
    """Like `_describe_example`, for an example's part of the batch that was trained on."""
    if trainer.tokenizer is not None and isinstance(batch, Mapping) and "input_ids" in batch:
        return format_batch_of_one(batch, trainer.tokenizer, trainer.model)  # type: ignore[arg-type]
    return _describe_value(map_tensors(lambda tensor: tensor.squeeze(0), batch))


def _describe_value(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        # An array is copied, because torch refuses one with negative strides, such as a flipped image.
        tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(value.copy())
        return _describe_tensor(tensor.detach().to_dense().cpu())
    if isinstance(value, Mapping) or is_dataclass_like(value):
        fields = value if isinstance(value, Mapping) else get_fields(value)
        return ", ".join(f"{name}: {_describe_value(field)}" for name, field in fields.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe_value, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _describe_tensor(tensor: torch.Tensor) -> str:
    if tensor.numel() <= MAX_VALUES_SHOWN and not tensor.is_complex():
        return _describe_value(tensor.tolist())
    values = tensor.abs() if tensor.is_complex() else tensor.double()
    return f"{list(tensor.shape)} from {values.min():.4g} to {values.max():.4g}"
