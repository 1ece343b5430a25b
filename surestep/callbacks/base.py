"""Calls the hooks of a run's callbacks, and saves their states by name.

Notices what a hook changes on the Trainer that cannot reach the run.

The hooks that a callback may have. They run on every rank.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Subset

from .. import seeding
from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger

log = WrappedLogger(__name__)


if TYPE_CHECKING:
    from ..engine import Trainer


class Callback:
    """Override the hooks that you need. `trainer.batch` and `trainer.output` are the last micro-batch's."""

    @property
    def name(self) -> str:
        """What `state_dict()` is saved under. Set it to tell two callbacks of one class apart."""
        return vars(self).get("name", type(self).__name__)

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    def on_setup(self, trainer: "Trainer") -> None:
        """While the Trainer is made, before it looks for a checkpoint or builds an optimizer."""

    def on_train_start(self, trainer: "Trainer") -> None:
        """At every launch, after any checkpoint is loaded."""

    def on_epoch_start(self, trainer: "Trainer") -> None:
        """Before an epoch's first step. A resume in mid-epoch does not repeat it."""

    def on_step_start(self, trainer: "Trainer") -> None:
        """Before a step."""

    def on_before_update(self, trainer: "Trainer") -> None:
        """When the step's gradient is complete and not yet clipped."""

    def on_step_end(self, trainer: "Trainer") -> None:
        """After the update."""

    def on_eval_start(self, trainer: "Trainer") -> None:
        """In eval mode, with the averaged weights if there are any."""

    def on_eval_end(self, trainer: "Trainer") -> None:
        """Still in eval mode. The figures are in `trainer.figures`."""

    def on_log(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        """Once in a step that logged or evaluated, with its new figures, such as "eval/loss"."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """After an epoch's last step and its eval, before its save."""

    def on_save(self, trainer: "Trainer") -> None:
        """When `trainer.last_checkpoint` is whole. Training waits for that only if a callback has this hook."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """After the last save and export. `trainer.finished` is false if the run was stopped."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors, numbers, text, lists and dicts to keep in checkpoints. Rank 0's are given back to all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict()` returned."""


class Observer(Callback):
    """One of surestep's own that changes nothing in the training. A replay leaves it out."""


# A hook's place here seeds its random draws: add new ones at the end.
HOOKS = (
    "on_train_start", "on_epoch_start", "on_step_start", "on_before_update", "on_step_end", "on_eval_start",
    "on_eval_end", "on_log", "on_epoch_end", "on_save", "on_train_end", "on_setup",
)  # fmt: skip


FIXED = ("model", "train_dataset", "optimizer", "lr_scheduler")  # The run's parts were built from these.
WRAPPERS = {DataLoader: "dataset", Subset: "dataset", ConcatDataset: "datasets[i]", ChainDataset: "datasets[i]"}


class TrainerEditCheck:
    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self.attributes = attributes  # The Trainer's, as they change.
        self._said: set[str] = set()

    def look(self) -> tuple[list[Any], set[str]]:
        data = self.attributes.get("train_dataset")
        return list(map(self.attributes.get, FIXED)), set(vars(data)) if type(data) in WRAPPERS else set()

    def warn(self, hook: str, before: tuple[list[Any], set[str]]) -> None:
        parts, names = self.look()
        for name, old, new in zip(FIXED, before[0], parts, strict=True):
            if old is not None and new is not old:
                self._once(f"{hook} has replaced trainer.{name}, but the run keeps the old one. Change that one.")
        for name in names - before[1] if before[1] else ():
            kind = type(self.attributes["train_dataset"])
            self._once(
                f'{hook} has set "{name}" on trainer.train_dataset, which is a {kind.__name__} and does not use it. '
                f"Set it on trainer.train_dataset.{WRAPPERS[kind]}."
            )

    def _once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)


if TYPE_CHECKING:
    from ..engine import Trainer


class CallbackList:
    """Owns the list of callbacks, in the order in which they are called."""

    def __init__(self, trainer: "Trainer", callbacks: Sequence[Callback]) -> None:
        self.trainer = trainer
        self._in_vain = TrainerEditCheck(vars(trainer))
        self.all = list(callbacks)
        for callback in self.all:
            if not isinstance(callback, Callback):
                raise SurestepError(f"callbacks holds {callback!r}, which is not an instance of surestep.Callback.")
            for method in dir(callback):
                if method.startswith("on_") and method not in HOOKS and callable(getattr(callback, method)):
                    raise SurestepError(
                        f"{callback.name}.{method} is not a hook, and would never run.{did_you_mean(method, HOOKS)}"
                    )
        self._hooks = {
            hook: [
                getattr(each, hook)
                for each in self.all
                if getattr(getattr(each, hook), "__func__", None) is not getattr(Callback, hook)
            ]
            for hook in HOOKS
        }
        self._stateful = [each for each in self.all if type(each).state_dict is not Callback.state_dict]
        for name, count in Counter(each.name for each in self._stateful).items():
            if count > 1:
                raise SurestepError(f'{count} callbacks with state are named "{name}". Give each its own `name`.')

    def listening(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    @property
    def has_epoch_hooks(self) -> bool:
        return self.listening("on_epoch_start") or self.listening("on_epoch_end")

    def fire(self, hook: str, *arguments: Any) -> None:
        if methods := self._hooks[hook]:
            trainer = self.trainer
            # So that a hook draws the same numbers after a resume.
            seeding.reseed(trainer.config.seed, seeding.HOOK, trainer.train_state["step"], HOOKS.index(hook))
            before = self._in_vain.look()
            for method in methods:
                is_ours = hook == "on_setup" or str(getattr(method, "__module__", "")).startswith("surestep.")
                with nullcontext() if is_ours else trainer.backend.running_users_code():
                    method(trainer, *arguments)
            self._in_vain.warn(hook, before)

    def state_dict(self) -> dict[str, Any]:
        return {callback.name: callback.state_dict() for callback in self._stateful}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for callback in self._stateful:
            if callback.name in states:
                callback.load_state_dict(states[callback.name])
