"""`batch_size: auto`: the search for the largest micro-batch that fits in memory.

Each rank searches on its own, before the model is wrapped, so running out of memory leaves no other rank waiting in a
collective. It runs forward and backward passes on the "hardest" examples, which are those that need the most memory.
Meanwhile a placeholder tensor takes up the memory that the optimizer and the gradient reduction will need later.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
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
from ..losses.probing import probing
from ..messages import WrappedLogger
from ..run.launch import ResolvedOptions
from ..storage.tensors import HALF_DTYPES
from ..user_types import Batch, Example, ModelOutput
from .balance import even_batch_size
from .objective import Objective

log = WrappedLogger(__name__)

MARGIN = 0.08  # The fraction of a GPU's memory that is kept free for fragmentation, as batches change in size.
_MAX_LABEL_COUNTS = 4096  # At most this many examples are loaded to find those with the most labels.


def find_batch_size(
    ranks: Ranks,
    resolved: ResolvedOptions,
    objective: Objective,
    data: TrainingSet,
    batch_loader: BatchLoader,
    to_device: BatchToDevice,
) -> int:
    """Return the largest micro-batch size that fits on every rank, lowered to split a step into about equal parts."""
    max_size = math.ceil(resolved.global_batch / ranks.dp_size)
    if data.dataset is None:  # This Trainer only evaluates.
        return max_size
    model = objective.model
    mixed_precision = resolved.options.config.mixed_precision

    def forward(batch: Batch) -> ModelOutput:
        dtype = HALF_DTYPES.get(mixed_precision)
        with torch.autocast(ranks.device.type, dtype) if dtype else nullcontext():
            return objective.call_model(model, batch)

    def train_on(items: Sequence[int | Example]) -> None:
        batch = to_device(_load(batch_loader, items).batch, for_training=True)
        for _ in range(2):  # The second pass runs while gradients exist, as under accumulation.
            output = forward(batch)
            if mixed_precision != "no":
                output = convert_to_fp32(output)  # Accelerate's wrapper around the model will do this too.
            scalars = objective.extract_scalars(output, batch)
            losses = [torch.as_tensor(scalars[key]) for key, _ in objective.loss_terms(scalars)]
            torch.autograd.backward(losses)
            del output, scalars, losses

    def search() -> int:
        batches = _hardest_batches(data, batch_loader, max_size)

        def try_size(size: int) -> None:
            for items in batches:
                train_on(items[:size])

        _refuse_if_sharded(model, resolved.options)
        _placeholder = _reserve_training_memory(model, ranks, resolved.options)  # It is held until the search ends.
        with probing(model, training=True):
            # Test whether the loss can be computed a few tokens at a time, without all logits. Far more then fits.
            if objective.call_model.may_chunk:
                objective.call_model.probe(forward, ranks.device)
            return _largest_size_that_fits(try_size, len(batches[0]))

    with seeding.preserved():  # Loading examples reseeds the generators.
        largest_size = min(ranks.on_every_rank(search))
    release_memory()
    size = even_batch_size(resolved.global_batch, largest_size, ranks.dp_size)
    log.info(f"batch_size auto chose a micro-batch size of {size}.")
    return size


def _largest_size_that_fits(try_size: Callable[[int], None], max_size: int) -> int:
    """Return the largest size up to `max_size` for which `try_size` does not run out of memory.

    The size doubles from 1 until it fails, and is then bisected. Starting from the top would not be safe: a host that
    is asked for far too much memory may kill the process instead of raising an error.
    """
    largest_good = 0
    smallest_bad = max_size + 1
    size = 1
    while smallest_bad - largest_good > 1:
        try:
            try_size(size)
            largest_good = size
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            smallest_bad = size
        release_memory()
        has_failed = smallest_bad <= max_size
        size = (largest_good + smallest_bad) // 2 if has_failed else min(2 * largest_good, max_size)
    if not largest_good:
        raise SurestepError(
            "Not even one example fits in memory. Try gradient_checkpointing, mixed_precision bf16, shorter examples, "
            "or --deepspeed zero3 with a batch_size of 1."
        )
    return largest_good


def _refuse_if_sharded(model: torch.nn.Module, options: LaunchConfig) -> None:
    if any(hasattr(parameter, "ds_tensor") for parameter in model.parameters()):
        raise SurestepError(
            "batch_size auto cannot try sizes on a model that ZeRO-3 has built in shards: a rank that runs out "
            "of memory would leave the others waiting in a collective. Give batch_size as a number."
        )
    if options.config.fsdp:
        raise SurestepError(
            "batch_size auto tries sizes on the whole model, but under FSDP no rank has the whole model. Give "
            "batch_size as a number."
        )


# The memory that training adds


def _reserve_training_memory(model: torch.nn.Module, ranks: Ranks, options: LaunchConfig) -> torch.Tensor:
    """Move the model to the device, and return a tensor there that is as large as what training will add."""
    trained_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    size = training_overhead_bytes(trained_count, options, ranks.dp_size, ranks.device)
    if ranks.device.type == "cuda":
        _, total_memory = torch.cuda.mem_get_info(ranks.device)
        size += int(MARGIN * total_memory)
    try:
        model.to(ranks.device)
        return torch.empty(size, dtype=torch.uint8, device=ranks.device)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SurestepError(
            f"batch_size auto: the model and {size / 2**30:.1f} GiB for its optimizer do not fit in memory, even "
            "without a batch. Try --deepspeed zero2_offload or LoRA, or zero3 with batch_size as a number."
        ) from None


def training_overhead_bytes(trained_count: int, options: LaunchConfig, dp_size: int, device: torch.device) -> int:
    """Return the device memory, besides weights and gradients, that Adam training of so many parameters needs."""
    fp32_copy = 4 * trained_count
    optimizer_state = fp32_copy * (3 if options.config.enable_ema else 2)  # Adam's two moments, and the EMA.
    gradient_buckets = fp32_copy if dp_size > 1 else 0
    if options.config.bitwise:  # This option gives bit-identical results on any number of ranks.
        float64_sums = 2 * fp32_copy // dp_size
        return optimizer_state + float64_sums + gradient_buckets
    if not options.stage:  # DeepSpeed's ZeRO is not in use.
        return optimizer_state + gradient_buckets

    zero = options.file["zero_optimization"]
    is_on_gpu = device.type != "cpu"
    # The default is DeepSpeed's. A size of "auto" becomes that of one weight matrix, which is small enough to ignore.
    bucket_size = zero.get("reduce_bucket_size", 500_000_000)
    zero_buckets = 4 * bucket_size if isinstance(bucket_size, int) and options.stage > 1 and is_on_gpu else 0
    offloads_optimizer = zero.get("offload_optimizer", {}).get("device", "none") != "none"
    if offloads_optimizer and is_on_gpu:
        return zero_buckets
    master_weights = fp32_copy
    return (master_weights + optimizer_state) // dp_size + zero_buckets


# The examples that need the most memory


def _hardest_batches(data: TrainingSet, batch_loader: BatchLoader, size: int) -> list[Sequence[int | Example]]:
    """Return the batches to try, with the hardest example first in each.

    They hold indices, or the examples themselves if the dataset is iterable. The hardest examples are the longest ones
    and those with the most labels, since the logits can need more memory than all other activations.
    """
    if data.lengths is None:
        return [data.first_examples(size) if data.is_stream else list(range(min(size, data.size)))]
    longest_first = data.lengths.argsort()[::-1].tolist()
    longest = longest_first[:size]
    most_labelled = _find_most_labelled(data.lengths, batch_loader, longest_first, size)
    if set(most_labelled) == set(longest):
        return [longest]
    # The worst case has both: many labels, in rows that one long example has padded.
    padded_to_longest = list(dict.fromkeys([longest[0], *most_labelled]))[:size]
    return [longest, most_labelled, padded_to_longest]


def _find_most_labelled(
    lengths: np.ndarray, batch_loader: BatchLoader, longest_first: list[int], count: int
) -> list[int]:
    """Return the indices of the `count` examples with the most labels, in descending order of that number."""
    heap: list[tuple[float, int]] = []  # (number of labels, index), with the fewest labels on top.
    for index in longest_first[:_MAX_LABEL_COUNTS]:
        if len(heap) == count:
            fewest_labels = heap[0][0]
            has_one_label_each = fewest_labels == 1 and max(heap)[0] == 1  # As in classification.
            # An example has no more labels than tokens, so one that is this short cannot get into the heap.
            if lengths[index] <= fewest_labels or has_one_label_each:
                break
        # A batch's `weights` count the items that its loss is the mean of, which are normally its labels.
        label_count = max(_load(batch_loader, [index]).weights.values(), default=0)
        heapq.heappush(heap, (label_count, index))
        if len(heap) > count:
            heapq.heappop(heap)
    return [index for _, index in sorted(heap, reverse=True)]


def _load(batch_loader: BatchLoader, items: Sequence[int | Example]) -> MicroBatch:
    """Collate one micro-batch and count its labels, as the training loader would."""
    micro_batches = [MicroBatch(0, items)]
    step = Step(0, epoch=1.0, starts_epoch=False, ends_epoch=False, examples=len(items), micro_batches=micro_batches)
    return batch_loader.__getitems__(step).micro_batches[0]
