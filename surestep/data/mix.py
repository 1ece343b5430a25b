"""`Mix`: several datasets that are trained on together, each with its share of the examples.

This file has the public class. mix_plan.py decides which of its examples each step holds. The datasets of a Mix are
called its "sets", and a "stream" is a dataset without a length, such as an IterableDataset.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Real

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, Subset

from ..errors import SurestepError, did_you_mean
from ..user_types import Dataset, Example
from .hashing import content_hash
from .stream import is_stream


class Mix(ConcatDataset[Example]):
    """Several datasets by name, to give to a Trainer as its training, validation or test set.

    In training, every step has each dataset's share of the examples. In an evaluation, each dataset is evaluated
    separately, with metrics such as `eval/news/loss`. The overall metrics are their means, weighted by the shares.

    Args:
        sets: The datasets, by name. The collator must be able to put examples of all of them into one batch.
        weights: Each dataset's relative share of the examples, by name or in the order of `sets`. Without weights, the
            shares are proportional to the datasets' sizes. If any dataset is a stream, which has no length, weights
            are required.

    Examples:
        ```python
        from surestep import Mix, Trainer

        train, val = Mix({"news": news, "forum": forum}, weights={"news": 3, "forum": 1}).split(0.1)
        Trainer(model, train, val, max_steps=20).train()
        ```
    """

    def __init__(
        self, sets: Mapping[str, Dataset], weights: Mapping[str, float] | Sequence[float] | None = None
    ) -> None:
        # ConcatDataset's __init__ is not called, because it refuses streams.
        if not (isinstance(sets, Mapping) and sets and all(isinstance(name, str) and name for name in sets)):
            raise SurestepError('Mix takes datasets by name, as in Mix({"news": news, "code": code}).')
        for name, dataset in sets.items():
            if isinstance(dataset, DataLoader | Mix | str | Mapping) or dataset is None:
                raise SurestepError(f'Mix: "{name}" is a {type(dataset).__name__}. Each entry must be a dataset.')
            refuse_wrapped_mix(dataset)
            if not is_stream(dataset) and not len(dataset):
                raise SurestepError(f'Mix: "{name}" has no examples. Check the data, or leave that dataset out.')
        self.sets = dict(sets)
        self.datasets: list[Dataset] = list(sets.values())
        self.has_stream = any(map(is_stream, self.datasets))
        if self.has_stream and weights is None:
            raise SurestepError("Mix: a stream has no size, so its share of the examples is unknown. Give weights.")
        self.weights = None if weights is None else weights_by_name(list(sets), weights, "weights")
        self.cumulative_sizes = [] if self.has_stream else self.cumsum(self.datasets)

    def __len__(self) -> int:
        if self.has_stream:
            raise SurestepError("A Mix that has a stream has no length. Give it to Trainer as it is.")
        return sum(map(len, self.datasets))

    @property
    def shares(self) -> dict[str, float]:
        """Each dataset's share of the examples, by name. The shares add up to 1."""
        weights = self.weights or {name: len(dataset) for name, dataset in self.sets.items()}
        total = math.fsum(weights.values())
        return {name: weight / total for name, weight in weights.items()}

    @cached_property
    def lengths(self) -> np.ndarray | None:
        """The lengths of all examples, in order, or None unless every dataset has `lengths`."""
        if self.has_stream:
            return None
        known = [lengths for lengths in map(_get_lengths, self.datasets) if lengths is not None]
        return np.concatenate(known) if len(known) == len(self.datasets) else None

    @property
    def fingerprint(self) -> str | None:
        """A hash of the datasets' `fingerprint` strings, which identify their content, or None if any lacks one."""
        fingerprints = [getattr(dataset, "fingerprint", None) for dataset in self.datasets]
        if all(isinstance(fingerprint, str) for fingerprint in fingerprints):
            return content_hash(fingerprints)
        return None

    def split(self, share: float = 0.1) -> tuple["Mix", "Mix"]:
        """Hold out a part of each dataset for validation. The part is drawn at random, but is the same in every run.

        Args:
            share: The fraction of each dataset to hold out. At least one example is held out, and at least one is kept.

        Returns:
            The Mix to train on, and the Mix to validate on. Each dataset has the same share in both.
        """
        if not 0 < share < 1:
            raise SurestepError(f"Mix.split({share}) needs a share between 0 and 1.")
        train_sets = {}
        val_sets = {}
        for name, dataset in self.sets.items():
            if is_stream(dataset) or len(dataset) < 2:
                raise SurestepError(
                    f'Mix.split cannot hold out a part of "{name}", a stream or a single example. Give validation sets '
                    "of your own."
                )
            size = len(dataset)
            val_size = min(size - 1, max(1, round(size * share)))
            order = np.random.RandomState(0).permutation(size)
            train_sets[name] = Subset(dataset, np.sort(order[val_size:]).tolist())
            val_sets[name] = Subset(dataset, np.sort(order[:val_size]).tolist())
        train_mix = Mix(train_sets, self.weights)
        return train_mix, Mix(val_sets, train_mix.shares)


def weights_by_name(names: Sequence[str], weights: object, option: str) -> dict[str, float]:
    """Check the `weights` of the sets `names`, given as a mapping or a list, and return them by name.

    `option` is what an error message calls the weights.
    """
    if isinstance(weights, Mapping):
        for key in weights:
            if key not in names:
                raise SurestepError(
                    f'{option} names "{key}", but the datasets are {", ".join(names)}.{did_you_mean(str(key), names)}'
                )
        values = [weights[name] for name in names if name in weights]
    else:
        values = np.atleast_1d(np.asarray(weights, object)).tolist()
    if len(values) != len(names):
        raise SurestepError(
            f"{option} is {weights}, but the datasets are {', '.join(names)}. Give one number for each."
        )
    # The upper bound keeps their sum finite.
    are_valid = all(isinstance(value, Real) and 0 <= float(value) < 1e300 for value in values)
    if not are_valid or not any(values):
        raise SurestepError(f"{option} is {weights}, but should be numbers of 0 or more, and not all 0.")
    return dict(zip(names, map(float, values), strict=True))


def _get_lengths(dataset: Dataset) -> np.ndarray | None:
    """Return the examples' lengths from the dataset's `lengths`, which is a list or a function of one example."""
    if isinstance(dataset, Subset):
        all_lengths = _get_lengths(dataset.dataset)
        return None if all_lengths is None else all_lengths[np.asarray(dataset.indices)]
    lengths = getattr(dataset, "lengths", None)
    if callable(lengths):
        lengths = [lengths(dataset[index]) for index in range(len(dataset))]
    return None if lengths is None else np.asarray(lengths)


def refuse_wrapped_mix(dataset: Dataset) -> None:
    """Raise an error if a weighted Mix is inside one of torch's wrappers, which read it by index and ignore weights."""
    if isinstance(dataset, Subset):
        parts = [dataset.dataset]
    elif type(dataset) is ConcatDataset:
        parts = dataset.datasets
    else:
        return
    for part in parts:
        if isinstance(part, Mix) and part.weights:
            raise SurestepError(
                f"A Mix inside a {type(dataset).__name__} would lose its weights. Subset or concatenate its datasets "
                "before you mix them, or hold a part out with Mix.split()."
            )
        refuse_wrapped_mix(part)


def refuse_wrapped_eval_mix(eval_data: Dataset | Mapping[str, Dataset]) -> None:
    """Raise an error if a weighted Mix would be scored as one set, without its weights and its sets' own metrics."""
    entries = eval_data.values() if isinstance(eval_data, Mapping) else [eval_data]
    for entry in entries:
        dataset = entry.dataset if isinstance(entry, DataLoader) else entry
        refuse_wrapped_mix(dataset)
        if dataset is not eval_data and isinstance(dataset, Mix) and dataset.weights:
            raise SurestepError(
                "A Mix inside a mapping or a DataLoader would be evaluated without its weights. Give the Mix itself."
            )
