"""Loading a checkpoint that any layout wrote into the layout that runs now.

A callback's state may hold FSDP's DTensors, such as a copy of the weights. A checkpoint holds them whole.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..backend import Backend
from ..backend.ordered_sum import rows_of, whole_of
from ..data.containers import map_tensors
from ..messages import WrappedLogger
from ..optim.build import Updater
from ..optim.user import JointOptimizer
from ..storage.shards import SavedTensors, Shard, load_mapped, numbered
from ..storage.tensors import is_fsdp_shard, local_part

log = WrappedLogger(__name__)


MARK = "was sharded by FSDP"


def saved_whole(backend: Backend, state_dict: Callable[[], Any]) -> Any:
    def whole(tensor: Any) -> Any:
        if not is_fsdp_shard(tensor):
            return tensor
        if not tensor.placements[0].is_shard(0):
            return tensor.full_tensor()
        values = whole_of(tensor, local_part(tensor), backend.ranks)
        return {MARK: values.cpu() if backend.ranks.rank == 0 else None}

    return map_tensors(whole, state_dict()) if backend.config.fsdp else state_dict()


def _placed(backend: Backend, value: Any) -> Any:
    if isinstance(value, Mapping) and MARK in value:
        like = next(filter(is_fsdp_shard, backend.trained.names), None)
        if like is None:
            return value[MARK].to(backend.ranks.device, copy=True)
        whole, mine = value[MARK], rows_of(value[MARK], backend.ranks).to(like.device, copy=True)
        return type(like).from_local(mine, like.device_mesh, like.placements, shape=whole.shape, stride=whole.stride())
    if isinstance(value, dict):
        value.update({key: _placed(backend, each) for key, each in value.items()})
    elif type(value) in (list, tuple):
        return type(value)(_placed(backend, each) for each in value)
    return value


def loaded_in_shards(backend: Backend, load_state_dict: Callable[[Any], None], state: Any) -> None:
    load_state_dict(_placed(backend, state))


def restore(backend: Backend, folder: Path, layout: dict[str, Any]) -> None:
    backend.masters.keep_only(backend.trained.ever)
    backend.before_loading()
    with backend.masters.in_optimizers(backend.updaters):
        _restore(backend, folder, layout)


def _restore(backend: Backend, folder: Path, layout: dict[str, Any]) -> None:
    ranks, saved = backend.ranks, SavedTensors(folder)
    saved_shards = saved.by_rank[ranks.rank] if ranks.rank < len(saved.by_rank) else []
    mine = backend.describe_shards()
    names = {shard["name"] for shard in mine}  # An earlier release also listed the frozen ones that an optimizer held.
    if all(ranks.gather(backend.can_load(layout) and [each for each in saved_shards if each["name"] in names] == mine)):
        backend.load_state(folder)
        for updater in backend.updaters:
            _take_loaded_state(updater, is_mapped=not backend.zero_stage)
    else:
        if layout | {"groups": None} != backend.layout() | {"groups": None} or backend.zero_stage:
            log.info(f"The checkpoint has another layout, and is converted as it loads: now {backend.layout_in_words}.")
        backend.load_weights(saved)
        load_moments(saved, backend.shards(), backend.updaters)
        for index, updater in enumerate(backend.updaters):
            updater.scheduler.load_state_dict(load_mapped(numbered(folder, "scheduler", index)))
        if backend.scaler and (scale := folder / "scaler.pt").exists():  # DeepSpeed keeps its own elsewhere.
            backend.scaler.load_state_dict(load_mapped(scale))
    for updater in backend.updaters:
        updater.reapply_settings()


def _counter_device(updater: Updater, stepped: torch.Tensor) -> torch.device | str:
    """A fused kernel wants its step count beside the weights, and any other on the host."""
    groups = zip(updater.optimizer.param_groups, updater.settings, strict=False)
    is_joint = isinstance(updater.optimizer, JointOptimizer)
    its_own = (settings for group, settings in groups if is_joint and any(each is stepped for each in group["params"]))
    settings = next(its_own, updater.settings[0])
    return stepped.device if settings.get("fused") or settings.get("capturable") else "cpu"


def _take_loaded_state(updater: Updater, is_mapped: bool) -> None:
    """torch placed the state for the optimizer that saved it, and left what stays on the host in the mapped file."""
    for stepped, state in updater.optimizer.state.items():
        for key, value in state.items():
            if key == "step" and torch.is_tensor(value):
                state[key] = value.to(_counter_device(updater, stepped), copy=True)
            elif is_mapped:  # Rotation will delete that file.
                state[key] = map_tensors(lambda each: each.clone() if each.is_cpu else each, value)


def load_moments(saved: SavedTensors, shards: Sequence[Shard], updaters: Sequence[Updater]) -> None:
    """Give each optimizer the saved state of the shards that it steps."""
    for shard in shards:
        if shard.span is not None and not shard.span.size:
            continue
        updater, stepped = updaters[shard.optimizer], shard.tensor
        for key, value in saved.moments(shard.name).items():
            state = updater.optimizer.state[stepped]
            if not torch.is_tensor(value):
                state[key] = value
            elif key == "step" or (value.ndim == 0 and (len(shard.shape) or key in ("mu_product", "eta", "mu"))):
                state[key] = value.to(_counter_device(updater, stepped), copy=True)
            elif shard.span is None:
                state[key] = (
                    torch.empty_like(stepped).copy_(value)
                    if value.shape == stepped.shape
                    else value.to(stepped, copy=True)
                )
            else:
                if key not in state:
                    state[key] = torch.zeros_like(stepped)
                shard.within(state[key]).copy_(shard.cut_from(value))
