"""DeepSpeed ZeRO 1, 2 and 3."""

import logging
import math
import os
import socket
import warnings
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DeepSpeedPlugin
from accelerate.utils import convert_to_fp32, recursively_apply

from ..errors import SurestepError, require
from ..optim import Updater, full_shape
from .plain import Backend, Shard
from .ranks import uses_cpu
from .zero_config import Settled, filled


def _stand_in_for_a_launcher() -> None:
    """DeepSpeed needs a process group even for one process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)


class ZeroBackend(Backend):
    def __init__(self, settled: Settled) -> None:
        if uses_cpu():
            os.environ["DS_ACCELERATOR"] = "cpu"
        self.deepspeed = require("deepspeed", "deepspeed")
        self.deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's calls.
        if uses_cpu():  # An optional shared-memory op, which would be compiled at every first start.
            self.deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if "LOCAL_RANK" not in os.environ:
            _stand_in_for_a_launcher()
        # Under ZeRO-3 the plugin makes from_pretrained build models in shards. The sizes are settled in prepare().
        early = filled(settled, 1, 1, int(os.environ.get("WORLD_SIZE", 1)), None)
        super().__init__(settled, lambda: DeepSpeedPlugin(hf_ds_config=early, zero3_init_flag=settled.stage == 3))
        self.deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
        try:
            self.deepspeed.DeepSpeedConfig(early)
        except (ValueError, AssertionError, TypeError, self.deepspeed.DeepSpeedConfigError) as error:
            raise SurestepError(f"{settled.source}: DeepSpeed refuses this file. Correct it: {error}") from None
        self.dtype = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}[self.config.mixed_precision]

    def prepare(self, updaters: list[Updater], batch_size: int, accumulation: int) -> None:
        if len(updaters) > 1 or updaters[0].every > 1:
            raise SurestepError(
                "DeepSpeed steps one optimizer in every step, so it cannot run several optimizers or an update "
                "interval. Run this model without --deepspeed: DDP supports both."
            )
        if (kind := type(updaters[0].optimizer).__name__) in ("Adafactor", "Muon", "SparseAdam"):
            raise SurestepError(
                f"optimizer {kind} works on whole matrices, and ZeRO hands it flat slices. "
                "Use another optimizer, or run without --deepspeed."
            )
        if hasattr(next(self.model.parameters()), "_z3_optimizer") or hasattr(updaters[0].parameters[0], "_hp_mapping"):
            raise SurestepError("This model belongs to an earlier DeepSpeed run. Build it anew for a second Trainer.")
        file = filled(self.settled, batch_size, accumulation, self.world, self._width())
        file["gradient_clipping"] = updaters[0].max_grad_norm  # DeepSpeed clips inside its own step.
        self.accelerator.deepspeed_plugin.deepspeed_config.update(file)
        self.accelerator.gradient_accumulation_steps = accumulation
        super().prepare(updaters, batch_size, accumulation)
        self.engine, self.zero = self.wrapped, self.wrapped.optimizer
        self.engine.data_parallel_group.set_timeout(timedelta(seconds=self.config.timeout))  # DeepSpeed made its own.
        for parameter, shard in zip(updaters[0].parameters, self.shards(), strict=True) if self.stage < 3 else ():
            if not torch.equal(shard.values.to(parameter).nan_to_num(), shard.pick(parameter.data).nan_to_num()):
                raise SurestepError(
                    f"{self.settled.source} lays {shard.name} out in a way that surestep cannot read, so exports "
                    "would be wrong. Start from a file in ds_configs/, and add your settings one by one."
                )

    def _width(self) -> int:
        """The model's hidden size, which sets the "auto" bucket sizes: from its config, or its typical matrix."""
        config = getattr(self.model, "config", None)
        if isinstance(width := getattr(config, "hidden_size", None), int):
            return width
        shapes = [full_shape(parameter) for parameter in self.model.parameters()]
        return max((min(shape[:2]) for shape in shapes if len(shape) > 1), default=1)

    # A step

    def cast_inputs(self, batch: Any) -> Any:
        # DeepSpeed casts the model itself. Token ids and masks must stay what they are.
        if self.dtype is None:
            return batch
        return recursively_apply(lambda tensor: tensor.to(self.dtype) if tensor.is_floating_point() else tensor, batch)

    def cast_output(self, output: Any) -> Any:
        return convert_to_fp32(output) if self.dtype else output

    def begin(self, last: bool) -> None:
        self._last = last
        self.engine.set_gradient_accumulation_boundary(last)

    def backward(self, loss: torch.Tensor, updater: Updater) -> None:
        self.engine.backward(self._contagious(loss), scale_wrt_gas=False)
        if not self._last:
            self.engine.step()  # Only counts the micro-batch.

    def update(self, updater: Updater) -> Any:
        self.engine.step()
        return self.read(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.inf

    def norms(self, updater: Updater) -> dict[tuple[str, str], Any]:
        norms, scale = {}, self.zero.loss_scale
        for parameter, shard in zip(updater.parameters, self.shards(), strict=True):
            norms[shard.name, "weight_norm"] = self.whole(shard, shard.values).norm()
            norms[shard.name, "grad_norm"] = self.deepspeed.utils.safe_get_full_grad(parameter).float().norm() / scale
        return norms

    # Weights

    def shards(self) -> list[Shard]:
        names, zero, shards = self.names(), self.zero, []
        for parameter in self.updaters[0].parameters:
            shape = full_shape(parameter)
            if self.stage == 3:
                slot, at, room = zero.grad_position[zero.get_param_id(parameter)]
                start = min(self.rank * room, shape.numel())
                home, span = zero.fp32_partitioned_groups_flat[slot], (at, start, min(room, shape.numel() - start))
            elif (mapping := parameter._hp_mapping) is not None:  # type: ignore[attr-defined]
                slot, address = mapping.param_group_index, mapping.lp_fragment_address
                home = zero.single_partition_of_fp32_groups[slot]
                span = (int(mapping.hp_fragment_address.start), int(address.start), int(address.numel))
            else:
                slot, home, span = 0, zero.single_partition_of_fp32_groups[0], (0, 0, 0)
            shards.append(Shard(names[parameter], shape, 0, slot, home, span))
        return shards

    def whole(self, shard: Shard, values: torch.Tensor) -> torch.Tensor:
        whole = torch.zeros(shard.shape, dtype=values.dtype, device=self.device)
        shard.pick(whole).copy_(values)
        dist.all_reduce(whole)
        return whole.cpu() if self.rank == 0 else torch.empty(0)

    def refresh(self) -> None:
        if self.stage < 3:
            self.zero.update_lp_params()
            return
        self.zero.empty_partition_cache()  # Small parameters stay gathered between steps, and would be stale.
        for parameter, shard in zip(self.updaters[0].parameters, self.shards(), strict=True):
            parameter.ds_tensor.data[: len(shard.values)].copy_(shard.values)  # type: ignore[attr-defined]

    def weights(self, frozen: bool = True, trained: bool = True) -> dict[str, Any]:
        # Trained parameters come from the fp32 master copy, one at a time, and only rank 0 keeps them.
        shards: dict[Any, Shard] = dict(zip(self.updaters[0].parameters, self.shards(), strict=True))
        joined: dict[int, Any] = {}  # Tied weights stay one tensor.
        weights = {}
        for name, tensor in self.state(frozen).items():
            if not torch.is_tensor(tensor) or (tensor in shards and not trained):
                continue
            if id(tensor) not in joined and tensor in shards:
                joined[id(tensor)] = self.whole(shards[tensor], shards[tensor].values)
            elif id(tensor) not in joined:
                with self.deepspeed.zero.GatheredParameters([tensor]):
                    joined[id(tensor)] = tensor.detach().to("cpu", copy=True) if self.rank == 0 else torch.empty(0)
            weights[name] = joined[id(tensor)]
        return weights

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        shards = dict(zip(self.updaters[0].parameters, self.shards(), strict=True))
        for name, tensor in self.state().items():
            if name not in weights:
                continue
            if tensor in shards:
                shards[tensor].values.copy_(shards[tensor].pick(weights[name]))
            elif hasattr(tensor, "ds_tensor"):
                room = tensor.ds_tensor.numel()
                mine = weights[name].reshape(-1)[self.rank * room : (self.rank + 1) * room]
                tensor.ds_tensor.data[: len(mine)].copy_(mine)
            else:
                tensor.data.copy_(weights[name])
        self.refresh()

    # Checkpoints: DeepSpeed's files hold what is trained, and one plain file holds the buffers and frozen weights.

    def _use_plain_names(self, models: list[Any], weights: list[Any], folder: str) -> None:
        weights[:] = [self.weights(self.saves_frozen, trained=False)]

    def saving(self, write: Callable[[], None]) -> None:
        # DeepSpeed's save has barriers inside, so a rank that fails there cannot meet the others. It leaves its
        # error in status.json and exits, which ends their wait.
        write()
        self.gather(None)

    def save_state(self, folder: Path) -> None:
        self.accelerator.save_state(str(folder), False, exclude_frozen_parameters=True, save_latest=False)

    def load_state(self, folder: Path) -> None:
        # The load hook sets the model's tensors from the master copy, so DeepSpeed has no module state to load.
        self.accelerator.load_state(str(folder), load_module_strict=False, custom_load_fn=lambda src, dst: None)
        self.zero.clip_grad = self.updaters[0].max_grad_norm  # The checkpoint brought its own back.
