"""Norms of tensors of which each rank holds some rows. `parts` maps a parameter to this rank's part of one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..storage.tensors import is_fsdp_shard, local_part
from . import private
from .packing import ShardBucket, grouped
from .ranks import Ranks

Parts = Mapping[Any, torch.Tensor]


def _wholes(parts: Parts, ranks: Ranks) -> Iterator[tuple[Any, torch.Tensor]]:
    """A bucket at a time."""
    yield from ((each, part) for each, part in parts.items() if not is_fsdp_shard(each))
    for members in grouped(filter(is_fsdp_shard, parts)):
        bucket = ShardBucket(members, ranks)
        wholes = bucket.wholes(bucket.row_of([parts[each] for each in members]))
        yield from ((each, whole.to(parts[each].dtype)) for each, whole in zip(members, wholes, strict=True))


def joint_norm(parts: Parts, ranks: Ranks, of_wholes: bool) -> torch.Tensor:
    """`of_wholes` gathers them, for the bits of one process: a sum over the ranks' parts depends on the cuts."""
    if of_wholes:
        norms = {each: torch.linalg.vector_norm(whole) for each, whole in _wholes(parts, ranks)}
        return torch.linalg.vector_norm(torch.stack([norms[each] for each in parts]))
    mine = [part for each, part in parts.items() if is_fsdp_shard(each) or ranks.rank == 0]
    squares = torch.zeros(1, device=ranks.device)
    for device in dict.fromkeys(part.device for part in mine):
        own = private.norms([part for part in mine if part.device == device])
        squares += torch.stack(tuple(own)).float().square().sum().to(squares)
    dist.all_reduce(squares)
    return squares[0].sqrt()


def by_parameter(
    parameters: Sequence[Any], names: Mapping[Any, str], ranks: Ranks
) -> dict[tuple[str, str], torch.Tensor]:
    training = [each for each in parameters if each.requires_grad]
    kinds = {
        "weight_norm": {each: local_part(each) for each in training},
        "grad_norm": {each: local_part(each.grad) for each in training if each.grad is not None},
    }
    found = {(each, kind): whole.float().norm() for kind in kinds for each, whole in _wholes(kinds[kind], ranks)}
    return {(names[each], kind): found[each, kind] for each in training for kind in kinds if (each, kind) in found}
