"""The search behind `batch_size: auto`.

Trying a batch on one rank alone, before the model is wrapped, beside as much memory as training will add.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from accelerate.utils.memory import release_memory

from .. import seeding
from ..backend.launcher_config import LaunchConfig
from ..backend.ranks import Ranks, is_out_of_memory
from ..data.datasets import TrainingSet
from ..data.loader import BatchLoader
from ..data.pipeline import BatchToDevice
from ..data.plan import MicroBatch, Step
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..run.launch import ResolvedOptions
from ..storage.tensors import DTYPES
from .banner import even_batch_size
from .objective import Objective

log = WrappedLogger(__name__)


MARGIN = 0.08  # Of a GPU's memory, for the gaps that batches of changing size leave in its allocator.


def added_bytes(trained: int, options: LaunchConfig, dp_size: int, device: torch.device) -> int:
    """What training keeps on the device beside the weights and their gradients, with Adam."""
    moments_and_average = 4 * trained * (2 + options.config.enable_ema)
    if options.config.bitwise:  # The float64 sums, beside buckets like DDP's.
        return moments_and_average + 8 * trained // dp_size + (4 * trained if dp_size > 1 else 0)
    if not options.stage:
        ddps_buckets = 4 * trained if dp_size > 1 else 0
        return moments_and_average + ddps_buckets
    zero = options.file["zero_optimization"]
    bucket = zero.get("reduce_bucket_size", 500_000_000)  # An "auto" one is as small as one matrix.
    buckets = 4 * bucket if isinstance(bucket, int) and options.stage > 1 and device.type != "cpu" else 0
    if zero.get("offload_optimizer", {}).get("device", "none") != "none" and device.type != "cpu":
        return buckets
    masters = 4 * trained
    return (masters + moments_and_average) // dp_size + buckets


def _margin(device: torch.device) -> int:
    return int(MARGIN * torch.cuda.mem_get_info(device)[1]) if device.type == "cuda" else 0


@contextmanager
def rehearsal(model: torch.nn.Module, ranks: Ranks, options: LaunchConfig) -> Iterator[AbstractContextManager[Any]]:
    """Yields the context for the forward pass. Gradients and buffers are left as they were."""
    config = options.config
    if any(hasattr(parameter, "ds_tensor") for parameter in model.parameters()):
        raise SurestepError(
            "batch_size auto cannot try sizes on a model that ZeRO-3 has built in shards: a rank that runs out "
            "of memory would leave the others waiting in a collective. Give batch_size as a number."
        )
    if config.fsdp:
        raise SurestepError(
            "batch_size auto tries sizes on the whole model, which under FSDP no rank holds. Give it as a number."
        )
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    reserved = added_bytes(trained, options, ranks.dp_size, ranks.device) + _margin(ranks.device)
    try:
        model.to(ranks.device)
        _ballast = torch.empty(reserved, dtype=torch.uint8, device=ranks.device)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SurestepError(
            f"batch_size auto: the model and {reserved / 2**30:.1f} GiB for its optimizer do not fit in memory, even "
            "without a batch. Try --deepspeed zero2_offload or LoRA, or zero3 with batch_size as a number."
        ) from None
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    dtype = DTYPES.get(config.mixed_precision)
    try:
        if not model.training:
            model.train()
        yield torch.autocast(ranks.device.type, dtype) if dtype else nullcontext()
    finally:
        model.zero_grad()
        for buffer, value in buffers:
            buffer.copy_(value)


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


def _loaded(batch_loader: BatchLoader, items: list[Any]) -> MicroBatch:
    return batch_loader.__getitems__(Step(0, 1.0, False, False, len(items), [MicroBatch(0, items)])).micro_batches[0]


def _most_labelled(data: TrainingSet, batch_loader: BatchLoader, longest_first: list[int], count: int) -> list[int]:
    """An example has no more labels than tokens, so the search ends at those that are too short to compete."""
    assert data.lengths is not None
    best: list[tuple[float, int]] = []
    for index in longest_first[:MOST_WEIGHED]:
        if len(best) == count and (data.lengths[index] <= best[0][0] or max(best)[0] == best[0][0] == 1):
            break
        heapq.heappush(best, (max(_loaded(batch_loader, [index]).weights.values(), default=0), index))
        if len(best) > count:
            heapq.heappop(best)
    return [index for _, index in sorted(best, reverse=True)]


def _hardest_batches(data: TrainingSet, batch_loader: BatchLoader, count: int) -> list[list[Any]]:
    """The longest examples, and those with most labels, since logits can need more memory than all else."""
    if data.lengths is None:
        return [data.first_examples(count) if data.is_stream else list(range(min(count, data.size)))]
    longest_first = data.lengths.argsort()[::-1].tolist()
    longest = longest_first[:count]
    labelled = _most_labelled(data, batch_loader, longest_first, count)
    if set(labelled) == set(longest):
        return [longest]
    padded_to_the_longest = list(dict.fromkeys([longest[0], *labelled]))[:count]
    return [longest, labelled, padded_to_the_longest]


def find_batch_size(
    ranks: Ranks,
    resolved: ResolvedOptions,
    objective: Objective,
    data: TrainingSet,
    batch_loader: BatchLoader,
    place: BatchToDevice,
) -> int:
    """The largest micro-batch that fits on every rank, lowered until the ranks get equally many."""
    most = math.ceil(resolved.global_batch / ranks.dp_size)
    if data.dataset is None:
        return most

    def search() -> int:
        def forward(batch: Any) -> Any:
            with autocast:
                return objective.call(objective.model, batch)

        def attempt(size: int) -> None:
            for items in batches:
                batch = place(_loaded(batch_loader, items[:size]).batch, for_training=True)
                for _ in range(2):  # The second pass runs beside the gradients, as under accumulation.
                    output = forward(batch)
                    if resolved.options.config.mixed_precision != "no":
                        output = convert_to_fp32(output)  # As the prepared model will.
                    scalars = objective.scalars(output, batch)
                    torch.autograd.backward([scalars[key] for key, _ in objective.terms(scalars)])
                    del output, scalars

        batches = _hardest_batches(data, batch_loader, most)
        with rehearsal(objective.model, ranks, resolved.options) as autocast:
            if objective.call.needs_trial:
                objective.call.try_out(forward, ranks.device)
            return largest_that_fits(attempt, len(batches[0]))

    with seeding.preserved():
        fitting = min(ranks.on_every_rank(search))
    release_memory()
    size = even_batch_size(resolved.global_batch, fitting, ranks.dp_size)
    log.info(f"batch_size auto: micro-batches of {size}.")
    return size
