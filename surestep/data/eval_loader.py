"""Load one pass over a validation or test set.

A run's first evaluation also checks how the loss is normalized (loop/loss_normalization.py): the loss of a batch must
equal the weighted mean of the losses of its two halves. A batch with its halves is called a "probe". The probes are
collated here, where the individual examples are still available.
"""

import copy
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader

from .. import seeding, snapshot
from ..messages import WarnOnce, WrappedLogger
from ..user_types import Batch, Dataset, Example
from .batching import split_eval_set
from .containers import map_tensors
from .datasets import check_lengths
from .eval_plan import plan_eval_rounds, plan_stream_eval_rounds, read_eval_batches
from .fingerprint import check_ranks_agree, digest_eval_set
from .hashing import content_hash
from .loader import BatchLoader, load_steps
from .pipeline import DataPipeline
from .plan import DUMMY, MicroBatch, ProbeBatch, Steps
from .stream import LengthFn, is_stream
from .user_loader import get_worker_init, unpack_eval_loader

log = WrappedLogger(__name__)
warn_once = WarnOnce(log)


def load_eval_pass(
    pipeline: DataPipeline, eval_set: Dataset, max_batches: int | None, with_probes: bool = False
) -> tuple[Steps, int | None]:
    """Return the loaded rounds of one pass over `eval_set`, and its number of examples if that is known.

    In a round, every rank runs one batch. `eval_set` is a dataset or a DataLoader. `with_probes` adds the probes for
    the loss normalization check. All ranks must call this together.
    """
    config = pipeline.config
    sizes = pipeline.sizes
    train_loader = pipeline.batch_loader
    if isinstance(eval_set, DataLoader):
        dataset, collate_fn, loader_batch_size = unpack_eval_loader(eval_set)
    else:
        dataset = eval_set
        collate_fn = train_loader.collate_fn
        loader_batch_size = None
    explicit_batch_size = loader_batch_size or config.eval_batch_size
    batch_size = explicit_batch_size or sizes.batch_size
    budget = None if explicit_batch_size else sizes.budget
    size = None if max_batches is None else max_batches * batch_size

    if is_stream(dataset):
        if budget:
            _warn_of_unused_budget("is a stream", batch_size)
        # A stream is a dataset without a length. A resume recognizes it by a digest, the hashes of its first examples.
        # If the run keeps one for this stream, `read_eval_batches` writes it into this dict.
        first_digest = pipeline.eval_stream_digests.get(id(eval_set), {})
        batches = read_eval_batches(dataset, size, batch_size, sizes.seed, first_digest)
        on_sharded = partial(_warn_of_sharded_stream, pipeline, eval_set)
        rounds = plan_stream_eval_rounds(batches, sizes, max_batches, pipeline.gather, on_sharded)
        dataset = None  # A stream's rounds hold the examples themselves, and not indices into a dataset.
    else:
        _compare_across_ranks(pipeline, eval_set)
        size = min(len(dataset), size or len(dataset))
        lengths = getattr(dataset, "lengths", None)
        if lengths is not None:
            lengths = check_lengths(lengths, len(dataset))
        elif budget and pipeline.data.length_fn is not None:
            lengths = _measure_lengths(pipeline.data.length_fn, dataset, size)
        elif budget:
            _warn_of_unused_budget("has no `lengths`", batch_size)
        rounds = plan_eval_rounds(split_eval_set(size, lengths, batch_size, budget), sizes.rank, sizes.dp_size)

    loader_class = ProbingBatchLoader if with_probes else BatchLoader
    batch_loader = loader_class(
        dataset, collate_fn, train_loader.weigh, train_loader.seed, seeding.EVAL_LOAD, train_loader.repeats_random_draws
    )
    num_workers = config.num_workers
    batch_loader.worker_init = get_worker_init(eval_set)
    if batch_loader.worker_init and not num_workers:  # The dataset may rely on what that function does.
        num_workers = batch_loader.worker_init.num_workers
    return load_steps(rounds, batch_loader, num_workers, pipeline.to_device.device), size


def _compare_across_ranks(pipeline: DataPipeline, eval_set: Dataset) -> None:
    """Before a set's first evaluation, raise if the ranks hold different examples in it. All ranks must call this."""
    is_new = id(eval_set) not in pipeline.compared_eval_sets
    # An id can be reused on one rank and not on another, so the ranks have to agree on whether the set is new.
    if pipeline.sizes.dp_size > 1 and any(pipeline.gather(is_new)):
        check_ranks_agree("a set to evaluate", pipeline.gather(digest_eval_set(pipeline, eval_set)))
        pipeline.compared_eval_sets.add(id(eval_set))


def _measure_lengths(length_fn: LengthFn, dataset: Dataset, size: int) -> np.ndarray:
    """Return the lengths of the first `size` examples, by the training set's length function."""
    with seeding.preserved():
        seeding.reseed(0, seeding.EVAL_LOAD)  # All ranks must find the same lengths, also for random examples.
        return np.array([length_fn(dataset[index]) for index in range(size)])


def _warn_of_unused_budget(reason: str, batch_size: int) -> None:
    warn_once(
        f"A set to evaluate {reason}, so batch_tokens does not hold for it: its batches have {batch_size} examples. "
        "Give eval_batch_size to choose their size."
    )


def _warn_of_sharded_stream(pipeline: DataPipeline, eval_set: Dataset) -> None:
    if pipeline.config.stream_sharding != "own":
        pipeline.warn_once(
            "The eval stream gives each rank other examples, so each scores all that it gets. That is exact if the "
            "stream shards itself by rank. If it is random instead, seed it alike on all ranks.",
            key=id(eval_set),
        )


class ProbingBatchLoader(BatchLoader):
    """A BatchLoader that also sets `probe_batches` on some micro-batches. Each probe is [whole, first half, second]."""

    def collate(self, micro: MicroBatch, examples: list[Example]) -> Batch:
        if _is_probed(micro.index):
            probes: list[list[ProbeBatch]] = []
            micro.probe_batches = probes
            # The check is optional, and may fail: examples may not be copyable, or a collator may need a full batch.
            with suppress(Exception), snapshot.preserved_data(self.collate_fn):
                candidates = [examples]
                if micro.index == 0:
                    candidates += self._sample_across_dataset(len(examples))
                for candidate in candidates:
                    probe = self._make_probe(candidate)
                    if probe:
                        probes.append(probe)
        return self.collate_fn(examples)

    def _sample_across_dataset(self, batch_size: int) -> list[list[Example]]:
        """Return two batches from all over the dataset.

        In a dataset that is sorted by class, the halves of an ordinary batch are alike, so even a wrongly weighted mean
        of their losses would pass the check.
        """
        if self.dataset is None or len(self.dataset) < 2:
            return []
        indices = np.linspace(0, len(self.dataset) - 1, 2 * max(2, batch_size)).round().astype(int).tolist()
        with snapshot.preserved_data(self.dataset):
            return [[self.dataset[index] for index in indices[start::2]] for start in (0, 1)]

    def _make_probe(self, examples: list[Example]) -> list[ProbeBatch] | None:
        """Return the whole batch and its halves, or None if there is only one example or the collator is random."""
        if len(examples) < 2:
            return None
        whole = self._collate_copies(examples)
        hashes_under_other_seeds = {content_hash(self._collate_copies(examples, draw).batch) for draw in (1, 2, 3)}
        if hashes_under_other_seeds != {content_hash(whole.batch)}:
            return None
        middle = len(examples) // 2
        return [whole, self._collate_copies(examples[:middle]), self._collate_copies(examples[middle:])]

    def _collate_copies(self, examples: list[Example], draw: int = 0) -> ProbeBatch:
        """Collate copies of the examples, since a collator may change them. `draw` chooses the seed."""
        seeding.reseed(self.seed, seeding.EVAL_LOAD, 1, draw)
        batch = self.collate_fn(_copy_examples(examples))
        return ProbeBatch(batch, len(examples), self.weigh(batch, len(examples)))


def _is_probed(index: int) -> bool:
    """Whether this is one of the batches 0 to 3, 7, 15, 31 and so on. The first few alone may not reveal a fault."""
    is_before_power_of_two = index & (index + 1) == 0
    return index != DUMMY and (index < 4 or is_before_power_of_two)


def _copy_examples(examples: list[Example]) -> list[Example]:
    """Return a deep copy. Tensors are cloned, since for a view deepcopy would copy the whole underlying storage."""
    clones: dict[int, torch.Tensor] = {}
    map_tensors(lambda tensor: clones.setdefault(id(tensor), tensor.clone()), examples)
    return copy.deepcopy(examples, memo=clones)
