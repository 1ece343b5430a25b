"""Lets DDP train a model that leaves parameters unused, such as BERT's pooler or the layers that LayerDrop skips.

DDP waits until every parameter has a gradient. Its `find_unused_parameters` avoids that by searching the graph and
exchanging flags in every step, which slows down every model. Here a rank that finds gradients missing after its last
backward pass back-propagates zeros into them, and so completes the reduction.

A parameter that no rank has used must then lose its gradient of zeros, or the optimizer would still move it. A
collective cannot tell which those are, since a rank that has used everything does not know that it should take part.
So only the ranks with unused parameters talk, through the process group's key-value store.
"""

import uuid
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from .ranks import Ranks


def backward_with_zeros_for_unused(
    loss: torch.Tensor, parameters: Sequence[torch.Tensor], announce: Callable[[list[bool]], None] | None
) -> None:
    """Back-propagate `loss`, and then zeros into each of `parameters` that it has not reached.

    Before the zeros, `announce` is told for each parameter whether it has no gradient from any micro-batch.
    """
    before = _describe_gradients(parameters)
    loss.backward()
    after = _describe_gradients(parameters)
    missed = [parameter for parameter, old, new in zip(parameters, before, after, strict=True) if old == new]
    if not missed:
        return
    if announce and None in after:
        announce([description is None for description in after])
    torch.autograd.backward(missed, [torch.zeros_like(parameter) for parameter in missed])


def _describe_gradients(parameters: Sequence[torch.Tensor]) -> list[tuple[int, int] | None]:
    """Return for each parameter a value that changes when autograd adds to its gradient, or None if it has none."""
    gradients = [parameter.grad for parameter in parameters]
    return [None if gradient is None else (id(gradient), gradient._version) for gradient in gradients]


class UnusedByAllRanks:
    """Finds the parameters that no rank has used, at no cost to a rank that has used them all.

    A rank announces its unused parameters before it completes its part of a reduction. So once that reduction is over,
    every announcement is in the store, and a rank without one has used everything.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._reductions = 0
        self._has_announced = False
        if ranks.dp_size > 1:
            prefix = ranks.gather(f"surestep/unused/{uuid.uuid4().hex}")[0]  # Another Trainer has other keys.
            self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
            for parity in (0, 1):  # Reading a key that is not there would wait for it.
                self._store.set(f"{parity}/{ranks.dp_rank}", "none")

    def begin_reduction(self) -> None:
        self._reductions += 1
        self._has_announced = False

    def _key(self, dp_rank: int) -> str:
        # Two keys take turns, because a fast rank may announce again before a slow one has read.
        return f"{self._reductions % 2}/{dp_rank}"

    def announce(self, is_unused: Sequence[bool]) -> None:
        """Publish a flag for each parameter. Call it before this rank's last gradient reaches DDP."""
        key = self._key(self._ranks.dp_rank)
        mask = sum(1 << index for index, flag in enumerate(is_unused) if flag)
        self._store.set(key, f"{self._reductions} {mask:x}")
        self._store.get(key)  # `set` does not wait until the value has arrived.
        self._has_announced = True

    def finish(self) -> list[int]:
        """Return the indices of the parameters that no rank has used. Only a rank that has announced any waits here."""
        if not self._has_announced:
            return []
        if self._ranks.device_is_async:
            torch.accelerator.synchronize()
        common = -1
        for value in self._store.multi_get([self._key(dp_rank) for dp_rank in range(self._ranks.dp_size)]):
            reduction, _, mask = value.decode().partition(" ")
            common &= int(mask, 16) if reduction == str(self._reductions) else 0
        return [index for index in range(common.bit_length()) if common >> index & 1]
