"""Evens out a step's micro-batches. In one round, each rank runs one of them, or else a filler at weight 0."""

from collections.abc import Sequence

import torch

from ..backend import Ranks
from ..data.devices import map_tensors
from ..data.plan import FILLER, MicroBatch, Weights
from ..errors import SurestepError

MOST_WEIGHTS = 30


def total_of(weights: Sequence[Weights]) -> Weights:
    totals = dict(weights[0]) if weights else {}
    for each in weights[1:]:
        if each.keys() != totals.keys():
            raise SurestepError(
                f"batch_weight gave the keys {list(totals)[1:]}, then {list(each)[1:]}. Always give the same."
            )
        for key, weight in each.items():
            totals[key] += weight
    return totals


def as_row(totals: Weights) -> list[float]:
    """Of one length on all ranks, also on one that has no micro-batch."""
    if len(totals) > MOST_WEIGHTS:
        raise SurestepError(f"batch_weight gave {len(totals) - 1} weights. Give fewer than {MOST_WEIGHTS}.")
    return [*totals.values(), *[0] * (MOST_WEIGHTS - len(totals))]


def order_matters(micro_batches: Sequence[MicroBatch]) -> bool:
    """Whole numbers add up alike in any order, and without a gap the fillers all come last."""
    return not all(
        micro.weights and all(float(each).is_integer() for each in micro.weights.values()) for micro in micro_batches
    )


def _on_host(micro: MicroBatch) -> MicroBatch:
    return MicroBatch(FILLER, (), batch=map_tensors(torch.Tensor.cpu, micro.batch))


class Rounds:
    """Owns the spare batch of a rank that has none. `counts` are the ranks' numbers of real micro-batches."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._spare: MicroBatch | None = None

    def _source(self, usable: Sequence[MicroBatch], counts: list[int]) -> MicroBatch:
        """What this rank's fillers repeat."""
        if self._spare is None and min(counts) == 0 < max(counts):
            lender = counts.index(max(counts))
            self._spare = self.ranks.gather(_on_host(usable[-1]) if self.ranks.rank == lender else None)[lender]
        return usable[-1] if usable else self._spare or MicroBatch(FILLER, ())

    def fillers(self, usable: Sequence[MicroBatch], counts: list[int]) -> list[MicroBatch]:
        """Valid batches at weight 0, so that every rank joins every collective."""
        source = self._source(usable, counts)
        return [MicroBatch(FILLER, (), batch=source.batch) for _ in range(max(counts) - counts[self.ranks.rank])]

    def in_turn(self, usable: Sequence[MicroBatch], counts: list[int]) -> tuple[list[MicroBatch], Weights]:
        """For `bitwise`: this rank's list, and the weights added up by place, as one process adds them.

        A micro-batch without labels leaves a gap that a filler takes, so that no later one overtakes its neighbours.
        """
        source, world = self._source(usable, counts), self.ranks.world
        mine = {micro.place // world: micro for micro in usable if micro.place != FILLER}
        everyones = self.ranks.gather({micro.place: micro.weights for micro in mine.values()})
        weights = dict(sorted(pair for theirs in everyones for pair in theirs.items()))
        # A filler may come before its source here, and a model may change its batch in place.
        listed = [
            mine.get(number) or MicroBatch(FILLER, (), batch=map_tensors(torch.clone, source.batch))
            for number in dict.fromkeys(place // world for place in weights)
        ]
        return listed, total_of(list(weights.values()))
