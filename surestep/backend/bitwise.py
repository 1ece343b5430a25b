"""A back end that adds up the micro-batches' gradients itself. As it stands, it is `bitwise` without sharding.

Under `bitwise`, BatchNorm's running statistics take in every micro-batch by place, and not just those of rank 0.

A training pass normalizes with the batch's own statistics, and only writes the running ones. So it is given zeros to
write to, and what it leaves there is folded into the real ones once the step's passes are over.

Notices weights that a forward pass changes, as a codebook's moving average does, also through `.data`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from accelerate import AutocastKwargs
from torch import nn
from torch.nn import Parameter
from torch.nn.modules.batchnorm import _BatchNorm

from ..config import Config
from ..errors import SurestepError
from ..messages import WrappedLogger, some
from ..optim.build import Updater
from ..optim.parameters import Replaced
from ..optim.user import optimizers_in
from .base import Backend
from .collectives import SyncContext, all_rows
from .ddp import DDPBackend
from .model import UserModel, saved_buffers, take_from_rank0
from .optimizer_slicing import alike_when_cut
from .ordered_sum import Bucket, FlatBucket, GradientSum, OrderedReducer, grouped
from .ranks import Ranks
from .trainable import BuildTrainable

log = WrappedLogger(__name__)


def _figures(weight: torch.Tensor) -> list[float]:
    values = weight.detach()
    return torch.stack([values.sum(), torch.linalg.vector_norm(values)]).nan_to_num().tolist()


class WeightWatcher:
    """By two figures of each, since a copy could be as large as the model. It makes the host wait."""

    def __init__(self, weights: Mapping[Any, torch.Tensor]) -> None:
        self._seen = {key: (each, _figures(each)) for key, each in weights.items() if each.is_floating_point()}

    def changed(self) -> list[Any]:
        return [key for key, (weight, figures) in self._seen.items() if _figures(weight) != figures]


NAMES = ("running_mean", "running_var", "num_batches_tracked")


def _only_writes(layer: nn.Module) -> bool:
    """A subclass with a forward of its own may read them too."""
    return type(layer).forward is _BatchNorm.forward and getattr(layer, "running_mean", None) is not None


def _fold(layer: Any, mean: torch.Tensor, variance: torch.Tensor, calls: int) -> None:
    for running, new in ((layer.running_mean, mean), (layer.running_var, variance)):
        if layer.momentum is None:  # The plain mean over all batches.
            running.add_((new - running) * (calls / (layer.num_batches_tracked + calls)))
        else:
            running.mul_((1 - layer.momentum) ** calls).add_(new)
    layer.num_batches_tracked += calls


class RunningStatistics:
    """Owns what this rank's micro-batches have written in one pass. It also watches all other saved buffers."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self.model = model
        self.ranks = ranks
        layers: dict[str, Any] = {name: each for name, each in model.named_modules() if _only_writes(each)}
        self.layers = list(layers.values())
        folded = {f"{name}.{buffer}".lstrip(".") for name in layers for buffer in NAMES}
        self._others = [name for name in saved_buffers(model) if name not in folded]
        self._before: list[torch.Tensor] = []
        # For each round and each layer: the number of calls, and the buffers that they wrote to.
        self._rounds: list[dict[nn.Module, list[Any]]] = []
        self._real: dict[nn.Module, list[torch.Tensor]] = {}
        self._counts = False  # Whether a call now is a real micro-batch's, and not a filler's or a recomputation.

    @contextmanager
    def kept_apart(self) -> Iterator[None]:
        self._rounds = []
        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(torch.compiler.disable(self._enter)))
                hooks.enter_context(layer.register_forward_hook(torch.compiler.disable(self._leave), always_call=True))
            yield

    def _enter(self, layer: nn.Module, _: Any) -> None:
        if not (self._rounds and layer.training):
            return
        self._real[layer] = [getattr(layer, name) for name in NAMES]
        written = self._rounds[-1] if self._counts else {}
        if layer not in written:
            written[layer] = [0, *map(torch.zeros_like, self._real[layer])]
        written[layer][0] += 1
        for name, buffer in zip(NAMES, written[layer][1:], strict=True):
            setattr(layer, name, buffer)

    def _leave(self, layer: nn.Module, *_: Any) -> None:
        for name, buffer in zip(NAMES, self._real.pop(layer, ()), strict=False):
            setattr(layer, name, buffer)

    def begin_round(self, is_dummy: bool) -> None:
        if not self._rounds:
            self._before = [self.model.get_buffer(name).detach().clone() for name in self._others]
        self._rounds.append({})
        self._counts = not is_dummy

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Around the backward pass, in which gradient checkpointing calls layers again."""
        counts, self._counts = self._counts, False
        yield
        self._counts = counts

    def end_pass(self) -> list[str]:
        """Returns the other buffers that the pass has changed, each only once."""
        if self.layers:
            self._fold_rounds()
        self._rounds = []
        if not self._others:
            return []
        pairs = zip(self._others, self._before, map(self.model.get_buffer, self._others), strict=True)
        mine = [name for name, old, new in pairs if not torch.equal(old.nan_to_num(), new.nan_to_num())]
        moved = sorted(set().union(*self.ranks.gather(mine)))
        self._others = [name for name in self._others if name not in moved]
        return moved

    @torch.no_grad()
    def _fold_rounds(self) -> None:
        layers, dp_size = self.layers, self.ranks.dp_size
        zeros: dict[nn.Module, list[Any]] = {
            layer: [0, *[torch.zeros_like(layer.running_mean)] * 2] for layer in layers
        }
        mine = [[written.get(layer) or zeros[layer] for layer in layers] for written in self._rounds]
        calls = self.ranks.gather([[entry[0] for entry in entries] for entries in mine])
        if not any(count for theirs in calls for counts in theirs for count in counts):
            return
        rows = torch.stack([torch.cat([part for entry in entries for part in entry[1:3]]) for entries in mine])
        rows = (all_rows(rows, [len(mine)] * dp_size) if dp_size > 1 else rows).view(dp_size, len(mine), -1)
        sizes = [len(layer.running_mean) for layer in layers for _ in range(2)]
        for number in range(len(mine)):
            for rank in range(dp_size):
                parts = rows[rank, number].split(sizes)
                for index, count in enumerate(calls[rank][number]):
                    if count:
                        _fold(layers[index], parts[2 * index], parts[2 * index + 1], count)


ALIGNMENT = 64
WATCHED_PASSES = 2  # At the start of a launch, in which the weights are compared before and after.


def _align(module: torch.nn.Module) -> None:
    """A matrix product may round otherwise for weights at an odd address, as those of a mapped file are."""
    for tensor in chain(module.parameters(), module.buffers()):
        if type(tensor.data) is torch.Tensor and tensor.is_cpu and tensor.data_ptr() % ALIGNMENT:
            tensor.data = tensor.data.clone()


class BitwiseBackend(DDPBackend):
    drops_dummy_gradients = True
    _reduction: OrderedReducer

    def __init__(self, ranks: Ranks, config: Config, model: UserModel, build_trained: BuildTrainable) -> None:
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

    def _reduction_of_gradients(self) -> OrderedReducer:
        self.for_eval = self.wrapped
        return OrderedReducer(self.ranks, self.trained, self._make_sum)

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

    def begin_micro_batch(self, updater: Updater, is_last: bool, is_dummy: bool) -> None:
        if self._reduction.is_between_passes:
            self._carried = {each: each.grad for each in updater.parameters if each.grad is not None}
            for parameter in self._carried:
                parameter.grad = None
            if self._passes < WATCHED_PASSES:
                self._watch_weights()
        self._reduction.begin_round(updater, is_dummy)
        if self._statistics:
            self._statistics.begin_round(is_dummy)

    def _watch_weights(self) -> None:
        self._watched = WeightWatcher(self.trained.named)

    def _check_weights(self) -> None:
        if names := sorted(set().union(*self.ranks.gather(self._watched.changed()))):
            self._say_not_exact(
                f"the forward pass changes the weight {some(names)}, unless it does so alike for any batch"
            )

    def _sending(self) -> AbstractContextManager[None]:
        return self._reduction.sending_when_ready()

    def backward(self, loss: torch.Tensor, updater: Updater) -> None:
        if SyncContext.now and SyncContext.now.has_gathered:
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
