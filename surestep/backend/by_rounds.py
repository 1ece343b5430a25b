"""The reduction under `bitwise` and FSDP: it takes each round's gradients from autograd, and sums them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch.nn import Parameter

from ..optim.build import Updater
from .gradient_sum import GradientSum
from .packing import Bucket
from .ranks import Ranks
from .trained import Trained


class ByRounds:
    """Owns each optimizer's sums, and the pass that is being run. A parameter that no rank used gets no gradient."""

    def __init__(self, ranks: Ranks, trained: Trained, make_sum: Callable[[Sequence[Parameter]], GradientSum]) -> None:
        self.ranks = ranks
        self.trained = trained
        self.make_sum = make_sum
        self._sums: dict[str, tuple[set[Parameter], GradientSum]] = {}
        self._updater: Updater | None = None  # Whose pass has begun.
        self.late: dict[Parameter, torch.Tensor] = {}  # What came after its bucket had left, or had no bucket.

    def follow_trained(self) -> None:
        """The next pass looks at what trains. A change within one leaves late gradients."""

    @property
    def is_between_passes(self) -> bool:
        return self._updater is None

    def forget_pass(self) -> None:
        self._updater = None

    def begin_round(self, updater: Updater, is_filler: bool) -> None:
        if self._updater is updater:
            self._end_round(updater)
        else:
            training = [each for each in updater.parameters if each in self.trained.now]
            if updater.name not in self._sums or self._sums[updater.name][0] != set(training):
                self._sums.pop(updater.name, None)  # Or the old sums would stand beside the new.
                self._sums[updater.name] = set(training), self.make_sum(training)
            self._updater, self.late, self.sum = updater, {}, self._sums[updater.name][1]
            self._unheld = self.trained.names.keys() - self.trained.held()  # A forward pass may thaw one.
            self.sum.begin_step()
        self.sum.begin_round(is_filler)

    def _end_round(self, updater: Updater) -> None:
        self.sum.end_round()
        for parameter in (*updater.parameters, *self._unheld):
            if (gradient := self.sum.take(parameter)) is not None:
                self.late[parameter] = self.late.get(parameter, 0) + gradient

    @contextmanager
    def sending_when_ready(self) -> Iterator[None]:
        """Around a backward pass: a bucket leaves once it is full and those before it have left."""
        waiting: Counter[Bucket] = Counter()

        def arrived(bucket: Bucket, _: torch.Tensor) -> None:
            waiting[bucket] -= 1
            while (first := next(iter(self.sum.unsent), None)) and waiting[first] <= 0:
                self.sum.send(first)

        with ExitStack() as hooks:
            for bucket in self.sum.unsent if self.ranks.world > 1 and len(self.sum.unsent) > 1 else ():
                for parameter in (each for each in bucket.parameters if each.requires_grad):
                    waiting[bucket] += 1
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(arrived, bucket)))
            yield

    def finish(self, updater: Updater, note: float) -> tuple[set[Parameter], dict[Parameter, torch.Tensor], set[float]]:
        """The parameters that any rank has used, the late gradients over all ranks, and the ranks' notes."""
        self._end_round(updater)
        self._updater, parameters = None, updater.parameters
        if self.ranks.world == 1:
            return self.sum.used, {each: self.late[each] for each in parameters if each in self.late}, {note}
        rows = self.ranks.exchange([note, *((each in self.sum.used) + (each in self.late) for each in parameters)])
        notes, *columns = zip(*rows, strict=True)
        marks = dict(zip(parameters, map(max, columns), strict=True))
        late = {}
        for each in (each for each in parameters if marks[each] > 1):
            zeros = torch.zeros(each.shape, dtype=each.dtype, device=self.ranks.device)
            late[each] = zeros.add_(self.late.get(each, 0))
            dist.all_reduce(late[each])
        return {each for each in parameters if marks[each]}, late, set(notes)
