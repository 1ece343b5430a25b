"""Use a DataLoader or a sampler that the user has made.

surestep never iterates over the user's DataLoader. It takes the dataset, the collator, the sampler and the settings out
of it, and runs them in its own loader. The sampler then decides the order of the examples, while surestep still seeds
the random draws, distributes the micro-batches among the ranks, and weights each one's loss by the number of items,
such as labels, that it is the mean of.
"""

from collections.abc import Callable, Iterable
from functools import partial

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from ..config import Config
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..user_types import Batch, Dataset, Example
from .collators import CollateFn, collate_with_same_keys
from .datasets import UserBatchSampler
from .loader import WorkerInit
from .stream import is_stream

log = WrappedLogger(__name__)


def apply_loader_settings(loader: DataLoader[Example], config: Config) -> Config:
    """Return `config` with the training loader's settings in place of the options that the user has not given."""
    batch_sampler = loader.batch_sampler
    settings = {"num_workers": loader.num_workers, "drop_last": getattr(batch_sampler, "drop_last", loader.drop_last)}
    is_given = config.without_task_defaults().given
    changes = {name: value for name, value in settings.items() if not is_given(name)}
    if type(batch_sampler) is not BatchSampler:
        if config.batch_tokens:
            raise SurestepError(
                "batch_tokens is given, but your DataLoader makes its own batches. Remove batch_tokens, or pass the "
                "dataset instead of the DataLoader."
            )
        changes["batch_size"] = 1  # A micro-batch is one of the loader's own batches.
    elif not is_given("batch_size"):
        changes["batch_size"] = batch_sampler.batch_size
    return config.changed(changes)


def unpack_train_loader(
    loader: DataLoader[Example], sampler: Iterable[Example] | None, shuffle: bool
) -> tuple[Dataset, CollateFn, Iterable[int] | UserBatchSampler | None]:
    """Return a training loader's dataset, collator and sampler. The sampler is None if surestep decides the order.

    `sampler` is the Trainer's argument, which overrides the loader's sampler. `shuffle` is the option of that name.
    """
    batch_sampler = loader.batch_sampler
    if type(batch_sampler) is BatchSampler:
        loader_sampler: Iterable[Example] = batch_sampler.sampler
    else:
        loader_sampler = loader.sampler if batch_sampler is None else batch_sampler
        log.info(
            "Your DataLoader makes its own batches, so global_batch_size and the startup summary count batches, not "
            "examples."
        )

    if is_stream(loader.dataset):
        log.info("surestep uses your DataLoader's stream, collator and settings.")
    elif _is_plain_shuffle(loader_sampler, loader.dataset):
        if not shuffle:
            raise SurestepError(
                "shuffle is false, but your DataLoader shuffles. Remove the shuffle option, or turn off shuffling in "
                "the DataLoader."
            )
        log.info("surestep uses your DataLoader's dataset, collator and settings, and orders the examples by `seed`.")
    elif sampler is None and (shuffle or type(loader_sampler) is not SequentialSampler):
        # The loader's own order is kept. With `shuffle: false`, a sequential sampler is what surestep does anyway.
        sampler = loader_sampler

    if _has_custom_batch_sampler(loader):
        return loader.dataset, _get_collate_fn(loader), UserBatchSampler(loader_sampler if sampler is None else sampler)
    return loader.dataset, _get_collate_fn(loader), sampler


def unpack_eval_loader(loader: DataLoader[Example]) -> tuple[Dataset, CollateFn, int | None]:
    """Return an evaluation loader's dataset, collator and batch size, which is None if the loader has no fixed one.

    If the loader's sampler covers only part of the dataset, a subset is returned that has each of those examples once.
    """
    dataset = loader.dataset
    batch_sampler = loader.batch_sampler
    # A DistributedSampler counts as the whole dataset, which surestep distributes among the ranks itself.
    is_in_order = isinstance(loader.sampler, SequentialSampler | DistributedSampler)
    covers_dataset = is_in_order or _is_plain_shuffle(loader.sampler, dataset)
    if not is_stream(dataset) and (_has_custom_batch_sampler(loader) or not covers_dataset):
        indices = loader.sampler if batch_sampler is None else [index for batch in batch_sampler for index in batch]
        dataset = Subset(dataset, sorted({int(index) for index in indices}))
    batch_size = 1 if batch_sampler is None else getattr(batch_sampler, "batch_size", None)
    return dataset, _get_collate_fn(loader), batch_size


def get_worker_init(data: Dataset) -> WorkerInit | None:
    """Return the `worker_init_fn` of a training or evaluation set, if that is a DataLoader which has one."""
    if isinstance(data, DataLoader) and data.worker_init_fn is not None:
        return WorkerInit(data.worker_init_fn, data.dataset, data.num_workers)
    return None


def _has_custom_batch_sampler(loader: DataLoader[Example]) -> bool:
    return loader.batch_sampler is not None and type(loader.batch_sampler) is not BatchSampler


def _is_plain_shuffle(sampler: object, dataset: Dataset) -> bool:
    """Whether `sampler` is what `DataLoader(shuffle=True)` makes."""
    return type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(dataset)


def _get_collate_fn(loader: DataLoader[Example]) -> CollateFn:
    if loader.batch_sampler is None:  # With batch_size=None, the dataset's items are batches already.
        return partial(_convert_single_item, loader.collate_fn)
    if loader.collate_fn is default_collate:
        return partial(collate_with_same_keys, default_collate)
    return loader.collate_fn


def _convert_single_item(convert: Callable[[Example], Batch], items: list[Example]) -> Batch:
    return convert(items[0])
