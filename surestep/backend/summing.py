"""A back end that adds up the micro-batches' gradients itself. As it stands, it is `bitwise` without sharding."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from accelerate import AutocastKwargs
from torch.nn import Parameter

from ..config import Config
from ..errors import SurestepError
from ..messages import WrappedLogger, some
from ..optim.build import Updater
from ..optim.joint import optimizers_in
from ..optim.parameters import Replaced
from .base import Backend
from .by_rounds import ByRounds
from .companions import take_from_rank0
from .ddp import DDPBackend
from .edits import Watched
from .gradient_sum import GradientSum
from .model import UserModel
from .packing import Bucket, FlatBucket, grouped
from .ranks import Ranks
from .running_statistics import RunningStatistics
from .slicing import alike_when_cut
from .together import Together
from .trained import BuildTrained

log = WrappedLogger(__name__)

ALIGNMENT = 64
WATCHED_PASSES = 2  # At the start of a launch, in which the weights are compared before and after.


def _align(module: torch.nn.Module) -> None:
    """A matrix product may round otherwise for weights at an odd address, as those of a mapped file are."""
    for tensor in chain(module.parameters(), module.buffers()):
        if type(tensor.data) is torch.Tensor and tensor.is_cpu and tensor.data_ptr() % ALIGNMENT:
            tensor.data = tensor.data.clone()


class SummingBackend(DDPBackend):
    drops_fillers = True
    _reduction: ByRounds

    def __init__(self, ranks: Ranks, config: Config, model: UserModel, build_trained: BuildTrained) -> None:
        if config.bitwise and ranks.device.type == "mps":
            raise SurestepError("bitwise adds gradients in float64, which Apple's MPS lacks. Drop it, or use the CPU.")
        super().__init__(ranks, config, model, build_trained)
        self.averages_over = 1
        self._passes = 0
        self._carried: dict[Parameter, Any] = {}  # From an earlier pass that no update has followed.
        self._said: set[str] = set()
        self._statistics = RunningStatistics(self.whole, ranks) if config.bitwise else None

    def shard_model(self, model: UserModel) -> Replaced:
        take_from_rank0(model.module.to(self.ranks.device), self.ranks)
        _align(model.whole)
        return {}

    def prepare(self, model: torch.nn.Module, pairs: list[Any]) -> Sequence[Any]:
        return [self._with_autocast(model), *self.ranks.accelerator.prepare(*pairs)]

    def _with_autocast(self, model: torch.nn.Module) -> torch.nn.Module:
        # autocast's cache would keep a 16-bit copy of all weights that FSDP has let go of.
        self.ranks.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
        return self.ranks.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)  # No DDP.

    def _reduction_of_gradients(self) -> ByRounds:
        self.for_eval = self.wrapped
        return ByRounds(self.ranks, self.trained, self._make_sum)

    def _make_sum(self, parameters: Sequence[Parameter]) -> GradientSum:
        # Most models' gradients arrive from the last parameter to the first.
        order = {each: index for index, each in enumerate(self.trained.names)}
        buckets = [
            FlatBucket(each, self.ranks) for each in grouped(sorted(parameters, key=order.__getitem__, reverse=True))
        ]
        return GradientSum(buckets, self.ranks, self.leaf_of, True, self.ranks.device)

    @contextmanager
    def training(self) -> Iterator[None]:
        self._reduction.forget_pass()
        with Backend.training(self), self._statistics.kept_apart() if self._statistics else nullcontext():
            yield

    def _say_not_exact(self, reason: str) -> None:
        if self.config.bitwise and reason not in self._said:
            self._said.add(reason)
            log.warning(f"bitwise does not hold from here on: {reason}.")

    # A step

    def begin_micro_batch(self, updater: Updater, is_last: bool, is_filler: bool) -> None:
        if self._reduction.is_between_passes:
            self._carried = {each: each.grad for each in updater.parameters if each.grad is not None}
            for parameter in self._carried:
                parameter.grad = None
            if self._passes < WATCHED_PASSES:
                self._watch_weights()
        self._reduction.begin_round(updater, is_filler)
        if self._statistics:
            self._statistics.begin_round(is_filler)

    def _watch_weights(self) -> None:
        self._watched = Watched(self.trained.named)

    def _check_weights(self) -> None:
        if names := sorted(set().union(*self.ranks.gather(self._watched.changed()))):
            self._say_not_exact(
                f"the forward pass changes the weight {some(names)}, unless it does so alike for any batch"
            )

    def _sending(self) -> AbstractContextManager[None]:
        return self._reduction.sending_when_ready()

    def backward(self, loss: torch.Tensor, updater: Updater) -> None:
        if Together.now and Together.now.has_gathered:
            self._say_not_exact("gather_rows gives the loss the rows of however many ranks there are")
        with self._sending(), self._statistics.repeating() if self._statistics else nullcontext():
            super().backward(loss, updater)

    def _calls(self) -> float:
        """A number for the blocks that this rank has called in the pass, where all ranks must call the same."""
        return 0.0

    def end_pass(self, updater: Updater, step: int) -> None:
        if not self._reduction.is_between_passes:
            self.trained.follow(step - 1)
            self._sum_up(updater)

    def finish_gradients(self, updater: Updater) -> None:
        if not self._reduction.is_between_passes:  # A step has left its loop early.
            self._sum_up(updater)
        self._keep_sparse(updater)
        if self.scaler:
            self._unscale(updater)

    def _sum_up(self, updater: Updater) -> None:
        used, late, calls = self._reduction.finish(updater, self._calls())
        if len(calls) > 1:
            raise SurestepError(
                "The ranks have called different blocks of the model in this step, so FSDP gathered the wrong weights. "
                "No update was made. Call the same blocks on every rank, or name in fsdp_wrap only modules that always "
                "run, such as the one around those that do not."
            )
        if self._passes < WATCHED_PASSES:
            self._check_weights()
        self._passes += 1
        for bucket, total in self._reduction.sum.totals():
            self._hand_over(bucket, total, used)
        for parameter, gradient in (*late.items(), *self._carried.items()):
            self._add_late(parameter, gradient)
        self._carried = {}
        if late:
            self._say_not_exact(
                f"the gradient of {some([self.trained.names[each] for each in late])} came outside the step's order. "
                "Set requires_grad between steps, call backward once for each micro-batch, and give checkpoint() "
                "use_reentrant=False"
            )
        if self._statistics and (moved := self._statistics.end_pass()):
            self._say_not_exact(
                f"the forward pass changes the buffer {some(moved)}, so its value depends on which micro-batches rank "
                "0 runs, and so does all that is computed from it"
            )

    def _hand_over(self, bucket: Bucket, total: torch.Tensor, used: set[Parameter]) -> None:
        for parameter, whole in zip(bucket.parameters, bucket.wholes(total), strict=True):
            if parameter in used:
                is_alike = whole.dtype == parameter.dtype and parameter.is_contiguous()
                parameter.grad = whole if is_alike else torch.empty_like(parameter).copy_(whole)

    def _add_late(self, parameter: Parameter, gradient: torch.Tensor) -> None:
        parameter.grad = (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).add_(gradient)

    def _keep_sparse(self, updater: Updater) -> None:
        for part in optimizers_in(updater.optimizer):
            for group in part.param_groups if isinstance(part, torch.optim.SparseAdam) else ():
                for table in (each for each in group["params"] if each.grad is not None):
                    table.grad = table.grad.to_sparse(1)

    def _unscale(self, updater: Updater) -> None:
        assert self.scaler is not None
        self.scaler.unscale_(updater.optimizer)

    def _step(self, updater: Updater, all_have_gradients: bool, norm: torch.Tensor, value: float | None) -> None:
        if not (self.config.bitwise and norm.is_cpu):
            super()._step(updater, all_have_gradients, norm, value)
        elif math.isfinite(norm.item()):  # fp16's scaler has seen the gradients, and has nothing to add.
            with alike_when_cut(updater.optimizer):
                updater.optimizer.step()

    @property
    def layout_in_words(self) -> str:
        return f"{super().layout_in_words}, bitwise"
