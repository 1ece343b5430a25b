"""How evenly a step's micro-batches are dealt among the ranks. A step takes as long as its busiest rank."""

import math
from dataclasses import replace

from .plan import Sizes


def even_batch_size(global_batch: int, most: int, world: int) -> int:
    """The micro-batch of at most `most` that needs no more rounds than `most` does, and fills them best."""
    if world == 1:
        return most
    per_rank = math.ceil(global_batch / world)
    return math.ceil(per_rank / math.ceil(per_rank / most))


def wasted_share(sizes: Sizes) -> float:
    """Of all ranks' time in a step, the part that goes to fillers or waiting, if examples are of one length."""
    examples = list(range(sizes.global_batch))
    # Rank 0 has the most real examples, and the first rank that lacks a micro-batch has the most with its filler.
    short_rank = math.ceil(sizes.global_batch / sizes.batch_size) % sizes.world
    busiest = 0
    for rank in {0, short_rank}:
        parts = replace(sizes, rank=rank).step(1, 0.0, False, False, examples, None).micro_batches
        load = sum(len(part.items) for part in parts)
        if len(parts) < sizes.accumulation:  # No smaller filler is planned, so it repeats a whole micro-batch.
            load += min(sizes.batch_size, sizes.global_batch)
        busiest = max(busiest, load)
    return 1 - sizes.global_batch / (busiest * sizes.world)
