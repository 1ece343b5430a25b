"""One process and DDP. ZeroBackend overrides what differs under DeepSpeed."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch.nn.parallel import DistributedDataParallel

from ..errors import SurestepError, did_you_mean
from ..loggers import WrappedLogger
from ..memory import checkpoint_gradients
from ..optim import Updater, plain_name
from .embeddings import accumulating_rows
from .fused import FusedStep
from .portable import WEIGHTS, Saved, load, numbered, pour_moments
from .ranks import Ranks
from .zero_config import Settled

log = WrappedLogger(__name__)


@dataclass
class Shard:
    """The part of a trained parameter that this rank updates: all of it, unless ZeRO has split it."""

    name: str
    shape: torch.Size
    updater: int
    slot: int  # Where `home` stands among its optimizer's tensors.
    home: torch.Tensor  # The tensor that the optimizer steps.
    span: tuple[int, int, int] | None = None  # Under ZeRO: start in `home`, start in the flat parameter, size.

    def of(self, like_home: torch.Tensor) -> torch.Tensor:
        return like_home if self.span is None else like_home[self.span[0] : self.span[0] + self.span[2]]

    def pick(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.span is None else whole.reshape(-1)[self.span[1] : self.span[1] + self.span[2]]

    @property
    def values(self) -> torch.Tensor:
        return self.of(self.home.data)


class Backend(Ranks):
    def __init__(self, settled: Settled, plugin: Callable[[], Any] | None = None) -> None:
        if plugin is None and (integration := sys.modules.get("transformers.integrations.deepspeed")):
            integration.unset_hf_deepspeed_config()  # Or an earlier ZeRO-3 run in this process would shard new models.
        if settled.config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Read when cuBLAS starts.
        if settled.config.given("deterministic"):
            torch.use_deterministic_algorithms(settled.config.deterministic)
        super().__init__(settled.config, plugin)
        self.settled, self.config, self.stage = settled, settled.config, settled.stage
        # On a CPU a number is read at once. Elsewhere reading makes the host wait, so it is put off.
        self.lazy = self.device.type != "cpu"
        self.generator: torch.Generator | None = None
        if self.device.type == "mps":
            self.generator = torch.mps._get_default_mps_generator()
        elif self.lazy:
            module = torch.get_device_module(self.device)
            module.init()
            self.generator = module.default_generators[module.current_device()]
        elif self.config.mixed_precision == "fp16" and not self.stage:
            # torch can do fp16 on a CPU, but Accelerate would silently run fp32.
            self.accelerator.native_amp, self.accelerator.scaler = True, torch.amp.GradScaler("cpu")
        self.scaler = self.accelerator.scaler
        if self.config.given("tf32"):
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.config.tf32
        if self.config.given("cudnn_benchmark"):
            torch.backends.cudnn.benchmark = self.config.cudnn_benchmark

    @property
    def layout(self) -> str:
        if self.world == 1 and not self.stage:
            return "1 process"
        return f"{self.world} process{'es' * (self.world > 1)}, {f'ZeRO-{self.stage}' if self.stage else 'DDP'}"

    # Setting up

    def attach(self, model: torch.nn.Module) -> None:
        """Take the user's model, and undo what an earlier Trainer's `prepare` left on it."""
        self.given = model.module if isinstance(model, DistributedDataParallel) else model
        self.model: torch.nn.Module = getattr(self.given, "_orig_mod", self.given)
        for module in (self.given, self.model):
            vars(module).pop("_is_accelerate_prepared", None)
            if "_original_forward" in vars(module):
                module.forward = vars(module).pop("_original_forward")
        # An adapter's base weights come from their own source, and are left out of checkpoints.
        self.saves_frozen = not hasattr(self.model, "peft_config")
        if self.config.gradient_checkpointing and not checkpoint_gradients(self.model):
            raise SurestepError(
                "gradient_checkpointing found no blocks in the model. Keep its layers in an nn.ModuleList or "
                "nn.Sequential, or call torch.utils.checkpoint in its forward."
            )

    @contextmanager
    def rehearsal(self) -> Iterator[torch.autocast]:
        """For trying batch sizes on one rank alone: the bare model runs beside as much memory as training will add.

        Yields the context for its forward pass. The model is left as it was.
        """
        if any(hasattr(parameter, "ds_tensor") for parameter in self.model.parameters()):
            raise SurestepError(
                "batch_size auto cannot try sizes on a model that ZeRO-3 has built in shards: a rank that runs out "
                "of memory would leave the others waiting in a collective. Give batch_size as a number."
            )
        self.model.to(self.device)
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        trained = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        # In fp32 copies of the trained weights: two moments and the EMA, which ZeRO shards; DDP's buckets.
        copies = (2 + self.config.enable_ema + bool(self.stage)) / (self.world if self.stage else 1) + (self.world > 1)
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.config.mixed_precision)
        was_training = self.model.training
        try:
            _ballast = torch.empty(int(trained * copies), device=self.device)
            if not was_training:
                self.model.train()
            yield torch.autocast(self.device.type, dtype, enabled=dtype is not None)
        finally:
            self.model.zero_grad()
            for buffer, value in buffers:
                buffer.copy_(value)

    def prepare(self, updaters: list[Updater], batch_size: int, accumulation: int) -> None:
        self.updaters = updaters
        if self.config.compile:
            name, known = (
                "inductor" if self.config.compile is True else self.config.compile,
                torch.compiler.list_backends(()),
            )
            if name not in known:
                raise SurestepError(
                    f'compile is "{name}", but should be true, false or a back end.{did_you_mean(name, known)}'
                )
            self.given.compile(backend=name)  # In place, so that no tensor's name changes.
        pairs = [part for updater in updaters for part in (updater.optimizer, updater.scheduler)]
        prepared = self.accelerator.prepare(self.given, *pairs)
        self.wrapped, self.optimizers, self.schedulers = prepared[0], prepared[1::2], prepared[2::2]
        inside = getattr(
            self.wrapped, "_orig_mod", self.wrapped
        )  # The launcher's --dynamo_backend compiles around DDP.
        self._ddp = inside if isinstance(inside, DistributedDataParallel) else None
        if self._ddp:
            self._ddp.forward_sync_buffers = False  # share_buffers does it, and only for those that are saved.
        self._fused = {updater.name: FusedStep(updater.optimizer) for updater in updaters}
        self._stepped = False
        self.for_eval = self._ddp.module if self._ddp else self.wrapped
        kept = self.model.state_dict(keep_vars=True).keys()
        self._buffers = [name for name, _ in self.model.named_buffers() if name in kept and self.world > 1]
        self.accelerator.register_save_state_pre_hook(self._use_plain_names)
        self.accelerator.register_load_state_pre_hook(self._load_plain_names)
        self.share_buffers()

    def training(self) -> AbstractContextManager[None]:
        """Around the loop."""
        return nullcontext() if self.lazy or self.stage or self.config.compile else accumulating_rows(self.model)

    # A step

    def to_device(self, batch: Any) -> Any:
        return batch if self.device.type == "cpu" else send_to_device(batch, self.device, non_blocking=True)

    def cast_inputs(self, batch: Any) -> Any:
        return batch

    def cast_output(self, output: Any) -> Any:
        return output

    def read(self, value: Any) -> Any:
        """A number for the log, without its graph."""
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone() if self.lazy else value.item()

    def no_loss(self) -> torch.Tensor:
        """A zero that reaches every parameter, so that this rank still joins the reduction of each."""
        parameters = [p for updater in self.updaters for p in updater.parameters] if self.world > 1 else []
        return sum((p.sum() * 0.0 for p in parameters), torch.zeros((), device=self.device, requires_grad=True))

    def begin(self, last: bool) -> None:
        """Announce a micro-batch. Gradients are reduced once a step, with the last one."""
        if self._ddp:
            # What no_sync() sets. DDP would reduce every optimizer's parameters, so several are reduced by hand.
            self._ddp.require_backward_grad_sync = last and len(self.updaters) == 1

    def _contagious(self, loss: torch.Tensor) -> torch.Tensor:
        """A loss that is not finite gets a NaN gradient, which the reduction carries to every rank."""
        if self.lazy:
            return loss * (loss.detach() * 0 + 1)
        return loss if math.isfinite(loss.item()) else loss * math.nan

    def backward(self, loss: torch.Tensor, updater: Updater) -> None:
        loss = self._contagious(loss)
        (self.scaler.scale(loss) if self.scaler else loss).backward(
            inputs=updater.parameters if len(self.updaters) > 1 else None
        )

    def finish_gradients(self, updater: Updater) -> None:
        """After this, the gradients are those of the whole step, unscaled and not yet clipped."""
        if self._ddp and len(self.updaters) > 1:
            self._reduce(updater.parameters)
        if self.scaler:
            self.scaler.unscale_(updater.optimizer)

    def _reduce(self, parameters: list[torch.nn.Parameter]) -> None:
        """Average in one collective. A parameter that no rank used keeps no gradient, as on one process."""
        parts = [(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).reshape(-1) for p in parameters]
        used = torch.tensor([p.grad is not None for p in parameters]).to(self.device, non_blocking=True)
        dist.all_reduce(flat := torch.cat([*parts, used]))
        *means, users = flat.div_(self.world).split([*map(len, parts), len(parts)])
        for index, (parameter, mean) in enumerate(zip(parameters, means, strict=True)):
            if parameter.grad is not None or users[index]:
                parameter.grad = torch.empty_like(parameter).copy_(mean.view(parameter.shape))

    def norms(self, updater: Updater) -> dict[tuple[str, str], Any]:
        """Each parameter's norm and its gradient's, before the update."""
        names = self.names()
        return {
            (names[parameter], kind): tensor.detach().float().norm()
            for parameter in updater.parameters
            for kind, tensor in (("weight_norm", parameter), ("grad_norm", parameter.grad))
            if tensor is not None
        }

    def update(self, updater: Updater) -> Any:
        """Clip and step, unless the gradient is not finite. Returns the gradient's norm.

        The optimizer inside Accelerate's wrapper is called directly: the wrapper looks up packages and signatures
        on every call.
        """
        optimizer: Any = updater.optimizer
        gradients = [gradient for p in updater.parameters if (gradient := p.grad) is not None]
        if not gradients:
            return 0.0
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense)))
        unread = self.lazy and updater.fused  # A fused kernel skips by itself, and the host never waits.
        value = norm if unread else norm.item()
        if updater.max_grad_norm and (unread or updater.max_grad_norm < value + 1e-6 < math.inf):  # type: ignore[operator]
            torch._foreach_mul_(gradients, torch.clamp(updater.max_grad_norm / (norm + 1e-6), max=1.0))
        if self.scaler:
            self.scaler.step(optimizer)
        elif updater.fused and (unread or math.isfinite(value)):
            skip = (~norm.isfinite()).float() if unread else None
            self._fused[updater.name](len(gradients) == len(updater.parameters), skip)
        elif math.isfinite(value):
            optimizer.step()
        self._stepped = True
        for parameter in updater.parameters:
            parameter.grad = None
        return value

    def end_step(self) -> None:
        if self.scaler and self._stepped:
            self.scaler.update()
        self._stepped = False
        if self._buffers:
            self.share_buffers()

    def share_buffers(self) -> None:
        """Rank 0's buffers (BatchNorm's statistics) hold for all, so that eval and resume see one model."""
        by_dtype = defaultdict(list)
        for name in self._buffers:
            buffer = self.model.get_buffer(name)
            by_dtype[buffer.dtype].append(buffer.data)
        for buffers in by_dtype.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers]).to(self.device)
            dist.broadcast(flat.view(torch.uint8), 0)
            for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.copy_(part.view_as(buffer))

    # Weights

    def names(self) -> dict[torch.Tensor, str]:
        return {parameter: plain_name(name) for name, parameter in self.model.named_parameters()}

    def shards(self) -> list[Shard]:
        names = self.names()
        return [
            Shard(names[parameter], parameter.shape, index, slot, parameter)
            for index, updater in enumerate(self.updaters)
            for slot, parameter in enumerate(updater.parameters)
        ]

    def whole(self, shard: Shard, values: torch.Tensor) -> torch.Tensor:
        """Join the ranks' `values` for one parameter. Every rank must call it; rank 0's result counts."""
        return values

    def refresh(self) -> None:
        """Make the model compute with what the shards now hold."""

    @contextmanager
    def using(self, values: Sequence[torch.Tensor]) -> Iterator[None]:
        """Run with other weights, one tensor for each shard, and then put the real ones back."""
        homes = [shard.values for shard in self.shards()]
        real = [home.to("cpu", copy=True) for home in homes]
        try:
            for home, value in zip(homes, values, strict=True):
                home.copy_(value)
            self.refresh()
            yield
        finally:
            for home, value in zip(homes, real, strict=True):
                home.copy_(value)
            self.refresh()

    def state(self, frozen: bool = True) -> dict[str, Any]:
        """The model's live tensors under its own names."""
        return {
            plain_name(name): tensor
            for name, tensor in self.model.state_dict(keep_vars=True).items()
            if frozen or not isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
        }

    def weights(self, frozen: bool = True) -> dict[str, Any]:
        """The whole state dict, valid on rank 0. Every rank must call it."""
        return {name: value.detach() if torch.is_tensor(value) else value for name, value in self.state(frozen).items()}

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Load those of the model's tensors that `weights` has."""
        mine = {name: weights[plain_name(name)] for name in self.model.state_dict() if plain_name(name) in weights}
        self.model.load_state_dict(mine, strict=False)

    # Checkpoints

    def _use_plain_names(self, models: list[Any], weights: list[Any], folder: str) -> None:
        weights[:] = [self.weights(self.saves_frozen)]

    def _load_plain_names(self, models: list[Any], folder: str) -> None:
        models.clear()
        self.load_weights(load(Path(folder) / WEIGHTS))

    def save_state(self, folder: Path) -> None:
        # torch's format keeps shared and strided tensors as they are. It is read back with weights_only.
        self.accelerator.save_state(str(folder), safe_serialization=False)

    def load_state(self, folder: Path) -> None:
        self.accelerator.load_state(str(folder), map_location="cpu")

    def saving(self, write: Callable[[], None]) -> None:
        """Have every rank write its part, and wait for all."""
        self.everywhere(write)

    def describe_shards(self) -> list[dict[str, Any]]:
        """Where each parameter lies in this rank's files. Without ZeRO only rank 0 writes any."""
        return [
            {
                "name": shard.name,
                "shape": list(shard.shape),
                "optimizer": shard.updater,
                "slot": shard.slot,
                "span": shard.span and list(shard.span),
            }
            for shard in (self.shards() if self.stage or self.rank == 0 else [])
        ]

    def describe(self) -> dict[str, Any]:
        groups = [updater.group_sizes for updater in self.updaters]
        return {
            "world": self.world,
            "zero_stage": self.stage,
            "precision": self.config.mixed_precision,
            "groups": groups,
        }

    def restore(self, folder: Path, layout: dict[str, Any]) -> None:
        """Load a checkpoint of any layout."""
        saved, now = Saved(folder), self.describe()
        # DDP's files are the same for any number of processes.
        fits = layout == (now if self.stage else {**now, "world": layout["world"]})
        if all(self.gather(fits and (saved.by_rank + [[]] * self.world)[self.rank] == self.describe_shards())):
            self.load_state(folder)
        else:
            log.info(f"The checkpoint has another layout, and is converted as it loads: now {self.layout}.")
            self.load_weights(saved)
            pour_moments(saved, self.shards(), self.updaters)
            for index, updater in enumerate(self.updaters):
                updater.scheduler.load_state_dict(load(numbered(folder, "scheduler", index)))
        for updater in self.updaters:
            updater.reapply()
