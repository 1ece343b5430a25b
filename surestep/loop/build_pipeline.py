"""Puts the user's dataset, collator and loss together into the run's Feed."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from .. import seeding
from ..backend import Ranks
from ..data import user_loader
from ..data.batches import BatchWeigher, collator_for, shifts_labels
from ..data.datasets import TrainingSet, budget_of
from ..data.loader import BatchLoader
from ..data.pipeline import BatchToDevice, DataPipeline
from ..data.plan import BatchSizes
from ..optim.parameters import Freezing
from ..run.launch import ResolvedOptions
from .auto_batch import find_batch_size
from .objective import Objective


def weigher_for(objective: Objective, batch_weight: Callable[[Any], Any] | None) -> BatchWeigher:
    if objective.stock and batch_weight is None:
        return BatchWeigher(objective.stock.weigh, False, is_ours=True)
    last_used = objective.call.most - (objective.loss_fn is None)
    return BatchWeigher(batch_weight, shifts_labels(objective.model), last_used)


class PipelineBuilder:
    """The parts of a Feed but for its batch size, which may have to be searched for with them."""

    def __init__(
        self,
        resolved: ResolvedOptions,
        objective: Objective,
        place: BatchToDevice,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any] | None,
        batch_weight: Callable[[Any], Any] | None,
        lengths: Any,
        sampler: Any,
    ) -> None:
        self.resolved = resolved
        self.objective = objective
        self.place = place
        config, caller = resolved.options.config, objective.call
        if isinstance(dataset, DataLoader):
            dataset, loaders_collate, sampler = user_loader.take_apart(dataset, sampler, config.shuffle)
            collate_fn = collate_fn or loaders_collate
        caller.made_the_batches = collate_fn is None and place.batch_fn is None
        collate_fn = collator_for(collate_fn, dataset, caller.named, place.batch_fn is not None)
        self.data = TrainingSet(dataset, lengths, sampler, config, resolved.global_batch)
        indexed, weigher = None if self.data.is_stream else self.data.dataset, weigher_for(objective, batch_weight)
        self.batch_loader = BatchLoader(indexed, collate_fn, weigher, config.seed, seeding.LOAD, config.overfit_batch)

    def data_pipeline(self, ranks: Ranks, freezing: Freezing) -> DataPipeline:
        resolved, config = self.resolved, self.resolved.options.config
        with freezing.all_thawed():  # The batch must still fit then.
            size = resolved.batch_size or find_batch_size(
                ranks, resolved, self.objective, self.data, self.batch_loader, self.place
            )
        budget = budget_of(config, self.data)
        sizes = BatchSizes(
            resolved.global_batch,
            size,
            config.seed,
            config.drop_last,
            ranks.rank,
            ranks.dp_size,
            config.bitwise,
            budget,
        )
        return DataPipeline(config, self.data, sizes, self.batch_loader, self.place, ranks.gather)
