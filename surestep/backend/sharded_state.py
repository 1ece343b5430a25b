"""A callback's state may hold FSDP's DTensors, such as a copy of the weights. A checkpoint holds them whole."""

from collections.abc import Callable, Mapping
from typing import Any

from ..data.devices import map_tensors
from ..storage.tensors import is_fsdp_shard, local_part
from .base import Backend
from .packing import rows_of, whole_of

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
