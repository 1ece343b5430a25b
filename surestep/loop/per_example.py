"""Joins the batches' outputs over a dataset, for `predict()` and for metrics that need all examples at once.

Each part of an output has "rows": the slices along the dimension that grows with the number of examples. That may be
any dimension, as in a time-first output, and an example may have any number of rows, such as a graph's nodes. The
result has the rows first, in the dataset's order. Mappings and tuples keep their structure.

Usually the batches' shapes show which dimension that is. Where they do not, the model is probed: it is run on two and
on three copies of one example, so that nothing but the number of examples differs between the two outputs.
"""

from collections.abc import Callable, Mapping, Sequence, Sized
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from ..backend import Ranks
from ..data.containers import get_fields, is_dataclass_like, map_tensors
from ..data.plan import MicroBatch
from ..data.row_probe import PROBE_SIZES
from ..errors import SurestepError
from ..user_types import ModelOutput

# It returns the output for each of the `PROBE_SIZES`, or none if the model cannot run them. All ranks call it together.
Probe = Callable[[], Sequence[ModelOutput]]
Shape = tuple[int, ...]


class BatchOutput(NamedTuple):
    """What a model or a metric has returned for one batch."""

    positions: Sequence[int | tuple[int, int]]  # Each example's index, or (batch, row) in an iterable dataset.
    values: ModelOutput


class NeedsDatasetOrder(Exception):
    """The batches were sorted by length, and have rows whose examples are not known. All ranks raise this together."""


class _NeedsProbe(Exception):
    """The shapes of the batches do not show which dimension holds the rows."""


def take_output(micro: MicroBatch, output: ModelOutput) -> BatchOutput:
    """Return a copy of a batch's `output` on the host."""
    return BatchOutput(micro.items, copy_to_host(output, len(micro.items)))


def copy_to_host(value: ModelOutput, example_count: int) -> ModelOutput:
    """Copy `value` into dicts, tuples, lists, arrays and CPU tensors. Text and numbers stay, and the rest is None."""
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, PackedSequence):
        value = unpack_sequence(value)
    if is_dataclass_like(value) and not hasattr(value, "__getitem__"):
        value = get_fields(value)
    if isinstance(value, Mapping):
        return {key: copy_to_host(item, example_count) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(copy_to_host(item, example_count) for item in value)
    if isinstance(value, np.ndarray):
        return value.copy()
    if not isinstance(value, torch.Tensor | list):
        is_sequence = hasattr(value, "__getitem__") and hasattr(value, "__len__")
        if not is_sequence or len(value) != example_count:  # This leaves out objects such as a key-value cache.
            return None
        value = list(value)
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value)


def gather_in_order(
    ranks: Ranks, local_batches: list[BatchOutput], probe: Probe, source: str, *, keeps_all: bool = False
) -> ModelOutput:
    """Join the batches of all ranks in the dataset's order. Rows of unequal shape come as a list.

    `source` names the model or the metric in errors. A part that does not grow with the batch, such as a codebook, is
    left out, unless `keeps_all` asks to concatenate that too.

    The values are gathered in CPU memory. Accelerate's `gather_for_metrics` would take them through every GPU.
    """
    batches = sorted(chain.from_iterable(ranks.gather(local_batches)), key=lambda batch: batch.positions[0])
    outputs = [batch.values for batch in batches]
    try:
        joined = _BatchJoiner(batches, source, keeps_all, has_probed=False).join(outputs, [], "output")
    except _NeedsProbe:
        probes = probe()
        # A collator for batches of one may take only the first example. Its probes are alike, and show nothing.
        if probes and _list_shapes(probes[0]) == _list_shapes(probes[1]):
            probes = []
        joined = _BatchJoiner(batches, source, keeps_all, has_probed=True).join(outputs, probes, "output")
    if joined is None:
        raise SurestepError(
            f"{source} returned no per-example values. Return a tensor or a list with values for the batch's examples, "
            "or several in a tuple or a mapping."
        )
    return joined


class _BatchJoiner:
    """Joins the batches' outputs part by part.

    The methods take one part of the output: `parts` has its value in each batch, `probes` has its value in each probe
    if there are any, and `name` is what errors call it.
    """

    def __init__(self, batches: Sequence[BatchOutput], source: str, keeps_all: bool, has_probed: bool) -> None:
        self._source = source
        self._keeps_all = keeps_all
        self._has_probed = has_probed
        self._batch_sizes = [len(batch.positions) for batch in batches]
        positions = [position for batch in batches for position in batch.positions]
        self._order = sorted(range(len(positions)), key=positions.__getitem__)
        self._is_in_order = all(first <= second for first, second in pairwise(self._order))

    def join(self, parts: Sequence[ModelOutput], probes: Sequence[ModelOutput], name: str) -> ModelOutput:
        """Return the part's rows from all batches, or None if it has none."""
        present = [part for part in parts if _may_have_rows(part)]
        if not present:
            return None
        probes = probes if all(map(_may_have_rows, probes)) else []
        if all(isinstance(part, dict) for part in chain(present, probes)):
            return self._join_mappings(parts, probes, name)
        if all(_is_array(part) and part.ndim == 0 for part in present) and not self._may_be_squeezed(probes, name):
            return None
        if len(present) < len(parts):
            raise SurestepError(
                f"{self._source} returned {name} for some batches, but not for others, so its rows would not line up "
                "with the dataset. Return it for every batch, as an empty tensor if it has no rows."
            )
        if all(map(_is_array, chain(parts, probes))):
            return self._join_arrays(parts, probes, name)
        if all(isinstance(part, list | tuple) for part in chain(parts, probes)):
            return self._join_sequences(parts, probes, name)
        kinds = " and as ".join(sorted({f"a {type(part).__name__}" for part in chain(parts, probes)}))
        raise SurestepError(f"{self._source} returned {name} as {kinds}. Return the same type for every batch.")

    def _may_be_squeezed(self, probes: Sequence[ModelOutput], name: str) -> bool:
        """Return whether a part that is a single number in every batch has lost its one row to a `squeeze()`."""
        if set(self._batch_sizes) != {1} or name.endswith("loss']"):
            return False
        self._require_probe()
        return any(_is_array(probe) and probe.ndim for probe in probes)

    def _join_mappings(self, parts: Sequence[ModelOutput], probes: Sequence[ModelOutput], name: str) -> ModelOutput:
        mappings = [part if isinstance(part, dict) else {} for part in parts]
        joined = {}
        for key in dict.fromkeys(chain.from_iterable(mappings)):
            values = [mapping.get(key) for mapping in mappings]
            rows = self.join(values, [probe.get(key) for probe in probes], f"{name}[{key!r}]")
            if rows is not None:
                joined[key] = rows
        return joined or None

    def _join_sequences(self, parts: Sequence[ModelOutput], probes: Sequence[ModelOutput], name: str) -> ModelOutput:
        """Join lists or tuples, whose items are either rows, or several outputs that each have rows of their own."""
        has_fixed_length = len({len(part) for part in chain(parts, probes)}) == 1
        has_only_arrays = all(map(_is_array, chain.from_iterable(parts)))
        if isinstance(parts[0], tuple) and has_fixed_length:
            items_are_rows = False
        elif self._has_a_row_for_each_example(parts) and not all(map(_may_be_outputs, parts)):
            items_are_rows = True
        else:
            self._require_probe()
            if probes:
                items_are_rows = len(probes[0]) < len(probes[1]) or not probes[0]
                items_are_rows |= not has_only_arrays and (self._keeps_all or not has_fixed_length)
            else:
                items_are_rows = self._has_a_row_for_each_example(parts) or not (has_only_arrays and has_fixed_length)
        if items_are_rows:
            return self._concatenate(parts, probes)
        if not has_fixed_length:
            raise SurestepError(
                f"{self._source} returned {name} as a list whose length changes, but not with the number of examples. "
                "Stack its tensors into one."
            )

        columns = []
        for index in range(len(parts[0])):
            column = [copy_to_host(part[index], size) for part, size in zip(parts, self._batch_sizes, strict=True)]
            probed = [copy_to_host(probe[index], size) for probe, size in zip(probes, PROBE_SIZES, strict=False)]
            columns.append(self.join(column, probed, f"{name}[{index}]"))
        return type(parts[0])(column for column in columns if column is not None) or None

    def _join_arrays(self, parts: Sequence[ModelOutput], probes: Sequence[ModelOutput], name: str) -> ModelOutput:
        ndim = max(part.ndim for part in chain(parts, probes))
        if any(probe.ndim < ndim for probe in probes):
            probes = []
        shapes = [
            (size, tuple(part.shape)) for size, part in zip(self._batch_sizes, parts, strict=True) if part.ndim == ndim
        ]
        dim = self._find_row_dimension(shapes, [tuple(probe.shape) for probe in probes], ndim, name)
        if dim is None:
            return None

        def move_rows_first(part: ModelOutput) -> ModelOutput:
            if part.ndim == ndim:
                return part.movedim(dim, 0) if torch.is_tensor(part) else np.moveaxis(part, dim, 0)
            if 0 in part.shape:  # `torch.empty(0)` is a common way to say that there are no rows.
                return []
            if part.ndim == ndim - 1:  # A `squeeze()` has taken away the dimension of a single row.
                return part[None]
            raise SurestepError(
                f"{self._source} returned {name} with {ndim} dimensions, and also with {part.ndim}. If squeeze() is "
                "the cause, pass it the dimension to remove."
            )

        return self._concatenate(list(map(move_rows_first, parts)), list(map(move_rows_first, probes)))

    def _find_row_dimension(
        self, shapes: Sequence[tuple[int, Shape]], probes: Sequence[Shape], ndim: int, name: str
    ) -> int | None:
        """Return the dimension that grows with the batch, if any. `shapes` has each batch's size and shape."""
        sizes = {size for size, _ in shapes}
        matching = [dim for dim in range(ndim) if all(shape[dim] == size for size, shape in shapes)]
        if len(matching) == 1 and len(sizes) > 1:
            return matching[0]
        has_alike_batches = len(shapes) > 1 and len(set(shapes)) == 1
        if (sizes == {1} and 0 in matching) or (matching == [0] and has_alike_batches):
            return 0

        self._require_probe()
        if probes:
            fewer, more = probes
            exact = [dim for dim in matching if (fewer[dim], more[dim]) == PROBE_SIZES]
            growing = [dim for dim in range(ndim) if fewer[dim] < more[dim] or not fewer[dim]]
            if exact or growing:
                return (exact or growing)[0]
            is_kept = self._keeps_all or len({shape[0] for _, shape in shapes}) > 1
            return 0 if is_kept else None
        if len(matching) > 1 and sizes != {1}:
            size, shape = shapes[0]
            raise SurestepError(
                f"{self._source} returned {name} with the shape {list(shape)} for {size} examples, and failed on "
                f"batches of {PROBE_SIZES[0]} and {PROBE_SIZES[1]} copies of one example, so it is not known which is "
                "the batch dimension. Try a different eval_batch_size."
            )
        return matching[0] if matching else 0

    def _concatenate(self, parts: Sequence[ModelOutput], probes: Sequence[ModelOutput]) -> ModelOutput:
        """Join parts that have their rows first: into a tensor if the rows are alike, and otherwise into a list."""
        if not self._is_in_order:
            is_one_row_each = not probes or tuple(map(len, probes)) == PROBE_SIZES
            if not (is_one_row_each and self._has_a_row_for_each_example(parts)):
                raise NeedsDatasetOrder
        parts = [part for part in parts if len(part)] or parts
        if all(map(torch.is_tensor, parts)) and len({part.shape[1:] for part in parts}) == 1:
            joined = torch.cat(list(parts))
            return joined if self._is_in_order else joined[self._order]
        rows = list(chain.from_iterable(parts))
        return rows if self._is_in_order else [rows[index] for index in self._order]

    def _has_a_row_for_each_example(self, parts: Sequence[Sized]) -> bool:
        return list(map(len, parts)) == self._batch_sizes

    def _require_probe(self) -> None:
        if not self._has_probed:
            raise _NeedsProbe


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _may_have_rows(value: object) -> bool:
    return _is_array(value) or isinstance(value, dict | list | tuple)


def _may_be_outputs(items: Sequence[ModelOutput]) -> bool:
    """Return whether a list with as many items as examples may instead hold several outputs for all the examples."""
    return all(_is_array(item) and len(items) in item.shape for item in items)


def _list_shapes(value: ModelOutput) -> object:
    """Return the structure of `value`, with each tensor's shape in its place."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return list(map(_list_shapes, value))
    return tuple(value.shape) if _is_array(value) else None
