"""The search behind `batch_size: auto`."""

import heapq
import math
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from accelerate.utils.memory import release_memory

from .. import seeding
from ..backend.ranks import Ranks
from ..backend.rehearsal import is_out_of_memory, rehearsal
from ..data.balance import even_batch_size
from ..data.datasets import TrainingSet
from ..data.feed import Placer
from ..data.fetch import Fetcher
from ..data.plan import MicroBatch, Step
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..run.launch import Resolved
from .objective import Objective

log = WrappedLogger(__name__)

MOST_WEIGHED = 4096


def largest_that_fits(attempt: Callable[[int], None], most: int) -> int:
    """The largest size up to `most` at which `attempt` does not run out of memory."""
    fits, fails, size = 0, most + 1, 1
    while fails - fits > 1:
        try:
            attempt(size)
            fits = size
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            fails = size
        release_memory()
        # Upwards from 1, because a host that is asked for far too much may kill the process instead of refusing.
        size = min(2 * fits, most) if fails > most else (fits + fails) // 2
    if not fits:
        raise SurestepError(
            "Not even one example fits in memory. Try gradient_checkpointing, mixed_precision bf16, shorter examples, "
            "or --deepspeed zero3 with a batch_size of 1."
        )
    return fits


def _loaded(fetcher: Fetcher, items: list[Any]) -> MicroBatch:
    return fetcher.__getitems__(Step(0, 1.0, False, False, len(items), [MicroBatch(0, items)])).micro_batches[0]


def _most_labelled(data: TrainingSet, fetcher: Fetcher, longest_first: list[int], count: int) -> list[int]:
    """An example has no more labels than tokens, so the search ends at those that are too short to compete."""
    assert data.lengths is not None
    best: list[tuple[float, int]] = []
    for index in longest_first[:MOST_WEIGHED]:
        if len(best) == count and (data.lengths[index] <= best[0][0] or max(best)[0] == best[0][0] == 1):
            break
        heapq.heappush(best, (max(_loaded(fetcher, [index]).weights.values(), default=0), index))
        if len(best) > count:
            heapq.heappop(best)
    return [index for _, index in sorted(best, reverse=True)]


def _hardest_batches(data: TrainingSet, fetcher: Fetcher, count: int) -> list[list[Any]]:
    """The longest examples, and those with most labels, since logits can need more memory than all else."""
    if data.lengths is None:
        return [data.first_examples(count) if data.is_stream else list(range(min(count, data.size)))]
    longest_first = data.lengths.argsort()[::-1].tolist()
    longest = longest_first[:count]
    labelled = _most_labelled(data, fetcher, longest_first, count)
    if set(labelled) == set(longest):
        return [longest]
    padded_to_the_longest = list(dict.fromkeys([longest[0], *labelled]))[:count]
    return [longest, labelled, padded_to_the_longest]


def find_batch_size(
    ranks: Ranks, resolved: Resolved, objective: Objective, data: TrainingSet, fetcher: Fetcher, place: Placer
) -> int:
    """The largest micro-batch that fits on every rank, lowered until the ranks get equally many."""
    most = math.ceil(resolved.global_batch / ranks.world)
    if data.dataset is None:
        return most

    def search() -> int:
        def forward(batch: Any) -> Any:
            with autocast:
                return objective.call(objective.model, batch)

        def attempt(size: int) -> None:
            for items in batches:
                batch = place(_loaded(fetcher, items[:size]).batch, for_training=True)
                for _ in range(2):  # The second pass runs beside the gradients, as under accumulation.
                    output = forward(batch)
                    if resolved.options.config.mixed_precision != "no":
                        output = convert_to_fp32(output)  # As the prepared model will.
                    scalars = objective.scalars(output, batch)
                    torch.autograd.backward([scalars[key] for key, _ in objective.terms(scalars)])
                    del output, scalars

        batches = _hardest_batches(data, fetcher, most)
        with rehearsal(objective.model, ranks, resolved.options) as autocast:
            if objective.call.needs_trial:
                objective.call.try_out(forward, ranks.device)
            return largest_that_fits(attempt, len(batches[0]))

    with seeding.preserved():
        fitting = min(ranks.on_every_rank(search))
    release_memory()
    size = even_batch_size(resolved.global_batch, fitting, ranks.world)
    log.info(f"batch_size auto: micro-batches of {size}.")
    return size
