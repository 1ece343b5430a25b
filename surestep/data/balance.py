"""How evenly a step's micro-batches are dealt among the ranks. A step takes as long as its busiest rank."""

import math
from dataclasses import replace

import numpy as np

from .plan import Sizes, cut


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


def under_a_budget(sizes: Sizes, lengths: np.ndarray) -> tuple[float, float]:
    """The micro-batches in a step, and the share of the ranks' time that is wasted, over a few steps at random."""
    random, counts, busiest, work = np.random.RandomState(0), [], 0.0, 0.0
    for _ in range(8):
        drawn = lengths[random.randint(len(lengths), size=sizes.global_batch)].tolist()
        parts = cut(range(len(drawn)), drawn, sizes.batch_size, sizes.budget)
        dealt = [sizes.share(parts, rank) for rank in range(min(sizes.world, len(parts)))]
        counts.append(len(parts))
        busiest += max(sum(part.padded for part in mine) for mine in dealt)
        work += sum(part.padded for part in parts)
    return float(np.mean(counts)), 1 - work / (busiest * sizes.world) if work else 0.0
