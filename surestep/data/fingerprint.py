"""Compute a dataset's digest, which reveals if the data has changed before a resume, or differs between ranks.

A digest is a small dict of hashes. If the dataset has a `fingerprint` string of its own, that stands for its content.
From any other dataset, a few examples are read, evenly spaced and under a fixed seed, and hashed field by field
(hashing.py). They are read twice, and a field that comes out differently is left out of the digest. The dataset's state
is restored afterwards (dataset_state.py).

A stream (a dataset without a length) may not be readable twice, so its digest is normally taken from the first examples
as the run uses them. A `Mix` is a weighted mixture of datasets, and a "plan" decides which examples each step holds.
"""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
from torch.utils.data import DataLoader, Subset

from .. import seeding
from ..messages import WrappedLogger
from ..user_types import Dataset
from .dataset_state import preserve_dataset_state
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
from .loader import BatchLoader, load_steps
from .loss_weights import BatchWeigher
from .mix import Mix
from .mix_plan import MixedStream
from .pipeline import DataPipeline
from .plan import BatchSizes, MicroBatch, Step
from .sharded_stream import ShardedPlan
from .stream import StreamPlan, is_stream
from .stream_checks import digest_first_step
from .user_loader import SampledPlan, unpack_eval_loader

log = WrappedLogger(__name__)


def digest_training_set(pipeline: DataPipeline) -> Digest:
    """Return the digest of the training set. It is empty for a stream, whose plan computes it at step 1."""
    dataset = pipeline.data.dataset
    if isinstance(dataset, MixedStream):
        with preserve_dataset_state(dataset.mix):
            return _digest_mix(pipeline, dataset.mix, seeding.LOAD)
    if dataset is None or pipeline.data.is_stream:
        return {}
    with preserve_dataset_state(dataset):
        if isinstance(pipeline.plan, SampledPlan):
            sampler_digest, indices = _digest_sampler(pipeline.plan, dataset)
            return sampler_digest | _digest_indexed(pipeline, dataset, indices, seeding.LOAD)
        return _digest_indexed(pipeline, dataset, _spread_indices(pipeline.size), seeding.LOAD)


def digest_eval_set(pipeline: DataPipeline, eval_set: Dataset) -> Digest:
    """Return the digest of a dataset or DataLoader to evaluate.

    For a stream without a fingerprint, the result is empty until the stream's first evaluation fills it in.
    """
    with preserve_dataset_state(eval_set):
        dataset = unpack_eval_loader(eval_set)[0] if isinstance(eval_set, DataLoader) else eval_set
        if not is_stream(dataset):
            return _digest_indexed(pipeline, dataset, _spread_indices(len(dataset)), seeding.EVAL_LOAD)
        fingerprint = get_fingerprint(dataset)
        if fingerprint:
            return {"fingerprint": fingerprint}
        return pipeline.eval_stream_digests.setdefault(id(eval_set), {})


def warn_if_ranks_differ(description: str, digests: Sequence[Digest]) -> None:
    """Warn if the ranks' `digests` of one dataset differ. `description` names that dataset."""
    if any(digests_differ(digests[0], digest) for digest in digests):
        log.warning(
            f"The ranks differ in {description}. surestep distributes the examples by index, so every rank must hold "
            "the same ones in the same order. Leave out any sharding by rank, and seed any random split."
        )


# Datasets with a length


def _spread_indices(size: int) -> list[int]:
    """Return a few indices, evenly spaced from the first example to the last."""
    return np.linspace(0, size - 1, min(size, DIGEST_EXAMPLES)).round().astype(int).tolist()


def _digest_indexed(pipeline: DataPipeline, dataset: Dataset, indices: Sequence[int], purpose: int) -> Digest:
    """Return the digest of a dataset with a length, from its fingerprint or else from the examples at `indices`.

    `purpose` goes into the seed with which the examples are loaded. It is seeding.LOAD or seeding.EVAL_LOAD.
    """
    digest = {"length": str(len(dataset))}
    if isinstance(dataset, Subset):
        digest["indices"] = content_hash(np.asarray(dataset.indices))
    fingerprint = get_fingerprint(dataset)
    if fingerprint:
        return digest | {"fingerprint": fingerprint}
    if isinstance(dataset, Mix):  # Evenly spaced examples of the whole Mix could miss one of its small datasets.
        return _digest_mix(pipeline, dataset, purpose)
    return digest | _read_and_digest(pipeline, dataset, indices, purpose)


def _read_and_digest(pipeline: DataPipeline, dataset: Dataset, indices: Sequence[int], purpose: int) -> Digest:
    """Load the examples at `indices` twice, and return what the two digests agree on."""
    # With `digest_examples` as the collate function, each loaded "batch" is a digest.
    weigh = BatchWeigher(batch_weight=None, shift=False)  # BatchLoader needs one, but its loss weights go unused.
    batch_loader = BatchLoader(dataset, digest_examples, weigh, seed=0, seed_purpose=purpose, repeats_random_draws=True)
    steps = [Step.unnumbered(len(indices), [MicroBatch(0, indices)]) for _ in range(2)]
    for step in steps:
        step.epoch = 1.0  # A training set is read as it is in its first epoch.
    # If the run has workers, one of them reads. A file that the dataset opened in this process would be inherited by
    # all of the run's workers, which would then share its offset.
    num_workers = min(1, pipeline.config.num_workers)
    try:
        with closing(load_steps(steps, batch_loader, num_workers, pipeline.to_device.device)) as loaded:
            first, second = [step.micro_batches[0].batch for step in loaded]
        return intersect_digests(first, second)
    except Exception as error:  # A bad example is reported only if training or evaluation reaches it.
        log.debug(f"The data has no digest: {type(error).__name__}: {error}")
        return {}


def _digest_sampler(plan: SampledPlan, dataset: Dataset) -> tuple[Digest, list[int]]:
    """Return the digest of the sampler's first epoch, and the indices of the examples to hash.

    Those are the sampler's first indices. If the sampler's state cannot be restored after drawing from it, or two draws
    differ, its digest is empty and the indices are spread over the dataset.
    """
    hashes = set()
    with preserve_dataset_state(plan.sampler, exclude=dataset) as is_restorable:
        if is_restorable:
            for _ in range(2):
                plan.order(0)
                hashes.add(content_hash(plan.samples))
    if len(hashes) != 1:
        return {}, _spread_indices(len(dataset))
    indices = plan.samples[:DIGEST_EXAMPLES]
    if plan.yields_batches:
        indices = [index for batch in indices for index in batch]
    return {"sampler": hashes.pop()}, indices[:DIGEST_EXAMPLES]


def _digest_mix(pipeline: DataPipeline, mix: Mix, purpose: int) -> Digest:
    """Merge the digests of a Mix's datasets into one, adding each dataset's number to its keys."""
    digest: Digest = {}
    for number, dataset in enumerate(mix.datasets, 1):
        if is_stream(dataset):
            set_digest = _digest_stream_in_mix(pipeline, dataset)
        else:
            set_digest = _digest_indexed(pipeline, dataset, _spread_indices(len(dataset)), purpose)
        digest |= {f"{key} in set {number}": value for key, value in set_digest.items()}
    return digest


# Streams


def _digest_stream_in_mix(pipeline: DataPipeline, stream: Dataset) -> Digest:
    """Return the digest of a stream's first examples, or an empty one if reading them would change the stream.

    They are read now, because the run's first step may hold no example of a set that has a small share.
    """
    fingerprint = get_fingerprint(stream)
    if fingerprint:
        return {"fingerprint": fingerprint}
    sizes = BatchSizes(DIGEST_EXAMPLES, DIGEST_EXAMPLES, pipeline.sizes.seed, drop_last=False, rank=0, dp_size=1)
    with preserve_dataset_state(stream) as is_restorable:
        if not is_restorable or hasattr(stream, "__next__"):
            return {}
        return digest_training_stream(StreamPlan(stream, None, sizes, total_steps=1))


def digest_training_stream(plan: StreamPlan) -> Digest:
    """Read the first step of a training stream now, and return its digest.

    Reading may use the stream up. So call this only if the stream can be restored, or if the run will train no more.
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
        with preserve_dataset_state(stream):
            return intersect_digests(read_digest(), read_digest())
    except Exception as error:
        log.debug(f"The stream has no digest: {type(error).__name__}: {error}")
        return {}
