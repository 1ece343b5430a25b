"""What a checkpoint holds beside the model and the optimizers. The names are part of the run folder's format."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import torch

from ..backend import Backend
from ..data.datasets import named_sets
from ..data.feed import Feed
from ..messages import WrappedLogger
from ..state import Progress
from ..storage.checkpoint import CALLBACKS, STATE
from ..storage.tensors import full_shape
from . import corrections
from .checkpointer import Part
from .resume import differences

log = WrappedLogger(__name__)


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> None: ...


def optimizer_kinds(backend: Backend) -> dict[str, str]:
    return {f"optimizer {each.name}".strip(): type(each.optimizer).__name__ for each in backend.updaters}


def identity(backend: Backend, feed: Feed) -> dict[str, Any]:
    """What must not change in a run."""
    tensors = backend.live_tensors(backend.format.saves_frozen)
    shapes = {f"the shape of {name}": list(full_shape(each)) for name, each in tensors.items() if torch.is_tensor(each)}
    return feed.identity() | optimizer_kinds(backend) | shapes


def checkpoint_parts(
    backend: Backend,
    feed: Feed,
    progress: Progress,
    meter: Stateful,
    callbacks: Stateful,
    val_dataset: Any,
    options: dict[str, Any],
    recipe: dict[str, Any],
) -> list[Part]:
    def eval_data() -> dict[str, str]:
        return {name: str(getattr(dataset, "fingerprint", "")) for name, dataset in named_sets(val_dataset).items()}

    def compare_eval_data(saved: dict[str, str]) -> None:
        if saved != eval_data():
            log.warning(
                "The validation data has changed since the checkpoint. best/ and patience compare with old figures."
            )

    def compare_options(saved: dict[str, Any]) -> None:
        now = json.loads(json.dumps(options, default=str))
        known = {key: value for key, value in saved.items() if key in now and key not in ("resume", "work_dir")}
        if changes := differences(known, {key: now[key] for key in known}):
            log.info(f"Changed since the checkpoint: {'; '.join(changes)}.")

    def set_stream_position(position: Any) -> None:
        progress.stream_position = position

    return [
        Part(STATE, None, progress.state_dict, progress.load_state_dict),
        Part(STATE, "meter", meter.state_dict, meter.load_state_dict),
        Part(CALLBACKS, None, callbacks.state_dict, callbacks.load_state_dict),
        Part(CALLBACKS, "stream position", lambda: progress.stream_position, set_stream_position),
        Part(STATE, "eval_data", eval_data, compare_eval_data),
        Part(STATE, "config", lambda: options, compare_options),
        Part(STATE, None, corrections.applied, partial(corrections.warn_of_new_ones, feed)),
        # These are read before the run is built, or before anything is loaded.
        Part(STATE, "adopted", lambda: recipe),
        Part(STATE, "batch_size", lambda: feed.sizes.batch_size),
        Part(STATE, "identity", lambda: identity(backend, feed)),
        Part(STATE, "layout", backend.layout),
    ]
