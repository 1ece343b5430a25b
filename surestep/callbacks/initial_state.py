"""How a Trainer began, for `trainer.explain()` of a step that no checkpoint comes before.

The command line needs none of this, since it can run the task again.
"""

import copy
from typing import Any

import torch

from ..backend import Backend
from ..data.containers import map_tensors
from ..state import Progress
from .base import CallbackList
from .companions import CompanionCheck
from .ema import EMA, ScheduleFree

MOST_BYTES = 256 << 20
_FOLLOW_THE_WEIGHTS = (EMA, ScheduleFree)


def _on_host(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value)


class InitialState:
    """Owns a copy of the starting state in the host's memory, if the model is small and not sharded."""

    def __init__(self, backend: Backend, callbacks: CallbackList, progress: Progress, is_wanted: bool) -> None:
        self.backend = backend
        self.callbacks = callbacks
        self.progress = progress
        self.is_past = False  # Whether the Trainer has left it.
        self._is_wanted = is_wanted and not (backend.zero_stage or backend.config.fsdp)
        self._kept: dict[str, Any] | None = None

    def _stateful(self) -> list[Any]:
        backend = self.backend
        own = [each for each in self.callbacks.all if not isinstance(each, (*_FOLLOW_THE_WEIGHTS, CompanionCheck))]
        of_updaters = [part for updater in backend.updaters for part in (updater.optimizer, updater.scheduler)]
        return [self.progress, *of_updaters, *own, *([backend.scaler] if backend.scaler else [])]

    def keep(self) -> None:
        """Before anything first changes the weights."""
        was_past, self.is_past = self.is_past, True
        if was_past or not self._is_wanted:
            return
        frozen = self.backend.format.saves_frozen
        tensors = filter(torch.is_tensor, self.backend.live_tensors(frozen).values())
        if sum(each.numel() * each.element_size() for each in tensors) > MOST_BYTES:
            return
        try:
            states = [copy.deepcopy(each.state_dict()) for each in self._stateful()]
        except Exception:  # A user's callback may have no state before its on_train_start.
            return
        self._kept = {"weights": _on_host(self.backend.whole_weights(frozen)), "states": states}

    @property
    def is_kept(self) -> bool:
        return self._kept is not None

    def go_back(self) -> None:
        assert self._kept is not None
        backend, states = self.backend, copy.deepcopy(self._kept["states"])
        backend.trained.take_back_since({})
        backend.trained.load_state_dict({}, states[0]["step"])
        backend.masters.keep_only(backend.trained.ever)
        with backend.masters.in_optimizers(backend.updaters):
            for part, state in zip(self._stateful(), states, strict=True):
                part.load_state_dict(state)
        backend.load_weights(self._kept["weights"])
        self.progress.stream_position = None
        for callback in self.callbacks.all:
            if isinstance(callback, _FOLLOW_THE_WEIGHTS):
                callback.forget()
