"""The back end for FSDP2: each rank holds and updates one shard of every parameter, a slice of its first dimension.

fsdp_model.py shards the model and gathers its weights. `FSDPBackend` extends `BitwiseBackend` and inherits its gradient
reduction, whether or not the `bitwise` option is on. The optimizers never see a DTensor: they step each shard as a
plain tensor, called its master (`MasterWeights`). Scalar parameters, and those of a `loss_fn` that is a module, are
replicated as under DDP.

FSDP gathers the weights of one *unit* at a time. A unit is a *block*, such as a layer, or the *root*, which holds all
other weights. An `Updater` is one optimizer with its schedule, and a *pass* is its run through a step's micro-batches.

base.py documents the methods. Importing torch's FSDP is slow, so only `build_backend` imports this file.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from ..errors import SurestepError
from ..messages import list_names
from ..optim.selection import ParameterReplacements
from ..optim.updater import Updater
from ..storage.records import ParallelLayout
from ..storage.shards import WEIGHTS_FILE, Shard, ShardEntry, fsdp_file, load_mapped
from ..storage.tensors import is_fsdp_shard, local_part
from ..user_types import StateDict
from .base import AcceptsNorm, ParameterNorms, Prepared, StandIns
from .bitwise import BitwiseBackend
from .buckets import (
    Bucket,
    FlatBucket,
    ShardedBucket,
    gather_full_tensor,
    local_span,
    slice_local_shard,
    split_into_buckets,
)
from .fsdp_checks import (
    UNGATHERED_WEIGHT_ADVICE,
    check_model,
    check_optimizers,
    explaining_sharding_errors,
    refuse_gradient_hooks,
)
from .fsdp_guard import DTensorGuard
from .fsdp_model import ShardedModel
from .launcher_config import LaunchConfig
from .model import UserModel
from .optimizer_step import foreach_norm
from .ordered_sum import GradientSum
from .ranks import Ranks
from .trainable import BuildTrainable

# Maps a parameter to this rank's part of a tensor that is sharded like it, such as its gradient.
LocalParts = Mapping[torch.Tensor, torch.Tensor]


class FSDPBackend(BitwiseBackend):
    """Trains with the weights, the gradients and the optimizers' state sharded over the data-parallel ranks."""

    shards_model = True
    shards_optimizer = True
    has_dtensors = True

    def __init__(self, ranks: Ranks, options: LaunchConfig, model: UserModel, build_trainable: BuildTrainable) -> None:
        self._reshard_after_forward = options.reshard_after_forward
        self._shard_device = torch.device("cpu") if options.config.fsdp_offload else ranks.device
        # While the guard is enabled, the user's code can treat sharded parameters like full tensors.
        self._guard = DTensorGuard(ranks, options.config.bitwise)
        self._guard_was_enabled = False  # A pass disables the guard, and restores this state when it ends.
        self._evaluation_depth = 0
        self._parameters_with_gradients: list[nn.Parameter] = []  # `update` sets this for `_gradient_norm`.
        super().__init__(ranks, options.config, model, build_trainable)
        self._sharded.keeps_root_gathered = self._is_in_pass_or_evaluation
        self._guard.gathered_copies = {
            leaf.untyped_storage(): self.trainable.names[parameter] for parameter, leaf in self._sharded.leaves.items()
        }

    def _is_in_pass_or_evaluation(self) -> bool:
        return self._evaluation_depth > 0 or not self._reducer.is_between_passes

    # Setting up

    def shard_model(self, model: UserModel) -> ParameterReplacements:
        check_model(model.model_with_loss, self.config, self.ranks)
        if not dist.is_initialized():  # FSDP needs a group even on one process, where it is used for offloading.
            backend_name = dist.get_default_backend_for_device(self.ranks.device)
            dist.init_process_group(backend_name, store=dist.HashStore(), rank=0, world_size=1)
        self._sharded = ShardedModel(model, self.ranks, self.config, self._reshard_after_forward)
        return self._sharded.replacements

    def before_prepare(self) -> None:
        super().before_prepare()
        self._sharded.invalidate_replaced_parameters()
        check_optimizers(self.updaters, self.config, self._shard_device)
        for updater in self.updaters:
            self._shard_initial_state(updater.optimizer)

    def _shard_initial_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Keep only this rank's shard of any state that the optimizer creates in its constructor, as Adagrad does."""
        for parameter, state in optimizer.state.items():
            for key, value in state.items():
                if is_fsdp_shard(parameter) and torch.is_tensor(value) and value.shape == parameter.shape:
                    state[key] = self._local_part_like(parameter, value).to(self._shard_device, copy=True)

    def prepare(self, model: nn.Module) -> Prepared:
        accelerator = self.ranks.accelerator
        # A `partial` is not a module, so nn.Module does not register the model as a child a second time.
        self._sharded.call_model = partial(self._prepare_without_ddp(model))
        # The Accelerator is not told of the optimizers, because it would save rank 0's state for all ranks.
        optimizers = [
            AcceleratedOptimizer(updater.optimizer, device_placement=False, scaler=accelerator.scaler)
            for updater in self.updaters
        ]
        schedulers = [accelerator.prepare_scheduler(updater.scheduler) for updater in self.updaters]
        return Prepared(self._sharded, optimizers, schedulers)

    def _create_master_weights(self) -> None:
        self.master_weights.add(self.trainable.ever_trained, upcast=not (self.scaler or self.config.pure_bf16))

    def _make_gradient_sum(self, parameters: Sequence[torch.Tensor]) -> GradientSum:
        """Give each unit its own gradient buckets, so that they can be sent as soon as its backward pass is done."""
        by_unit = defaultdict(list)
        for parameter in parameters:
            by_unit[self._sharded.unit_index.get(parameter)].append(parameter)
        buckets: list[Bucket] = []
        for unit_index, unit_parameters in by_unit.items():
            for members in split_into_buckets(unit_parameters, max_size=math.inf):
                is_replicated = unit_index is None
                buckets.append(FlatBucket(members, self.ranks) if is_replicated else ShardedBucket(members, self.ranks))
        return GradientSum(
            buckets, self.ranks, self.autograd_leaf, in_order=self.config.bitwise, device=self._shard_device
        )

    # Contexts

    @contextmanager
    def training(self) -> Iterator[None]:
        # A step that failed may have left FSDP in the middle of a pass. torch 2.11 has no method to clear that.
        if hasattr(self._sharded.root, "reset_iter_state"):
            self._sharded.root.reset_iter_state()
        try:
            with super().training(), explaining_sharding_errors():
                yield
        finally:
            self._reducer.abandon_pass()
            self._sharded.reshard_all()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Keep the root gathered, because a method such as `generate` may read its weights outside `forward`."""
        self._evaluation_depth += 1
        try:
            self._sharded.root.unshard()
            with explaining_sharding_errors(), self._guard.temporarily(enabled=False):
                yield
        finally:
            self._evaluation_depth -= 1
            if not self._is_in_pass_or_evaluation():
                self._sharded.reshard_all()

    def running_user_code(self) -> AbstractContextManager[None]:
        return self._guard.temporarily(enabled=True)

    # A pass

    def autograd_leaf(self, parameter: torch.Tensor) -> torch.Tensor:
        return self._sharded.leaves.get(parameter, parameter)

    def begin_micro_batch(self, updater: Updater, is_last: bool, is_dummy: bool) -> None:
        super().begin_micro_batch(updater, is_last, is_dummy)
        self._sharded.begin_micro_batch()

    def _begin_pass(self, updater: Updater) -> None:
        # If a callback has called the model, weights are still gathered. They are stale if it then edited or froze any.
        self._sharded.reshard_all()
        self._sharded.call_order_checksum = 0
        self._guard_was_enabled = self._guard.is_enabled
        self._guard.set_enabled(False)
        refuse_gradient_hooks(self._sharded.leaves, self.trainable.names)
        super()._begin_pass(updater)

    def _sending_gradients(self) -> AbstractContextManager[None]:
        gradient_sum = self._reducer.sum

        def send_buckets_of_block(block_index: int) -> None:
            for bucket in list(gradient_sum.unsent):
                if self._sharded.unit_index.get(bucket.parameters[0]) == block_index:
                    gradient_sum.send(bucket)

        return self._sharded.running_backward(send_buckets_of_block)

    def _finish_pass(self, updater: Updater) -> None:
        self._refuse_gradients_on_shards(updater)
        self._sharded.reshard_all()
        super()._finish_pass(updater)
        self._refuse_unfreezing_inside_pass()
        self._guard.set_enabled(self._guard_was_enabled)

    def _call_order_checksum(self) -> float:
        return self._sharded.call_order_checksum

    def _set_gradients(self, bucket: Bucket, total: torch.Tensor, used: set[torch.Tensor]) -> None:
        if not isinstance(bucket, ShardedBucket):
            super()._set_gradients(bucket, total, used)
            return
        for parameter, padded_shard in zip(bucket.parameters, total.split(bucket.shard_sizes), strict=True):
            if parameter in used:
                parameter.grad = torch.empty_like(parameter)
                shard = local_part(parameter.grad)
                shard.view(-1).copy_(padded_shard[: shard.numel()])

    def _add_to_gradient(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        shard = local_part(parameter.grad)
        shard.add_(self._local_part_like(parameter, gradient).to(shard))

    def _unscale(self, scaler: torch.amp.GradScaler, updater: Updater) -> None:
        """Unscale this rank's shards, so that every rank's scaler sees an overflow that occurs on any rank.

        During the call, the optimizer holds the shards as plain tensors. It also holds one extra tensor, whose gradient
        is NaN if any rank has a gradient that is not finite, and 0 otherwise.
        """
        gradients = [local_part(parameter.grad) for parameter in updater.parameters if parameter.grad is not None]
        overflow = torch.zeros(1, device=self._shard_device)
        if gradients:
            # Multiplying by 0 turns a finite sum into 0, and an infinite or NaN sum into NaN.
            overflow.add_(torch.stack([gradient.sum() * 0 for gradient in gradients]).sum())
        dist.all_reduce(overflow, group=self.ranks.dp_group)
        placeholders = []
        for gradient in (*gradients, overflow):
            placeholder = nn.Parameter(gradient)
            placeholder.grad = gradient.detach()
            placeholders.append(placeholder)

        groups = updater.optimizer.param_groups
        real_parameters = [group["params"] for group in groups]
        for index, group in enumerate(groups):
            group["params"] = placeholders if index == 0 else []
        scaler.unscale_(updater.optimizer)
        for group, parameters in zip(groups, real_parameters, strict=True):
            group["params"] = parameters

    # Checks for user code that would silently train wrongly under FSDP

    def _start_watching_weights(self) -> None:
        self._sharded.start_watching_weights()

    def _check_watched_weights(self) -> None:
        changed = self._sharded.stop_watching_weights()
        names = self.ranks.gather_union([self.trainable.names[parameter] for parameter in changed])
        if names:
            raise SurestepError(
                f"The forward pass changes {list_names(names)}, which under FSDP is a temporary copy, so the change "
                "would be lost. Make it a buffer, or change it in on_step_end, or run without fsdp."
            )

    def _refuse_gradients_on_shards(self, updater: Updater) -> None:
        """Raise if autograd has put a gradient on a sharded parameter itself, instead of on its gathered copy."""
        sharded = [parameter for parameter in updater.parameters if parameter in self._sharded.leaves]
        names = [self.trainable.names[parameter] for parameter in sharded if parameter.grad is not None]
        if names:
            raise SurestepError(
                f"The loss has read this rank's shard of {list_names(names)}, and not the full tensor. "
                f"{UNGATHERED_WEIGHT_ADVICE}"
            )

    def _refuse_unfreezing_inside_pass(self) -> None:
        untrained = self._reducer.late_gradients.keys() - self.trainable.current
        if untrained:
            names = sorted(self.trainable.names[parameter] for parameter in untrained)
            raise SurestepError(
                f"{list_names(names)} got a gradient, but is in no optimizer. Under FSDP, change requires_grad between "
                "steps, as in on_step_start, and not inside the forward pass."
            )

    # The update

    def update(self, updater: Updater, accepts: AcceptsNorm | None) -> float | torch.Tensor:
        self._sharded.reshard_all()
        parameters = [parameter for parameter in updater.parameters if parameter.grad is not None]
        self._parameters_with_gradients = parameters
        with self._guard.temporarily(enabled=False):
            masters = {
                parameter: self.master_weights[parameter]
                for parameter in parameters
                if parameter in self.master_weights
            }
            _refuse_moved_shards(masters)
            original_data = {master: master.data for master in masters.values()}
            self._wait_for_offloaded_copies()
            norm = super().update(updater, accepts)
            # Some optimizers assign to `p.data`, after which a master would no longer share its shard's memory.
            for master, data in original_data.items():
                if master.data_ptr() != data.data_ptr():
                    master.data = data.copy_(master.data)
        return norm

    def _wait_for_offloaded_copies(self) -> None:
        """Wait for the asynchronous copies of offloaded shards to the device, so that the shards can be changed."""
        if self._shard_device.type != self.ranks.device.type:
            torch.accelerator.synchronize()

    def _gradient_norm(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        parts: LocalParts = dict(zip(self._parameters_with_gradients, gradients, strict=True))
        compute_norm = _total_norm_of_full_tensors if self.config.bitwise else _total_norm_of_shards
        return compute_norm(parts, self.ranks).to(self._shard_device)

    def parameter_norms(self, updater: Updater) -> ParameterNorms:
        parameters: list[torch.Tensor] = [parameter for parameter in updater.parameters if parameter.requires_grad]
        weights = {parameter: local_part(parameter) for parameter in parameters}
        gradients = {parameter: local_part(parameter.grad) for parameter in parameters if parameter.grad is not None}
        weight_norms = {parameter: full.float().norm() for parameter, full in _gather_parts(weights, self.ranks)}
        grad_norms = {parameter: full.float().norm() for parameter, full in _gather_parts(gradients, self.ranks)}
        norms = {}
        for parameter in parameters:
            name = self.trainable.names[parameter]
            norms[name, "weight_norm"] = weight_norms[parameter]
            if parameter in grad_norms:
                norms[name, "grad_norm"] = grad_norms[parameter]
        return norms

    # Weights

    def _local_part_like(self, parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """Return the part of `tensor` that corresponds to what this rank holds of `parameter`."""
        if is_fsdp_shard(parameter) and not is_fsdp_shard(tensor):
            return slice_local_shard(tensor, self.ranks)
        return local_part(tensor)

    def _gather_like(self, parameter: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
        """Return the full tensor of which `part` is this rank's piece. `part` is sharded only if `parameter` is."""
        return gather_full_tensor(parameter, part, self.ranks) if is_fsdp_shard(parameter) else part

    def _gather_to_rank0(self, parameter: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
        full = self._gather_like(parameter, part)
        return full.cpu() if self.ranks.rank == 0 else torch.empty(0)

    def shards(self) -> list[Shard]:
        shards = super().shards()
        for shard in shards:
            if is_fsdp_shard(self.trainable.by_name[shard.name]):
                shard.span = local_span(shard.shape, self.ranks)
        return shards

    def join_shards(self, shard: Shard, values: torch.Tensor) -> torch.Tensor:
        return self._gather_to_rank0(self.trainable.by_name[shard.name], values)

    def gather_parameter(self, parameter: torch.Tensor) -> AbstractContextManager[torch.Tensor]:
        return nullcontext(self._gather_like(parameter, local_part(parameter)))

    @contextmanager
    def _resharded(self) -> Iterator[None]:
        """Inside this context nothing is gathered. Afterwards the root is gathered again, if it is needed."""
        self._sharded.reshard_all()
        self._wait_for_offloaded_copies()
        yield
        if self._is_in_pass_or_evaluation():
            self._sharded.root.unshard()

    @contextmanager
    def changing_shards(self) -> Iterator[None]:
        with self._resharded(), self.master_weights.modifying():
            yield

    @contextmanager
    def standing_in_for(self, parameters: Sequence[torch.Tensor]) -> Iterator[StandIns]:
        if not self._reducer.is_between_passes:
            raise SurestepError(
                f"FSDP cannot gather the full weights in the middle of a micro-batch. {UNGATHERED_WEIGHT_ADVICE}"
            )
        parts: LocalParts = {parameter: local_part(parameter) for parameter in parameters if is_fsdp_shard(parameter)}
        with self._guard.temporarily(enabled=False), self._resharded():
            stand_ins = {parameter: full.clone() for parameter, full in _gather_parts(parts, self.ranks)}
            with self._guard.temporarily(enabled=True):  # The block may use other parameters too.
                yield stand_ins | {self.autograd_leaf(parameter): full for parameter, full in stand_ins.items()}
            for parameter, full in stand_ins.items():
                parts[parameter].copy_(slice_local_shard(full, self.ranks))

    def live_state_dict(self, include_frozen: bool = True) -> StateDict:
        self._sharded.reshard_all()
        return super().live_state_dict(include_frozen)

    def full_state_dict(self, include_frozen: bool) -> StateDict:
        return self._gather_state_dict(include_frozen, include_trained=True)

    def _gather_state_dict(self, include_frozen: bool, *, include_trained: bool) -> StateDict:
        """Gather the state dict to rank 0's host memory, one tensor at a time.

        `include_frozen` says whether to include the parameters that never train, and `include_trained` whether to
        include the sharded parameters that do. Replicated tensors do not depend on `include_trained`.
        """
        self.master_weights.copy_edits_from_model()
        gathered: dict[torch.Tensor, torch.Tensor] = {}  # With this, tied weights stay one tensor.
        state = {}
        with self._resharded():
            for name, value in self.live_state_dict(include_frozen).items():
                if not is_fsdp_shard(value):
                    state[name] = self._value_to_save(value)
                elif include_trained or value not in self.master_weights:  # Only trained parameters have a master.
                    if value not in gathered:
                        shard = local_part(self.master_weights.get(value, value))
                        gathered[value] = self._gather_to_rank0(value, shard)
                    state[name] = gathered[value]
        return state

    def load_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        # This avoids `load_state_dict`, after which FSDP's shards may no longer share memory with their masters.
        with self.changing_shards():
            for name, tensor in self.live_state_dict().items():
                if name not in weights:
                    continue
                module_name, _, attribute = name.rpartition(".")
                if attribute == "_extra_state":
                    self.model.get_submodule(module_name).set_extra_state(weights[name])
                else:
                    target = self.master_weights[tensor] if tensor in self.master_weights else tensor  # noqa: SIM401
                    local_part(target).copy_(self._local_part_like(tensor, weights[name]))

    # Checkpoints. Each rank's file holds its shards of the trained weights and of the optimizers' state, and the
    # weights file holds all else. `torch.distributed.checkpoint` is not used, because its metadata is a pickle.

    def layout(self) -> ParallelLayout:
        return {**super().layout(), "fsdp": True}

    def _describe_parallelism(self) -> list[str]:
        block_count = len(self._sharded.blocks)
        phrases = [f"FSDP2 in {block_count} blocks" if block_count else "FSDP2 in one piece"]
        if self.config.fsdp_offload:
            phrases.append("offloaded")
        if self.config.bitwise:
            phrases.append("bitwise")
        return phrases

    def describe_shards(self) -> list[ShardEntry]:
        # A replicated parameter has no `span` (its range within the full tensor), and only rank 0 lists it.
        return [shard.describe() for shard in self.shards() if shard.span is not None or self.ranks.rank == 0]

    def weights_for_checkpoint(self) -> StateDict:
        return self._gather_state_dict(self.model_format.saves_frozen, include_trained=False)

    def tensor_files(self) -> dict[str, object]:
        weights = self.weights_for_checkpoint()
        entries: list[StateDict] = [
            {"state_dict": updater.optimizer.state_dict(), "weights": {}} for updater in self.updaters
        ]
        for shard in self.shards():
            entries[shard.optimizer]["weights"][shard.slot] = shard.values
        files: dict[str, object] = {fsdp_file(Path(), self.ranks.rank).name: entries}
        if self.ranks.rank == 0:
            files[WEIGHTS_FILE] = weights
        return files

    def save_state(self, folder: Path, large: Mapping[str, object] | None) -> None:
        super().save_state(folder, large)
        if large is not None:
            path = fsdp_file(folder, self.ranks.rank)
            torch.save(large[path.name], path)

    def can_load(self, layout: ParallelLayout) -> bool:
        return layout == self.layout()

    def load_state(self, folder: Path) -> None:
        super().load_state(folder)
        entries = load_mapped(fsdp_file(folder, self.ranks.rank))
        with self.changing_shards():
            for shard in self.shards():
                shard.values.copy_(entries[shard.optimizer]["weights"][shard.slot])
        for updater, entry in zip(self.updaters, entries, strict=True):
            updater.optimizer.load_state_dict(entry["state_dict"])


def _refuse_moved_shards(masters: Mapping[nn.Parameter, torch.Tensor]) -> None:
    """Raise if a master that should share its parameter's memory no longer does, so that the update would be lost."""
    for parameter, master in masters.items():
        should_share = parameter.dtype == master.dtype and master.numel() > 0
        if should_share and local_part(parameter).data_ptr() != master.data_ptr():
            raise SurestepError(
                "FSDP has reallocated its shards, which load_state_dict() and to() can cause, so the optimizer no "
                "longer updates them. Make that call before you create the Trainer, or load weights with init_from or "
                "trainer.load()."
            )


def _gather_parts(parts: LocalParts, ranks: Ranks) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each parameter with its full tensor, gathering one bucket at a time. Collective."""
    sharded = []
    for parameter, part in parts.items():
        if is_fsdp_shard(parameter):
            sharded.append(parameter)
        else:
            yield parameter, part
    for members in split_into_buckets(sharded):
        bucket = ShardedBucket(members, ranks)
        full_tensors = bucket.gather(bucket.make_row([parts[parameter] for parameter in members]))
        for parameter, full in zip(members, full_tensors, strict=True):
            yield parameter, full.to(parts[parameter].dtype)


def _total_norm_of_full_tensors(parts: LocalParts, ranks: Ranks) -> torch.Tensor:
    """Return the total norm, bit-identical to one process's. Summing over shards would round differently."""
    norms = {parameter: torch.linalg.vector_norm(full) for parameter, full in _gather_parts(parts, ranks)}
    return torch.linalg.vector_norm(torch.stack([norms[parameter] for parameter in parts]))


def _total_norm_of_shards(parts: LocalParts, ranks: Ranks) -> torch.Tensor:
    """Return the total norm from each rank's sum of squares, with one all-reduce."""
    # Only the first rank counts a replicated parameter.
    counted = [part for parameter, part in parts.items() if is_fsdp_shard(parameter) or ranks.dp_rank == 0]
    sum_of_squares = torch.zeros(1, device=ranks.device)
    for device in dict.fromkeys(part.device for part in counted):  # With offloading, there are two devices.
        norms = foreach_norm([part for part in counted if part.device == device])
        sum_of_squares += torch.stack(tuple(norms)).float().square().sum().to(sum_of_squares)
    dist.all_reduce(sum_of_squares, group=ranks.dp_group)
    return sum_of_squares[0].sqrt()
