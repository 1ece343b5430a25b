"""`Callback`, which defines the hooks of the training loop, and `CallbackList`, which calls them."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Subset

from .. import seeding
from ..data.generators import OwnGenerators
from ..errors import SurestepError, did_you_mean
from ..user_types import StateDict

if TYPE_CHECKING:
    from ..engine import Trainer


class Callback:
    """The base class for code that runs at fixed points of the training loop. Override the hooks that you need.

    Hooks run on every rank, in the order in which they are listed here, and get the Trainer as their argument.
    `trainer.batch` and `trainer.output` belong to the rank's last micro-batch. A hook may modify the Trainer's `model`,
    `train_dataset`, `optimizer` and `lr_scheduler`, but may not replace them.

    The random generators are seeded from the step before each hook, so a hook draws the same numbers after a resume.
    So are a callback's own generators, unless it has a `state_dict`, which must then contain them.

    Examples:
        ```python
        from surestep import Callback


        class Count(Callback):
            seen = 0

            def on_step_end(self, trainer):
                self.seen += 1

            def state_dict(self):
                return {"seen": self.seen}

            def load_state_dict(self, state):
                self.seen = state["seen"]
        ```
    """

    @property
    def name(self) -> str:
        """The key under which `state_dict()` is saved. The default is the name of the class.

        Since states are saved by name, adding or reordering callbacks never breaks a resume. Set it if two callbacks
        of one class have state.
        """
        return vars(self).get("name", type(self).__name__)

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    def on_setup(self, trainer: "Trainer") -> None:
        """Called while the Trainer is being created, before it looks for a checkpoint or builds an optimizer.

        The Trainer has `model`, `accelerator`, `work_dir` and the datasets. Its `config` still lacks the values that
        come from a checkpoint or from your DataLoader.
        """

    def on_train_start(self, trainer: "Trainer") -> None:
        """Called at the start of every `train()`, after any checkpoint is loaded."""

    def on_epoch_start(self, trainer: "Trainer") -> None:
        """Called before an epoch's first batches are loaded. A resume in mid-epoch does not call it again."""

    def on_step_start(self, trainer: "Trainer") -> None:
        """Called before each step."""

    def on_before_update(self, trainer: "Trainer") -> None:
        """Called when the step's gradients are complete, and not yet clipped.

        Under DeepSpeed, read a gradient with `deepspeed.utils.safe_get_full_grad`. Under FSDP it is a DTensor.
        """

    def on_step_end(self, trainer: "Trainer") -> None:
        """Called after the optimizer's update."""

    def on_eval_start(self, trainer: "Trainer") -> None:
        """Called before an evaluation, inside `trainer.evaluating()`.

        The model is in eval mode, with the averaged weights if there are any. A change of a module's mode is undone
        after the evaluation, so make a lasting one in `on_log`.
        """

    def on_eval_end(self, trainer: "Trainer") -> None:
        """Called after an evaluation, still inside `trainer.evaluating()`. Its metrics are in `trainer.figures`."""

    def on_log(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        """Called once in each step that has logged or evaluated. `best/` is already up to date with the new metrics.

        Args:
            trainer: The Trainer.
            figures: The new metrics, by names such as `train/loss` and `eval/loss`.
        """

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """Called after an epoch's last step and its evaluation, and before its save."""

    def on_save(self, trainer: "Trainer") -> None:
        """Called when `trainer.last_checkpoint` is fully written.

        Saving normally finishes in the background. If a callback overrides this hook, training waits for it instead.
        """

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called after the last save and export. `trainer.finished` is false if the run stopped before its end."""

    def state_dict(self) -> StateDict:
        """Return the state to keep in a checkpoint. Rank 0's state is the one that is saved.

        Returns:
            A dict that may contain tensors, numbers, text, lists and dicts.
        """
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the state from a checkpoint. It is called on every rank.

        Args:
            state: What `state_dict()` returned on rank 0.
        """


class Observer(Callback):
    """The base class of built-in callbacks that do not affect what a training step computes.

    They are left out when steps are run again only for analysis, as by `surestep explain`.
    """


# A hook's index in this tuple seeds its random draws, so a new hook must be added at the end.
HOOKS = (
    "on_train_start", "on_epoch_start", "on_step_start", "on_before_update", "on_step_end", "on_eval_start",
    "on_eval_end", "on_log", "on_epoch_end", "on_save", "on_train_end", "on_setup",
)  # fmt: skip


class CallbackList:
    """Calls the hooks of a Trainer's callbacks in order, and saves their states by name."""

    def __init__(self, trainer: "Trainer", callbacks: Sequence[Callback]) -> None:
        self.trainer = trainer
        self.all = list(callbacks)
        for callback in self.all:
            _check_callback(callback)
        self._methods = {hook: _find_overrides(self.all, hook) for hook in HOOKS}
        self._edit_check = _TrainerEditCheck(trainer)

        self._stateful = [callback for callback in self.all if type(callback).state_dict is not Callback.state_dict]
        for name, count in Counter(callback.name for callback in self._stateful).items():
            if count > 1:
                raise SurestepError(f'{count} callbacks with state are named "{name}". Give each its own `name`.')

        # A callback with a `state_dict` keeps its generators there. Those of any other are seeded for each hook.
        stateless = [callback for callback in self.all if callback not in self._stateful]
        self._generators = OwnGenerators({"callbacks": stateless}, trainer.train_dataset, enters_libraries=False)

    def has_hook(self, hook: str) -> bool:
        """Return whether any callback overrides `hook`."""
        return bool(self._methods[hook])

    def has_user_hook(self, hook: str) -> bool:
        """Return whether any of the user's own code is called for `hook`."""
        return not all(map(is_built_in, self._methods[hook]))

    @property
    def has_epoch_hooks(self) -> bool:
        """Whether a callback runs between two epochs, where it may change the dataset."""
        return self.has_hook("on_epoch_start") or self.has_hook("on_epoch_end")

    def fire(self, hook: str, *arguments: object) -> None:
        """Call `hook` on every callback that overrides it, with the Trainer and `arguments`."""
        methods = self._methods[hook]
        if not methods:
            return
        trainer = self.trainer
        draw = (trainer.config.seed, seeding.HOOK, trainer.train_state["step"], HOOKS.index(hook))
        seeding.reseed(*draw)
        before = self._edit_check.snapshot()
        for method in methods:
            if is_built_in(method) or hook == "on_setup":  # There is no back end yet in on_setup.
                method(trainer, *arguments)
            else:
                with trainer.backend.running_user_code(), self._generators.seeded(*draw):
                    method(trainer, *arguments)
        self._edit_check.refuse_changes(hook, before)

    def state_dict(self) -> StateDict:
        return {callback.name: callback.state_dict() for callback in self._stateful}

    def load_state_dict(self, states: Mapping[str, StateDict]) -> None:
        """Restore each callback whose name the checkpoint has. One that was added since keeps its initial state."""
        for callback in self._stateful:
            if callback.name in states:
                callback.load_state_dict(states[callback.name])


def is_built_in(code: object) -> bool:
    """Return whether a class, a function or a method is surestep's own."""
    return str(getattr(code, "__module__", "")).startswith("surestep.")


def is_users_callback(callback: Callback) -> bool:
    """Return whether the callback's class, or a hook that was assigned to it, is the user's own."""
    hooks = [getattr(callback, hook, None) for hook in HOOKS]
    return not all(map(is_built_in, [type(callback), *hooks]))


# The hooks of transformers and Lightning, each with ours that runs at the same point.
_OTHER_LIBRARIES_HOOKS = {
    "on_init_end": "on_setup", "on_train_begin": "on_train_start", "on_fit_start": "on_train_start",
    "on_epoch_begin": "on_epoch_start", "on_train_epoch_start": "on_epoch_start", "on_step_begin": "on_step_start",
    "on_train_batch_start": "on_step_start", "on_pre_optimizer_step": "on_before_update",
    "on_before_optimizer_step": "on_before_update", "on_optimizer_step": "on_step_end",
    "on_train_batch_end": "on_step_end", "on_validation_start": "on_eval_start", "on_evaluate": "on_eval_end",
    "on_validation_end": "on_eval_end", "on_validation_epoch_end": "on_eval_end", "on_train_epoch_end": "on_epoch_end",
    "on_fit_end": "on_train_end",
}  # fmt: skip


def _check_callback(callback: object) -> None:
    """Refuse an object that is not a Callback, or that has a hook with a wrong name or wrong parameters."""
    if not isinstance(callback, Callback):
        raise SurestepError(f"callbacks contains {callback!r}, which is not an instance of surestep.Callback.")
    for name in dir(callback):
        method = getattr(callback, name) if name.startswith("on_") else None
        if callable(method) and name not in HOOKS:
            ours = _OTHER_LIBRARIES_HOOKS.get(name)
            hint = f" Ours is called {ours}." if ours else did_you_mean(name, HOOKS)
            raise SurestepError(f"{callback.name}.{name} is not a hook, and would never run.{hint}")
        if inspect.ismethod(method):
            arguments = ["trainer", "figures"] if name == "on_log" else ["trainer"]
            try:
                inspect.signature(method, follow_wrapped=False).bind(*arguments)
            except TypeError:
                raise SurestepError(
                    f"{callback.name}.{name} has other parameters than that hook is called with. Define it as "
                    f"{name}(self, {', '.join(arguments)})."
                ) from None


def _find_overrides(callbacks: Sequence[Callback], hook: str) -> list[Callable[..., None]]:
    """Return the callbacks' methods for `hook`, without those that are the base class's empty one."""
    methods = [getattr(callback, hook) for callback in callbacks]
    return [method for method in methods if getattr(method, "__func__", None) is not getattr(Callback, hook)]


# The engine's parts were built from these attributes of the Trainer, and keep the old object if a hook replaces one.
_FIXED_ATTRIBUTES = ("model", "train_dataset", "optimizer", "lr_scheduler")
# torch's dataset wrappers, each with the place where it keeps the user's dataset.
_WRAPPERS = {DataLoader: "dataset", Subset: "dataset", ConcatDataset: "datasets[i]", ChainDataset: "datasets[i]"}


class _Snapshot(NamedTuple):
    fixed_objects: list[object]  # The values of `_FIXED_ATTRIBUTES`.
    wrapper_attributes: set[str]  # The names of the training set's attributes, if it is one of `_WRAPPERS`.


class _TrainerEditCheck:
    """Raises if a hook changes something on the Trainer in a way that has no effect on the run."""

    def __init__(self, trainer: "Trainer") -> None:
        self._attributes = vars(trainer)  # A reference, not a copy. In on_setup it has no optimizer yet.

    def snapshot(self) -> _Snapshot:
        dataset = self._attributes.get("train_dataset")
        wrapper_attributes = set(vars(dataset)) if type(dataset) in _WRAPPERS else set()
        return _Snapshot(list(map(self._attributes.get, _FIXED_ATTRIBUTES)), wrapper_attributes)

    def refuse_changes(self, hook: str, before: _Snapshot) -> None:
        after = self.snapshot()
        for name, old, new in zip(_FIXED_ATTRIBUTES, before.fixed_objects, after.fixed_objects, strict=True):
            if old is not None and new is not old:
                raise SurestepError(
                    f"{hook} has replaced trainer.{name}, but the run would keep the old one. Modify the "
                    "existing object instead."
                )
        if not before.wrapper_attributes:
            return
        for name in after.wrapper_attributes - before.wrapper_attributes:
            wrapper = type(self._attributes["train_dataset"])
            raise SurestepError(
                f'{hook} has set "{name}" on trainer.train_dataset, which is a {wrapper.__name__} and does not use it. '
                f"Set it on trainer.train_dataset.{_WRAPPERS[wrapper]}."
            )
