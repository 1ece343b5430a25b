"""Collects per-example values over a dataset, for `predict()` and for metrics that need all examples at once.

From each batch's output, `take_rows` keeps the parts that have one row for each example, and copies them to the host.
`gather_in_order` then joins all ranks' batches in the dataset's order. Mappings and tuples keep their structure.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch

from ..backend import Ranks
from ..data.containers import get_fields, is_dataclass_like, map_tensors
from ..data.plan import MicroBatch
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..user_types import ModelOutput

log = WrappedLogger(__name__)

_HOW_LISTS_ARE_READ = "A list is read as one entry for each example: return several tensors in a tuple or a mapping."


class BatchRows(NamedTuple):
    """The per-example values of one batch."""

    positions: Sequence[int | tuple[int, int]]  # Each example's index, or (batch, row) in an iterable dataset.
    values: ModelOutput  # None if nothing in the output has a row for each example.


def take_rows(micro: MicroBatch, output: ModelOutput, source: str, dp_size: int) -> BatchRows:
    """Return the per-example parts of `output`. `source` names the model or metric, for error messages.

    It is an error if there are no such parts. A single process raises it at once. Several ranks raise it together in
    `gather_in_order`, because a rank that raised now would leave the others waiting.
    """
    values = _select_rows(output, len(micro.items))
    if values is None and dp_size == 1:
        raise _no_rows_error(source, len(micro.items))
    return BatchRows(micro.items, values)


def gather_in_order(ranks: Ranks, local_batches: list[BatchRows], source: str) -> ModelOutput:
    """Join the batches of all ranks in the dataset's order. Rows of unequal shape come as a list.

    The values are gathered in CPU memory. Accelerate's `gather_for_metrics` would take them through every GPU.
    """
    batches = list(chain.from_iterable(ranks.gather(local_batches)))
    for batch in batches:
        if batch.values is None:
            raise _no_rows_error(source, len(batch.positions))
    joined = _BatchJoiner(batches, source).join([batch.values for batch in batches], "output")
    if joined is None:
        raise SurestepError(f"{source} returned nothing that has a row for each example in every batch.")
    return joined


def _select_rows(value: ModelOutput, count: int) -> ModelOutput:
    """Return a copy on the host of the parts of `value` that have `count` rows, or None if there are none."""
    if is_dataclass_like(value) and not hasattr(value, "__getitem__"):
        value = get_fields(value)
    if isinstance(value, Mapping):
        return _drop_missing({key: _select_rows(item, count) for key, item in value.items()})
    if isinstance(value, tuple):
        # A None stays in the tuple for now, so that the items of all batches line up.
        items = tuple(_select_rows(item, count) for item in value)
        return items if any(item is not None for item in items) else None
    if isinstance(value, torch.Tensor):
        return _copy_to_host(value) if value.ndim and len(value) == count else None
    if hasattr(value, "__getitem__") and hasattr(value, "__len__") and len(value) == count:
        return map_tensors(_copy_to_host, list(value))
    return None


class _BatchJoiner:
    """Joins the batches' values, part by part, and sorts the rows by their positions in the dataset."""

    def __init__(self, batches: Sequence[BatchRows], source: str) -> None:
        self._source = source
        self._batch_sizes = [len(batch.positions) for batch in batches]
        positions = [position for batch in batches for position in batch.positions]
        self._order = sorted(range(len(positions)), key=positions.__getitem__)

    def join(self, parts: Sequence[ModelOutput], name: str) -> ModelOutput:
        """Join one part of the output, given its value in each batch. Return None if some batch lacks it."""
        lacking_sizes = [size for size, part in zip(self._batch_sizes, parts, strict=True) if part is None]
        if lacking_sizes:
            if len(lacking_sizes) < len(parts):
                log.warning(
                    f"{self._source} returned {name} with a row for each example in some batches, but not in one of "
                    f"{lacking_sizes[0]}. It is left out. Does a squeeze() take away the batch's dimension?"
                )
            return None
        if isinstance(parts[0], dict):
            keys = dict.fromkeys(chain.from_iterable(parts))
            joined = {key: self.join([part.get(key) for part in parts], f"{name}[{key!r}]") for key in keys}
            return _drop_missing(joined)
        if isinstance(parts[0], tuple):
            columns = [self.join(column, f"{name}[{index}]") for index, column in enumerate(zip(*parts, strict=True))]
            return tuple(column for column in columns if column is not None) or None
        if isinstance(parts[0], torch.Tensor) and len({part.shape[1:] for part in parts}) == 1:
            return torch.cat(list(parts))[self._order]
        if all(map(_is_ambiguous_list, parts)):
            log.warning(
                f"{self._source} returned {name} as a list of tensors as long as the batch. {_HOW_LISTS_ARE_READ}"
            )
        rows = list(chain.from_iterable(parts))
        return [rows[index] for index in self._order]


def _is_ambiguous_list(value: object) -> bool:
    """Return whether `value` is a list of n tensors with n rows each: either n examples, or n outputs for them all."""
    if not isinstance(value, list) or len(value) < 2:
        return False
    return all(torch.is_tensor(item) and item.shape[:1] == (len(value),) for item in value)


def _drop_missing(parts: Mapping[object, object]) -> dict[object, object] | None:
    """Return the entries that are not None, or None if that leaves nothing."""
    return {key: part for key, part in parts.items() if part is not None} or None


def _copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _no_rows_error(source: str, count: int) -> SurestepError:
    return SurestepError(
        f"{source} returned nothing with one row for each of the batch's {count} examples. {_HOW_LISTS_ARE_READ}"
    )
