"""What a back end must do, and the little that all of them do alike.

Accelerate's `save_state` and `load_state`, with the model's weights as the back end gives and takes them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from ..config import Config
from ..optim.build import Updater
from ..optim.parameters import Replaced
from ..storage.shards import WEIGHTS, Shard, load_mapped
from ..storage.tensors import plain_name
from .collectives import batchnorm_layers, synced
from .model import UserModel, broadcast_buffers, compile_in_place, saved_buffers
from .optimizer_step import MasterWeights
from .ranks import Ranks
from .trainable import BuildTrainable


class StateFiles:
    """Owns the two hooks on the Accelerator."""

    def __init__(self, accelerator: Accelerator, weights: Callable[[], Any], load: Callable[[Any], None]) -> None:
        self.accelerator = accelerator
        self.weights = weights
        self.load = load
        accelerator.register_save_state_pre_hook(self._before_saving)
        accelerator.register_load_state_pre_hook(self._before_loading)

    def _before_saving(self, models: list[Any], weights: list[Any], folder: str) -> None:
        weights[:] = [self.weights()]

    def _before_loading(self, models: list[Any], folder: str) -> None:
        models.clear()
        self.load(load_mapped(Path(folder) / WEIGHTS))

    def save(self, folder: Path, weights: Any, left_out: Sequence[Any]) -> None:
        """Accelerate cannot leave an optimizer out, so for those that are `left_out` it writes an empty file."""
        with ExitStack() as stack:
            stack.callback(setattr, self, "weights", self.weights)
            self.weights = lambda: weights
            for wrapper in left_out:
                wrapper.state_dict = dict
                stack.callback(delattr, wrapper, "state_dict")
            # torch's format keeps shared and strided tensors as they are. It is read back with weights_only.
            self.accelerator.save_state(str(folder), safe_serialization=False)


class Backend(ABC):
    """Owns the prepared model and optimizers: how gradients become an update, and where each weight lies."""

    zero_stage = 0
    shards_optimizer = False
    has_dtensors = False
    has_flat_partitions = False
    shards_model = False  # Whether every rank must join each forward pass.
    drops_dummy_gradients = False  # Whether a filler's gradient is thrown away, so that it may be NaN.
    for_eval: torch.nn.Module  # What to call for a forward pass that no backward pass follows.

    def __init__(self, ranks: Ranks, config: Config, model: UserModel, build_trained: BuildTrainable) -> None:
        self.ranks = ranks
        self.config = config
        self.model = model.module
        self.whole = model.whole
        self.format = model.format
        self.averages_over = ranks.dp_size  # What the reduction divides the ranks' sum by.
        self.trained = build_trained(self.shard_model(model))
        self.updaters = self.trained.updaters
        self.masters = MasterWeights()  # Stays empty under ZeRO, which has its own.
        self._synced = batchnorm_layers(self.model) if config.sync_batchnorm else []
        self.before_prepare()
        if config.compile:
            compile_in_place(model.given, config.compile)
        pairs = [part for updater in self.updaters for part in (updater.optimizer, updater.scheduler)]
        prepared = self.prepare(model.given, pairs)
        self.wrapped = prepared[0]
        self.optimizers = prepared[1::2]
        self.schedulers = prepared[2::2]
        self.scaler: torch.amp.GradScaler | None = ranks.accelerator.scaler
        self.state_files = StateFiles(ranks.accelerator, self.weights_for_checkpoint, self.load_weights)
        self._shared_buffers = saved_buffers(self.whole) if ranks.dp_size > 1 else []
        broadcast_buffers(self.whole, self._shared_buffers, ranks.device)

    def shard_model(self, model: UserModel) -> Replaced:
        """Before the optimizers are built. Returns the new parameter for each one that it has replaced."""
        return {}

    def before_prepare(self) -> None:  # noqa: B027
        """Refuse what this back end cannot run, and set the Accelerator up for the rest."""

    def prepare(self, model: torch.nn.Module, pairs: list[Any]) -> Sequence[Any]:
        return self.ranks.accelerator.prepare(model, *pairs)

    def evaluating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def running_users_code(self) -> AbstractContextManager[None]:
        return nullcontext()

    def training(self) -> AbstractContextManager[None]:
        """Around the loop."""
        return synced(self._synced if self.ranks.dp_size > 1 else [])

    @contextmanager
    def preserving_loss_scale(self) -> Iterator[None]:
        """Restore fp16's loss scaler afterwards, so that it does not count the steps of a probe."""
        state = self.scaler.state_dict() if self.scaler else None
        try:
            yield
        finally:
            if self.scaler and state:
                self.scaler.load_state_dict(state)

    # A step

    def cast_inputs(self, batch: Any) -> Any:
        return batch

    def cast_output(self, output: Any) -> Any:
        return output

    def leaf_of(self, parameter: torch.Tensor) -> torch.Tensor:
        """What autograd sees in a parameter's place."""
        return parameter

    @abstractmethod
    def begin_micro_batch(self, updater: Updater, is_last: bool, is_dummy: bool) -> None:
        """Gradients are reduced once a step, with its last micro-batch."""

    @abstractmethod
    def backward(self, loss: torch.Tensor, updater: Updater) -> None:
        """Add to the gradients. A loss that is not finite must make every rank skip the update."""

    def end_pass(self, updater: Updater, step: int) -> None:  # noqa: B027
        """After its last micro-batch. From here on, a step of the user's may read and change the gradients."""

    @abstractmethod
    def finish_gradients(self, updater: Updater) -> None:
        """After this, the gradients are those of the whole step, and not yet clipped."""

    @abstractmethod
    def update(self, updater: Updater, accepts: Callable[[float], bool] | None) -> float | torch.Tensor:
        """Clip and step, unless the gradient's norm is not finite or `accepts` says no to it. Returns that norm."""

    @abstractmethod
    def norms(self, updater: Updater) -> dict[tuple[str, str], torch.Tensor]:
        """Each parameter's "weight_norm" and "grad_norm", before the update."""

    def zero_loss(self) -> torch.Tensor:
        """A zero that reaches every parameter, so that this rank still joins the reduction of each."""
        zero = torch.zeros((), device=self.ranks.device, requires_grad=True)
        reached = [each for updater in self.updaters for each in updater.parameters if self.averages_over > 1]
        return sum((each.sum() * 0.0 for each in reached if each.requires_grad), zero)

    def end_step(self) -> None:
        if self._shared_buffers:
            broadcast_buffers(self.whole, self._shared_buffers, self.ranks.device)

    def nan_unless_finite(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss, with a NaN gradient if it is not finite. The reduction carries that to every rank."""
        if self.ranks.device_is_async:
            return loss * (loss.detach() * 0 + 1)
        return loss if math.isfinite(loss.item()) else loss * math.nan

    # Weights

    @abstractmethod
    def shards(self) -> list[Shard]:
        """This rank's part of each trained parameter."""

    @abstractmethod
    def join(self, shard: Shard, values: torch.Tensor) -> torch.Tensor:
        """All ranks' `values` for one parameter, as one tensor. Rank 0's result counts."""

    @abstractmethod
    def changing_shards(self) -> AbstractContextManager[None]:
        """Write to the shards inside this. Afterwards, the model computes with what they hold."""

    @abstractmethod
    def whole_weights(self, frozen: bool) -> dict[str, Any]:
        """The state dict with whole tensors. Rank 0's result counts."""

    @abstractmethod
    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Load those of the model's tensors that `weights` has."""

    def gathered(self, parameter: torch.Tensor) -> AbstractContextManager[Any]:
        """Gives a frozen parameter whole, on every rank."""
        return nullcontext(parameter)

    def live_tensors(self, frozen: bool = True) -> dict[str, Any]:
        """The state dict as it is, sharded or not."""
        tensors = self.whole.state_dict(keep_vars=True).items()
        saved = ((name, each) for name, each in tensors if self.trained.is_saved(each, frozen))
        return {plain_name(name): tensor for name, tensor in saved if self.format.holds(name)}

    # Checkpoints

    @abstractmethod
    def weights_for_checkpoint(self) -> dict[str, Any]:
        """What goes into the one plain file of weights."""

    def large_files(self) -> dict[str, Any] | None:
        """By name, this rank's files that a copy can stand in for. Their tensors are live. None where nothing can."""
        return None

    @abstractmethod
    def save_state(self, folder: Path, large: Mapping[str, Any] | None) -> None:
        """Write this rank's files. If the `large` ones are not given, they are written afterwards."""

    def before_loading(self) -> None:  # noqa: B027
        """Once it is known which parameters have trained in the checkpoint's run."""

    @abstractmethod
    def load_state(self, folder: Path) -> None:
        """Load files for which `can_load` holds. convert.py loads any others."""

    @abstractmethod
    def can_load(self, layout: Mapping[str, Any]) -> bool:
        """Whether a checkpoint of that layout has the files that this one would write."""

    @abstractmethod
    def write_together(self, write: Callable[[], None]) -> None:
        """Have every rank call `write`, and wait for all."""

    @abstractmethod
    def describe_shards(self) -> list[dict[str, Any]]:
        """Where each parameter lies in this rank's files."""

    def layout(self) -> dict[str, Any]:
        return {
            "world": self.ranks.dp_size,
            "zero_stage": self.zero_stage,
            "precision": self.config.mixed_precision,
            "groups": [updater.group_sizes for updater in self.updaters],
        }

    @property
    def layout_in_words(self) -> str:
        processes = "1 process" if self.ranks.dp_size == 1 else f"{self.ranks.dp_size} processes"
        if self.zero_stage:
            return f"{processes}, ZeRO-{self.zero_stage}"
        return processes if self.ranks.dp_size == 1 else f"{processes}, DDP"
