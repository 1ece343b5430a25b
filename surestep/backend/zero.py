"""DeepSpeed ZeRO 1, 2 and 3. Import it only through `backend/__init__.py`, which first sets DeepSpeed up.

Updates that are dropped although their gradient is finite.

What DeepSpeed cannot train as it was meant.
"""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from accelerate import DeepSpeedPlugin
from accelerate.utils import convert_to_fp32

from ..data.containers import map_tensors
from ..data.plan import BatchSizes
from ..errors import SurestepError
from ..messages import WrappedLogger, some
from ..optim.build import Updater
from ..optim.user import JointOptimizer, has_modes
from ..storage.shards import Shard, Span
from ..storage.tensors import DTYPES, full_shape
from .base import Backend
from .launcher_config import LaunchConfig, filled
from .model import UserModel
from .ranks import Ranks, stand_in_for_a_launcher, uses_cpu
from .trainable import BuildTrainable, TrainableParameters

log = WrappedLogger(__name__)


FIXED = (
    "DeepSpeed divides the trained parameters among the ranks once, and cannot follow that. Run without --deepspeed, "
    "or train in two runs, the second with init_from."
)


def refuse_what_zero_cannot_train(trained: TrainableParameters) -> None:
    updaters = trained.updaters
    trained.refusal = FIXED
    if trained.freezing.late:
        raise SurestepError(f"unfreeze changes which parameters train. {FIXED}")
    if of_loss := sorted(trained.names[each] for each in trained.now & trained.of_loss):
        raise SurestepError(
            f"DeepSpeed trains only the model's parameters, and not {some(of_loss)}. Move the loss module into the "
            "model, or run without --deepspeed. If that is a teacher, freeze it or name it in companions."
        )
    if len(updaters) > 1 or updaters[0].every > 1:
        raise SurestepError(
            "DeepSpeed steps one optimizer in every step, so it cannot run several optimizers or an update "
            "interval. Run this model without --deepspeed: DDP supports both."
        )
    if (kind := updaters[0].kind).split()[0] in ("Adafactor", "Muon", "SparseAdam"):
        raise SurestepError(
            f"optimizer {kind} works on whole matrices, and ZeRO hands it flat slices. "
            "Use another optimizer, or run without --deepspeed."
        )
    if hasattr(next(trained.model.module.parameters()), "_z3_optimizer") or hasattr(
        updaters[0].parameters[0], "_hp_mapping"
    ):
        raise SurestepError("This model belongs to an earlier DeepSpeed run. Build it anew for a second Trainer.")
    if isinstance(updaters[0].optimizer, JointOptimizer):
        raise SurestepError(f"DeepSpeed steps one optimizer, not {kind}. Run without --deepspeed: DDP supports a list.")
    if has_modes(updaters[0].optimizer):
        raise SurestepError(
            f"{kind} changes the weights for eval, which it cannot do to ZeRO's slices. Use another optimizer, or run "
            "without --deepspeed."
        )


@contextmanager
def stepping_only_if(accepts: Callable[[float], bool], zero: Any) -> Iterator[None]:
    """ZeRO knows the norm only inside its step. An optimizer that is shown no gradient there changes nothing."""
    hidden: dict[torch.Tensor, Any] = {}

    @cache  # The optimizer is stepped once for each group.
    def is_accepted() -> bool:
        return accepts(float(zero._global_grad_norm))

    def hide(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in () if is_accepted() else optimizer.param_groups:
            for partition in group["params"]:
                hidden[partition], partition.grad = partition.grad, None

    def give_back(*_: Any) -> None:
        while hidden:  # With offload, ZeRO uses them again.
            partition, gradient = hidden.popitem()
            partition.grad = gradient

    with zero.optimizer.register_step_pre_hook(hide), zero.optimizer.register_step_post_hook(give_back):
        yield


@contextmanager
def loss_scale_kept(backend: Backend) -> Iterator[None]:
    """Around trial steps, which fp16's scaler would count."""
    of_zero = vars(backend.wrapped.optimizer.loss_scaler) if backend.zero_stage else {}
    before, state = dict(of_zero), backend.scaler and backend.scaler.state_dict()
    try:
        yield
    finally:
        of_zero.update(before)
        if backend.scaler and state:
            backend.scaler.load_state_dict(state)


def join_ranks(options: LaunchConfig) -> Ranks:
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's calls.
    if uses_cpu():  # An optional shared-memory op, which would be compiled at every first start.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    stand_in_for_a_launcher()
    # Under ZeRO-3 the plugin makes from_pretrained build models in shards. The sizes are not known yet.
    early = filled(options, 1, 1, int(os.environ.get("WORLD_SIZE", 1)), None)
    ranks = Ranks(options.config, lambda: DeepSpeedPlugin(hf_ds_config=early, zero3_init_flag=options.stage == 3))
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
    try:
        deepspeed.DeepSpeedConfig(early)
    except (ValueError, AssertionError, TypeError, deepspeed.DeepSpeedConfigError) as error:
        raise SurestepError(f"{options.source}: DeepSpeed refuses this file. Correct it: {error}") from None
    release = deepspeed.__version_major__, deepspeed.__version_minor__, deepspeed.__version_patch__
    if options.stage == 3 and dist.get_backend() == "gloo" and dist.get_world_size() > 1 and release < (0, 19, 8):
        log.warning(
            f"On CPU processes, ZeRO-3 in DeepSpeed {deepspeed.__version__} can use weights before they have arrived, "
            "and so give wrong figures. Upgrade to 0.19.8 or newer, or use ZeRO-2 or fsdp."
        )
    return ranks


class ZeroBackend(Backend):
    """Each rank holds and steps one stretch of the fp32 master weights."""

    shards_optimizer = True
    has_flat_partitions = True

    def __init__(
        self,
        ranks: Ranks,
        options: LaunchConfig,
        model: UserModel,
        sizes: BatchSizes,
        build_trained: BuildTrainable,
    ) -> None:
        self.options = options
        self.sizes = sizes
        self.zero_stage = options.stage
        self.shards_model = options.stage == 3
        self.dtype = DTYPES.get(options.config.mixed_precision)
        super().__init__(ranks, options.config, model, build_trained)
        self.engine = self.for_eval = self.wrapped
        self.zero = self.engine.optimizer
        self._is_last = True
        self._limit_waiting(timedelta(seconds=self.config.timeout))
        self._check_partitions()

    def _limit_waiting(self, timeout: timedelta) -> None:
        """DeepSpeed makes a process group of its own, with torch's default timeout."""
        group = self.engine.data_parallel_group
        if hasattr(group, "set_timeout"):
            group.set_timeout(timeout)
        elif older_way := getattr(dist.distributed_c10d, "_set_pg_timeout", None):
            older_way(timeout, group)
        elif self.config.given("timeout"):
            log.warning(f"With torch {torch.__version__}, timeout does not reach DeepSpeed's own collectives.")

    def before_prepare(self) -> None:
        updaters, sizes, accelerator = self.updaters, self.sizes, self.ranks.accelerator
        refuse_what_zero_cannot_train(self.trained)
        # The user's own optimizer may hold frozen ones, which DeepSpeed leaves out.
        updaters[0].parameters = [each for each in updaters[0].parameters if each.requires_grad]
        # Under batch_tokens it varies. DeepSpeed is told of each step's end, and needs only to know that it adds up.
        accumulation = 2 if sizes.budget else sizes.accumulation
        file = filled(self.options, sizes.batch_size, accumulation, sizes.dp_size, self._width())
        file["gradient_clipping"] = updaters[0].max_grad_norm  # DeepSpeed clips inside its own step.
        accelerator.deepspeed_plugin.deepspeed_config.update(file)
        accelerator.gradient_accumulation_steps = accumulation

    def _check_partitions(self) -> None:
        """`shards` reads DeepSpeed's insides. So at the start, each shard must hold what its parameter holds."""
        try:
            wrong = [
                shard.name
                for parameter, shard in zip(self.updaters[0].parameters, self.shards(), strict=True)
                if not self._holds_its_part(parameter, shard)
            ]
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            wrong = [f"the parameters ({type(error).__name__}: {error})"]
        if name := next((each for theirs in self.ranks.gather(wrong[:1]) for each in theirs), None):
            raise SurestepError(
                f"With {self.options.source}, DeepSpeed {deepspeed.__version__} lays out {name} in a way that surestep "
                "cannot read, so exports would be wrong. Start from a file in ds_configs/ and add your settings one "
                "by one, or install the DeepSpeed release in constraints.txt."
            )

    def _holds_its_part(self, parameter: Any, shard: Shard) -> bool:
        part = parameter.ds_tensor[: len(shard.values)] if self.zero_stage == 3 else shard.cut_from(parameter.data)
        return torch.equal(shard.values.to(part).nan_to_num(), part.nan_to_num())

    def _width(self) -> int:
        """The model's hidden size, which sets the "auto" bucket sizes: from its config, or its typical matrix."""
        config = getattr(self.model, "config", None)
        if isinstance(width := getattr(config, "hidden_size", None), int):
            return width
        shapes = [full_shape(parameter) for parameter in self.model.parameters()]
        return max((min(shape[:2]) for shape in shapes if len(shape) > 1), default=1)

    @contextmanager
    def preserving_loss_scale(self) -> Iterator[None]:
        scaler_state = vars(self.wrapped.optimizer.loss_scaler)
        before = dict(scaler_state)
        try:
            with super().preserving_loss_scale():
                yield
        finally:
            scaler_state.update(before)

    # A step

    def cast_inputs(self, batch: Any) -> Any:
        # DeepSpeed casts the model itself. Token ids and masks must stay what they are.
        if self.dtype is None:
            return batch
        return map_tensors(lambda tensor: tensor.to(self.dtype) if tensor.is_floating_point() else tensor, batch)

    def cast_output(self, output: Any) -> Any:
        return convert_to_fp32(output) if self.dtype else output

    def begin_micro_batch(self, updater: Updater, is_last: bool, is_dummy: bool) -> None:
        self._is_last = is_last
        self.engine.set_gradient_accumulation_boundary(is_last)

    def backward(self, loss: torch.Tensor, updater: Updater) -> None:
        self.engine.backward(self.nan_unless_finite(loss), scale_wrt_gas=False)
        if not self._is_last:
            self.engine.step()  # Only counts the micro-batch.

    def finish_gradients(self, updater: Updater) -> None:
        """The last backward pass has reduced them."""

    def update(self, updater: Updater, accepts: Callable[[float], bool] | None) -> float | torch.Tensor:
        with stepping_only_if(accepts, self.zero) if accepts else nullcontext():
            self.engine.step()
        return (
            self.ranks.kept_for_log(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.inf
        )

    def norms(self, updater: Updater) -> dict[tuple[str, str], torch.Tensor]:
        norms, scale = {}, self.zero.loss_scale
        for parameter, shard in zip(updater.parameters, self.shards(), strict=True):
            norms[shard.name, "weight_norm"] = self.join(shard, shard.values).norm()
            norms[shard.name, "grad_norm"] = deepspeed.utils.safe_get_full_grad(parameter).float().norm() / scale
        return norms

    # Weights

    def shards(self) -> list[Shard]:
        names, zero, shards = self.trained.names, self.zero, []
        for parameter in self.updaters[0].parameters:
            shape = full_shape(parameter)
            if self.zero_stage == 3:
                slot, at, room = zero.grad_position[zero.get_param_id(parameter)]
                start = min(self.ranks.rank * room, shape.numel())
                flat = zero.fp32_partitioned_groups_flat[slot]
                span = Span(at, start, min(room, shape.numel() - start))
            elif (mapping := parameter._hp_mapping) is not None:  # type: ignore[attr-defined]
                slot, address = mapping.param_group_index, mapping.lp_fragment_address
                flat = zero.single_partition_of_fp32_groups[slot]
                span = Span(int(mapping.hp_fragment_address.start), int(address.start), int(address.numel))
            else:
                slot, flat, span = 0, zero.single_partition_of_fp32_groups[0], Span(0, 0, 0)
            shards.append(Shard(names[parameter], shape, 0, slot, flat, span))
        return shards

    def join(self, shard: Shard, values: torch.Tensor) -> torch.Tensor:
        whole = torch.zeros(shard.shape, dtype=values.dtype, device=self.ranks.device)
        shard.cut_from(whole).copy_(values)
        dist.all_reduce(whole)
        return whole.cpu() if self.ranks.rank == 0 else torch.empty(0)

    @contextmanager
    def changing_shards(self) -> Iterator[None]:
        if self.zero_stage < 3:
            yield
            self.zero.update_lp_params()
            return
        # ZeRO-3 gathers on a stream of its own, which knows nothing of these copies: it may still be reading the old
        # values, and must not start on the new ones early.
        self.zero.empty_partition_cache()  # Small parameters stay gathered between steps, and would be stale.
        self._wait_for_device()
        yield
        for parameter, shard in zip(self.updaters[0].parameters, self.shards(), strict=True):
            parameter.ds_tensor.data[: len(shard.values)].copy_(shard.values)  # type: ignore[attr-defined]
        self._wait_for_device()

    def _wait_for_device(self) -> None:
        if self.ranks.device_is_async:
            torch.accelerator.synchronize()

    @contextmanager
    def gathered(self, parameter: torch.Tensor) -> Iterator[torch.Tensor]:
        with deepspeed.zero.GatheredParameters([parameter]):
            yield parameter

    def whole_weights(self, frozen: bool, trained: bool = True) -> dict[str, Any]:
        # Trained parameters come from the fp32 master copy, one at a time, and only rank 0 keeps them.
        shards: dict[Any, Shard] = dict(zip(self.updaters[0].parameters, self.shards(), strict=True))
        joined: dict[int, Any] = {}  # Tied weights stay one tensor.
        weights = {}
        for name, tensor in self.live_tensors(frozen).items():
            if not torch.is_tensor(tensor) or (tensor in shards and not trained):
                continue
            if id(tensor) not in joined and tensor in shards:
                joined[id(tensor)] = self.join(shards[tensor], shards[tensor].values)
            elif id(tensor) not in joined:
                with self.gathered(tensor):
                    joined[id(tensor)] = (
                        tensor.detach().to("cpu", copy=True) if self.ranks.rank == 0 else torch.empty(0)
                    )
            weights[name] = joined[id(tensor)]
        return weights

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        shards = dict(zip(self.updaters[0].parameters, self.shards(), strict=True))
        with self.changing_shards():
            for name, tensor in self.live_tensors().items():
                if name not in weights:
                    continue
                if tensor in shards:
                    shards[tensor].values.copy_(shards[tensor].cut_from(weights[name]))
                elif hasattr(tensor, "ds_tensor"):
                    room = tensor.ds_tensor.numel()
                    mine = weights[name].reshape(-1)[self.ranks.rank * room : (self.ranks.rank + 1) * room]
                    tensor.ds_tensor.data[: len(mine)].copy_(mine)
                else:
                    tensor.data.copy_(weights[name])

    # Checkpoints: DeepSpeed's files hold what is trained, and one plain file holds the buffers and frozen weights.

    def weights_for_checkpoint(self) -> dict[str, Any]:
        return self.whole_weights(self.format.saves_frozen, trained=False)

    def can_load(self, layout: Mapping[str, Any]) -> bool:
        return layout == self.layout()

    def describe_shards(self) -> list[dict[str, Any]]:
        return [shard.describe() for shard in self.shards()]

    def write_together(self, write: Callable[[], None]) -> None:
        # DeepSpeed's save has barriers inside, so a rank that fails there cannot meet the others. It leaves its
        # error in status.json and exits, which ends their wait.
        write()
        self.ranks.gather(None)

    def save_state(self, folder: Path, large: Mapping[str, Any] | None) -> None:
        self.ranks.accelerator.save_state(str(folder), False, exclude_frozen_parameters=True, save_latest=False)

    def load_state(self, folder: Path) -> None:
        # The load hook sets the model's tensors from the master copy, so DeepSpeed has no module state to load.
        self.ranks.accelerator.load_state(str(folder), load_module_strict=False, custom_load_fn=lambda src, dst: None)
        self.zero.clip_grad = self.updaters[0].max_grad_norm  # The checkpoint brought its own back.
