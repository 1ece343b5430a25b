"""Which example of a Mix fills which place of a run. The places are counted through all steps and epochs.

Of the first t places, the first set fills floor(t * share + phase), with a phase from the seed. The next set takes its
share of the remaining places in the same way. So every stretch of places holds each set's share to within an example or
two. Each set is read in passes of its own, and repeats no example before it has given them all.

Several datasets that are trained on together, each with its share of the examples.
"""

import copy
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from numbers import Real
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from .. import seeding
from ..errors import SurestepError, did_you_mean
from .hashing import content_hash
from .loader import with_set_epoch
from .plan import BUCKET_STEPS, BatchSizes, ShuffledPlan
from .stream import StreamPlan, is_stream

Weights = Mapping[str, float] | Sequence[float] | None


def weights_by_name(names: Sequence[str], weights: Any, option: str) -> dict[str, float]:
    if isinstance(weights, Mapping):
        if unknown := [str(name) for name in weights if name not in names]:
            raise SurestepError(
                f'{option} names "{unknown[0]}", but the sets are {", ".join(names)}.{did_you_mean(unknown[0], names)}'
            )
        listed = [weights[name] for name in names if name in weights]
    else:
        listed = np.atleast_1d(np.asarray(weights, object)).tolist()
    if len(listed) != len(names):
        raise SurestepError(f"{option} is {weights}, but the sets are {', '.join(names)}. Give one number for each.")
    if not all(isinstance(each, Real) and 0 <= float(each) < 1e300 for each in listed) or not any(listed):
        raise SurestepError(f"{option} is {weights}, but should be numbers of 0 or more, and not all 0.")
    return dict(zip(names, map(float, listed), strict=True))


def _lengths_of(dataset: Any) -> np.ndarray | None:
    if isinstance(dataset, Subset):
        whole = _lengths_of(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    if callable(lengths := getattr(dataset, "lengths", None)):
        lengths = [lengths(dataset[index]) for index in range(len(dataset))]
    return None if lengths is None else np.asarray(lengths)


class Mix(ConcatDataset[Any]):
    """`weights` give each set's share of a step's examples. Without them, the sets go by their sizes.

    As a validation or test set, it gives each set's figures, and their mean by those shares.
    """

    def __init__(self, sets: Mapping[str, Any], weights: Weights = None) -> None:
        # ConcatDataset's own set-up is left out, since it takes no streams.
        if not (isinstance(sets, Mapping) and sets and all(isinstance(name, str) and name for name in sets)):
            raise SurestepError('Mix takes datasets by name, as in Mix({"news": news, "code": code}).')
        for name, dataset in sets.items():
            if isinstance(dataset, DataLoader | Mix | str | Mapping) or dataset is None:
                raise SurestepError(f'Mix: "{name}" is a {type(dataset).__name__}. Give each set as a dataset.')
            refuse_a_wrapped_mix(dataset)
            if not is_stream(dataset) and not len(dataset):
                raise SurestepError(f'Mix: "{name}" has no examples. Check the data, or leave the set out.')
        self.sets = dict(sets)
        self.datasets: list[Any] = list(sets.values())
        self.has_stream = any(map(is_stream, self.datasets))
        if self.has_stream and weights is None:
            raise SurestepError("Mix: a stream has no size to go by. Give weights.")
        self.weights = None if weights is None else weights_by_name(list(sets), weights, "weights")
        self.cumulative_sizes = [] if self.has_stream else self.cumsum(self.datasets)

    def __len__(self) -> int:
        if self.has_stream:
            raise SurestepError("A Mix that has a stream has no length. Give it to Trainer as it is.")
        return sum(map(len, self.datasets))

    @property
    def shares(self) -> dict[str, float]:
        weights = self.weights or {name: len(dataset) for name, dataset in self.sets.items()}
        return {name: weight / math.fsum(weights.values()) for name, weight in weights.items()}

    @cached_property
    def lengths(self) -> np.ndarray | None:
        """If every set has them."""
        found = [None] if self.has_stream else list(map(_lengths_of, self.datasets))
        known = [each for each in found if each is not None]
        return np.concatenate(known) if len(known) == len(found) else None

    @property
    def fingerprint(self) -> str | None:
        found = [getattr(dataset, "fingerprint", None) for dataset in self.datasets]
        return content_hash(found) if all(isinstance(each, str) for each in found) else None

    def split(self, share: float = 0.1) -> tuple["Mix", "Mix"]:
        """For training and for validation. Each set holds out `share` of its examples, and always the same ones."""
        if not 0 < share < 1:
            raise SurestepError(f"Mix.split({share}) needs a share between 0 and 1.")
        if unfit := [name for name, each in self.sets.items() if is_stream(each) or len(each) < 2]:
            raise SurestepError(
                f'Mix.split cannot hold out a part of "{unfit[0]}", a stream or a single example. Give validation sets '
                "of your own."
            )
        kept, apart = {}, {}
        for name, dataset in self.sets.items():
            order = np.random.RandomState(0).permutation(size := len(dataset))
            count = min(size - 1, max(1, round(size * share)))
            kept[name], apart[name] = (
                Subset(dataset, np.sort(part).tolist()) for part in (order[count:], order[:count])
            )
        training = Mix(kept, self.weights)
        return training, Mix(apart, training.shares)


def refuse_a_wrapped_mix(dataset: Any) -> None:
    """torch's wrappers read it by index, which knows nothing of weights."""
    inside = [dataset.dataset] if isinstance(dataset, Subset) else []
    inside += dataset.datasets if type(dataset) is ConcatDataset else []
    for each in inside:
        if isinstance(each, Mix) and each.weights:
            raise SurestepError(
                f"A Mix inside a {type(dataset).__name__} would lose its weights. Cut or join its sets before you mix "
                "them, or hold a part out with Mix.split()."
            )
        refuse_a_wrapped_mix(each)


def refuse_a_wrapped_eval_mix(datasets: Any) -> None:
    """Scored as one set, it would lose its weights and its sets' figures."""
    for given in datasets.values() if isinstance(datasets, Mapping) else [datasets]:
        dataset = given.dataset if isinstance(given, DataLoader) else given
        refuse_a_wrapped_mix(dataset)
        if dataset is not datasets and isinstance(dataset, Mix) and dataset.weights:
            raise SurestepError(
                "A Mix inside a mapping or a DataLoader would be scored without its weights. Give the Mix itself."
            )


_AT_ONCE = 4096  # Places. It decides the order of sets that are smaller than this, so it never changes.


def places_of_sets(mix: Mix, seed: int, start: int, size: int) -> Iterator[tuple[np.ndarray, int]]:
    """For each set, those of `size` places from `start` that it fills, and how many it has filled before them."""
    shares = list(mix.shares.values())
    # Clear of 0 and 1, so that rounding cannot give a set one example too many in an epoch.
    phases = np.random.RandomState([seed, seeding.MIX]).uniform(0.01, 0.99, len(shares))
    left = np.arange(size)
    for number, phase in enumerate(phases):
        part = shares[number] and shares[number] / math.fsum(shares[number:])
        filled = np.floor(np.arange(start, start + len(left) + 1) * part + phase).astype(np.int64)
        is_mine = np.diff(filled) > 0
        yield left[is_mine], int(filled[0])
        left, start = left[~is_mine], start - int(filled[0])


def _drawn(size: int, first: int, count: int, seed: int | None, number: int) -> np.ndarray:
    """The indices of `count` draws from a set, after its `first` ones. Without a seed, each pass is in order."""
    if seed is None or not count:
        return np.arange(first, first + count) % size
    passes = max(1, _AT_ONCE // size)  # That share a generator, which is slow to make.
    block, orders = passes * size, []
    for index in range(first // block, (first + count - 1) // block + 1):
        random = np.random.RandomState([seed, seeding.MIX, number, index])
        orders += [random.permutation(size) for _ in range(passes)]
    return np.concatenate(orders)[first % block :][:count]


def indices_at(mix: Mix, seed: int, shuffle: bool, start: int, size: int) -> np.ndarray:
    """Into the Mix, for `size` places from `start`."""
    indices, offset = np.empty(size, np.int64), 0
    for number, (places, before) in enumerate(places_of_sets(mix, seed, start, size)):
        length = mix.cumulative_sizes[number] - offset
        indices[places] = offset + _drawn(length, before, len(places), seed if shuffle else None, number)
        offset += length
    return indices


class MixedPlan(ShuffledPlan):
    """An epoch has as many examples as all sets together. What its short last step would hold opens the next one."""

    def __init__(self, mix: Mix, lengths: np.ndarray | None, sizes: BatchSizes, grouped: bool, shuffle: bool) -> None:
        super().__init__(len(mix), lengths, sizes, grouped)
        self.mix, self.shuffle = mix, shuffle
        self.size = min(self.size, self.steps_per_epoch * sizes.global_batch)

    def _drawn(self, epoch: int, random: np.random.RandomState) -> np.ndarray:
        return indices_at(self.mix, self.sizes.seed, self.shuffle, epoch * self.size, self.size)

    def _group(self, whole: np.ndarray, lengths: np.ndarray, epoch: int, random: np.random.RandomState) -> None:
        """Each set is sorted in its own places and passes, so a step keeps its shares, and holds no copies."""
        size = self.sizes.global_batch
        found = places_of_sets(self.mix, self.sizes.seed, epoch * self.size, len(whole))
        for dataset, (places, before) in zip(self.mix.datasets, found, strict=True):
            drawn, passes = whole[places], (before + np.arange(len(places))) // len(dataset)
            whole[places] = drawn[np.lexsort((lengths[drawn], passes, places // (BUCKET_STEPS * size)))]
        steps = whole.reshape(-1, size)
        for start in range(0, len(steps), BUCKET_STEPS):
            random.shuffle(steps[start : start + BUCKET_STEPS])

    def examples_in(self, steps: int) -> list[int]:
        """Of each set, in the run's first steps."""
        epochs, rest = divmod(steps, self.steps_per_epoch)
        end = epochs * self.size + rest * self.sizes.global_batch
        return [before for _, before in places_of_sets(self.mix, self.sizes.seed, end, 0)]


class _Passes(IterableDataset[Any]):
    """A set with a length, read as a stream."""

    def __init__(self, dataset: Any, seed: int | None, number: int) -> None:
        self.dataset, self.seed, self.number = dataset, seed, number
        self.epoch = self._at = self._resume_at = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for each in with_set_epoch(self.dataset):
            each.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        return {"at": self._at}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._resume_at = state["at"]

    def __iter__(self) -> Iterator[Any]:
        first, self._resume_at, size = self._resume_at, 0, len(self.dataset)
        order = _drawn(size, self.epoch * size, size, self.seed, self.number)
        for at in range(first, size):
            self._at = at + 1
            yield self.dataset[int(order[at])]


class MixedStream(IterableDataset[Any]):
    """A Mix that has a stream. It never ends: each set starts again when it has.

    Each set has a StreamPlan whose steps are single examples, and so resumes as it would alone.
    """

    def __init__(self, mix: Mix, seed: int, shuffle: bool) -> None:
        self.mix, self.seed, self.fingerprint = mix, seed, mix.fingerprint
        self._streams = [
            each if is_stream(each) else _Passes(each, seed if shuffle else None, number)
            for number, each in enumerate(mix.datasets)
        ]
        self._start = self._resume_at = self._at = [(0, None)] * len(self._streams)

    def state_dict(self) -> dict[str, Any]:
        """For each set, the examples that it has given and its position."""
        return {"sets": self._at}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resume_at = state["sets"]

    def _steps(self, number: int, given: int, position: Any) -> Iterator[Any]:
        sizes = BatchSizes(1, 1, self.seed + (number + 1 << 32), False, 0, 1)
        return StreamPlan(self._streams[number], None, sizes, sys.maxsize).steps(count(given + 1), position)

    def __iter__(self) -> Iterator[Any]:
        at: list[Any] = copy.deepcopy(self._resume_at)
        self._at, self._resume_at = at, self._start
        steps = [self._steps(number, *each) for number, each in enumerate(at)]
        for start in count(sum(given for given, _ in at), _AT_ONCE):
            sets = np.empty(_AT_ONCE, np.int64)
            for number, (places, _) in enumerate(places_of_sets(self.mix, self.seed, start, _AT_ONCE)):
                sets[places] = number
            for number in sets.tolist():
                try:
                    step = next(steps[number])
                except SurestepError as error:
                    raise SurestepError(f'In the set "{list(self.mix.sets)[number]}": {error}') from error
                at[number] = step.number, step.position
                yield step.micro_batches[0].items[0]
