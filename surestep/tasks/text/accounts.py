"""The use of each record (row of a data file) of one source, and the words in which the counts are shown.

A record is trained on, held out, scored, or left out for a reason. ledger.py decides which.
"""

from collections import Counter

import numpy as np

from ..readers.source import DataSource
from .token_cache import TokenCache

# The uses of a record. Any other use is a reason why it is left out, and is worded to follow "left out".
TRAINED = "trained on"
HELD_OUT = "held out"
SCORED = "evaluated"
ALSO_SCORED = "since the same input is evaluated (--keep_overlap keeps them)"
ALSO_TRAINED = "since the run has trained on the same input (--keep_overlap keeps them)"
NO_WEIGHT = "since their weight in train_weights is 0"


def is_scored(use: str) -> bool:
    """Return whether the records with this use form a validation or test set."""
    return use in (HELD_OUT, SCORED)


class Account:
    """The use of each record of one tokenized data source.

    Attributes:
        keys: A hash for each record, which is the same for those that must not be on both sides of a split.
        boundary: In running text, which is split by tokens, the position of the first token that is held out.
    """

    def __init__(self, source: DataSource, cache: TokenCache, default_use: str) -> None:
        self.source = source
        self.cache = cache
        self.keys = cache.records["input"]
        self.boundary = len(cache.ids)
        self._use_names = [default_use, *cache.reasons]
        self._uses = cache.records["reason"].astype(np.int16)  # Indices into `_use_names`.

    def has_use(self, *uses: str) -> np.ndarray:
        """Return a mask of the records that have one of these uses."""
        return np.array([name in uses for name in self._use_names])[self._uses]

    def assign(self, records: np.ndarray, use: str) -> None:
        """Give `records`, which is a mask or an array of indices, a new use."""
        if use not in self._use_names:
            self._use_names.append(use)
        self._uses[records] = self._use_names.index(use)

    def change_default_use(self, use: str) -> None:
        """Give `use` to all records that have not been assigned another."""
        self._use_names[0] = use

    def example_indices(self, use: str) -> np.ndarray:
        """Return the indices in the cache of the examples of the records that have this use."""
        return self.cache.examples_of(self.has_use(use), for_training=not is_scored(use))

    def token_ranges(self, use: str) -> np.ndarray:
        """Return the start and the stop of each stretch of running text that has this use."""
        # The piece that the boundary lies in is listed as held out, but the tokens before the boundary are trained on.
        rows = self.cache.rows[self.cache.examples_of(self.has_use(use, HELD_OUT), for_training=True)]
        limits = (self.boundary, None) if use == HELD_OUT else (None, self.boundary)
        ranges = np.stack([rows[:, 0], rows[:, 0] + rows[:, 1]], axis=1).clip(*limits)
        return ranges[ranges[:, 0] < ranges[:, 1]]

    @property
    def unit(self) -> str:
        return "tokens of running text" if self.cache.is_running_text else "records"

    def count_uses(self) -> Counter[str]:
        """Return how many records have each use. Running text has no records of its own, so its tokens are counted."""
        weights = None
        if self.cache.is_running_text:
            weights = np.bincount(self.cache.record_of_example, self.cache.lengths, len(self._uses))
        totals = np.bincount(self._uses, weights, len(self._use_names))
        counts = Counter({name: int(total) for name, total in zip(self._use_names, totals, strict=True)})
        if self.cache.is_running_text and counts[HELD_OUT]:
            held_out = int(np.diff(self.token_ranges(HELD_OUT)).sum())
            counts[self._use_names[0]] += counts[HELD_OUT] - held_out
            counts[HELD_OUT] = held_out
        return +counts


def describe_uses(counts: Counter[str]) -> str:
    """Return a text such as "9 trained on + 1 left out since ...". The counts of the records in use come first."""
    in_use = [use for use in (TRAINED, HELD_OUT, SCORED) if counts[use]]
    parts = [f"{counts[use]:,} {use}" for use in in_use]
    parts += [f"{count:,} left out {reason}" for reason, count in counts.items() if count and reason not in in_use]
    return " + ".join(parts)


def describe_counts(counts: Counter[str], unit: str) -> str:
    """Return a text such as "10 records = 9 trained on + 1 held out"."""
    return f"{counts.total():,} {unit} = {describe_uses(counts)}"


def describe_accounts(accounts: list[Account]) -> str:
    """Return the counts of several sources together."""
    counts_by_unit: dict[str, Counter[str]] = {}
    cut_count = 0
    for account in accounts:
        counts_by_unit.setdefault(account.unit, Counter()).update(account.count_uses())
        records = account.cache.records
        cut_count += int(np.count_nonzero(records["cut"][account.has_use(TRAINED)]))
        cut_count += int(np.count_nonzero(records["is_scored_cut"][account.has_use(HELD_OUT, SCORED)]))
    text = ", and ".join(describe_counts(counts, unit) for unit, counts in counts_by_unit.items())
    return f"{text}; {cut_count:,} of those in use are truncated" if cut_count else text
