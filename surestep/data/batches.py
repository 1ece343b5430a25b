"""An example as the model sees it, for people to read.

The collator of a run: the default one with dataclasses, or the user's.

What surestep knows about the inside of a batch: how to make one, and what it weighs.
"""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from ..errors import SurestepError
from ..messages import WrappedLogger, some
from .containers import attributes, has_attributes, map_tensors
from .plan import Weights

log = WrappedLogger(__name__)


IGNORED = -100


@cache
def _warn_of_a_dropped_key(key: Any) -> None:
    log.warning(f'Only some examples have "{key}", so their batch lacks it. Give it to all of them.', on_rank0=False)


def _check_keys(examples: list[Mapping[Any, Any]]) -> None:
    """A batch gets those of its first example."""
    keys = examples[0].keys()
    for example in examples:
        if example.keys() != keys:
            for key in keys - example.keys():
                raise SurestepError(f'Only some examples have "{key}". Give it to all of them, or give a collate_fn.')
            for key in example.keys() - keys:
                _warn_of_a_dropped_key(key)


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
        _check_keys(examples)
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


@dataclass(frozen=True)
class BatchWeigher:
    """Counts what a batch's loss averages over. That is done on the host, so that a GPU never has to be asked."""

    batch_weight: Callable[[Any], Any] | None
    shift: bool  # The model does not predict the first label of a row.
    last_used: float = math.inf  # Of a tuple's items. What follows, such as an index, is no label.
    is_ours: bool = False  # Whether `batch_weight` is a stock loss's, which may leave the count to this.

    def __call__(self, batch: Any, examples: int) -> Weights:
        """Empty if there is nothing to average over."""
        if self.batch_weight is not None:
            given = self.batch_weight(batch)
            given = examples if given is None and self.is_ours else given
            by_key = given if isinstance(given, Mapping) else {"": given}
            weights = {"": float(examples)} | {key: float(by_key[key]) for key in sorted(by_key)}
            if not all(0 <= weight < math.inf for weight in weights.values()):
                raise SurestepError(f"batch_weight returned {given}. Return finite numbers of 0 or more.")
            has_loss = any(weights[key] for key in by_key)
            return weights if has_loss else {}
        shift = self.shift
        if has_attributes(batch):  # A field that is not in use holds None.
            batch = {name: value for name, value in attributes(batch).items() if value is not None}
        if isinstance(batch, tuple | list):
            labels = batch[int(last)] if (last := min(len(batch) - 1, self.last_used)) > 0 else None
        elif isinstance(batch, Mapping):
            labels, shift = batch.get("shift_labels", batch.get("labels")), shift and "shift_labels" not in batch
        else:
            labels = None
        if isinstance(labels, torch.Tensor) and labels.ndim and labels.dtype in (torch.int64, torch.int32):
            array = labels.numpy(force=True)
            count = np.count_nonzero((array[..., 1:] if shift and array.ndim > 1 else array) != IGNORED)
            return {"": float(count)} if count else {}
        return {"": float(examples)}


LABELS = ("label", "labels", "label_ids")
OF_A_TOKENIZER = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask")


def collate_fields(examples: list[Any]) -> Any:
    """Dataclass examples become one of their class, with a column in each field. One that is not in use stays None."""
    if not has_attributes(examples[0]):
        return collate(examples)
    batch = copy.copy(examples[0])
    for name in attributes(batch):
        column = [getattr(example, name) for example in examples]
        is_unused = all(value is None for value in column)
        object.__setattr__(batch, name, None if is_unused else collate(column, f'"{name}"'))
    return batch


def _holds_text(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str | bytes | Mapping | None)


def _without_unused(collator: Callable[..., Any], used: Collection[str], examples: list[Any]) -> Any:
    """transformers' collators turn every column into a tensor. Its Trainer first removes those that are not used."""
    if not isinstance(examples[0], Mapping):
        return collator(examples)

    def without(keys: Collection[str]) -> list[dict[str, Any]]:
        return [{key: example[key] for key in example if key not in keys} for example in examples]

    unused = [key for key in examples[0] if key not in used]
    try:
        return collator(without([key for key in unused if any(_holds_text(each.get(key)) for each in examples)]))
    except (ValueError, RuntimeError, TypeError):  # A column of uneven lists, such as offsets, that it does not pad.
        return collator(without([key for key in unused if not isinstance(examples[0][key], int | float)]))


def collator_for(given: Any, dataset: Any, takes: Collection[str], has_batch_fn: bool) -> Callable[[list[Any]], Any]:
    """`takes` are the parameters that the model's forward names."""
    if given is None:
        return collate if has_batch_fn else collate_fields  # A batch_fn may be what collates a list of objects.
    if not (type(given).__module__.startswith("transformers.data.")):
        return given
    used = {*takes, *LABELS, *OF_A_TOKENIZER, "offset_mapping" if getattr(given, "whole_word_mask", False) else ""}
    if unused := [name for name in getattr(dataset, "column_names", None) or () if name not in used]:
        log.info(f"The model does not take {some(unused)}: left out where {type(given).__name__} cannot stack it.")
    return partial(_without_unused, given, used)


def with_brackets(tokenizer: Any, tokens: Sequence[int], marks: Sequence[Any]) -> str:
    """Each stretch is decoded with all before it: alone, a tokenizer might hide a space at its start."""
    shown, before, end = "", "", 0
    for marked, run in groupby(marks[: len(tokens)]):
        end += len(list(run))
        text = tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
        new = text[len(before.rstrip("\ufffd")) :]  # A character may be cut in two.
        shown, before = shown + (f"⟦{new}⟧" if marked else new), text
    return shown


def as_seen(example: Any, collate: Any, tokenizer: Any, model: Any) -> str:
    """As text, with the trained-on part in ⟦⟧. Without a tokenizer, the shapes of its batch."""
    if hasattr(collate, "task_in_words") and tokenizer is not None:  # A built-in task's Collator.
        return collate.describe(example, tokenizer)
    batch = collate([example])
    if tokenizer is None or not isinstance(batch, Mapping) or "input_ids" not in batch:
        return str(map_tensors(lambda tensor: f"{tensor.dtype}{list(tensor.shape)}", batch))
    tokens, labels = batch["input_ids"][0].tolist(), batch.get("labels")
    marks, ending = [False] * len(tokens), ""
    if "shift_labels" in batch:
        targets = batch["shift_labels"][0].tolist()
        if targets[-1] != IGNORED:
            tokens.append(targets[-1])
        marks = [False, *(target != IGNORED for target in targets)]
    elif labels is not None and labels.shape == batch["input_ids"].shape:
        marks = (labels[0] != IGNORED).tolist()
    elif labels is not None and labels.numel() == 1:
        names = getattr(getattr(model, "config", None), "id2label", {})
        ending = f" ⟦{names.get(labels.item(), labels.item())}⟧"
    return with_brackets(tokenizer, tokens, marks) + ending
