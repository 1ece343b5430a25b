"""Loading: from a planned step to collated, weighed batches. It gives the same in any process."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from . import seeding
from .errors import SurestepError
from .plan import Step, Weights
from .signals import ignore_in_worker

IGNORED = -100


def collate(examples: list[Any], field: str = "an example") -> Any:
    """Stack tensors, arrays and numbers, also nested or in lists. Anything else, such as text, comes as a list."""
    first = examples[0]
    if type(first) is torch.Tensor and get_worker_info() is None:  # A worker stacks into shared memory.
        try:
            return torch.stack(examples)
        except (RuntimeError, TypeError):
            pass  # Worded below.
    if isinstance(first, tuple):
        columns = [collate(list(column), field) for column in zip(*examples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    if isinstance(first, Mapping):
        return {key: collate([example[key] for example in examples], f'"{key}"') for key in first}
    leaf = first
    while isinstance(leaf, list) and leaf:
        leaf = leaf[0]
    try:
        if isinstance(leaf, int | float):
            return torch.tensor(examples)
        if isinstance(first, torch.Tensor) or (
            isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc"
        ):
            return default_collate(examples)
    except (RuntimeError, ValueError, TypeError) as error:
        raise SurestepError(f"Cannot stack {field} into a batch: {error}. Give a collate_fn that pads.") from None
    if isinstance(first, list) and isinstance(leaf, torch.Tensor | np.ndarray):
        return [collate(list(column), field) for column in zip(*examples, strict=True)]
    return examples


def shifts_labels(model: torch.nn.Module) -> bool:
    """Whether this is, or wraps, a transformers model that predicts each label from the tokens before it."""
    for module in model.modules():
        bases = {base.__name__ for base in type(module).__mro__}
        if "PreTrainedModel" in bases:
            return "GenerationMixin" in bases and not getattr(module.config, "is_encoder_decoder", False)
    return False


@dataclass
class Fetcher(Dataset[Step]):
    """Fills a step's micro-batches, each under its own seed."""

    dataset: Any  # None when the steps carry a stream's examples.
    collate_fn: Callable[[list[Any]], Any]
    batch_weight: Callable[[Any], Any] | None
    shift: bool
    seed: int
    purpose: int
    same_draws: bool = False  # For overfitting one batch.
    epoch: int = -1

    def __getitems__(self, step: Step) -> Step:
        dataset = self.dataset
        if self.purpose == seeding.LOAD and (epoch := math.ceil(step.epoch) - 1) != self.epoch:
            self.epoch = epoch
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)
        for micro in step.micro_batches:
            seeding.reseed(self.seed, self.purpose, 0 if self.same_draws else step.number, micro.place)
            if dataset is None:
                examples = list(micro.items)
            elif getattr(dataset, "__getitems__", None):
                examples = dataset.__getitems__(micro.items)
            else:
                examples = [dataset[index] for index in micro.items]
            micro.batch = self.collate_fn(examples)
            micro.weights = self.weigh(micro.batch, len(micro.items))
            if dataset is None:
                micro.items = range(len(examples))  # A worker need not send the examples back.
        return step

    def weigh(self, batch: Any, examples: int) -> Weights:
        """What the loss averages over. Counted here, on the host, so that a GPU never has to be asked."""
        if self.batch_weight is not None:
            given = self.batch_weight(batch)
            by_key = given if isinstance(given, Mapping) else {"": given}
            weights = {"": float(examples)} | {key: float(by_key[key]) for key in sorted(by_key)}
            if not all(0 <= weight < math.inf for weight in weights.values()):
                raise SurestepError(f"batch_weight returned {given}. Return finite numbers of 0 or more.")
            has_loss = any(weights[key] for key in by_key)
            return weights if has_loss else {}
        shift = self.shift
        if isinstance(batch, tuple | list):
            labels = batch[-1] if len(batch) > 1 else None
        elif isinstance(batch, Mapping):
            labels, shift = batch.get("shift_labels", batch.get("labels")), shift and "shift_labels" not in batch
        else:
            labels = None
        if isinstance(labels, torch.Tensor) and labels.ndim and labels.dtype in (torch.int64, torch.int32):
            array = labels.numpy(force=True)
            count = np.count_nonzero((array[..., 1:] if shift and array.ndim > 1 else array) != IGNORED)
            return {"": float(count)} if count else {}
        return {"": float(examples)}


def _unchanged(step: Any) -> Any:
    return step


def load(steps: Iterable[Step], fetcher: Fetcher, workers: int, device: torch.device) -> Iterator[Step]:
    """The steps with their batches filled in. Close the iterator to end its workers."""
    loader = DataLoader(
        fetcher,
        batch_sampler=steps,  # type: ignore[arg-type]
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_in_worker,
        generator=torch.Generator(),  # Or starting the loader would draw from the global one.
    )
    # The plan has dealt the micro-batches among the ranks, so Accelerate must not shard them again.
    yield from prepare_data_loader(loader, num_processes=1, process_index=0)
