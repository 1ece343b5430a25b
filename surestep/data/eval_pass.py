"""One loaded pass over a validation or test set."""

from collections.abc import Generator
from typing import Any

from torch.utils.data import DataLoader

from .. import seeding
from ..messages import WrappedLogger
from . import sample, stream, token_budget, user_loader
from .datasets import as_lengths
from .eval_plan import eval_batches, eval_steps
from .feed import Feed
from .fetch import Fetcher, load
from .halves import HalvingFetcher
from .plan import Step
from .stream_checks import eval_rounds

log = WrappedLogger(__name__)


def eval_pass(
    feed: Feed, given: Any, most_batches: int | None, with_halves: bool = False
) -> tuple[Generator[Step, None, None], int | None]:
    """The rounds, and the number of examples if that is known."""
    config, sizes = feed.config, feed.sizes
    dataset, collate_fn, batch_size = given, feed.fetcher.collate_fn, None
    if isinstance(given, DataLoader):
        dataset, collate_fn, batch_size = user_loader.for_eval(given)
    budget = None if batch_size or config.eval_batch_size else sizes.budget
    batch_size = batch_size or config.eval_batch_size or sizes.batch_size
    size = most_batches and most_batches * batch_size

    def warn() -> None:
        if config.stream_sharding != "own" and id(given) not in feed.compared:
            feed.compared.add(id(given))
            log.warning(
                "The eval stream gives each rank other examples, so each scores all that it gets. That is exact if the "
                "stream shards itself by rank. If it is random instead, seed it alike on all ranks."
            )

    if stream.is_stream(dataset):
        if budget:
            token_budget.say_eval_goes_by_count("is a stream", batch_size)
        batches = stream.eval_batches(dataset, size, batch_size, sizes.seed, feed.first_in_eval.get(id(given), {}))
        steps, dataset = eval_rounds(batches, sizes, most_batches, feed.gather, warn), None
    else:
        if sizes.world > 1 and any(feed.gather(id(given) not in feed.compared)):
            feed.compared.add(id(given))
            sample.warn_if_ranks_differ("a set to evaluate", feed.gather(sample.of_eval_set(feed, given)))
        size = min(len(dataset), size or len(dataset))
        lengths = as_lengths(getattr(dataset, "lengths", None), len(dataset))
        if budget and lengths is None:
            lengths = token_budget.eval_lengths(feed.data.length_of, dataset, size, batch_size)
        steps = eval_steps(eval_batches(size, lengths, batch_size, budget), sizes.rank, sizes.world)
    kind, of_training = HalvingFetcher if with_halves else Fetcher, feed.fetcher
    fetcher = kind(dataset, collate_fn, of_training.weigh, of_training.seed, seeding.EVAL_LOAD, of_training.same_draws)
    return load(steps, fetcher, config.num_workers, feed.place.device), size
