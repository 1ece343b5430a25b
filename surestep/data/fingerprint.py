"""A dataset's digest, from a few examples that are spread over it and loaded under one seed."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Subset

from .. import seeding
from ..messages import WrappedLogger
from . import stream
from .batches import BatchWeigher
from .hashing import EXAMPLES, Digest, agreed, content_hash, differ, digest_of, fingerprint_of, preserve_dataset_state
from .loader import load
from .mix import Mix, MixedStream
from .pipeline import DataPipeline
from .plan import BatchSizes, MicroBatch, Step
from .sharded_stream import ShardedPlan
from .stream import StreamPlan, is_stream
from .stream_checks import first_examples_again
from .user_loader import SampledPlan, for_eval

log = WrappedLogger(__name__)


def _spread(size: int) -> list[int]:
    return np.linspace(0, size - 1, min(size, EXAMPLES)).round().astype(int).tolist()


def _read(data_pipeline: DataPipeline, dataset: Any, indices: Sequence[Any], purpose: int) -> Digest:
    """Where the run has workers, one of them reads: a file that is opened here would be shared among them all."""
    batch_loader = replace(
        data_pipeline.batch_loader,
        dataset=dataset,
        collate_fn=digest_of,
        weigh=BatchWeigher(None, False),
        seed=0,
        purpose=purpose,
    )
    batch_loader.same_draws, batch_loader.epoch = True, -1
    twice = [Step(1, 1.0, False, False, len(indices), [MicroBatch(0, indices)]) for _ in range(2)]
    try:
        with closing(
            load(twice, batch_loader, min(1, data_pipeline.config.num_workers), data_pipeline.place.device)
        ) as steps:
            return agreed(*(step.micro_batches[0].batch for step in steps))
    except Exception as error:  # The run reports a bad example when it meets one, if it ever does.
        log.debug(f"The data has no digest: {type(error).__name__}: {error}")
        return {}


def _indexed(data_pipeline: DataPipeline, dataset: Any, indices: Sequence[Any], purpose: int) -> Digest:
    digest = {"length": str(len(dataset))}
    if isinstance(dataset, Subset):
        digest["indices"] = content_hash(np.asarray(dataset.indices))
    if fingerprint := fingerprint_of(dataset):
        return digest | {"fingerprint": fingerprint}
    if isinstance(dataset, Mix):  # Examples that are spread over the whole would pass a small set by.
        return _of_each_set(data_pipeline, dataset, purpose)
    return digest | _read(data_pipeline, dataset, indices, purpose)


def _of_a_mixed_stream(data_pipeline: DataPipeline, dataset: Any) -> Digest:
    """A rare set is not among the first step's examples. So it is read now, if that can be done without a trace."""
    if fingerprint := fingerprint_of(dataset):
        return {"fingerprint": fingerprint}
    plan = StreamPlan(dataset, None, BatchSizes(EXAMPLES, EXAMPLES, data_pipeline.sizes.seed, False, 0, 1), 1)
    with preserve_dataset_state(dataset) as can_be_put_back:
        is_safe = can_be_put_back and not hasattr(dataset, "__next__")
        return of_training_stream(plan) if is_safe else {}


def _of_each_set(data_pipeline: DataPipeline, mix: Mix, purpose: int) -> Digest:
    parts = [
        _of_a_mixed_stream(data_pipeline, each)
        if is_stream(each)
        else _indexed(data_pipeline, each, _spread(len(each)), purpose)
        for each in mix.datasets
    ]
    return {f"{key} in set {number}": value for number, part in enumerate(parts, 1) for key, value in part.items()}


def _sampled(plan: SampledPlan, dataset: Any) -> tuple[Digest, list[Any]]:
    """The digest of a sampler's first epoch and its first indices, if it can be drawn without a trace and repeats."""
    with preserve_dataset_state(plan.sampler, passed_over=dataset) as can_be_put_back:
        hashes = set()
        for _ in range(2 if can_be_put_back else 0):
            plan.order(0)
            hashes.add(content_hash(plan.drawn))
    if len(hashes) != 1:
        return {}, _spread(len(dataset))
    drawn = [index for batch in plan.drawn[:EXAMPLES] for index in batch] if plan.batched else plan.drawn
    return {"sampler": hashes.pop()}, drawn[:EXAMPLES]


def of_training_set(data_pipeline: DataPipeline) -> Digest:
    """Empty for a stream, whose plan notes its first examples."""
    plan, dataset = data_pipeline.plan, data_pipeline.data.dataset
    if isinstance(dataset, MixedStream):
        with preserve_dataset_state(dataset.mix):
            return _of_each_set(data_pipeline, dataset.mix, seeding.LOAD)
    if dataset is None or data_pipeline.data.is_stream:
        return {}
    with preserve_dataset_state(dataset):
        order, indices = _sampled(plan, dataset) if isinstance(plan, SampledPlan) else ({}, _spread(data_pipeline.size))
        return order | _indexed(data_pipeline, dataset, indices, seeding.LOAD)


def of_eval_set(data_pipeline: DataPipeline, given: Any) -> Digest:
    """Empty for a stream, whose first eval notes its first examples."""
    with preserve_dataset_state(given):
        dataset = for_eval(given)[0] if isinstance(given, DataLoader) else given
        if is_stream(dataset):
            fingerprint = fingerprint_of(dataset)
            return (
                {"fingerprint": fingerprint} if fingerprint else data_pipeline.first_in_eval.setdefault(id(given), {})
            )
        return _indexed(data_pipeline, dataset, _spread(len(dataset)), seeding.EVAL_LOAD)


def warn_if_ranks_differ(name: str, digests: Sequence[Digest]) -> None:
    if any(differ(digests[0], each) for each in digests):
        log.warning(
            f"The ranks differ in {name}. surestep deals the examples by index, so every rank must hold the same ones "
            "in the same order. Leave out any sharding by rank, and seed any random split."
        )


# Reading a stream may use it up, so these two are only for one that is put back, or a run that will train no more.


def of_training_stream(plan: StreamPlan) -> Digest:
    if isinstance(plan, ShardedPlan):  # Its first examples are those of one worker, which only a pass starts.
        return {}
    return _read_twice(plan.stream, lambda: first_examples_again(plan))


def of_eval_stream(data_pipeline: DataPipeline, given: Any) -> Digest:
    dataset, _, batch_size = for_eval(given) if isinstance(given, DataLoader) else (given, None, None)

    def read() -> Digest:
        first: Digest = {}
        size = batch_size or data_pipeline.config.eval_batch_size or data_pipeline.sizes.batch_size
        next(stream.stream_eval_batches(dataset, size, size, data_pipeline.sizes.seed, first))
        return first

    return _read_twice(dataset, read)


def _read_twice(dataset: Any, read: Callable[[], Digest]) -> Digest:
    try:
        with preserve_dataset_state(dataset):
            return agreed(read(), read())
    except Exception as error:
        log.debug(f"The stream has no digest: {type(error).__name__}: {error}")
        return {}
