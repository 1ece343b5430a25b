"""What `explain` has found out about a step, and its wording.

A step's examples, one by one: where each comes from, its text, and a batch that holds it alone.
"""

import copy
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from .. import seeding
from ..data.batches import as_seen
from ..data.containers import attributes, has_attributes, map_tensors
from ..data.loader import BatchLoader
from ..data.mix import Mix
from ..data.plan import DUMMY, MicroBatch, Step, Weights
from ..data.sharded_stream import ShardedPlan
from ..messages import shortened
from .replay import Trainer, standing_in

MOST_VALUES = 12  # A longer array is shown by its shape and range.


@dataclass
class Example:
    """Its figures are those that it has alone, without dropout. They are None if they were not computed."""

    place: str
    index: int | None  # In the training set. A stream's examples have none.
    text: str
    weight: float | None = None  # In the step's mean, such as its number of labels.
    loss: float | None = None
    grad_norm: float | None = None
    fault: str | None = None  # Where a NaN began, or the error that it has raised.


@dataclass
class Single:
    example: Example
    batch: Any
    weights: Weights = field(default_factory=dict)


@dataclass
class _Keeping(BatchLoader):
    """Keeps the examples of one step as they were loaded, with their random draws. A collator may change them."""

    wanted: int | None = None  # None for all.
    _is_wanted = False

    def __getitems__(self, step: Step) -> Step:
        self._is_wanted = self.wanted in (None, step.number)
        return super().__getitems__(step)

    def collate(self, micro: MicroBatch, examples: list[Any]) -> Any:
        micro.examples = copy.deepcopy(examples) if self._is_wanted else None
        return super().collate(micro, examples)


@contextmanager
def keeping_examples(trainer: Trainer, step: int) -> Iterator[None]:
    data_pipeline = trainer.data_pipeline
    is_sharded = isinstance(data_pipeline.plan, ShardedPlan)  # Its loader does not know the steps' numbers.
    batch_loader = _Keeping(**vars(data_pipeline.batch_loader), wanted=None if is_sharded else step)
    with ExitStack() as stack:
        for owner in (data_pipeline, data_pipeline.plan) if is_sharded else (data_pipeline,):
            stack.enter_context(standing_in(owner, batch_loader=batch_loader))
        stack.enter_context(standing_in(data_pipeline.left_out, spared=step))
        yield


def _in_words(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray) and getattr(value.dtype, "kind", "f") in "biuf":
        numbers = torch.as_tensor(value).detach().to_dense().cpu()
        if numbers.numel() <= MOST_VALUES and not numbers.is_complex():
            return _in_words(numbers.tolist())
        sizes = numbers.abs() if numbers.is_complex() else numbers.double()
        return f"{list(numbers.shape)} from {sizes.min():.4g} to {sizes.max():.4g}"
    if isinstance(value, Mapping) or has_attributes(value):
        parts = value if isinstance(value, Mapping) else attributes(value)
        return ", ".join(f"{name}: {_in_words(each)}" for name, each in parts.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_in_words, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _text(trainer: Trainer, example: Any, batch: Any) -> str:
    if trainer.tokenizer is not None and isinstance(batch, Mapping) and "input_ids" in batch:
        return as_seen(
            copy.deepcopy(example), trainer.data_pipeline.batch_loader.collate_fn, trainer.tokenizer, trainer.model
        )
    return _in_words(example)


def _place_in(dataset: Any, index: Any) -> str:
    if not isinstance(index, int):
        return f"index {index}"
    if isinstance(dataset, Mix):
        number = bisect_right(dataset.cumulative_sizes, index)
        name, inside = list(dataset.sets.items())[number]
        return f"{name}, {_place_in(inside, index - [0, *dataset.cumulative_sizes][number])}"
    whole = index
    while isinstance(dataset, Subset):
        dataset, whole = dataset.dataset, int(dataset.indices[whole])
    return f"index {index}" + (f" of the Subset, {whole} of its dataset" if whole != index else "")


def _parts(example: Any) -> list[tuple[Any, Any]]:
    """Each with its origin, if a built-in task has made it. Their packed rows are taken apart."""
    if isinstance(example, list) and example and all(callable(getattr(each, "origin", None)) for each in example):
        return [([each], each.origin) for each in example]
    is_ours = type(example).__module__.startswith("surestep.")
    return [(example, example.origin if is_ours else None)]


def _singles_of(trainer: Trainer, step: Step, micro: MicroBatch) -> Iterator[Single]:
    data, batch_loader = trainer.data_pipeline.data, trainer.data_pipeline.batch_loader
    for row, (item, whole) in enumerate(zip(micro.items, micro.examples, strict=False)):
        index: Any = item.item() if isinstance(item, torch.Tensor | np.generic) else item
        for example, origin in _parts(whole):
            seeding.reseed(batch_loader.seed, seeding.LOAD, step.number, micro.place)
            batch = batch_loader.collate_fn([copy.deepcopy(example)])
            if origin:
                place = origin(trainer.tokenizer)
            elif data.is_stream:
                place = f"example {row + 1} of micro-batch {micro.place + 1}"
            else:
                place = _place_in(data.dataset, index)
            has_index = isinstance(index, int) and not data.is_stream
            weights = batch_loader.weigh(batch, 1)
            listed = Example(place, index if has_index else None, _text(trainer, example, batch), weights.get("", 0))
            yield Single(listed, map_tensors(torch.Tensor.cpu, batch), weights)


def singles_of(trainer: Trainer, step: Step) -> list[Single]:
    """Of all ranks, in the order of the step's micro-batches. The step must be as `keeping_examples` has loaded it."""
    with seeding.preserved():
        mine = {
            micro.place: list(_singles_of(trainer, step, micro)) for micro in step.micro_batches if micro.place != DUMMY
        }
    everyones = {place: singles for theirs in trainer.run.ranks.gather(mine) for place, singles in theirs.items()}
    return [single for place in sorted(everyones) for single in everyones[place]]


TEXT_WIDTH = 200
LAYERS = 5


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _rank(example: Example) -> tuple[bool, float]:
    is_finite = math.isfinite((example.loss or 0) + (example.grad_norm or 0))
    return is_finite and not example.fault, math.inf if example.loss is None else -example.loss if is_finite else 0


@dataclass(repr=False)
class Explanation:
    step: int
    examples: list[Example] = field(default_factory=list)  # From the highest loss down.
    loss: float | None = None  # Of the whole step, as the run computed it.
    grad_norm: float | None = None
    skipped: str | None = None  # Why the step has changed no weight, if so.
    layers: dict[str, float] = field(default_factory=dict)  # The norm of each one's gradient, from the largest down.
    replayed_from: int | None = None  # None without a replay.
    is_exact: bool | None = None  # Whether the replay has the log's figures to the bit. None with nothing to compare.
    gap: float | None = None  # Between the two, at most, as a share of the figure.
    notes: list[str] = field(default_factory=list)

    def sort(self) -> None:
        self.examples.sort(key=_rank)
        self.layers = dict(sorted(self.layers.items(), key=lambda pair: -pair[1] if pair[1] == pair[1] else -math.inf))

    def __repr__(self) -> str:
        return f"<Explanation of step {self.step}, with {len(self.examples)} examples>"

    def __str__(self) -> str:
        title = f"Step {self.step} has {len(self.examples)} examples"
        if self.loss is not None:
            title += f", the loss {_number(self.loss)} and the gradient norm {_number(self.grad_norm)}"
        lines = [f"{title}.", *([f"It was skipped: {self.skipped}."] if self.skipped else []), *self.notes, ""]
        has_figures = self.replayed_from is not None
        lines += [f"{'loss':>9} {'grad norm':>9} {'weight':>6}  example"] if has_figures else []
        for each in self.examples:
            figures = f"{_number(each.loss):>9} {_number(each.grad_norm):>9} {_number(each.weight):>6}  " * has_figures
            indent = " " * (len(figures) or 2)
            lines += [f"{figures}{each.place}", *([f"{indent}! {each.fault}"] if each.fault else [])]
            lines.append(indent + shortened(each.text, TEXT_WIDTH))
        if largest := [(name, norm) for name, norm in self.layers.items() if math.isfinite(norm)][:LAYERS]:
            is_whole = all(map(math.isfinite, self.layers.values()))
            lines += [
                "",
                "The layers with the largest gradients" + (":" if is_whole else ", of those that are finite:"),
            ]
            lines += [f"{_number(norm):>9}  {name}" for name, norm in largest]
        return "\n".join(lines)
