"""Values with a row for each example: taking them from a batch's output, and joining them in the dataset's order."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..backend import Ranks
from ..data.containers import attributes, has_attributes, map_tensors
from ..data.plan import MicroBatch
from ..errors import SurestepError
from ..messages import WrappedLogger

log = WrappedLogger(__name__)

# One batch's per-example values, with each example's place in the dataset. None stands for no such values.
Piece = tuple[Sequence[Any], Any]

HOW_LISTS_ARE_READ = "A list is read as one entry for each example: return several tensors in a tuple or a mapping."


def _per_example(value: Any, count: int) -> Any:
    """What of `value` has a row for each example, copied to the host. None if nothing has."""
    if has_attributes(value) and not hasattr(value, "__getitem__"):
        value = attributes(value)
    if isinstance(value, Mapping):
        return {key: rows for key, each in value.items() if (rows := _per_example(each, count)) is not None} or None
    if isinstance(value, tuple):
        parts = tuple(_per_example(each, count) for each in value)
        return parts if any(part is not None for part in parts) else None
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True) if value.ndim and len(value) == count else None
    if hasattr(value, "__getitem__") and hasattr(value, "__len__") and len(value) == count:
        return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), list(value))
    return None


def _is_square(rows: Any) -> bool:
    """A list of n tensors with n rows each may be n examples, or n outputs for all of them."""
    return (
        isinstance(rows, list)
        and len(rows) > 1
        and all(torch.is_tensor(row) and row.shape[:1] == (len(rows),) for row in rows)
    )


def _no_rows(source: str, count: int) -> SurestepError:
    return SurestepError(
        f"{source} returned nothing with one row for each of the batch's {count} examples. {HOW_LISTS_ARE_READ}"
    )


def piece_of(micro: MicroBatch, value: Any, source: str, dp_size: int) -> Piece:
    """On several ranks the error waits for `in_order`, where all raise it: the others are still in their pass."""
    rows = _per_example(value, len(micro.items))
    if rows is None and dp_size == 1:
        raise _no_rows(source, len(micro.items))
    return micro.items, rows


def joined(ranks: Ranks, mine: list[Piece], source: str) -> Any:
    """Between the hosts: gather_for_metrics would take each example's values through every GPU."""
    return in_order([each for theirs in ranks.gather(mine) for each in theirs], source)


def in_order(pieces: list[Piece], source: str) -> Any:
    """Join the batches' values in the dataset's order. Rows of unequal shape come as a list."""
    for items, rows in pieces:
        if rows is None:
            raise _no_rows(source, len(items))
    places = [place for piece, _ in pieces for place in piece]
    order = sorted(range(len(places)), key=places.__getitem__)

    def join(parts: Sequence[Any], name: str) -> Any:
        if lacking := [len(items) for (items, _), part in zip(pieces, parts, strict=True) if part is None]:
            if len(lacking) < len(parts):
                log.warning(
                    f"{source} returned {name} with a row for each example in some batches, but not in one of "
                    f"{lacking[0]}. It is left out. Does a squeeze() take away the batch's dimension?"
                )
            return None
        if isinstance(parts[0], dict):
            keys = dict.fromkeys(key for part in parts for key in part)
            joined = {key: join([part.get(key) for part in parts], f"{name}[{key!r}]") for key in keys}
            return {key: rows for key, rows in joined.items() if rows is not None} or None
        if isinstance(parts[0], tuple):
            columns = [join(column, f"{name}[{index}]") for index, column in enumerate(zip(*parts, strict=True))]
            return tuple(rows for rows in columns if rows is not None) or None
        if isinstance(parts[0], torch.Tensor) and len({part.shape[1:] for part in parts}) == 1:
            return torch.cat(list(parts))[order]
        if all(map(_is_square, parts)):
            log.warning(f"{source} returned {name} as a list of tensors as long as the batch. {HOW_LISTS_ARE_READ}")
        rows = [row for part in parts for row in part]
        return [rows[index] for index in order]

    if (joined := join([values for _, values in pieces], "output")) is None:
        raise SurestepError(f"{source} returned nothing that has a row for each example in every batch.")
    return joined
