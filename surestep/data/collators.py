"""Collate examples into a batch, with surestep's default collator or with the user's `collate_fn`."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import FunctionType

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from ..errors import SurestepError
from ..messages import WrappedLogger, list_names
from ..user_types import Batch, Dataset, Example
from .containers import get_fields, is_dataclass_like
from .hashing import MAX_TUPLE_FIELDS

log = WrappedLogger(__name__)

CollateFn = Callable[[list[Example]], Batch]

# A transformers collator needs these columns even if the model's forward does not name them.
LABEL_COLUMNS = ("label", "labels", "label_ids")
TOKENIZER_COLUMNS = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask")


def choose_collator(
    collate_fn: CollateFn | None, dataset: Dataset, forward_arguments: Collection[str], has_batch_fn: bool
) -> CollateFn:
    """Return the run's collate function: the user's `collate_fn` if there is one, and otherwise the default.

    `forward_arguments` are the names of the parameters of the model's forward method. `has_batch_fn` says whether the
    user gave a `batch_fn`, which transforms each batch after it is moved to the device.
    """
    if collate_fn is None:
        # A `batch_fn` gets dataclass examples as a list, because it may be the code that collates them.
        return collate if has_batch_fn else collate_dataclasses
    if isinstance(collate_fn, FunctionType) and collate_fn.__module__.startswith("transformers.data."):
        return partial(collate_with_same_keys, collate_fn)
    if not type(collate_fn).__module__.startswith("transformers.data."):
        return collate_fn

    used = {*forward_arguments, *LABEL_COLUMNS, *TOKENIZER_COLUMNS}
    if getattr(collate_fn, "whole_word_mask", False):
        used.add("offset_mapping")
    columns = getattr(dataset, "column_names", None) or ()
    unused = [name for name in columns if name not in used]
    if unused:
        log.info(
            f"The model does not take {list_names(unused)}. Such columns are left out of a batch if "
            f"{type(collate_fn).__name__} cannot stack them."
        )
    return partial(_collate_without_unused_columns, collate_fn, used)


def collate(examples: list[Example], description: str = "an example") -> Batch:
    """Stack tensors, arrays and numbers, also inside tuples, mappings and lists. Nothing is padded.

    Anything else, such as text, is returned as a list. `description` names the values in an error message.
    """
    first = examples[0]
    # This fast path is for the main process. A DataLoader worker uses default_collate, which stacks in shared memory.
    if type(first) is torch.Tensor and get_worker_info() is None:
        try:
            return torch.stack(examples)
        except (RuntimeError, TypeError):
            pass  # It fails again below, with a helpful message.
    if isinstance(first, tuple):
        columns = [collate(list(column), description) for column in zip(*examples, strict=True)]
        is_named_tuple = hasattr(first, "_fields")
        return type(first)(*columns) if is_named_tuple else tuple(columns)
    if isinstance(first, Mapping):
        _check_keys(examples)
        return {key: collate([example[key] for example in examples], f'"{key}"') for key in first}

    leaf = first  # In nested lists, the first innermost value decides how they are collated.
    while isinstance(leaf, list) and leaf:
        leaf = leaf[0]
    try:
        if isinstance(leaf, int | float):
            return torch.tensor(examples)
        # NumPy's dtype kinds "biufc" are boolean, signed and unsigned integer, float and complex.
        is_numeric_array = isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc"
        if is_numeric_array or isinstance(first, torch.Tensor):
            return default_collate(examples)
    except (RuntimeError, ValueError, TypeError) as error:
        raise SurestepError(
            f"Cannot stack {description} into a batch: {error}. If the examples differ in length, give a collate_fn "
            "that pads them."
        ) from None
    if isinstance(first, list) and isinstance(leaf, torch.Tensor | np.ndarray):
        return [collate(list(column), description) for column in zip(*examples, strict=True)]
    return examples


def _check_keys(examples: Sequence[Example]) -> None:
    """Raise an error unless all examples have the same keys."""
    keys = examples[0].keys()
    for example in examples:
        if example.keys() != keys:
            key = min(map(str, set(keys) ^ set(example.keys())))
            raise SurestepError(
                f'Only some examples have the key "{key}". Add it to all of them, remove it from all of them, or give '
                "a collate_fn."
            )


def collate_with_same_keys(collator: CollateFn, examples: list[Example]) -> Batch:
    """Call a library's collator, which goes by the first example's keys, and would drop the others' without a word."""
    _check_nested_keys(examples)
    return collator(examples)


def _check_nested_keys(values: Sequence[Example]) -> None:
    first = values[0]
    if isinstance(first, Mapping) and all(isinstance(value, Mapping) for value in values):
        _check_keys(values)
        positions = list(first)
    elif isinstance(first, tuple | list) and any(isinstance(item, Mapping) for item in first[:MAX_TUPLE_FIELDS]):
        positions = list(range(min(map(len, values))))
    else:
        return
    for position in positions:
        if isinstance(first[position], Mapping | tuple | list):
            _check_nested_keys([value[position] for value in values])


def collate_dataclasses(examples: list[Example]) -> Batch:
    """Like `collate`, but turn dataclass examples into one instance of their class, with each field collated.

    A field that is None in every example stays None.
    """
    if not is_dataclass_like(examples[0]):
        return collate(examples)
    _check_keys([get_fields(example) for example in examples])
    batch = copy.copy(examples[0])
    for name in get_fields(batch):
        column = [getattr(example, name) for example in examples]
        is_unused = all(value is None for value in column)
        object.__setattr__(batch, name, None if is_unused else collate(column, f'"{name}"'))
    return batch


def _collate_without_unused_columns(collator: CollateFn, used: Collection[str], examples: list[Example]) -> Batch:
    """Call a transformers collator, without the unused columns that it could not stack.

    Those collators turn every column into a tensor, and rely on transformers' Trainer to remove the unused ones.
    """
    if not isinstance(examples[0], Mapping):
        return collator(examples)

    def collate_without(dropped: Collection[str]) -> Batch:
        kept = [{key: example[key] for key in example if key not in dropped} for example in examples]
        return collate_with_same_keys(collator, kept)

    unused = {key for example in examples for key in example if key not in used}
    try:
        return collate_without(
            [key for key in unused if any(key in example and _is_non_numeric(example[key]) for example in examples)]
        )
    except SurestepError:
        raise
    except (ValueError, RuntimeError, TypeError):
        # A column holds lists of uneven lengths, such as offsets, that the collator does not pad. So try again, and of
        # the unused columns keep only the plain numbers.
        return collate_without([key for key in unused if not isinstance(examples[0].get(key), int | float)])


def _is_non_numeric(value: object) -> bool:
    """Whether `value` is text, a mapping or None, or a list of those. None of these can become a tensor."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str | bytes | Mapping | None)
