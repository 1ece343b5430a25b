"""Who averages a gradient over the ranks: DDP behind the backward pass where it can, and else by_hand.py after it.

Averaging the gradients that DDP cannot: several optimizers', sparse ones, and those of a loss module.

Settles DDP's buckets before the first step.

DDP reduces its first gradients in one bucket, and then cuts new ones in the order in which those arrived. A value's
place in its bucket decides in which order three or more ranks add it up, so the first step after a resume would round
otherwise than the same step of an unbroken run.
"""

from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel

from ..optim.build import Updater
from ..optim.parameters import sparse_tables
from ..optim.user import optimizers_in
from .collectives import all_rows
from .model import take_from_rank0
from .ranks import Ranks
from .trainable import TrainableParameters


class _Zero(nn.Module):
    """Stands in for the model. Its gradients arrive from the last parameter to the first, as most models' do."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def forward(self, _: None) -> torch.Tensor:
        return torch.stack([parameter.sum().real.float() * 0.0 for parameter in self.trained]).sum()


def settle_buckets(ddp: DistributedDataParallel) -> None:
    """Have DDP learn the order from a pass that is the same at every launch."""
    model = ddp.module
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad()
    ddp.module = _Zero(model)
    try:
        with torch.enable_grad():
            ddp(None).backward()
    finally:
        ddp.module = model
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


class ManualReducer:
    """A parameter that no rank used keeps no gradient, as on one process."""

    def __init__(self, ranks: Ranks, sparse: Collection[Parameter]) -> None:
        self.ranks = ranks
        self.sparse = sparse
        self._before_fillers: dict[Parameter, torch.Tensor | None] = {}

    def before_filler(self) -> None:
        """A filler's rows have a gradient of zero, but a sparse optimizer would move every row that is listed."""
        for parameter in self.sparse:
            self._before_fillers.setdefault(parameter, parameter.grad)
            parameter.grad = None

    def reduce(self, parameters: Sequence[Parameter]) -> None:
        for parameter, gradient in self._before_fillers.items():
            parameter.grad = gradient
        self._before_fillers = {}
        if dense := [each for each in parameters if each not in self.sparse]:
            self._reduce_dense(dense)
        for parameter in parameters:
            if parameter in self.sparse:
                self._reduce_sparse(parameter)

    def _reduce_dense(self, parameters: Sequence[Parameter]) -> None:
        parts = [(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).reshape(-1) for p in parameters]
        used = torch.tensor([p.grad is not None for p in parameters]).to(self.ranks.device, non_blocking=True)
        dist.all_reduce(flat := torch.cat([*parts, used]))
        *means, users = flat.div_(self.ranks.dp_size).split([*map(len, parts), len(parts)])
        for index, (parameter, mean) in enumerate(zip(parameters, means, strict=True)):
            if parameter.grad is not None or users[index]:
                parameter.grad = torch.empty_like(parameter).copy_(mean.view(parameter.shape))

    def _reduce_sparse(self, table: Parameter) -> None:
        """NCCL cannot add sparse tensors, so the ranks gather each other's rows."""
        places, rows = table.new_zeros(0, dtype=torch.long), table.new_zeros(0, *table.shape[1:])
        if table.grad is not None:
            mine = table.grad.coalesce() if table.grad.is_sparse else table.grad.to_sparse(1)
            places, rows = mine.indices()[0], mine.values()
        if any(counts := self.ranks.gather(len(places))):
            places, rows = all_rows(places, counts), all_rows(rows, counts)
            whole = torch.sparse_coo_tensor(
                places[None], rows / self.ranks.dp_size, table.shape, check_invariants=False
            )
            table.grad = whole.coalesce()


class GradientReducer:
    def __init__(self, ranks: Ranks, ddp: DistributedDataParallel | None, trained: TrainableParameters) -> None:
        self.ranks = ranks
        self.ddp = ddp
        self.trained = trained
        self._known_to_ddp = self._of_model()
        self._is_settled = False
        self._has_changed = False  # Since the last forward pass began. If so, DDP may have reduced nothing.
        self._by_ddp: set[Parameter] = set()
        self._by_hand = ManualReducer(ranks, ())
        # Not the table that embeddings.py makes sparse later on.
        self._sparse = sparse_tables(trained.model.whole)
        if ddp:
            ddp.broadcast_buffers = False  # end_step does it, and only for those that are saved.
        else:  # Accelerate does not wrap a model that has nothing to train yet.
            take_from_rank0(trained.model.module, ranks)

    def _of_model(self) -> set[Parameter]:
        return {each for each in self.trained.model.module.parameters() if each.requires_grad}

    def follow_trained(self) -> None:
        updaters, wanted = self.trained.updaters, self._of_model()
        parts = [part for updater in updaters for part in optimizers_in(updater.optimizer)]
        groups = [group for part in parts if isinstance(part, torch.optim.SparseAdam) for group in part.param_groups]
        sparse = self._sparse.union(*(group["params"] for group in groups)) & self.trained.ever
        self._by_hand.sparse, self._has_changed = sparse, True
        # DDP would reduce every optimizer's parameters in each one's pass.
        self._by_ddp = wanted if self.ddp and len(updaters) == 1 and not sparse & wanted else set()
        if not (self.ddp and self._by_ddp):
            return
        if wanted != self._known_to_ddp:
            self.ddp.__setstate__(self.ddp.__getstate__())  # As after unpickling, it looks at requires_grad again.
            self._known_to_ddp, self._is_settled = wanted, False
        if self.ranks.dp_size > 2 and not self._is_settled:
            self.ddp.require_backward_grad_sync = self._is_settled = True
            settle_buckets(self.ddp)

    def begin_micro_batch(self, is_last: bool, is_dummy: bool) -> None:
        self._has_changed = False
        if self.ddp:
            self.ddp.require_backward_grad_sync = is_last and bool(self._by_ddp)  # What no_sync() sets.
        if is_dummy:
            self._by_hand.before_filler()

    def finish(self, updater: Updater) -> None:
        if self.ranks.dp_size > 1 and (self._has_changed or len(self._by_ddp) < len(self.trained.now)):
            left = self.trained.ever if self._has_changed else self.trained.now - self._by_ddp
            self._by_hand.reduce([each for each in updater.parameters if each in left])
