"""Values with a row for each example: taking them from a batch's output, and joining them in the dataset's order."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..data.devices import map_tensors
from ..data.plan import MicroBatch
from ..errors import SurestepError

# One batch's per-example values, with each example's place in the dataset.
Piece = tuple[Sequence[Any], Any]


def _per_example(value: Any, count: int) -> Any:
    """What of `value` has a row for each example, copied to the host. None if nothing has."""
    if isinstance(value, Mapping):
        return {key: rows for key, each in value.items() if (rows := _per_example(each, count)) is not None} or None
    if isinstance(value, tuple):
        return tuple(rows for each in value if (rows := _per_example(each, count)) is not None) or None
    if isinstance(value, torch.Tensor):
        return value.to("cpu", copy=True) if value.ndim and len(value) == count else None
    if hasattr(value, "__getitem__") and hasattr(value, "__len__") and len(value) == count:
        return map_tensors(lambda tensor: tensor.to("cpu", copy=True), list(value))
    return None


def in_order(pieces: list[Piece]) -> Any:
    """Join the batches' values in the dataset's order. Rows of unequal shape come as a list."""
    places = [place for piece, _ in pieces for place in piece]
    order = sorted(range(len(places)), key=places.__getitem__)

    def join(parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], dict):
            return {key: join([part[key] for part in parts]) for key in parts[0] if all(key in part for part in parts)}
        if isinstance(parts[0], tuple):
            return tuple(map(join, zip(*parts, strict=True)))
        if isinstance(parts[0], torch.Tensor) and len({part.shape[1:] for part in parts}) == 1:
            return torch.cat(list(parts))[order]
        rows = [row for part in parts for row in part]
        return [rows[index] for index in order]

    return join([values for _, values in pieces])


def piece_of(micro: MicroBatch, value: Any, source: str) -> Piece:
    if (rows := _per_example(value, len(micro.items))) is None:
        raise SurestepError(
            f"{source} returned nothing with one row for each of the batch's {len(micro.items)} examples."
        )
    return micro.items, rows
