"""FSDP2: each rank holds and steps its rows of every parameter. Import it only through `backend/__init__.py`.

Norms of tensors of which each rank holds some rows. `parts` maps a parameter to this rank's part of one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from torch.nn import Parameter

from ..optim.build import Updater
from ..optim.parameters import Replaced
from ..storage.shards import WEIGHTS, Shard, fsdp_file, load_mapped
from ..storage.tensors import is_fsdp_shard, local_part
from .bitwise import BitwiseBackend
from .fsdp_checks import (
    DTensorGuard,
    explaining_shards,
    refuse_edited,
    refuse_gradients_on_shards,
    refuse_hooks,
    refuse_model,
    refuse_moved,
    refuse_thawed,
    try_optimizers,
)
from .fsdp_model import ShardedModel
from .launcher_config import LaunchConfig
from .model import UserModel
from .optimizer_step import foreach_norm
from .ordered_sum import Bucket, FlatBucket, GradientSum, ShardBucket, grouped, rows_of, span_of, whole_of
from .ranks import Ranks
from .trainable import BuildTrainable

Parts = Mapping[Any, torch.Tensor]


def _wholes(parts: Parts, ranks: Ranks) -> Iterator[tuple[Any, torch.Tensor]]:
    """A bucket at a time."""
    yield from ((each, part) for each, part in parts.items() if not is_fsdp_shard(each))
    for members in grouped(filter(is_fsdp_shard, parts)):
        bucket = ShardBucket(members, ranks)
        wholes = bucket.wholes(bucket.row_of([parts[each] for each in members]))
        yield from ((each, whole.to(parts[each].dtype)) for each, whole in zip(members, wholes, strict=True))


def joint_norm(parts: Parts, ranks: Ranks, of_wholes: bool) -> torch.Tensor:
    """`of_wholes` gathers them, for the bits of one process: a sum over the ranks' parts depends on the cuts."""
    if of_wholes:
        norms = {each: torch.linalg.vector_norm(whole) for each, whole in _wholes(parts, ranks)}
        return torch.linalg.vector_norm(torch.stack([norms[each] for each in parts]))
    mine = [part for each, part in parts.items() if is_fsdp_shard(each) or ranks.rank == 0]
    squares = torch.zeros(1, device=ranks.device)
    for device in dict.fromkeys(part.device for part in mine):
        own = foreach_norm([part for part in mine if part.device == device])
        squares += torch.stack(tuple(own)).float().square().sum().to(squares)
    dist.all_reduce(squares)
    return squares[0].sqrt()


def by_parameter(
    parameters: Sequence[Any], names: Mapping[Any, str], ranks: Ranks
) -> dict[tuple[str, str], torch.Tensor]:
    training = [each for each in parameters if each.requires_grad]
    kinds = {
        "weight_norm": {each: local_part(each) for each in training},
        "grad_norm": {each: local_part(each.grad) for each in training if each.grad is not None},
    }
    found = {(each, kind): whole.float().norm() for kind in kinds for each, whole in _wholes(kinds[kind], ranks)}
    return {(names[each], kind): found[each, kind] for each in training for kind in kinds if (each, kind) in found}


class FSDPBackend(BitwiseBackend):
    """Single numbers and a loss module's parameters stay whole on every rank."""

    shards_model = True
    shards_optimizer = True
    has_dtensors = True

    def __init__(self, ranks: Ranks, options: LaunchConfig, model: UserModel, build_trained: BuildTrainable) -> None:
        self._reshards = options.reshards
        self._evaluating = 0
        self._guard = DTensorGuard(ranks, options.config.bitwise)
        self._was_guarding = False  # Before the pass that is being run.
        self.home = torch.device("cpu") if options.config.fsdp_offload else ranks.device  # Of the shards.
        self._stepped: list[Parameter] = []  # Those with a gradient, in the update that is being made.
        super().__init__(ranks, options.config, model, build_trained)
        self.sharded.keeps_root = lambda: bool(self._evaluating) or not self._reduction.is_between_passes

    def shard_model(self, model: UserModel) -> Replaced:
        refuse_model(model.whole, self.config, self.ranks)
        if not dist.is_initialized():  # One process, which may still want to offload.
            kind = dist.get_default_backend_for_device(self.ranks.device)
            dist.init_process_group(kind, store=dist.HashStore(), rank=0, world_size=1)
        self.sharded = ShardedModel(model, self.ranks, self.config, self._reshards)
        self.sharded.start()
        return self.sharded.replaced

    def before_prepare(self) -> None:
        super().before_prepare()
        self.sharded.retire_replaced()
        try_optimizers(self.updaters, self.config, self.home)
        for updater in self.updaters:  # Some optimizers make their state before the first step.
            for parameter, state in updater.optimizer.state.items():
                for key, value in state.items():
                    if is_fsdp_shard(parameter) and torch.is_tensor(value) and value.shape == parameter.shape:
                        state[key] = self._my_rows(parameter, value).to(self.home, copy=True)

    def _my_rows(self, parameter: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        if is_fsdp_shard(whole) or not is_fsdp_shard(parameter):
            return local_part(whole)
        return rows_of(whole, self.ranks)

    def prepare(self, model: torch.nn.Module, pairs: list[Any]) -> Sequence[Any]:
        # The Accelerator is not told of the optimizers: it would save rank 0's state for all.
        self.sharded.call = partial(self._with_autocast(model))
        prepared: list[Any] = [self.sharded]
        for updater in self.updaters:
            prepared.append(AcceleratedOptimizer(updater.optimizer, False, self.ranks.accelerator.scaler))
            prepared.append(self.ranks.accelerator.prepare_scheduler(updater.scheduler))
        return prepared

    def _keep_masters(self) -> None:
        self.masters.add(self.trained.ever, widens=not (self.scaler or self.config.pure_bf16))

    def leaf_of(self, parameter: torch.Tensor) -> torch.Tensor:
        return self.sharded.leaves.get(parameter, parameter)

    def _make_sum(self, parameters: Sequence[Parameter]) -> GradientSum:
        by_unit = defaultdict(list)
        for parameter in parameters:
            by_unit[self.sharded.unit_of.get(parameter)].append(parameter)
        buckets = [
            (FlatBucket if unit is None else ShardBucket)(members, self.ranks)
            for unit, its_own in by_unit.items()
            for members in grouped(its_own, math.inf)
        ]
        return GradientSum(buckets, self.ranks, self.leaf_of, self.config.bitwise, self.home)

    @contextmanager
    def training(self) -> Iterator[None]:
        if reset := getattr(self.sharded.root, "reset_iter_state", None):  # After a step that failed.
            reset()
        try:
            with super().training(), explaining_shards():
                yield
        finally:
            self._reduction.forget_pass()
            self.sharded.release()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """What is in no block stays gathered, so that any method of the model can be called, such as generate."""
        self._evaluating += 1
        try:
            self.sharded.root.unshard()
            with explaining_shards(), self._guard.switched(False):
                yield
        finally:
            self._evaluating -= 1
            if not self.sharded.keeps_root():
                self.sharded.release()

    def running_users_code(self) -> AbstractContextManager[None]:
        return self._guard.switched(True)

    # A step

    def begin_micro_batch(self, updater: Updater, is_last: bool, is_dummy: bool) -> None:
        if self._reduction.is_between_passes:
            self.sharded.release()  # A hook may have called the model, and then changed weights or flags.
            self.sharded.calls, self._was_guarding = 0, self._guard.is_on
            self._guard.switch(False)
            refuse_hooks(self.sharded.leaves, self.trained.names)
        super().begin_micro_batch(updater, is_last, is_dummy)
        self.sharded.begin_round()

    def _sending(self) -> AbstractContextManager[None]:
        total, unit_of = self._reduction.sum, self.sharded.unit_of

        def send(block: int) -> None:
            for bucket in [each for each in total.unsent if unit_of.get(each.parameters[0]) == block]:
                total.send(bucket)

        return self.sharded.backward(send)

    def _watch_weights(self) -> None:
        self.sharded.edited = set()

    def _check_weights(self) -> None:
        edited, self.sharded.edited = self.sharded.edited or (), None
        refuse_edited(self.ranks.gather([self.trained.names[each] for each in edited]))

    def _calls(self) -> float:
        return self.sharded.calls

    def _sum_up(self, updater: Updater) -> None:
        refuse_gradients_on_shards([each for each in updater.parameters if each in self.sharded.leaves], self.trained)
        self.sharded.release()
        super()._sum_up(updater)
        refuse_thawed(self._reduction.late.keys() - self.trained.now, self.trained)
        self._guard.switch(self._was_guarding)

    def _hand_over(self, bucket: Bucket, total: torch.Tensor, used: set[Parameter]) -> None:
        if not isinstance(bucket, ShardBucket):
            super()._hand_over(bucket, total, used)
            return
        for parameter, part in zip(bucket.parameters, total.split(bucket.rooms), strict=True):
            if parameter in used:
                parameter.grad = torch.empty_like(parameter)
                rows = local_part(parameter.grad)
                rows.view(-1).copy_(part[: rows.numel()])

    def _add_late(self, parameter: Parameter, gradient: torch.Tensor) -> None:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        rows = local_part(parameter.grad)
        rows.add_(self._my_rows(parameter, gradient).to(rows))

    def _unscale(self, updater: Updater) -> None:
        """The scaler sees plain tensors, and one more that is not finite on any rank if one gradient is not."""
        gradients = {each: local_part(each.grad) for each in updater.parameters if each.grad is not None}
        stand_ins = [Parameter(each) for each in (*gradients.values(), torch.zeros(1, device=self.home))]
        for each in stand_ins:
            each.grad = each.detach()
        if gradients:
            stand_ins[-1].grad.add_(torch.stack([each.sum() * 0 for each in gradients.values()]).sum())  # type: ignore[union-attr]
        dist.all_reduce(stand_ins[-1].grad)
        groups = [(group, group["params"]) for group in updater.optimizer.param_groups]
        for index, (group, _) in enumerate(groups):
            group["params"] = [] if index else stand_ins
        super()._unscale(updater)
        for group, parameters in groups:
            group["params"] = parameters

    def update(self, updater: Updater, accepts: Callable[[float], bool] | None) -> float | torch.Tensor:
        self.sharded.release()
        self._stepped = [each for each in updater.parameters if each.grad is not None]
        with self._guard.switched(False):
            stand_ins = {each: self.masters[each] for each in self._stepped if each in self.masters}
            refuse_moved(stand_ins)
            places = {each: each.data for each in stand_ins.values()}
            self._wait_for_gathers()
            norm = super().update(updater, accepts)
            for stand_in, place in places.items():  # Some optimizers write `p.data = ...`.
                if stand_in.data_ptr() != place.data_ptr():
                    stand_in.data = place.copy_(stand_in.data)
        return norm

    def _wait_for_gathers(self) -> None:
        """The device copies offloaded shards behind the host's back."""
        if self.home.type != self.ranks.device.type:
            torch.accelerator.synchronize()

    def _norm(self, updater: Updater, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        parts = dict(zip(self._stepped, gradients, strict=True))
        return joint_norm(parts, self.ranks, self.config.bitwise).to(self.home)

    def norms(self, updater: Updater) -> dict[tuple[str, str], torch.Tensor]:
        return by_parameter(updater.parameters, self.trained.names, self.ranks)

    # Weights

    def shards(self) -> list[Shard]:
        shards = super().shards()
        for shard in shards:
            if is_fsdp_shard(self.trained.named[shard.name]):
                shard.span = span_of(shard.shape, self.ranks)
        return shards

    def _whole(self, parameter: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return whole_of(parameter, values, self.ranks) if is_fsdp_shard(parameter) else values

    def join(self, shard: Shard, values: torch.Tensor) -> torch.Tensor:
        whole = self._whole(self.trained.named[shard.name], values)
        return whole.cpu() if self.ranks.rank == 0 else torch.empty(0)

    def gathered(self, parameter: torch.Tensor) -> AbstractContextManager[Any]:
        return nullcontext(self._whole(parameter, local_part(parameter)))

    @contextmanager
    def _released(self) -> Iterator[None]:
        self.sharded.release()
        self._wait_for_gathers()
        yield
        if self.sharded.keeps_root():
            self.sharded.root.unshard()

    @contextmanager
    def changing_shards(self) -> Iterator[None]:
        with self._released(), self.masters.changing():
            yield

    def live_tensors(self, frozen: bool = True) -> dict[str, Any]:
        self.sharded.release()
        return super().live_tensors(frozen)

    def whole_weights(self, frozen: bool, trained: bool = True) -> dict[str, Any]:
        self.masters.take_edits()
        joined: dict[int, Any] = {}  # Tied weights stay one tensor.
        weights = {}
        with self._released():
            for name, tensor in self.live_tensors(frozen).items():
                if not is_fsdp_shard(tensor):
                    weights[name] = self.masters.get(tensor, tensor).detach() if torch.is_tensor(tensor) else tensor
                elif trained or tensor not in self.masters:
                    if id(tensor) not in joined:
                        whole = self._whole(tensor, local_part(self.masters.get(tensor, tensor)))
                        joined[id(tensor)] = whole.cpu() if self.ranks.rank == 0 else torch.empty(0)
                    weights[name] = joined[id(tensor)]
        return weights

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        with self.changing_shards():
            # Not through load_state_dict, after which older releases of FSDP move their shards.
            for name, tensor in self.live_tensors().items():
                owner, _, last = name.rpartition(".")
                if name in weights and last == "_extra_state":
                    self.model.get_submodule(owner).set_extra_state(weights[name])
                elif name in weights:
                    local_part(self.masters.get(tensor, tensor)).copy_(self._my_rows(tensor, weights[name]))

    # Checkpoints: each rank's file holds its shards of what is trained, and one plain file holds the rest.

    def weights_for_checkpoint(self) -> dict[str, Any]:
        return self.whole_weights(self.format.saves_frozen, trained=False)

    def large_files(self) -> dict[str, Any]:
        plain = self.weights_for_checkpoint()
        entries: list[dict[str, Any]] = [
            {"state_dict": updater.optimizer.state_dict(), "weights": {}} for updater in self.updaters
        ]
        for shard in self.shards():
            entries[shard.optimizer]["weights"][shard.slot] = shard.values
        return {fsdp_file(Path(), self.ranks.rank).name: entries} | ({WEIGHTS: plain} if self.ranks.rank == 0 else {})

    def save_state(self, folder: Path, large: Mapping[str, Any] | None) -> None:
        super().save_state(folder, large)
        if large is not None:
            path = fsdp_file(folder, self.ranks.rank)
            torch.save(large[path.name], path)

    def load_state(self, folder: Path) -> None:
        super().load_state(folder)
        entries = load_mapped(fsdp_file(folder, self.ranks.rank))
        with self.changing_shards():
            for shard in self.shards():
                shard.values.copy_(entries[shard.optimizer]["weights"][shard.slot])
        for updater, entry in zip(self.updaters, entries, strict=True):
            updater.optimizer.load_state_dict(entry["state_dict"])

    def can_load(self, layout: Mapping[str, Any]) -> bool:
        return layout == self.layout()

    def describe_shards(self) -> list[dict[str, Any]]:
        return [shard.describe() for shard in self.shards() if shard.span is not None or self.ranks.rank == 0]

    def layout(self) -> dict[str, Any]:
        return super().layout() | {"fsdp": True}

    @property
    def layout_in_words(self) -> str:
        processes = "1 process" if self.ranks.dp_size == 1 else f"{self.ranks.dp_size} processes"
        parts = [
            processes,
            f"FSDP2 in {len(self.sharded.blocks)} blocks" if self.sharded.blocks else "FSDP2 in one piece",
        ]
        return ", ".join(parts + ["offloaded"] * self.config.fsdp_offload + ["bitwise"] * self.config.bitwise)
