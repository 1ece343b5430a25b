"""Finds the count that makes the losses of a batch's parts add up to the loss of the whole batch.

If a loss is the mean of n items, then `loss(whole) = (n1 * loss(part 1) + n2 * loss(part 2)) / (n1 + n2)`. This module
tries that for every count of data/loss_counts.py, on losses that loss_normalization.py has computed.

A new model gives nearly the same loss on any batch, so that even a wrong count comes close to the whole's loss. An
error is therefore judged by how far the parts' losses are apart, and by the error of the best other count.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ..data.loss_counts import DEFAULT, EXAMPLES, SUMMED, Count, Path, find_tensors, list_counts, list_paths
from ..data.loss_weights import IGNORE_INDEX
from ..data.plan import LossWeights
from ..losses.reductions import IgnoredValue
from ..user_types import Batch
from .objective import weight_for

_CLEARLY_BETTER = 4  # A count beats another if its error is this many times smaller.
_FP32_ROUNDING = 3e-7
_SHARE_OF_SPREAD = 0.02  # An error of this share of the difference between the parts' losses is negligible.
_LARGE_ERROR = 0.05  # As a share of the loss, this is more than a balancing term of a mixture of experts explains.


@dataclass
class Piece:
    """A whole batch or one of its parts, and what a forward pass has shown about it. Its tensors are on the host."""

    num_examples: int
    loaded: Batch  # The batch as the collator has made it.
    batch: Batch  # The batch as the model gets it. Without a `batch_fn` or a `train_batch_fn`, it is `loaded`.
    default_weights: LossWeights = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)  # The terms of the loss, by their keys.
    divisors: dict[str, tuple[float, ...]] = field(default_factory=dict)  # What each term was seen to divide by.
    # The values that the code has looked for, each with the path of the tensor in `batch` in which it has looked.
    ignored: list[tuple[Path | None, float, bool]] = field(default_factory=list)
    class_weights: list[tuple[float, ...]] = field(default_factory=list)
    counts: dict[Count, float] = field(default_factory=dict)  # A cache for `measure`.

    def measure(self, count: Count, key: str) -> float:
        """Return the piece's weight for the loss `key` under `count`, or NaN if that cannot be counted."""
        if count == DEFAULT:
            return weight_for(self.default_weights, key) if self.default_weights else 0.0
        count = count._replace(is_clamped=False)
        if count not in self.counts:
            try:
                number = count.measure(self.batch if count.is_after_batch_fn else self.loaded, self.num_examples)
            except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
                number = math.nan
            self.counts[count] = number if 0 <= number < math.inf else math.nan
        return self.counts[count]

    def note_ignored(self, notes: Sequence[IgnoredValue]) -> None:
        """Fill in `ignored`. A tensor is recognized by its values, since the code may have copied or reshaped it."""
        paths = [path for path in list_paths(self.batch) if all(kind != "each" for kind, _ in path)]
        tensors = {path: find_tensors(self.batch, path)[0] for path in paths}
        for note in notes:
            matches: list[Path | None] = [path for path in paths if _holds_same_labels(tensors[path], note.tensor)]
            self.ignored += [(path, note.value, note.is_ignore_index) for path in matches or [None]]


def _holds_same_labels(tensor: torch.Tensor, seen: torch.Tensor) -> bool:
    for view in (tensor, tensor[..., 1:]) if tensor.ndim > 1 else (tensor,):
        if view.ndim and view.numel() == seen.numel() and view.is_floating_point() == seen.is_floating_point():
            return torch.equal(view.cpu().flatten().float().nan_to_num(), seen.cpu().flatten().float().nan_to_num())
    return False


class Cut(NamedTuple):
    """A batch and the two parts that it was cut into."""

    whole: Piece
    first: Piece
    second: Piece


class UnseenValue(NamedTuple):
    """A value to put into the first part of a batch, so that the losses show what they do with it."""

    path: Path
    value: float
    fills_part: bool = False  # Otherwise it fills half of the part's tensor.


class CountSearch:
    """Compares the counts for one term of the loss.

    Args:
        cuts: The batches, with their losses.
        key: The term's key.
        preferred: The count to keep unless another is better.
        tolerance: The share of a loss that rounding may change.

    Attributes:
        cuts: Those of the batches that say something about the term.
        errors: For each count, by how much the parts miss the whole, as a root mean square over the batches.
        divisors: For each mean in the term whose divisor depends on the batch, that divisor in every piece.
    """

    def __init__(self, cuts: Sequence[Cut], key: str, preferred: Count, tolerance: float) -> None:
        self._key = key
        self._preferred = preferred
        self._tolerance = tolerance
        self._all_pieces = [piece for cut in cuts for piece in cut]
        # A whole batch whose loss is NaN has no labels, or overflows. A part's may be NaN if the part counts for 0.
        usable = [
            cut
            for cut in cuts
            if key in cut.whole.losses
            and math.isfinite(self._get_loss(cut.whole))
            and (math.isfinite(self._get_loss(cut.first)) or math.isfinite(self._get_loss(cut.second)))
        ]
        self._compare(usable)
        finite = [cut for cut in usable if all(math.isfinite(self._get_loss(piece)) for piece in cut)]
        if len(finite) < len(usable) and not self.find_fits():  # The model may give NaN for a single example.
            self._compare(finite)

    def _get_loss(self, piece: Piece) -> float:
        return piece.losses.get(self._key, 0.0)  # A loss may leave out a term that no example of the batch has.

    def _compare(self, cuts: list[Cut]) -> None:
        self.cuts = cuts
        self._pieces = [piece for cut in self.cuts for piece in cut]
        self._losses = np.array([self._get_loss(piece) for piece in self._pieces]).reshape(-1, 3)
        self.divisors = self._find_divisors()
        self.errors = {count: self.compute_error(count) for count in self._list_counts()} if self.cuts else {}

    def _list_counts(self) -> list[Count]:
        whole = self.cuts[0].whole
        values = [value for _, value, _ in whole.ignored if math.isfinite(value)][::-1][:8]
        counts = [self._preferred, DEFAULT, EXAMPLES, SUMMED, *list_counts(whole.loaded, values, whole.class_weights)]
        if whole.batch is not whole.loaded:  # These come last, because counting them makes the host wait for a GPU.
            transformed = list_counts(whole.batch, values, whole.class_weights)
            counts += [count._replace(is_after_batch_fn=True) for count in transformed]
        counts += [count._replace(is_clamped=True) for count in counts if count.kind in ("sum", "other than", "rows")]
        return list(dict.fromkeys(counts))

    def _measure(self, count: Count) -> np.ndarray:
        return np.array([piece.measure(count, self._key) for piece in self._pieces])

    def _divisor(self, count: Count) -> np.ndarray:
        return np.maximum(self._measure(count), 1) if count.is_clamped else self._measure(count)

    def combine_parts(self, count: Count) -> np.ndarray:
        """Return what the parts of each batch come to under `count`."""
        losses = self._losses[:, 1:]
        if count == SUMMED:
            return losses.sum(1)
        weights = self._measure(count).reshape(-1, 3)[:, 1:]
        if count.is_clamped:
            return (losses * np.maximum(weights, 1)).sum(1) / np.maximum(weights.sum(1), 1)
        with np.errstate(invalid="ignore", divide="ignore"):
            means = np.where(weights == 0, 0.0, losses * weights).sum(1) / weights.sum(1)
        return np.where(weights.sum(1) == 0, 0.0, means)  # A guarded mean over nothing is 0.

    def compute_error(self, count: Count) -> float:
        """Return by how much the parts miss the whole under `count`."""
        error = _root_mean_square(self.combine_parts(count) - self._losses[:, 0])
        return error if math.isfinite(error) else math.inf

    def find_fits(self) -> list[Count]:
        """Return the counts under which the parts add up to the whole, with the likeliest first."""
        size = _root_mean_square(self._losses[:, 0])
        spread = _root_mean_square(np.nan_to_num(self._losses[:, 1] - self._losses[:, 2], posinf=0, neginf=0))
        rounding = _FP32_ROUNDING * size
        best_error = min(self.errors.values())
        if best_error > self._tolerance * size + _SHARE_OF_SPREAD * spread:
            return []
        limit = _CLEARLY_BETTER * (best_error + rounding)
        fits = [
            count
            for count, error in self.errors.items()
            if error <= limit and (error <= _CLEARLY_BETTER * rounding or not self._contradicts_divisors(count))
        ]
        # A count may be off by an epsilon in the divisor, but a sum has none. What it misses is another term.
        if self.errors[SUMMED] > self._tolerance * size or (len(fits) > 1 and self._is_lone_mean()):
            fits = [count for count in fits if count != SUMMED]
        if np.nan_to_num(self._losses).any() and not self.has_two_parts():
            fits = [count for count in fits if count == SUMMED or self._is_zero_where_term_is(count)] or fits
        fits = [count for count in fits if self._matches_divisors(count)] or fits
        return sorted(fits, key=self._rank)

    def has_two_parts(self) -> bool:
        """Return whether the term is other than 0 in both parts of some batch. Else any count comes to the same."""
        return bool(np.nan_to_num(self._losses[:, 1:]).all(1).any())

    def _is_zero_where_term_is(self, count: Count) -> bool:
        return all(
            bool(piece.measure(count, self._key)) == bool(np.nan_to_num(self._get_loss(piece)))
            for piece in self._all_pieces
        )

    def _is_lone_mean(self) -> bool:
        """Return whether the term is so rare that it adds up like a sum, although it was seen to take a mean."""
        return not self.has_two_parts() and any(piece.divisors.get(self._key) for piece in self._pieces)

    def find_closest(self) -> Count | None:
        """Return the best count for a loss that cannot add up exactly, such as a random one.

        The result is None if the loss clearly depends on the size of the batch, and is no sum.
        """
        best = min(self.errors, key=self.errors.__getitem__)
        beats_preferred = self.errors[best] * _CLEARLY_BETTER < self.errors[self._preferred]
        is_closer_to_sum = self.errors[SUMMED] * 1.5 < self.errors[self._preferred] < math.inf
        if (best == SUMMED and beats_preferred) or (is_closer_to_sum and not self.divisors):
            return SUMMED
        # No weighted mean lies outside of the parts' losses. Noise may put the whole there, but not always on one side.
        whole, parts = self._losses[:, :1], self._losses[:, 1:]
        is_one_sided = len(whole) > 5 and ((whole > parts).all() or (whole < parts).all())
        if is_one_sided and self.errors[self._preferred] > _LARGE_ERROR * _root_mean_square(whole):
            return None
        matches = [count for count in self.errors if self._matches_divisors(count)]
        if matches:
            return min(matches, key=self._rank)
        return best if beats_preferred and math.isfinite(self.errors[self._preferred]) else self._preferred

    def _find_divisors(self) -> list[np.ndarray]:
        pieces = [piece for piece in self._pieces if self._get_loss(piece) and math.isfinite(self._get_loss(piece))]
        lengths = {len(piece.divisors[self._key]) for piece in pieces}
        if len(lengths) != 1:
            return []
        unknown = [math.nan] * lengths.pop()
        known = {id(piece): piece.divisors[self._key] for piece in pieces}
        columns = np.array([known.get(id(piece), unknown) for piece in self._pieces], float).T
        return [column for column in columns if np.nanmin(column) < np.nanmax(column)]

    def divides_by_padding(self) -> bool:
        """Return whether the term divides by more in a whole batch than in both of its parts together."""
        columns = [column.reshape(-1, 3) for column in self.divisors]
        return any((column[:, 0] > 1.02 * column[:, 1:].sum(1)).any() for column in columns)

    def _matches_divisors(self, count: Count) -> bool:
        """Return whether each mean in the term was seen to divide by a fixed multiple of `count`."""
        tolerance = max(self._tolerance, 1e-4)
        is_seen = count != SUMMED and bool(self.divisors)
        return is_seen and all(_is_proportional(self._divisor(count), column, tolerance) for column in self.divisors)

    def _contradicts_divisors(self, count: Count) -> bool:
        """Return whether a mean in the term was seen to divide by what is not even close to a multiple of `count`."""
        is_seen = count != SUMMED and bool(self.divisors)
        return is_seen and not all(_is_proportional(self._divisor(count), column, 0.05) for column in self.divisors)

    def _rank(self, count: Count) -> int:
        """Return a sort key for counts that fit equally well here, but may differ on other batches."""
        if count.is_clamped and count != self._preferred:  # It is needed only if a batch without items has a loss.
            return 4
        whole = self.cuts[0].whole
        is_ignore_index = (
            count.kind in ("other than", "class weights") and (count.path, count.value, True) in whole.ignored
        )
        # Every cross-entropy has an ignore_index. The usual one is no reason to count on the device.
        if is_ignore_index and not (count.value == IGNORE_INDEX and count.is_after_batch_fn):
            return 0
        if count == self._preferred != DEFAULT:
            return 1
        # Graphs that have all had one size so far may be followed by others.
        has_own_rows = count.kind == "rows" and whole.measure(count, self._key) != whole.num_examples
        is_divisor = any(np.array_equal(self._measure(count), column) for column in self.divisors)
        if has_own_rows and is_divisor and not count.is_after_batch_fn:
            return 2
        return 3

    def is_coupled_sum(self) -> bool:
        """Return whether the term takes no mean at all, and a whole's loss is at least that of both parts together."""
        takes_mean = any(piece.divisors.get(self._key) for piece in self._pieces)
        return not takes_mean and bool((self._losses[:, 0] >= self.combine_parts(SUMMED)).all())

    def find_unseen_values(self, fits: Sequence[Count]) -> list[UnseenValue]:
        """Return the values that would tell some of `fits` apart, but that none of the batches has.

        These are a class with another weight, a value that the code looks for in a tensor, the 0 of a mask that is all
        ones, and what makes the likeliest count 0.
        """
        unseen = [*self._find_unseen_class(fits), *self._find_emptying_value(fits)]
        looked_for = [(path, value) for path, value, is_certain in self.cuts[0].whole.ignored if not is_certain]
        for count in fits:
            if count.kind not in ("sum", "other than", "not negative", "finite"):
                continue
            all_elements = count._replace(kind="elements", value=None)
            is_listed = any(kind == "each" for kind, _ in count.path)
            if is_listed or not np.array_equal(self._measure(count), self._measure(all_elements)):
                continue
            value = {"sum": 0, "not negative": -1, "finite": torch.nan}.get(count.kind, count.value)
            is_mask = count.kind == "sum" or (count.kind == "other than" and count.value is True)
            if value is not None and (is_mask or (count.path, value) in looked_for):
                unseen.append(UnseenValue(count.path, value))
        return list(dict.fromkeys(unseen))

    def _find_unseen_class(self, fits: Sequence[Count]) -> list[UnseenValue]:
        """If class weights fit as well as none, all labels so far have had one weight. Return a class with another."""
        weighted = next((count for count in fits if count.kind == "class weights"), None)
        if weighted is None or all(count.kind == "class weights" for count in fits):
            return []
        unweighted = weighted._replace(kind="other than", class_weights=())
        seen_weight = self._measure(weighted).sum() / max(self._measure(unweighted).sum(), 1)
        return [UnseenValue(weighted.path, int(np.abs(np.array(weighted.class_weights) - seen_weight).argmax()))]

    def _find_emptying_value(self, fits: Sequence[Count]) -> list[UnseenValue]:
        """Return what would make a part without items, to see whether that has a loss all the same."""
        if not fits or DEFAULT in fits or fits[0]._replace(is_clamped=True) not in fits[1:] or self._rank(fits[0]) == 0:
            return []
        count = fits[0]
        if count.kind == "rows" or not self._measure(count).all():
            return []
        return [UnseenValue(count.path, count.value or 0, fills_part=True)]


def _is_proportional(counts: np.ndarray, divisors: np.ndarray, tolerance: float) -> bool:
    """Return whether `divisors` are a fixed multiple of `counts`, as far as they are known."""
    is_known = np.isfinite(divisors)
    counts, divisors = counts[is_known], divisors[is_known]
    return bool(counts.sum() > 0) and np.allclose(counts * divisors.sum() / counts.sum(), divisors, rtol=tolerance)


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
