"""The hooks that a callback may have. They run on every rank."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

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


class Bystander(Callback):
    """One of surestep's own that changes nothing in the training. A replay leaves it out."""


# A hook's place here seeds its random draws: add new ones at the end.
HOOKS = (
    "on_train_start", "on_epoch_start", "on_step_start", "on_before_update", "on_step_end", "on_eval_start",
    "on_eval_end", "on_log", "on_epoch_end", "on_save", "on_train_end", "on_setup",
)  # fmt: skip
