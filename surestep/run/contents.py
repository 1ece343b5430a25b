"""What a checkpoint holds beside the model and the optimizers. The names are part of the run folder's format."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

from ..backend.sharded_state import loaded_in_shards, saved_whole
from ..data.sharded_stream import ShardedPlan
from ..storage.checkpoint import CALLBACKS, STATE
from . import corrections
from .checkpointer import Part
from .ending import Ender
from .identity import Identity


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> None: ...


class Hooks(Stateful, Protocol):
    def listening(self, hook: str, /) -> bool: ...


def checkpoint_parts(
    ender: Ender,
    identity: Identity,
    meter: Stateful,
    callbacks: Hooks,
    recipe: dict[str, Any],
) -> list[Part]:
    folder, progress = ender.folder, ender.folder.progress
    backend, feed, settings = identity.backend, identity.feed, identity.settings
    conditions = identity.conditions
    has_epoch_hooks = callbacks.listening("on_epoch_start")

    def stream_position() -> Any:
        position = progress.stream_position
        return feed.plan.to_save(position) if isinstance(feed.plan, ShardedPlan) else position

    def set_stream_position(position: Any) -> None:
        progress.stream_position = position

    return [
        Part(STATE, "trained", backend.trained.state_dict),  # It is loaded before the optimizers.
        Part(STATE, None, progress.state_dict, progress.load_state_dict),
        Part(STATE, "meter", meter.state_dict, meter.load_state_dict),
        Part(STATE, None, settings.state_dict, settings.load_state_dict),
        Part(
            CALLBACKS,
            None,
            partial(saved_whole, backend, callbacks.state_dict),
            partial(loaded_in_shards, backend, callbacks.load_state_dict),
        ),
        Part(CALLBACKS, "stream position", stream_position, set_stream_position),
        Part(STATE, None, identity.state_dict, identity.load_state_dict),
        Part(STATE, None, corrections.applied, partial(corrections.warn_of_new_ones, identity, has_epoch_hooks)),
        Part(STATE, None, conditions.state_dict, conditions.load_state_dict),
        # These are read before the run is built, or before anything is loaded.
        Part(STATE, None, lambda: folder.lineage.stamp()),
        Part(STATE, "task", lambda: folder.launch.settled),
        Part(STATE, "ending", ender.ending),
        Part(STATE, "eval_data", identity.eval_data),
        Part(STATE, "adopted", lambda: recipe),
        Part(STATE, "batch_size", lambda: feed.sizes.batch_size),
        Part(STATE, "identity", identity.sizes),
        Part(STATE, "layout", backend.layout),
    ]
