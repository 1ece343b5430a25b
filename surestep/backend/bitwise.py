"""The back end for the `bitwise` option without sharding. Its results are bit-identical on any number of ranks.

A step's micro-batches do not depend on the number of ranks, but the order in which DDP adds their gradients does. So
the model is not wrapped in DDP, and ordered_sum.py adds the gradients in a fixed order. running_stats.py does the same
for BatchNorm. If the user's code still makes the result depend on the number of ranks, an error says so.

FSDP uses the same reduction, with or without `bitwise`, so `FSDPBackend` is a subclass. base.py documents the methods.
An `Updater` is one optimizer with its schedule, and a *pass* is one optimizer's run through a step's micro-batches.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Generic, TypeVar

import torch
from accelerate import AutocastKwargs
from torch import nn

from ..config import Config
from ..errors import SurestepError
from ..messages import list_names
from ..optim.selection import ParameterReplacements
from ..optim.updater import Updater
from .base import Backend, Prepared, is_checked_pass
from .buckets import Bucket, FlatBucket, split_into_buckets
from .collectives import SyncContext, broadcast_module
from .ddp import DDPBackend
from .model import UserModel
from .optimizer_slicing import using_slice_invariant_kernels
from .ordered_sum import GradientSum, OrderedReducer
from .ranks import Ranks
from .reducer import find_sparse_adam_parameters
from .running_stats import OrderedRunningStats
from .trainable import BuildTrainable

Key = TypeVar("Key")

_ALIGNMENT_BYTES = 64


class BitwiseBackend(DDPBackend):
    """Like DDP, but it takes each micro-batch's gradient from autograd, and sums them itself.

    So `.grad` does not accumulate over the micro-batches. It is set only when the pass ends.
    """

    drops_dummy_gradients = True

    def __init__(self, ranks: Ranks, config: Config, model: UserModel, build_trainable: BuildTrainable) -> None:
        if config.bitwise and ranks.device.type == "mps":
            raise SurestepError(
                "bitwise adds gradients in float64, which Apple's MPS does not support. Turn bitwise off, or train on "
                "the CPU."
            )
        super().__init__(ranks, config, model, build_trainable)
        self.gradient_divisor = 1  # The reduction is a plain sum.
        self._passes_done = 0
        self._earlier_gradients: dict[torch.Tensor, torch.Tensor] = {}  # From a pass that no update has followed.
        companions = model.companions.values()
        self._running_stats = OrderedRunningStats(self.model_with_loss, companions, ranks) if config.bitwise else None

    # Setting up

    def shard_model(self, model: UserModel) -> ParameterReplacements:
        broadcast_module(model.module.to(self.ranks.device), self.ranks)
        _align_in_memory(model.model_with_loss)
        return {}

    def prepare(self, model: nn.Module) -> Prepared:
        wrapped_model = self._prepare_without_ddp(model)
        wrappers = self.ranks.accelerator.prepare(*self._optimizers_and_schedulers())
        return Prepared(wrapped_model, optimizers=wrappers[0::2], schedulers=wrappers[1::2])

    def _prepare_without_ddp(self, model: nn.Module) -> nn.Module:
        """Have Accelerate add autocast to the model. With `evaluation_mode=True` it does so without adding DDP."""
        # autocast's cache would keep a 16-bit copy of every weight that FSDP has already freed.
        self.ranks.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
        return self.ranks.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    def _set_up_reduction(self) -> None:
        self.eval_model = self.wrapped_model
        self._reducer = OrderedReducer(self.ranks, self.trainable, self._make_gradient_sum)

    def _refresh_reduction(self) -> None:
        """There is nothing to do, because the reducer checks which parameters train at the start of each pass."""

    def _make_gradient_sum(self, parameters: Sequence[torch.Tensor]) -> GradientSum:
        # Most models' gradients arrive from the last parameter to the first, so the buckets fill in that order.
        position = {parameter: index for index, parameter in enumerate(self.trainable.names)}
        last_to_first = sorted(parameters, key=position.__getitem__, reverse=True)
        buckets = [FlatBucket(members, self.ranks) for members in split_into_buckets(last_to_first)]
        return GradientSum(buckets, self.ranks, self.autograd_leaf, in_order=True, device=self.ranks.device)

    @contextmanager
    def training(self) -> Iterator[None]:
        self._reducer.abandon_pass()
        stats_hooks = self._running_stats.hooks_installed() if self._running_stats else nullcontext()
        # Skip DDPBackend.training: its sparse-embedding optimization would accumulate gradients across micro-batches.
        with Backend.training(self), stats_hooks:
            yield

    # A step

    def begin_micro_batch(self, updater: Updater, is_last: bool, is_dummy: bool) -> None:
        if self._reducer.is_between_passes:
            self._begin_pass(updater)
        self._reducer.begin_round(updater, is_dummy)
        if self._running_stats:
            self._running_stats.begin_micro_batch(is_dummy)

    def _begin_pass(self, updater: Updater) -> None:
        """Set any existing gradients aside, so that they are not taken for the first micro-batch's."""
        self._earlier_gradients = {}
        for parameter in updater.parameters:
            if parameter.grad is not None:
                self._earlier_gradients[parameter] = parameter.grad
                parameter.grad = None
        if is_checked_pass(self._passes_done):
            self._start_watching_weights()

    def backward(self, loss: torch.Tensor, updater: Updater) -> None:
        if SyncContext.current and SyncContext.current.has_gathered:
            self._refuse_if_bitwise(
                "the loss calls gather_rows, so the rows that it sees depend on the number of ranks"
            )
        stats_paused = self._running_stats.paused() if self._running_stats else nullcontext()
        with self._sending_gradients(), stats_paused:
            super().backward(loss, updater)

    def _backward_into_all(self, loss: torch.Tensor) -> None:
        loss.backward()

    def _sending_gradients(self) -> AbstractContextManager[None]:
        """Return the context around a backward pass, in which each gradient bucket is sent as soon as it is full."""
        return self._reducer.sending_full_buckets()

    def end_pass(self, updater: Updater, step: int) -> None:
        if not self._reducer.is_between_passes:
            self.trainable.apply_changes(steps_done=step - 1)
            self._finish_pass(updater)

    def finish_gradients(self, updater: Updater) -> None:
        if not self._reducer.is_between_passes:  # A user's step has left its loop over the micro-batches early.
            self._finish_pass(updater)
        for table in find_sparse_adam_parameters(updater):
            if table.grad is not None:
                table.grad = table.grad.to_sparse(1)  # It was summed as a dense tensor.
        if self.scaler:
            self._unscale(self.scaler, updater)

    def _finish_pass(self, updater: Updater) -> None:
        """Complete the sums, and write them to the parameters' `.grad`."""
        result = self._reducer.finish_pass(updater, self._call_order_checksum())
        if not result.checksums_agree:
            raise SurestepError(
                "The ranks have called different blocks of the model in this step, so FSDP gathered the wrong weights. "
                "No update was made. Call the same blocks on every rank, or name in fsdp_wrap only modules that always "
                "run, such as the parent of the modules that are sometimes skipped."
            )
        if is_checked_pass(self._passes_done):
            self._check_watched_weights()
        self._passes_done += 1

        for bucket, total in self._reducer.sum.totals():
            self._set_gradients(bucket, total, result.used)
        for parameter, gradient in (*result.late_gradients.items(), *self._earlier_gradients.items()):
            self._add_to_gradient(parameter, gradient)
        self._earlier_gradients = {}

        if result.late_gradients:
            names = [self.trainable.names[parameter] for parameter in result.late_gradients]
            self._refuse_if_bitwise(
                f"the gradient of {list_names(names)} arrived outside the fixed order in which a step's gradients are "
                "summed. Change requires_grad only between steps, call backward once for each micro-batch, and give "
                "checkpoint() use_reentrant=False"
            )
        changed_buffers = self._running_stats.end_pass() if self._running_stats else []
        if changed_buffers:
            self._refuse_if_bitwise(
                f"the forward pass changes the buffer {list_names(changed_buffers)}, so its value depends on which "
                "micro-batches rank 0 runs, and so does everything that is computed from it"
            )

    def _call_order_checksum(self) -> float:
        """Return a checksum of the FSDP-wrapped modules that this rank has called in the pass.

        The ranks compare their checksums. Without FSDP it is always 0.
        """
        return 0.0

    def _set_gradients(self, bucket: Bucket, total: torch.Tensor, used: set[torch.Tensor]) -> None:
        """Set `.grad` of the bucket's parameters that are in `used`. `total` is this rank's slice of the bucket's sum.

        `used` holds the parameters that got a gradient on any rank.
        """
        for parameter, gradient in zip(bucket.parameters, bucket.gather(total), strict=True):
            if parameter in used:
                is_usable_as_is = gradient.dtype == parameter.dtype and parameter.is_contiguous()
                parameter.grad = gradient if is_usable_as_is else torch.empty_like(parameter).copy_(gradient)

    def _add_to_gradient(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        parameter.grad.add_(gradient)

    def _unscale(self, scaler: torch.amp.GradScaler, updater: Updater) -> None:
        scaler.unscale_(updater.optimizer)

    def _step_optimizer(
        self, updater: Updater, norm: torch.Tensor, host_norm: float | None, *, all_have_gradients: bool
    ) -> None:
        if not (self.config.bitwise and norm.is_cpu):
            super()._step_optimizer(updater, norm, host_norm, all_have_gradients=all_have_gradients)
        elif math.isfinite(norm.item()):
            # fp16's scaler has already inspected the gradients in `unscale_`, so its `step` would add nothing.
            with using_slice_invariant_kernels(updater.optimizer):
                updater.optimizer.step()

    # Errors for user code that makes the result depend on the number of ranks

    def _start_watching_weights(self) -> None:
        self._weight_watcher = WeightWatcher(self.trainable.by_name)

    def _check_watched_weights(self) -> None:
        names = self.ranks.gather_union(self._weight_watcher.changed())
        if names:
            self._refuse_if_bitwise(
                f"the forward pass changes the weight {list_names(names)}. Change it in on_step_end instead"
            )

    def _refuse_if_bitwise(self, reason: str) -> None:
        if self.config.bitwise:
            raise SurestepError(
                f"bitwise cannot guarantee bit-identical results: {reason}. No update was made. If you set "
                "deterministic instead of bitwise, a run is still exactly reproducible on the same number of processes."
            )

    def _describe_parallelism(self) -> list[str]:
        return [*super()._describe_parallelism(), "bitwise"]


class WeightWatcher(Generic[Key]):
    """Notices weights that a forward pass changes, even through `.data`, as a VQ-VAE's codebook update does.

    It compares each weight's sum and norm, because a copy could be as large as the model. Reading those numbers
    synchronizes with the device.
    """

    def __init__(self, weights: Mapping[Key, torch.Tensor]) -> None:
        self._weights = {key: weight for key, weight in weights.items() if weight.is_floating_point()}
        self._before = {key: self._summarize(weight) for key, weight in self._weights.items()}

    def changed(self) -> list[Key]:
        """Return the keys of the weights that have changed since this object was made."""
        return [key for key, weight in self._weights.items() if self._summarize(weight) != self._before[key]]

    @staticmethod
    def _summarize(weight: torch.Tensor) -> list[float]:
        values = weight.detach()
        return torch.stack([values.sum(), torch.linalg.vector_norm(values)]).nan_to_num().tolist()


def _align_in_memory(module: nn.Module) -> None:
    """Move CPU tensors to aligned addresses. Memory-mapped ones may be unaligned, which changes matmul's rounding."""
    for tensor in chain(module.parameters(), module.buffers()):
        if type(tensor.data) is torch.Tensor and tensor.is_cpu and tensor.data_ptr() % _ALIGNMENT_BYTES:
            tensor.data = tensor.data.clone()
