"""One process, or DistributedDataParallel: every rank holds the whole model and optimizer."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..config import Config
from ..optim.build import Updater
from ..storage.shards import Shard
from ..storage.tensors import plain_name
from . import private
from .base import Backend
from .buckets import settle_buckets
from .embeddings import accumulating_rows
from .fused import FusedStep
from .model import UserModel
from .ranks import Ranks


class DDPBackend(Backend):
    def __init__(
        self, ranks: Ranks, config: Config, model: UserModel, build_updaters: Callable[[], list[Updater]]
    ) -> None:
        super().__init__(ranks, config, model, build_updaters)
        inside = getattr(
            self.wrapped, "_orig_mod", self.wrapped
        )  # The launcher's --dynamo_backend compiles around DDP.
        self._ddp = inside if isinstance(inside, DistributedDataParallel) else None
        if self._ddp:
            self._ddp.broadcast_buffers = False  # end_step does it, and only for those that are saved.
            if ranks.world > 2 and len(self.updaters) == 1:
                settle_buckets(self._ddp)
        self.for_eval = self._ddp.module if self._ddp else self.wrapped
        self._fused_steps = {updater.name: FusedStep(updater.optimizer) for updater in self.updaters}
        self._has_updated = False

    def before_prepare(self) -> None:
        if self.config.mixed_precision == "fp16" and self.ranks.device.type == "cpu":
            # torch can do fp16 on a CPU, but Accelerate would silently run fp32.
            self.ranks.accelerator.native_amp = True
            self.ranks.accelerator.scaler = torch.amp.GradScaler("cpu")

    def training(self) -> AbstractContextManager[None]:
        is_compiled = self.config.compile or hasattr(self.wrapped, "_orig_mod")
        return nullcontext() if self.ranks.device_lags or is_compiled else accumulating_rows(self.model)

    # A step

    def begin_micro_batch(self, is_last: bool) -> None:
        if self._ddp:
            # What no_sync() sets. DDP would reduce every optimizer's parameters, so several are reduced by hand.
            self._ddp.require_backward_grad_sync = is_last and len(self.updaters) == 1

    def backward(self, loss: torch.Tensor, updater: Updater) -> None:
        loss = self.nan_unless_finite(loss)
        if self.scaler:
            loss = self.scaler.scale(loss)
        loss.backward(inputs=updater.parameters if len(self.updaters) > 1 else None)

    def finish_gradients(self, updater: Updater) -> None:
        if self._ddp and len(self.updaters) > 1:
            self._reduce(updater.parameters)
        if self.scaler:
            self.scaler.unscale_(updater.optimizer)

    def _reduce(self, parameters: list[torch.nn.Parameter]) -> None:
        """Average in one collective. A parameter that no rank used keeps no gradient, as on one process."""
        parts = [(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).reshape(-1) for p in parameters]
        used = torch.tensor([p.grad is not None for p in parameters]).to(self.ranks.device, non_blocking=True)
        dist.all_reduce(flat := torch.cat([*parts, used]))
        *means, users = flat.div_(self.ranks.world).split([*map(len, parts), len(parts)])
        for index, (parameter, mean) in enumerate(zip(parameters, means, strict=True)):
            if parameter.grad is not None or users[index]:
                parameter.grad = torch.empty_like(parameter).copy_(mean.view(parameter.shape))

    def update(self, updater: Updater) -> float | torch.Tensor:
        # The optimizer inside Accelerate's wrapper is called: the wrapper looks up packages on every call.
        gradients = [gradient for p in updater.parameters if (gradient := p.grad) is not None]
        if not gradients:
            return 0.0
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norm = torch.linalg.vector_norm(torch.stack(tuple(private.norms(dense))))
        # A fused kernel skips a bad update by itself, so the host need not wait to read the norm.
        value = None if self.ranks.device_lags and updater.fused else norm.item()
        if updater.max_grad_norm and (value is None or updater.max_grad_norm < value + 1e-6 < math.inf):
            private.multiply(gradients, torch.clamp(updater.max_grad_norm / (norm + 1e-6), max=1.0))
        if self.scaler:
            self.scaler.step(updater.optimizer)
        elif updater.fused and (value is None or math.isfinite(value)):
            skip = (~norm.isfinite()).float() if value is None else None
            self._fused_steps[updater.name](len(gradients) == len(updater.parameters), skip)
        elif value is not None and math.isfinite(value):
            updater.optimizer.step()
        self._has_updated = True
        for parameter in updater.parameters:
            parameter.grad = None
        return norm if value is None else value

    def norms(self, updater: Updater) -> dict[tuple[str, str], torch.Tensor]:
        names = self.parameter_names()
        return {
            (names[parameter], kind): tensor.detach().float().norm()
            for parameter in updater.parameters
            for kind, tensor in (("weight_norm", parameter), ("grad_norm", parameter.grad))
            if tensor is not None
        }

    def end_step(self) -> None:
        if self.scaler and self._has_updated:
            self.scaler.update()
        self._has_updated = False
        super().end_step()

    # Weights

    def shards(self) -> list[Shard]:
        names = self.parameter_names()
        return [
            Shard(names[parameter], parameter.shape, index, slot, parameter)
            for index, updater in enumerate(self.updaters)
            for slot, parameter in enumerate(updater.parameters)
        ]

    def join(self, shard: Shard, values: torch.Tensor) -> torch.Tensor:
        return values

    def changing_shards(self) -> AbstractContextManager[None]:
        return nullcontext()  # The shards are the parameters themselves.

    def whole_weights(self, frozen: bool) -> dict[str, Any]:
        tensors = self.live_tensors(frozen)
        return {name: value.detach() if torch.is_tensor(value) else value for name, value in tensors.items()}

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        mine = {name: weights[plain_name(name)] for name in self.model.state_dict() if plain_name(name) in weights}
        self.model.load_state_dict(mine, strict=False)

    # Checkpoints: rank 0 writes all but the generators' states, so the files serve any number of processes.

    def weights_for_checkpoint(self) -> dict[str, Any]:
        return self.whole_weights(self.format.saves_frozen)

    def save_state(self, folder: Path) -> None:
        # torch's format keeps shared and strided tensors as they are. It is read back with weights_only.
        self.ranks.accelerator.save_state(str(folder), safe_serialization=False)

    def load_state(self, folder: Path) -> None:
        # Mapped, so that the ranks of a machine share one copy of the optimizer's file on its way to their devices.
        self.ranks.accelerator.load_state(str(folder), load_kwargs={"mmap": True}, map_location="cpu")

    def can_load(self, layout: Mapping[str, Any]) -> bool:
        return layout == {**self.layout(), "world": layout["world"]}

    def write_together(self, write: Callable[[], None]) -> None:
        self.ranks.on_every_rank(write)

    def describe_shards(self) -> list[dict[str, Any]]:
        return [shard.describe() for shard in self.shards()] if self.ranks.rank == 0 else []
