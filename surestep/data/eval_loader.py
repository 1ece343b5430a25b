"""One loaded pass over a validation or test set.

Collating a few of the first eval's batches in halves too. loop/halves.py tries the loss on them.
"""

import copy
from collections.abc import Generator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from .. import seeding
from ..messages import WrappedLogger
from . import stream, user_loader
from .containers import map_tensors
from .datasets import as_lengths, eval_lengths, say_eval_goes_by_count
from .fingerprint import of_eval_set, warn_if_ranks_differ
from .hashing import content_hash, preserve_dataset_state
from .loader import BatchLoader, load
from .pipeline import DataPipeline
from .plan import MicroBatch, Step, Weights, eval_batches, eval_steps
from .stream_checks import eval_rounds

log = WrappedLogger(__name__)


class Piece(NamedTuple):
    batch: Any
    examples: int
    weights: Weights


def is_tried(place: int) -> bool:
    """Batches 0 to 3, 7, 15, 31 and so on: the first may hold nothing that shows a fault."""
    return place >= 0 and (place < 4 or place & (place + 1) == 0)


def _copied(examples: list[Any]) -> list[Any]:
    """A collator may change its examples. A deep copy of a tensor's row alone would copy all of that tensor."""
    clones: dict[int, Any] = {}
    map_tensors(lambda tensor: clones.setdefault(id(tensor), tensor.clone()), examples)
    return copy.deepcopy(examples, clones)


class SplitBatchLoader(BatchLoader):
    def collate(self, micro: MicroBatch, examples: list[Any]) -> Any:
        if is_tried(micro.place):
            micro.halves = []
            # It may fail, as on examples that cannot be copied, or a collator that needs a full batch.
            with suppress(Exception), preserve_dataset_state(self.collate_fn):
                for batch in (examples, *(self._mixed(len(examples)) if micro.place == 0 else ())):
                    micro.halves += filter(None, [self._pieces(batch)] if len(batch) > 1 else [])
        return self.collate_fn(examples)

    def _mixed(self, count: int) -> list[list[Any]]:
        """Two batches from all over the set. In one that is sorted by class, a batch's halves are alike."""
        if self.dataset is None or len(self.dataset) < 2:
            return []
        indices = np.linspace(0, len(self.dataset) - 1, 2 * max(2, count)).round().astype(int).tolist()
        with preserve_dataset_state(self.dataset):
            return [[self.dataset[index] for index in indices[start::2]] for start in (0, 1)]

    def _pieces(self, examples: list[Any]) -> list[Piece] | None:
        """The whole, and its halves. None if the collator is random."""

        def piece(part: list[Any], draw: int = 0) -> Piece:
            seeding.reseed(self.seed, seeding.EVAL_LOAD, 1, draw)
            batch = self.collate_fn(_copied(part))
            return Piece(batch, len(part), self.weigh(batch, len(part)))

        whole, middle = piece(examples), len(examples) // 2
        if {content_hash(piece(examples, draw).batch) for draw in (1, 2, 3)} != {content_hash(whole.batch)}:
            return None
        return [whole, piece(examples[:middle]), piece(examples[middle:])]


def eval_pass(
    data_pipeline: DataPipeline, given: Any, most_batches: int | None, with_halves: bool = False
) -> tuple[Generator[Step, None, None], int | None]:
    """The rounds, and the number of examples if that is known."""
    config, sizes = data_pipeline.config, data_pipeline.sizes
    dataset, collate_fn, batch_size = given, data_pipeline.batch_loader.collate_fn, None
    if isinstance(given, DataLoader):
        dataset, collate_fn, batch_size = user_loader.for_eval(given)
    budget = None if batch_size or config.eval_batch_size else sizes.budget
    batch_size = batch_size or config.eval_batch_size or sizes.batch_size
    size = most_batches and most_batches * batch_size

    def warn() -> None:
        if config.stream_sharding != "own" and id(given) not in data_pipeline.compared:
            data_pipeline.compared.add(id(given))
            log.warning(
                "The eval stream gives each rank other examples, so each scores all that it gets. That is exact if the "
                "stream shards itself by rank. If it is random instead, seed it alike on all ranks."
            )

    if stream.is_stream(dataset):
        if budget:
            say_eval_goes_by_count("is a stream", batch_size)
        batches = stream.stream_eval_batches(
            dataset, size, batch_size, sizes.seed, data_pipeline.first_in_eval.get(id(given), {})
        )
        steps, dataset = eval_rounds(batches, sizes, most_batches, data_pipeline.gather, warn), None
    else:
        if sizes.dp_size > 1 and any(data_pipeline.gather(id(given) not in data_pipeline.compared)):
            data_pipeline.compared.add(id(given))
            warn_if_ranks_differ("a set to evaluate", data_pipeline.gather(of_eval_set(data_pipeline, given)))
        size = min(len(dataset), size or len(dataset))
        lengths = as_lengths(getattr(dataset, "lengths", None), len(dataset))
        if budget and lengths is None:
            lengths = eval_lengths(data_pipeline.data.length_of, dataset, size, batch_size)
        steps = eval_steps(eval_batches(size, lengths, batch_size, budget), sizes.rank, sizes.dp_size)
    kind, of_training = SplitBatchLoader if with_halves else BatchLoader, data_pipeline.batch_loader
    batch_loader = kind(
        dataset, collate_fn, of_training.weigh, of_training.seed, seeding.EVAL_LOAD, of_training.same_draws
    )
    return load(steps, batch_loader, config.num_workers, data_pipeline.place.device), size
