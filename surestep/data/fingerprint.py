"""Computes a dataset's digest, which reveals if the data has changed before a resume, or differs between ranks.

A digest is a small dict of hashes. If the dataset has a `fingerprint` string of its own, that stands for its content.
Of any other dataset, all that it holds in memory is hashed (memory_hash.py), and no example is read.

A stream (a dataset without a length) may hold nothing in memory, and may not be readable twice. So its digest also has
the hashes of its first examples, which are taken as the run uses them. A "plan" decides which examples each step holds.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch.utils.data import DataLoader, Subset

from .. import snapshot
from ..messages import WrappedLogger
from ..user_types import Dataset
from .eval_plan import read_eval_batches
from .hashing import Digest, content_hash, digests_differ, get_fingerprint, intersect_digests
from .memory_hash import hash_data_in_memory
from .mix import Mix
from .pipeline import DataPipeline
from .sharded_stream import ShardedPlan
from .stream import StreamPlan, is_stream
from .stream_checks import digest_first_step
from .user_loader import SampledPlan, unpack_eval_loader

log = WrappedLogger(__name__)


def digest_training_set(pipeline: DataPipeline) -> Digest:
    """Return the digest of the training set, and of the order that a user's sampler gives it."""
    data = pipeline.data
    if data.dataset is None:
        return {}
    digest = _digest_dataset(data.mix if data.is_stream and data.mix is not None else data.dataset)
    if isinstance(pipeline.plan, SampledPlan):
        digest |= _digest_sampler(pipeline.plan, data.dataset)
    return digest


def digest_eval_set(eval_set: Dataset) -> Digest:
    """Return the digest of a dataset or DataLoader to evaluate."""
    if isinstance(eval_set, DataLoader):
        with snapshot.preserved_data(eval_set.sampler, eval_set.batch_sampler, exclude=eval_set.dataset):
            eval_set = unpack_eval_loader(eval_set)[0]
    return _digest_dataset(eval_set)


def warn_if_ranks_differ(description: str, digests: Sequence[Digest]) -> None:
    """Warn if the ranks' `digests` of one dataset differ. `description` names that dataset."""
    if any(digests_differ(digests[0], digest) for digest in digests):
        log.warning(
            f"The ranks differ in {description}. surestep distributes the examples by index, so every rank must hold "
            "the same ones in the same order. Leave out any sharding by rank, and seed any random split."
        )


def _digest_dataset(dataset: Dataset) -> Digest:
    has_streams = isinstance(dataset, Mix) and dataset.has_stream
    digest = {} if has_streams or is_stream(dataset) else {"length": str(len(dataset))}
    if isinstance(dataset, Subset):
        digest["indices"] = content_hash(np.asarray(dataset.indices))
    fingerprint = get_fingerprint(dataset)
    if fingerprint:
        return digest | {"fingerprint": fingerprint}
    if isinstance(dataset, Mix):  # The sets go by their numbers, since their names may come from files.
        for number, part in enumerate(dataset.datasets, 1):
            digest |= {f"{key} in set {number}": value for key, value in _digest_dataset(part).items()}
        return digest
    return digest | hash_data_in_memory(dataset)


def _digest_sampler(plan: SampledPlan, dataset: Dataset) -> Digest:
    """Return the hash of the sampler's first epoch, unless drawing that would change the sampler, or is random."""
    hashes = set()
    with snapshot.preserved_data(plan.sampler, exclude=dataset) as before:
        if before.is_complete:
            for _ in range(2):
                plan.order(0)
                hashes.add(content_hash(plan.samples))
    return {"sampler": hashes.pop()} if len(hashes) == 1 else {}


# The first examples of a stream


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
        log.debug(f"The stream has no digest: {type(error).__name__}: {error}")
        return {}
