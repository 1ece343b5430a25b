"""Chooses the records that `val_share` holds out for validation.

Records with equal inputs form a group, and a group is held out whole or not at all. Otherwise the validation set would
reward a model for remembering its training data. Each task has a rule that picks the groups.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...errors import SurestepError


class Groups(NamedTuple):
    """The groups that may be held out, in the order in which the data first has them."""

    task_values: np.ndarray  # The `task_value` of each group's first example, such as its label.
    example_counts: np.ndarray
    data_name: str  # For messages.


# Takes the groups and the share to hold out, and returns the indices of the groups that are held out.
SplitRule = Callable[[Groups, float], np.ndarray]


def choose_held_out(
    keys: np.ndarray | None,
    task_values: np.ndarray,
    example_counts: np.ndarray,
    rule: SplitRule,
    share: float,
    name: str,
) -> np.ndarray:
    """Return the indices of the records to hold out. The arrays have an entry for each record.

    Records with equal `keys` form a group. Without keys, each record is a group of its own.
    """
    if keys is None:
        return rule(Groups(task_values, example_counts, name), share)
    distinct_keys, group_of_record = np.unique(keys, return_inverse=True)
    first_records = np.full(len(distinct_keys), len(keys))  # `return_index` would need a slower sort.
    np.minimum.at(first_records, group_of_record, np.arange(len(keys)))
    examples_by_group = np.bincount(group_of_record, example_counts).astype(int)
    candidates = group_of_record[np.sort(first_records)]
    # A group that would overfill the validation set by itself stays in training, like one book among short texts.
    fits = examples_by_group[candidates] <= count_held_out(int(example_counts.sum()), share, name)
    if fits.sum() > 1:
        candidates = candidates[fits]
    groups = Groups(task_values[first_records[candidates]], examples_by_group[candidates], name)
    is_held_out = np.zeros(len(first_records), bool)
    is_held_out[candidates[rule(groups, share)]] = True
    return np.flatnonzero(is_held_out[group_of_record])


def count_held_out(size: int, share: float, name: str) -> int:
    """Return how many of `size` items go to validation, if the fraction `share` is held out.

    At least one item stays for training. `name` identifies the data in error messages.
    """
    if not share:
        return 0
    if size < 2:
        raise _too_small(name)
    train_size = int(round(size * (1 - share), 6))  # The rounding keeps a product such as 89.99999999 from being 89.
    return min(size - 1, size - train_size)


def _too_small(name: str) -> SurestepError:
    return SurestepError(
        f"{name} is too small to hold out a part for validation, which needs at least two different inputs. "
        "Give --val_data, or --val_share 0."
    )


def hold_out_last(groups: Groups, share: float) -> np.ndarray:
    """Pick the last groups, until they have `share` of the examples."""
    ends = np.cumsum(groups.example_counts)
    if len(ends) < 2:
        raise _too_small(groups.data_name)
    trained_examples = ends[-1] - count_held_out(int(ends[-1]), share, groups.data_name)
    return np.arange(max(1, int(np.searchsorted(ends, trained_examples, "right"))), len(ends))


def hold_out_stratified(groups: Groups, share: float) -> np.ndarray:
    """Pick groups at even intervals of their `task_value`, so that both parts get the same distribution of it.

    The last groups would not do for a classifier, since its files are often sorted by label.
    """
    size = len(groups.task_values)
    count = count_held_out(size, share, groups.data_name)
    shuffled = np.random.RandomState(0).permutation(size)
    by_value = shuffled[np.argsort(groups.task_values[shuffled], kind="stable")]
    return by_value[((np.arange(count) + 0.5) * size / max(1, count)).astype(int)]
