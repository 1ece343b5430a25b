"""Makes ZeRO leave alone the parameters that get no gradient, as torch's optimizers do, or else refuses the step.

ZeRO steps flat tensors, in which such a parameter has a gradient of zero, and so would be decayed. One that is never
used, such as BERT's pooler, gets its values back after each update. One that is used only in some steps cannot be
treated right, because it would need a step count of its own in the optimizer.

ZeRO also mixes the gradients up if the ranks' differ: in a step, and from stage 2 on in any micro-batch.
"""

import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..errors import SurestepError
from ..messages import list_names
from ..storage.shards import Shard
from .autograd_graph import walk_graph
from .ranks import Ranks

_ADVICE = (
    "No update was made. Run without --deepspeed: DDP and fsdp allow this. Or use those parameters in every batch, if "
    "only by adding 0 times their output to the loss."
)


class UnusedParameters:
    """Records which of the trained `parameters` each backward pass reaches."""

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        names: Mapping[torch.Tensor, str],
        stage: int,
        overlaps_comm: bool,
        ranks: Ranks,
    ) -> None:
        self._parameters = parameters
        self._names = names
        self._stage = stage
        self._overlaps_comm = overlaps_comm
        self._ranks = ranks
        self._arrivals: list[int] = []  # The indices of the parameters, as this backward pass has reached them.
        self._used_in_step: set[int] = set()
        self._checksum = 0  # It covers whatever must be equal on all ranks.
        self._always_used: set[int] | None = None  # The first step decides it.
        self.never_used: list[torch.Tensor] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep the hooks on the parameters inside this context."""
        self._arrivals, self._used_in_step, self._checksum = [], set(), 0
        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index)))
            yield

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        self._arrivals.append(index)

    def end_backward(self) -> None:
        self._used_in_step.update(self._arrivals)
        if self._stage > 1:  # Stage 3 sorts the gradients of a bucket, and stage 2 does not.
            order = self._arrivals
            if self._stage == 3:  # It reduces all of a leaf module's parameters, also the experts that were not used.
                order = sorted(index for index in order if not hasattr(self._parameters[index], "ds_z3_leaf_module"))
            self._checksum = zlib.crc32(array("i", [*order, -1]), self._checksum)
        else:  # Stage 1 reduces only in the last micro-batch, and leaves out the parameters without a gradient.
            order = self._arrivals if self._overlaps_comm else []
            self._checksum = zlib.crc32(array("i", [*order, -1, *sorted(self._used_in_step)]))
        self._arrivals = []

    def summarize(self) -> tuple[int, bool]:
        """Return what the ranks compare before an update: a checksum, and whether this rank's step was as usual."""
        return self._checksum, self._used_in_step == self._always_used

    def end_step(self, checksums: Sequence[float], are_usual: Sequence[float]) -> None:
        """Raise if ZeRO cannot make this step's update correctly. It gets all ranks' summaries. Collective."""
        used_here, self._used_in_step, self._checksum = self._used_in_step, set(), 0
        ranks_agree = len(set(checksums)) == 1
        if ranks_agree and all(are_usual):
            return
        used_by_rank = self._ranks.gather(used_here)
        used = set().union(*used_by_rank)
        if not ranks_agree:
            names = self._list_names(used - set.intersection(*used_by_rank)) or "other parameters, or in another order"
            raise SurestepError(
                f"The ranks' batches did not use the same parameters ({names}), so ZeRO-{self._stage} has mixed up "
                f"their gradients. {_ADVICE}"
            )
        if self._always_used is None:
            self._always_used = used
            self.never_used = [parameter for index, parameter in enumerate(self._parameters) if index not in used]
        elif used != self._always_used:
            raise SurestepError(
                f"{self._list_names(used ^ self._always_used)} gets a gradient in some steps and not in others, but "
                f"ZeRO would update it in all of them. {_ADVICE}"
            )

    def _list_names(self, indices: set[int]) -> str:
        return list_names([self._names[self._parameters[index]] for index in sorted(indices)]) if indices else ""

    @contextmanager
    def unchanged_by(
        self, optimizer: torch.optim.Optimizer, find_shard: Callable[[torch.Tensor], Shard]
    ) -> Iterator[None]:
        """Undo what each step of ZeRO's inner `optimizer` does to the masters of the parameters that are never used."""
        masters = [find_shard(parameter).values for parameter in self.never_used]
        backups = [master.clone() for master in masters]

        def restore(*_: object) -> None:
            for master, backup in zip(masters, backups, strict=True):
                master.copy_(backup)

        with optimizer.register_step_post_hook(restore):
            yield


def zero_with_graph_of(loss: torch.Tensor) -> torch.Tensor:
    """Return a 0 that gives a gradient of zeros to the parameters that `loss`, which may be NaN, depends on.

    The backward pass visits the same modules in the same order as that of `loss` does on the other ranks.
    """
    zero = _WithoutGradient.apply(loss)
    for node, leaf in walk_graph(loss):
        node.register_hook(_zero_non_finite_scalars)
        # ZeRO-3's parameters are empty here. Its own hook on each module's output turns no gradient into zeros.
        if isinstance(leaf, torch.nn.Parameter) and not hasattr(leaf, "ds_tensor"):
            zero = zero + leaf.sum(dtype=torch.float32) * 0.0
    return zero


def _zero_non_finite_scalars(gradients: Sequence[torch.Tensor | None], _: object) -> tuple[torch.Tensor | None, ...]:
    """Stop the NaN that arises where a gradient of zero passes through a mean's division by a count of zero."""
    return tuple(
        gradient if gradient is None or gradient.ndim else gradient.nan_to_num(0.0, 0.0, 0.0) for gradient in gradients
    )


class _WithoutGradient(torch.autograd.Function):
    """Returns 0. Autograd still visits the input's graph, but with no gradient, so that no NaN can arise there."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        return None
