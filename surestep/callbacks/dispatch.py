"""Calls the hooks of a run's callbacks, and saves their states by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from .. import seeding
from ..errors import SurestepError, did_you_mean
from .base import HOOKS, Callback
from .in_vain import InVain

if TYPE_CHECKING:
    from ..engine import Trainer


class Callbacks:
    """Owns the list of callbacks, in the order in which they are called."""

    def __init__(self, trainer: "Trainer", callbacks: Sequence[Callback]) -> None:
        self.trainer = trainer
        self._in_vain = InVain(vars(trainer))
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
