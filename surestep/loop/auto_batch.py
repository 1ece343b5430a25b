"""The search behind `batch_size: auto`."""

import math
from collections.abc import Callable

import torch
from accelerate.utils.memory import release_memory, should_reduce_batch_size

from .. import seeding
from ..backend.ranks import Ranks
from ..backend.rehearsal import rehearsal
from ..data.datasets import TrainingSet
from ..data.feed import Placer
from ..data.fetch import Fetcher
from ..data.plan import MicroBatch, Step
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..run.launch import Resolved
from .objective import Objective

log = WrappedLogger(__name__)


def largest_that_fits(attempt: Callable[[int], None], most: int) -> int:
    """The largest size up to `most` at which `attempt` does not run out of memory."""
    fits, fails, size = 0, most + 1, 1
    while fails - fits > 1:
        try:
            attempt(size)
            fits = size
        except (RuntimeError, MemoryError) as error:
            if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)):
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


def find_batch_size(
    ranks: Ranks, resolved: Resolved, objective: Objective, data: TrainingSet, fetcher: Fetcher, place: Placer
) -> int:
    """The largest micro-batch that fits on every rank, tried with the longest examples where those are known."""
    most = math.ceil(resolved.global_batch / ranks.world)
    if data.dataset is None:
        return most
    if data.lengths is not None:
        items = data.lengths.argsort()[::-1][:most].tolist()
    else:
        items = data.first_examples(most) if data.is_stream else list(range(min(most, data.size)))

    def attempt(size: int) -> None:
        step = fetcher.__getitems__(Step(0, 1.0, False, False, size, [MicroBatch(0, items[:size])]))
        batch = place(step.micro_batches[0].batch)
        for _ in range(2):  # The second pass runs beside the gradients, as under accumulation.
            with autocast:
                output = objective.call(objective.model, batch)
            scalars = objective.scalars(output, batch)
            torch.autograd.backward([scalars[key] for key, _ in objective.terms(scalars)])
            del output, scalars

    with seeding.preserved(ranks.generator), rehearsal(objective.model, ranks, resolved.options) as autocast:
        size = min(ranks.on_every_rank(lambda: largest_that_fits(attempt, len(items))))
    log.info(f"batch_size auto: micro-batches of {size}.")
    return size
