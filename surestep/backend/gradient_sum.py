"""Adds up a step's micro-batch gradients, of which each rank keeps the sum of its own part.

After each round of micro-batches, the ranks hand each other those parts. `in_order`, each micro-batch's part arrives by
itself, and they are added by place, in float64. Every value is then the same chain of additions on any number of ranks,
whatever its size, so nothing has to be scaled or rounded to a grid.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import Parameter

from . import private
from .packing import NOTHING, Bucket
from .ranks import Ranks


def _add(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """On a CPU, torch would first make a wide copy of the second tensor, and take two or three times as long."""
    with np.errstate(all="ignore"):
        for total, values in pairs:
            if total.is_cpu and total.dtype == torch.float64 and values.dtype == torch.float32:
                np.add(in_place := total.numpy(), values.numpy(), out=in_place)
            else:
                total.add_(values)


class GradientSum:
    """Owns the sums of one optimizer. All ranks must send the same buckets in the same order."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        ranks: Ranks,
        leaf_of: Callable[[Parameter], torch.Tensor],
        in_order: bool,
        home: torch.device,
    ) -> None:
        """`home` is where the sums are kept."""
        self.ranks = ranks
        self.leaf_of = leaf_of
        self.in_order = in_order
        self._is_offloaded = home.type != ranks.device.type
        at_least = torch.float64 if in_order else torch.float32
        self.sums = {
            bucket: torch.empty(bucket.width, dtype=torch.promote_types(bucket.dtype, at_least), device=home)
            for bucket in buckets
        }
        self._parts = {bucket: bucket.parts(total) for bucket, total in self.sums.items() if ranks.world == 1}
        self.used: set[Parameter] = set()  # Those that a real micro-batch of this rank has reached.
        self.unsent: dict[Bucket, None] = {}  # In this round.
        self._begun: set[Bucket] = set()  # Those whose sum is of this step, and not left from the last.
        self._is_filler = False
        self._in_flight: tuple[Bucket, Any, torch.Tensor, torch.Tensor] | None = None

    def begin_step(self) -> None:
        self._land()  # After a step that failed.
        self.used, self._begun = set(), set()

    def begin_round(self, is_filler: bool) -> None:
        self.unsent, self._is_filler = dict.fromkeys(self.sums), is_filler

    def take(self, parameter: Parameter) -> torch.Tensor | None:
        leaf = self.leaf_of(parameter)
        if (gradient := leaf.grad) is None:
            return None
        leaf.grad = None
        if self._is_filler:
            return None
        self.used.add(parameter)
        return gradient.detach().to_dense() if gradient.is_sparse or gradient.requires_grad else gradient

    def send(self, bucket: Bucket) -> None:
        """Take the bucket's gradients from autograd. They travel while the next ones are computed."""
        del self.unsent[bucket]
        gradients = [self.take(each) for each in bucket.parameters]
        if self.ranks.world == 1:
            self._add_alone(bucket, gradients)
            return
        self._land()
        sent = bucket.packed(gradients)
        received = torch.empty_like(sent if self.in_order else sent[:1])
        if self.in_order:
            work = dist.all_to_all_single(received, sent, async_op=True)
        else:
            reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            work = reduce_scatter(received.view(-1), sent.view(-1), async_op=True)
        self._in_flight = bucket, work, sent, received

    def _add_alone(self, bucket: Bucket, gradients: Sequence[torch.Tensor | None]) -> None:
        pairs = [
            (part, gradient.cpu() if self._is_offloaded else gradient)
            for part, gradient in zip(self._parts[bucket], gradients, strict=True)
            if gradient is not None
        ]
        if bucket not in self._begun and len(pairs) < len(gradients):
            self.sums[bucket].fill_(NOTHING)
        (_add if bucket in self._begun else private.copy)(pairs)
        self._begun.add(bucket)

    def _land(self) -> None:
        if self._in_flight:
            (bucket, work, _, received), self._in_flight = self._in_flight, None
            work.wait()
            total = self.sums[bucket]
            for row in received.to(total.device):  # By rank, which within a round is by place.
                (_add if bucket in self._begun else private.copy)([(total, row)])
                self._begun.add(bucket)

    def end_round(self) -> None:
        for bucket in list(self.unsent):
            self.send(bucket)

    def totals(self) -> Iterator[tuple[Bucket, torch.Tensor]]:
        """This rank's row of each bucket."""
        self._land()
        return iter(self.sums.items())
