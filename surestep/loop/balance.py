"""Estimates of how evenly a step's work is spread over the ranks. A step takes as long as its busiest rank.

A rank that has fewer micro-batches than another runs a dummy batch, only to join the collectives, so that time is lost.
These estimates are used for a warning in the summary that is printed before training, and by `batch_size: auto` to
choose a size. They do not affect which examples a step holds.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..data.plan import BatchSizes, split_into_micro_batches

_SAMPLED_STEPS = 8


def even_batch_size(global_batch: int, max_size: int, dp_size: int) -> int:
    """Return the smallest micro-batch size that gives a rank no more micro-batches than `max_size` does.

    The micro-batches are then about equally full. On one rank, where nobody waits, `max_size` is returned as it is.
    """
    if dp_size == 1:
        return max_size
    examples_per_rank = math.ceil(global_batch / dp_size)
    micro_batches_per_rank = math.ceil(examples_per_rank / max_size)
    return math.ceil(examples_per_rank / micro_batches_per_rank)


def wasted_share(sizes: BatchSizes) -> float:
    """Return the share of the ranks' time that goes to dummy batches or waiting, if all examples have one length."""
    examples = list(range(sizes.global_batch))
    # Only two ranks can be the busiest: rank 0, which has the most real examples, and the first rank that is one
    # micro-batch short, which may have more once its dummy batch is counted.
    first_short_rank = math.ceil(sizes.global_batch / sizes.batch_size) % sizes.dp_size
    max_load = 0
    for rank in {0, first_short_rank}:
        step = replace(sizes, rank=rank).make_step(
            number=1, epoch=0.0, starts_epoch=False, ends_epoch=False, items=examples, lengths=None
        )
        micro_batches = step.micro_batches
        load = sum(len(micro.items) for micro in micro_batches)
        # `make_step` adds a small dummy batch where it can. Where it has not, the loop repeats a full micro-batch.
        if len(micro_batches) < sizes.accumulation:
            load += min(sizes.batch_size, sizes.global_batch)
        max_load = max(max_load, load)
    return 1 - sizes.global_batch / (max_load * sizes.dp_size)


class TokenBudgetEstimate(NamedTuple):
    """What a typical step looks like when the `batch_tokens` option limits the micro-batches by their tokens."""

    micro_batches: float  # The number of micro-batches, over all ranks.
    wasted_share: float  # The share of the ranks' time that goes to waiting.


def estimate_token_budget(sizes: BatchSizes, lengths: np.ndarray) -> TokenBudgetEstimate:
    """Simulate a few steps, with example lengths drawn at random from `lengths`, and return their averages."""
    generator = np.random.RandomState(0)
    micro_batch_counts = []
    busiest_tokens = 0
    all_tokens = 0
    for _ in range(_SAMPLED_STEPS):
        step_lengths = lengths[generator.randint(len(lengths), size=sizes.global_batch)].tolist()
        micro_batches = split_into_micro_batches(range(len(step_lengths)), step_lengths, sizes.batch_size, sizes.budget)
        rank_shares = [
            sizes.assign_to_rank(micro_batches, rank) for rank in range(min(sizes.dp_size, len(micro_batches)))
        ]
        micro_batch_counts.append(len(micro_batches))
        busiest_tokens += max(sum(micro.padded_tokens for micro in share) for share in rank_shares)
        all_tokens += sum(micro.padded_tokens for micro in micro_batches)
    wasted = 1 - all_tokens / (busiest_tokens * sizes.dp_size) if all_tokens else 0.0
    return TokenBudgetEstimate(float(np.mean(micro_batch_counts)), wasted)
