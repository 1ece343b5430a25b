"""Switches optimizers that have train() and eval(): they train at other weights than those to use.

A moving average of the trained weights, in fp32. Under ZeRO and FSDP each rank averages its own shards.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from ..backend import Backend
from ..backend.optimizer_step import foreach_lerp
from ..checkpoint.weights import exchanged_shards
from ..errors import SurestepError
from ..optim.user import has_modes, optimizers_in
from ..storage.shards import Shard
from ..storage.weights import SCHEDULE_FREE
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer


class EMA(Callback):
    """Owns the average, from the start of training on."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.average: list[torch.Tensor] = []
        self.shards: list[Shard] = []
        self.in_use = False
        backend.trained.listeners.append(self._start)

    def _start(self) -> None:
        """The average of a parameter that has not trained so far is the parameter."""
        known = {shard.name: mean for shard, mean in zip(self.shards, self.average, strict=False)}
        self.shards = self.backend.shards()
        self.average = [
            known[shard.name] if shard.name in known else shard.values.to(torch.float32, copy=True)
            for shard in self.shards
        ]

    def forget(self) -> None:
        """The model has been given other weights, which are to be used as they are."""
        self.average = []

    def on_train_start(self, trainer: "Trainer") -> None:
        self._start()

    def on_step_end(self, trainer: "Trainer") -> None:
        config, step = trainer.config, trainer.train_state["step"]
        if step % config.ema_interval == 0:
            decay = min(config.ema_decay, (1 + step) / (config.ema_warmup + step)) ** config.ema_interval
            foreach_lerp(self.average, [shard.values.float() for shard in self.shards], 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self.in_use or not self.average:
            yield
            return
        self.in_use = True
        try:
            with exchanged_shards(self.backend, self.average):
                yield
        finally:
            self.in_use = False

    def state_dict(self) -> dict[str, Any]:
        if self.in_use:
            raise SurestepError("save() inside evaluating() would save the average as the weights. Call it outside.")
        # Whole tensors by name, so that any layout can take them back.
        self._start()
        return {
            shard.name: self.backend.join(shard, mean) for shard, mean in zip(self.shards, self.average, strict=True)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start()
        for shard, mean in zip(self.shards, self.average, strict=True):
            mean.copy_(shard.cut_from(state[shard.name]) if shard.name in state else shard.values)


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
