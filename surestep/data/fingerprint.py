"""Computes a dataset's digest, which reveals if the data has changed before a resume, or differs between ranks.

A digest is a small dict of hashes. If the dataset has a `fingerprint` string of its own, that stands for its content.
Of any other dataset, all that it holds in memory is hashed (memory_hash.py). Its code may also read files, which cannot
all be hashed at every launch, so a few of its examples are loaded and hashed too.

A stream (a dataset without a length) may hold nothing in memory, and may not be readable twice. So its digest also has
the hashes of its first examples, which are taken as the run uses them. A "plan" decides which examples each step holds.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from torch.utils.data import DataLoader, Subset

from .. import seeding, snapshot
from ..errors import SurestepError
from ..messages import WrappedLogger, list_names
from ..user_types import Dataset
from .attributes import is_part_of_data, walk
from .eval_plan import read_eval_batches
from .hashing import (
    DIGEST_EXAMPLES,
    Digest,
    content_hash,
    digest_examples,
    digests_differ,
    get_fingerprint,
    intersect_digests,
)
from .loader import BatchLoader
from .loss_weights import BatchWeigher
from .memory_hash import hash_data_in_memory
from .mix import Mix
from .pipeline import DataPipeline
from .plan import BatchSizes
from .probe_batches import load_outside_training, spread_indices
from .sampled_plan import SampledPlan
from .sharded_stream import ShardedPlan
from .stream import StreamPlan, is_stream
from .stream_checks import digest_first_step
from .user_loader import unpack_eval_loader

log = WrappedLogger(__name__)


def digest_training_set(pipeline: DataPipeline) -> Digest:
    """Return the digest of the training set, and of the order that a user's sampler gives it."""
    data = pipeline.data
    if data.dataset is None:
        return {}
    if data.is_stream:
        return _digest_dataset(pipeline, data.dataset if data.mix is None else data.mix, seeding.LOAD)
    sampler_digest: Digest = {}
    indices = spread_indices(pipeline.size, DIGEST_EXAMPLES)
    if isinstance(pipeline.plan, SampledPlan):
        sampler_digest, indices = _digest_sampler(pipeline.plan, data.dataset)
    return sampler_digest | _digest_dataset(pipeline, data.dataset, seeding.LOAD, indices)


def digest_eval_set(pipeline: DataPipeline, eval_set: Dataset) -> Digest:
    """Return the digest of a dataset or DataLoader to evaluate."""
    if isinstance(eval_set, DataLoader):
        with snapshot.preserved_data(eval_set.sampler, eval_set.batch_sampler, exclude=eval_set.dataset):
            eval_set = unpack_eval_loader(eval_set)[0]
    return _digest_dataset(pipeline, eval_set, seeding.EVAL_LOAD)


def _digest_dataset(
    pipeline: DataPipeline, dataset: Dataset, purpose: int, indices: Sequence[int] | None = None
) -> Digest:
    """Return a dataset's digest. Its examples at `indices` are loaded under a seed for `purpose`."""
    has_length = not (isinstance(dataset, Mix) and dataset.has_stream) and not is_stream(dataset)
    digest = {"length": str(len(dataset))} if has_length else {}
    if isinstance(dataset, Subset):
        digest["indices"] = content_hash(np.asarray(dataset.indices))
    fingerprint = get_fingerprint(dataset)
    if fingerprint:
        return digest | {"fingerprint": fingerprint}
    if isinstance(dataset, Mix):  # The sets go by their numbers, since their names may come from files.
        for number, part in enumerate(dataset.datasets, 1):
            part_digest = _digest_dataset(pipeline, part, purpose)
            if is_stream(part) and not get_fingerprint(part):
                part_digest |= _digest_stream_in_mix(pipeline, part)
            digest |= {f"{key} in set {number}": value for key, value in part_digest.items()}
        return digest
    digest |= hash_data_in_memory(dataset)
    if has_length:
        digest |= _load_and_digest(pipeline, dataset, indices or spread_indices(len(dataset), DIGEST_EXAMPLES), purpose)
    return digest


def _load_and_digest(
    pipeline: DataPipeline, dataset: Dataset, indices: Sequence[int], purpose: int, exact_only: bool = False
) -> Digest:
    """Load the examples at `indices` twice, and return the hashes of the fields that come out the same."""
    # With `digest_examples` as the collate function, each loaded "batch" is a digest.
    weigh = BatchWeigher(batch_weight=None, shift=False)  # BatchLoader needs one, but its loss weights go unused.
    collate = partial(digest_examples, exact_only=exact_only)
    batch_loader = BatchLoader(dataset, collate, weigh, seed=0, seed_purpose=purpose, repeats_random_draws=True)
    try:
        with snapshot.preserved_data(dataset) as before:
            before.seed_generators()
            first, second = load_outside_training(pipeline, batch_loader, indices, times=2)
        return intersect_digests(first, second)
    except Exception as error:  # A bad example is reported only if training or evaluation reaches it.
        log.debug(f"The examples cannot be hashed: {type(error).__name__}: {error}")
        return {}


def _digest_sampler(plan: SampledPlan, dataset: Dataset) -> tuple[Digest, list[int]]:
    """Return the digest of the sampler's first epoch, and its first indices.

    Both are empty if drawing from the sampler would change it, or if two draws differ.
    """
    hashes = set()
    with snapshot.preserved_data(plan.sampler, exclude=dataset) as before:
        if before.is_complete:
            for _ in range(2):
                samples = plan.draw(0, seeds_own_generators=False)  # Their draws say nothing about the data.
                hashes.add(content_hash(samples))
    if len(hashes) != 1:
        return {}, []
    indices = samples[:DIGEST_EXAMPLES]
    if plan.yields_batches:
        indices = [index for batch in indices for index in batch]
    return {"sampler": hashes.pop()}, indices[:DIGEST_EXAMPLES]


# Comparing the ranks


def check_training_set_across_ranks(pipeline: DataPipeline, digest: Digest) -> None:
    """Raise an error unless all ranks train on the same examples in the same order. All ranks must call this.

    `digest` is this rank's result of `digest_training_set`.
    """
    data = pipeline.data
    if pipeline.sizes.dp_size == 1 or data.dataset is None:
        return
    if data.is_stream:  # It may shard itself, so it is checked as it is read. See stream_checks.py.
        digest = {}
    digest = digest | _digest_further(pipeline, data.dataset if data.mix is None else data.mix, seeding.LOAD)
    if isinstance(pipeline.plan, SampledPlan):
        digest |= _digest_first_epoch(pipeline.plan, data.dataset)
    _check_ranks_agree("the training data", pipeline.gather(digest))


def check_eval_set_across_ranks(pipeline: DataPipeline, eval_set: Dataset) -> None:
    """Raise an error if the ranks hold different examples in a set to evaluate. All ranks must call this.

    Each set is compared once. A stream is not, since it may shard itself.
    """
    dataset = eval_set.dataset if isinstance(eval_set, DataLoader) else eval_set
    is_new = id(eval_set) not in pipeline.compared_eval_sets
    # An id can be reused on one rank and not on another, so the ranks have to agree on whether the set is new.
    if pipeline.sizes.dp_size > 1 and not is_stream(dataset) and any(pipeline.gather(is_new)):
        digest = _digest_further(pipeline, dataset, seeding.EVAL_LOAD) | digest_eval_set(pipeline, eval_set)
        _check_ranks_agree("an evaluation dataset", pipeline.gather(digest))
        pipeline.compared_eval_sets.add(id(eval_set))


def _check_ranks_agree(description: str, digests: Sequence[Digest]) -> None:
    for digest in digests:
        if digests_differ(digests[0], digest):
            keys = [key for key, value in digest.items() if digests[0].get(key, value) != value]
            raise SurestepError(
                f"The ranks differ in {description} (in {list_names(keys, 3)}). surestep distributes the examples by "
                "index, so every rank must have the same ones in the same order. Leave out any sharding by rank, and "
                "give any random split or sampler the same seed on all ranks. If the examples differ only by "
                "floating-point rounding between your machines, give the dataset a `fingerprint` string."
            )


def _digest_further(pipeline: DataPipeline, dataset: Dataset, purpose: int) -> Digest:
    """Return what the ranks compare besides a dataset's stored digest.

    A `fingerprint` says which files a dataset reads, and may not show which part of them each rank has drawn. So the
    indices of any `Subset` inside the dataset are compared too, and the labels and tokens of a few examples.
    """
    digest: Digest = {}
    if isinstance(dataset, Mix):
        for number, part in enumerate(dataset.datasets, 1):
            part_digest = _digest_further(pipeline, part, purpose)
            if dataset.has_stream and not is_stream(part):
                part_digest |= _digest_dataset(pipeline, part, purpose)
            digest |= {f"{key} in set {number}": value for key, value in part_digest.items()}
    elif get_fingerprint(dataset) and not is_stream(dataset) and not type(dataset).__module__.startswith("surestep."):
        for attribute in walk({"data": dataset}, is_part_of_data):
            if issubclass(type(attribute.value), Subset):
                digest[f"{attribute.path}.indices"] = content_hash(np.asarray(attribute.value.indices))
        indices = spread_indices(len(dataset), DIGEST_EXAMPLES)
        digest |= _load_and_digest(pipeline, dataset, indices, purpose, exact_only=True)
    return digest


def _digest_first_epoch(plan: SampledPlan, dataset: Dataset) -> Digest:
    """Return a hash of the first epoch as training will draw it, or of the sampler's data if a draw would change it."""
    with snapshot.preserved_data(plan.sampler, exclude=dataset) as before:
        if before.is_complete:
            return {"the sampler's order": content_hash(plan.draw(0))}
    return {f"the sampler's {key}": value for key, value in hash_data_in_memory(plan.sampler).items()}


# The first examples of a stream


def _digest_stream_in_mix(pipeline: DataPipeline, stream: Dataset) -> Digest:
    """Return the digest of a stream's first examples, or an empty one if reading them would change the stream.

    They are read now, because the run's first step may hold no example of a set that has a small share.
    """
    sizes = BatchSizes(DIGEST_EXAMPLES, DIGEST_EXAMPLES, pipeline.sizes.seed, drop_last=False, rank=0, dp_size=1)
    with snapshot.preserved_data(stream) as before:
        if not before.is_complete or hasattr(stream, "__next__"):
            return {}
        return digest_training_stream(StreamPlan(stream, None, sizes, total_steps=1))


def digest_training_stream(plan: StreamPlan) -> Digest:
    """Read the first step of a training stream now, and return its digest.

    Reading may use the stream up. So call this only if the run will train no more.
    """
    if isinstance(plan, ShardedPlan):  # Its first examples come from a loader worker, and none is running now.
        return {}
    return _digest_twice(plan.stream, lambda: digest_first_step(plan))


def digest_eval_stream(pipeline: DataPipeline, eval_set: Dataset) -> Digest:
    """Read the first batch of an evaluation stream now, and return its digest. This too may use the stream up."""
    stream = eval_set
    loader_batch_size = None
    if isinstance(eval_set, DataLoader):
        stream, _, loader_batch_size = unpack_eval_loader(eval_set)
    batch_size = loader_batch_size or pipeline.config.eval_batch_size or pipeline.sizes.batch_size

    def digest_first_batch() -> Digest:
        digest: Digest = {}
        next(read_eval_batches(stream, batch_size, batch_size, pipeline.sizes.seed, digest))
        return digest

    return _digest_twice(stream, digest_first_batch)


def _digest_twice(stream: Dataset, read_digest: Callable[[], Digest]) -> Digest:
    """Return what two calls of `read_digest` agree on, or an empty digest if the stream cannot be read."""
    try:
        with snapshot.preserved_data(stream):
            return intersect_digests(read_digest(), read_digest())
    except Exception as error:
        log.debug(f"The stream cannot be hashed: {type(error).__name__}: {error}")
        return {}
