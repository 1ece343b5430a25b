"""One process, or DistributedDataParallel: every rank holds the whole model and optimizer."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..config import Config
from ..optim.build import Updater
from ..storage.shards import WEIGHTS, Shard, numbered
from ..storage.tensors import plain_name
from .base import Backend
from .model import UserModel, accumulating_rows, keep_trained_weights_in_fp32
from .optimizer_step import FusedStep, by_parameter, foreach_mul, joint_norm
from .ranks import Ranks
from .reducer import GradientReducer
from .trainable import BuildTrainable


class DDPBackend(Backend):
    def __init__(self, ranks: Ranks, config: Config, model: UserModel, build_trained: BuildTrainable) -> None:
        super().__init__(ranks, config, model, build_trained)
        self._reduction = self._reduction_of_gradients()
        self._has_updated = False
        self._follow_trained()
        self.trained.listeners.append(self._follow_trained)

    def _reduction_of_gradients(self) -> Any:
        inside = getattr(self.wrapped, "_orig_mod", self.wrapped)  # The launcher's --dynamo_backend compiles DDP.
        ddp = inside if isinstance(inside, DistributedDataParallel) else None
        self.for_eval = ddp.module if ddp else self.wrapped
        return GradientReducer(self.ranks, ddp, self.trained)

    def _follow_trained(self) -> None:
        self._keep_masters()
        self._reduction.follow_trained()
        self._fused_steps = {updater.name: FusedStep(updater.optimizer) for updater in self.updaters}

    def _keep_masters(self) -> None:
        if self.scaler:
            keep_trained_weights_in_fp32(self.whole)
        elif not self.config.pure_bf16:
            self.masters.add(self.trained.ever)

    def before_prepare(self) -> None:
        if self.config.mixed_precision == "fp16" and self.ranks.device.type == "cpu":
            # torch can do fp16 on a CPU, but Accelerate would silently run fp32.
            self.ranks.accelerator.native_amp = True
            self.ranks.accelerator.scaler = torch.amp.GradScaler("cpu")

    @contextmanager
    def training(self) -> Iterator[None]:
        is_plain = not (self.ranks.device_is_async or self.config.compile or hasattr(self.wrapped, "_orig_mod"))
        with super().training(), accumulating_rows(self.model) if is_plain else nullcontext():
            yield

    # A step

    def begin_micro_batch(self, updater: Updater, is_last: bool, is_dummy: bool) -> None:
        self._reduction.begin_micro_batch(is_last, is_dummy)

    def backward(self, loss: torch.Tensor, updater: Updater) -> None:
        loss = self.nan_unless_finite(loss)
        if self.scaler:
            loss = self.scaler.scale(loss)
        if len(self.updaters) == 1:
            loss.backward()
        elif its_own := [self.leaf_of(parameter) for parameter in updater.parameters if parameter.requires_grad]:
            loss.backward(inputs=its_own)

    def finish_gradients(self, updater: Updater) -> None:
        self._reduction.finish(updater)
        if self.scaler:
            self.scaler.unscale_(updater.optimizer)

    def update(self, updater: Updater, accepts: Callable[[float], bool] | None) -> float | torch.Tensor:
        if not self.masters:
            return self._update(updater, updater.parameters, accepts)
        with self.masters.in_optimizers([updater]):
            return self._update(updater, self.masters.with_gradients(updater.parameters), accepts)

    def _update(self, updater: Updater, parameters: Sequence[torch.Tensor], accepts: Any) -> float | torch.Tensor:
        # The optimizer inside Accelerate's wrapper is called: the wrapper looks up packages on every call.
        gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
        if not gradients:
            return 0.0
        norm = self._norm(updater, gradients)
        # A fused kernel skips a bad update by itself, so the host need not wait to read the norm.
        value = None if self.ranks.device_is_async and updater.fused and not accepts else norm.item()
        if updater.max_grad_norm and (value is None or updater.max_grad_norm < value + 1e-6 < math.inf):
            foreach_mul(gradients, (norm + 1e-6).reciprocal_().mul_(updater.max_grad_norm).clamp_(max=1.0))
        if not accepts or accepts(value):
            self._step(updater, len(gradients) == len(parameters), norm, value)
        self._has_updated = True
        for parameter in parameters:
            parameter.grad = None
        return norm if value is None else value

    def _step(self, updater: Updater, all_have_gradients: bool, norm: torch.Tensor, value: float | None) -> None:
        if self.scaler:
            self.scaler.step(updater.optimizer)
        elif updater.fused and (value is None or math.isfinite(value)):
            self._fused_steps[updater.name](all_have_gradients, (~norm.isfinite()).float() if value is None else None)
        elif value is not None and math.isfinite(value):
            updater.optimizer.step()

    def _norm(self, updater: Updater, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        return joint_norm(gradients, one_by_one=self.config.bitwise)

    def norms(self, updater: Updater) -> dict[tuple[str, str], torch.Tensor]:
        return by_parameter(updater.parameters, self.trained.names)

    def end_step(self) -> None:
        if self.scaler and self._has_updated:
            self.scaler.update()
        self._has_updated = False
        super().end_step()

    # Weights

    def shards(self) -> list[Shard]:
        return [
            Shard(self.trained.names[parameter], parameter.shape, index, slot, self.masters.get(parameter, parameter))
            for index, updater in enumerate(self.updaters)
            for slot, parameter in enumerate(updater.parameters)
            if parameter in self.trained.ever
        ]

    def join(self, shard: Shard, values: torch.Tensor) -> torch.Tensor:
        return values

    def changing_shards(self) -> AbstractContextManager[None]:
        return self.masters.changing()  # Any other shard is the parameter itself.

    def whole_weights(self, frozen: bool) -> dict[str, Any]:
        tensors = self.live_tensors(frozen)
        self.masters.take_edits()
        return {
            name: self.masters.get(value, value).detach() if torch.is_tensor(value) else value
            for name, value in tensors.items()
        }

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        mine = {name: weights[plain_name(name)] for name in self.whole.state_dict() if plain_name(name) in weights}
        self.whole.load_state_dict(mine, strict=False)
        for weight, master in self.masters.items():
            if (name := self.trained.names[weight]) in weights:
                master.detach().copy_(weights[name])

    def before_loading(self) -> None:
        self._keep_masters()

    # Checkpoints: rank 0 writes all but the generators' states, so the files serve any number of processes.

    def weights_for_checkpoint(self) -> dict[str, Any]:
        return self.whole_weights(self.format.saves_frozen)

    def large_files(self) -> dict[str, Any]:
        weights, optimizers = self.weights_for_checkpoint(), enumerate(self.optimizers)
        states = {numbered(Path(), "optimizer", index).name: each.state_dict() for index, each in optimizers}
        return {WEIGHTS: weights, **states} if self.ranks.rank == 0 else {}

    def save_state(self, folder: Path, large: Mapping[str, Any] | None) -> None:
        self.state_files.save(folder, (large or {}).get(WEIGHTS, {}), self.optimizers if large is None else ())

    def load_state(self, folder: Path) -> None:
        # Mapped, so that the ranks of a machine share one copy of the optimizer's file on its way to their devices.
        self.ranks.accelerator.load_state(str(folder), load_kwargs={"mmap": True}, map_location="cpu")

    def can_load(self, layout: Mapping[str, Any]) -> bool:
        return layout == {**self.layout(), "world": layout["world"]}

    def write_together(self, write: Callable[[], None]) -> None:
        self.ranks.on_every_rank(write)

    def describe_shards(self) -> list[dict[str, Any]]:
        return [shard.describe() for shard in self.shards()] if self.ranks.rank == 0 else []
