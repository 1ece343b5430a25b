"""Keeps a copy of a Trainer's initial state, so that `trainer.explain()` can rerun steps before the first checkpoint.

The command line does not need the copy, because it can rebuild that state by calling the function that made the model.
"""

import copy
from typing import NamedTuple, Protocol

import torch

from ..backend import Backend
from ..data.containers import map_tensors
from ..state import Progress
from ..user_types import StateDict
from .base import CallbackList
from .companions import CompanionCheck
from .ema import EMA, ScheduleFree

MAX_BYTES = 256 << 20  # A model whose weights take more than this is not copied.


class _Stateful(Protocol):
    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict, /) -> object: ...


class _Copy(NamedTuple):
    step: int
    weights: StateDict
    states: list[StateDict]  # One for each of the stateful objects.


class InitialState:
    """Holds the initial weights and states in host memory, if the model is small and nothing is sharded."""

    def __init__(self, backend: Backend, callbacks: CallbackList, progress: Progress, keep_copy: bool) -> None:
        self.backend = backend
        self.callbacks = callbacks
        self.progress = progress
        # Whether the Trainer is no longer in its initial state, because it has trained or loaded other weights.
        self.has_changed = False
        self._may_copy = keep_copy and not backend.shards_optimizer
        self._copy: _Copy | None = None

    @property
    def has_copy(self) -> bool:
        """Whether `restore` can be called."""
        return self._copy is not None

    def capture(self) -> None:
        """Make the copy. Call this before anything changes the weights; only the first call has an effect."""
        if self.has_changed:
            return
        self.has_changed = True
        if not self._may_copy:
            return
        includes_frozen = self.backend.model_format.saves_frozen
        tensors = filter(torch.is_tensor, self.backend.live_state_dict(includes_frozen).values())
        if sum(tensor.numel() * tensor.element_size() for tensor in tensors) > MAX_BYTES:
            return
        try:
            states = [copy.deepcopy(stateful.state_dict()) for stateful in self._list_stateful_objects()]
        except Exception:  # A user's callback may have no state before its on_train_start.
            return
        weights = self.backend.full_state_dict(includes_frozen)
        host_weights = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), weights)
        self._copy = _Copy(self.progress.step, host_weights, states)

    def restore(self) -> None:
        """Put the model, the optimizers, the callbacks and the progress back to the copy."""
        assert self._copy is not None
        backend = self.backend
        # First undo any unfreezing, so that the optimizers have the parameter groups that their saved states expect.
        backend.trainable.undo_additions_since({})
        backend.trainable.load_state_dict({}, self._copy.step)
        backend.master_weights.keep_only(backend.trainable.ever_trained)
        with backend.master_weights.in_optimizers(backend.updaters):
            for stateful, state in zip(self._list_stateful_objects(), copy.deepcopy(self._copy.states), strict=True):
                stateful.load_state_dict(state)
        backend.load_weights(self._copy.weights)
        self.progress.stream_position = None
        for callback in self.callbacks.all:
            if isinstance(callback, EMA | ScheduleFree):
                callback.discard_average()

    def _list_stateful_objects(self) -> list[_Stateful]:
        objects: list[_Stateful] = [self.progress]
        for updater in self.backend.updaters:  # Each is one optimizer with its learning rate scheduler.
            objects += [updater.optimizer, updater.scheduler]
        for callback in self.callbacks.all:
            # The initial state of these three is computed from the weights, so it needs no copy.
            if not isinstance(callback, EMA | ScheduleFree | CompanionCheck):
                objects.append(callback)
        if self.backend.scaler:
            objects.append(self.backend.scaler)
        return objects
