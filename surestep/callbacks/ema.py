"""Averaged weights, which replace the training weights in evaluations and in saved models such as best/ and final/.

`EMA` keeps an exponential moving average of its own. `ScheduleFree` handles optimizers that do their own averaging.
Both put their weights into the model inside `applied()`, which `trainer.evaluating()` enters.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from ..backend import Backend
from ..backend.optimizer_step import foreach_lerp
from ..checkpoint.weights import swap_shards
from ..errors import SurestepError
from ..optim.joint import optimizers_in
from ..optim.user_optimizers import is_schedule_free
from ..storage.shards import Shard
from ..storage.weights import SCHEDULE_FREE
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer


class EMA(Callback):
    """An exponential moving average of the trained weights, in fp32, which begins when training does.

    Each rank averages its own shards. A `Shard` is the part of a trained parameter that the rank updates, which is the
    whole parameter unless ZeRO or FSDP has split it.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.shards: list[Shard] = []
        self.average: list[torch.Tensor] = []  # One tensor for each shard. It is empty while there is no average.
        self.is_applied = False
        backend.trainable.listeners.append(self._track_trained_parameters)

    def _track_trained_parameters(self) -> None:
        """Keep one average for each trained parameter. A newly trained parameter's starts at its current value."""
        averages = {shard.name: average for shard, average in zip(self.shards, self.average, strict=False)}
        self.shards = self.backend.shards()
        self.average = [
            averages[shard.name] if shard.name in averages else shard.values.to(torch.float32, copy=True)
            for shard in self.shards
        ]

    def discard_average(self) -> None:
        """Drop the average, because the model has been given other weights that are to be used as they are."""
        self.average = []

    def on_train_start(self, trainer: "Trainer") -> None:
        self._track_trained_parameters()

    def on_step_end(self, trainer: "Trainer") -> None:
        config = trainer.config
        step = trainer.train_state["step"]
        if step % config.ema_interval == 0:
            decay_per_step = min(config.ema_decay, (1 + step) / (config.ema_warmup + step))
            decay = decay_per_step**config.ema_interval
            foreach_lerp(self.average, [shard.values.float() for shard in self.shards], 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the average into the model, and swap the trained weights back on exit. It may be nested."""
        if self.is_applied or not self.average:
            yield
            return
        self.is_applied = True
        try:
            with swap_shards(self.backend, self.average):
                yield
        finally:
            self.is_applied = False

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the average as full tensors by name, so that any parallel setup can load it."""
        if self.is_applied:
            raise SurestepError(
                "save() inside evaluating() would save the EMA weights as the model's own. Call it outside the with "
                "block."
            )
        self._track_trained_parameters()
        pairs = zip(self.shards, self.average, strict=True)
        return {shard.name: self.backend.join_shards(shard, average) for shard, average in pairs}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._track_trained_parameters()
        for shard, average in zip(self.shards, self.average, strict=True):
            average.copy_(shard.cut_from(state[shard.name]) if shard.name in state else shard.values)


def find_schedule_free_optimizers(backend: Backend) -> list[torch.optim.Optimizer]:
    """Return the run's optimizers that have `train()` and `eval()` methods."""
    optimizers = [optimizer for updater in backend.updaters for optimizer in optimizers_in(updater.optimizer)]
    return [optimizer for optimizer in optimizers if is_schedule_free(optimizer)]


class ScheduleFree(Callback):
    """Switches the mode of optimizers such as those of `schedulefree`.

    Such an optimizer computes gradients at one set of weights, while their average is what should be evaluated. Its
    `eval()` writes the averaged weights into the model, and its `train()` changes them back.
    """

    def __init__(self, backend: Backend) -> None:
        self.name = SCHEDULE_FREE
        self.backend = backend
        self.is_training = False
        # The listener runs when training starts, and again whenever a parameter group is added to an optimizer.
        backend.trainable.listeners.append(lambda: self._set_mode(training=True))

    def _set_mode(self, training: bool) -> None:
        self.is_training = training
        with self.backend.master_weights.in_optimizers(self.backend.updaters):
            for optimizer in find_schedule_free_optimizers(self.backend):
                switch_mode = getattr(optimizer, "train" if training else "eval")
                switch_mode()

    def discard_average(self) -> None:
        """Make `applied()` do nothing, because other weights have been loaded that are to be used as they are."""
        self.is_training = False

    def on_train_end(self, trainer: "Trainer") -> None:
        self._set_mode(training=False)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averaged weights into the model, and restore the training weights on exit. It may be nested."""
        if not self.is_training:
            yield
            return
        # Calling `eval()` and then `train()` leaves rounding errors in the weights, and how often a run evaluates must
        # not change its result. So the training weights are restored from a copy.
        weights = [shard.values for shard in self.backend.shards()]
        backups = [weight.to("cpu", copy=True) for weight in weights]
        self._set_mode(training=False)
        try:
            yield
        finally:
            self._set_mode(training=True)
            with self.backend.changing_shards():
                for weight, backup in zip(weights, backups, strict=True):
                    weight.copy_(backup)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the averaged weights, so that `trainer.load("last")` can read them without the optimizer."""
        with self.applied():
            return {
                shard.name: self.backend.join_shards(shard, shard.values).to("cpu", copy=True)
                for shard in self.backend.shards()
            }
