"""Switches optimizers that have train() and eval(): they train at other weights than those to use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..backend import Backend
from ..optim.joint import has_modes, optimizers_in
from ..storage.weights import SCHEDULE_FREE
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer


def with_modes(backend: Backend) -> list[Any]:
    return [part for updater in backend.updaters for part in optimizers_in(updater.optimizer) if has_modes(part)]


class ScheduleFree(Callback):
    def __init__(self, backend: Backend) -> None:
        self.name = SCHEDULE_FREE
        self.backend = backend
        self.is_training = False
        backend.trained.listeners.append(lambda: self._switch(True))  # At the start, and for a group that joins.

    def _switch(self, to_training: bool) -> None:
        self.is_training = to_training
        with self.backend.masters.in_optimizers(self.backend.updaters):
            for optimizer in with_modes(self.backend):
                optimizer.train() if to_training else optimizer.eval()

    def forget(self) -> None:
        """The model has been given other weights, which are to be used as they are."""
        self.is_training = False

    def on_train_end(self, trainer: "Trainer") -> None:
        self._switch(False)

    @contextmanager
    def applied(self) -> Iterator[None]:
        if not self.is_training:
            yield
            return
        # The way there and back rounds, and how often a run evaluates must not change its weights.
        live = [shard.values for shard in self.backend.shards()]
        real = [values.to("cpu", copy=True) for values in live]
        self._switch(False)
        try:
            yield
        finally:
            self._switch(True)
            with self.backend.changing_shards():
                for values, source in zip(live, real, strict=True):
                    values.copy_(source)

    def state_dict(self) -> dict[str, Any]:
        """For load("last"), which must not need the optimizer."""
        with self.applied():
            joined = ((shard.name, self.backend.join(shard, shard.values)) for shard in self.backend.shards())
            return {name: values.to("cpu", copy=True) for name, values in joined}
