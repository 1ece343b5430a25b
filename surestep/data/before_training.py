"""Remembers what a dataset was before a training in this process changed it.

Training may change a dataset, through `set_epoch` or a hook. A second Trainer with the same object, as in a notebook,
must not take that for other data. So each hash from after the training is mapped to what it stood for before. An edit
by the user gives a hash that is not known here, and so is noticed.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader

from ..user_types import Dataset

Earlier = dict[tuple[str, str], Any]  # The earlier values, by a name and by the hash that the training has left.

_by_dataset: dict[int, tuple[Callable[[], object], Earlier]] = {}  # Each has a reference to its dataset.


def recall(dataset: Dataset) -> Earlier:
    """Return what has been noted for this very object."""
    dataset = _unwrap(dataset)
    get_dataset, earlier = _by_dataset.get(id(dataset), (lambda: None, {}))
    return earlier if get_dataset() is dataset else {}


def note(dataset: Dataset, earlier: Mapping[tuple[str, str], object]) -> None:
    """Add to what `recall` returns for `dataset`."""
    dataset = _unwrap(dataset)
    if earlier:
        # A list has no weak references, and so stays in memory.
        reference = weakref.ref(dataset) if type(dataset).__weakrefoffset__ else lambda: dataset
        _by_dataset[id(dataset)] = reference, recall(dataset) | dict(earlier)


def _unwrap(dataset: Dataset) -> Dataset:
    return dataset.dataset if isinstance(dataset, DataLoader) else dataset
