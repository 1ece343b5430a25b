"""Tracks which parameters are trained, during a run and across a resume.

That set changes in three ways: the run reaches a step that the `unfreeze` option names, the user's code sets
`requires_grad`, or the user's code calls `add_param_group`. `TrainableParameters` checks for these in every step. It
adds newly unfrozen parameters to an optimizer, and notifies its listeners, such as the gradient reduction and the EMA.
A checkpoint stores the changes, and a resume repeats them before it loads the optimizers' state.

In this file, a "flag" is a parameter's `requires_grad`, and a "hook" is a method of a callback, such as on_train_start.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch.nn import Parameter

from ..config import Config
from ..errors import SurestepError
from ..messages import WarnOnce, WrappedLogger, list_names
from ..optim.additions import ParameterAddition, add_parameters, adopt_user_groups, plan_additions, remove_parameters
from ..optim.freezing import Freezing
from ..optim.schedules import RunLength
from ..optim.selection import ParameterReplacements, named_parameters
from ..optim.updater import build_updaters
from ..optim.user_optimizers import apply_replacements
from ..storage.records import TrainableState
from ..storage.tensors import count_parameters
from .model import UserModel
from .module_modes import ModuleModes, describe_updating_frozen_stats, find_frozen_norm_layers

log = WrappedLogger(__name__)


class TrainableParameters:
    """The optimizers, the set of parameters that they train, and the history of that set.

    Attributes:
        updaters: One `Updater` for each optimizer. It bundles the optimizer with its learning rate scheduler.
        by_name: Every parameter of the model and of the loss module, frozen or not, by name.
        names: The name of each of those parameters.
        loss_parameters: The parameters of the loss function, if that is an `nn.Module`.
        current: The parameters that are being trained now: they require a gradient, and an optimizer holds them.
        ever_trained: The parameters that have been trained at any time in the run.
        always_saved: The parameters that are saved even if checkpoints omit frozen weights, as with a PEFT adapter.
            They are trained from the start, or the `unfreeze` option will unfreeze them later.
        listeners: The functions to call after a change, and at the start of training.
        no_changes_reason: If the back end cannot handle a change of the trained set (DeepSpeed cannot), the sentence
            that tells the user why. Otherwise it is empty.
    """

    def __init__(
        self,
        model: UserModel,
        config: Config,
        freezing: Freezing,
        optimizers: object,
        length: RunLength,
        device: torch.device,
        replacements: ParameterReplacements,
    ) -> None:
        """Build the optimizers, and record which parameters are trained at the start.

        `optimizers` is what the user passed to the Trainer as its optimizer or optimizers. `replacements` maps each
        parameter that sharding has replaced to its new one.
        """
        freezing.replace_parameters(replacements)
        optimizers = apply_replacements(optimizers, replacements)
        self.model = model
        self.config = config
        self.freezing = freezing
        self.updaters = build_updaters(model.model_with_loss, config, optimizers, length, device)
        self.by_name = named_parameters(model.model_with_loss)
        self.names: dict[torch.Tensor, str] = {parameter: name for name, parameter in self.by_name.items()}
        self.loss_parameters = set(self.by_name.values()).difference(model.module.parameters())
        self.listeners: list[Callable[[], None]] = []
        self.no_changes_reason = ""
        self._freeze_parameters_without_optimizer()

        self._parameters = list(self.by_name.values())
        self._initially_trained = {parameter for parameter in self._parameters if parameter.requires_grad}
        self.current = set(self._initially_trained)
        self.ever_trained = set(self._initially_trained)
        self.always_saved = self._initially_trained | freezing.frozen_only_until_unfreeze
        model.model_format.trained = {self.names[parameter] for parameter in self.always_saved}

        self._last_flags = self._read_flags()
        self._changed_by_user: set[Parameter] = set()  # The parameters whose flag the user's code has set.
        self._flags_to_restore: dict[Parameter, bool] = {}  # A checkpoint's flags, which `after_start` sets again.
        self._additions: list[ParameterAddition] = []  # Which parameters were added to which optimizer in mid-run.
        self._has_unapplied_changes = False  # Whether the optimizers and the listeners are out of date.
        self._has_trained = False  # Whether `train()` has been called in this process.
        self._logged_sets = {frozenset(self.current)}
        self._warn_once = WarnOnce(log)
        self._modes = ModuleModes(model)
        self._check_unfreeze_option()

    def in_optimizers(self) -> set[Parameter]:
        """Return the parameters that some optimizer holds. A user's optimizer may hold frozen ones too."""
        return {parameter for updater in self.updaters for parameter in updater.parameters}

    def count_in_model(self, trained_only: bool) -> int:
        """Return the total number of elements in the model's parameters, without those of the loss module."""
        parameters = self.current if trained_only else set(self._parameters)
        return count_parameters(parameters - self.loss_parameters)

    def is_saved(self, value: object, include_frozen: bool) -> bool:
        """Return whether to save `value`, an entry of the state dict.

        `include_frozen` says whether to save the model's frozen weights. A loss module's frozen weights are never
        saved, because the user's code creates them again.
        """
        if not isinstance(value, Parameter) or value in self.always_saved or value in self.ever_trained:
            return True
        return include_frozen and value not in self.loss_parameters

    # Checks at the start

    def _freeze_parameters_without_optimizer(self) -> None:
        held = self.in_optimizers()
        left_out = [
            parameter for parameter in self.by_name.values() if parameter.requires_grad and parameter not in held
        ]
        names_in_loss = [self.names[parameter] for parameter in left_out if parameter in self.loss_parameters]
        if names_in_loss:
            raise SurestepError(
                f"{list_names(names_in_loss)}, a parameter of loss_fn, is in no optimizer. Add it to one, or freeze it."
            )
        self.freezing.freeze(left_out)

    def _check_unfreeze_option(self) -> None:
        self._refuse_adapter_base(self.freezing.unfreeze_steps)
        _, rejected_names = self._plan_additions(self.freezing.unfreeze_steps)
        if rejected_names:
            raise SurestepError(
                f"unfreeze names {list_names(rejected_names)}, which would be in no optimizer. Add them to an "
                "optimizer."
            )

    def _refuse_adapter_base(self, unfrozen: Iterable[Parameter]) -> None:
        """Raise if one of the `unfrozen` parameters is in an adapter's base model, and so would not be saved."""
        names = [
            self.names[parameter]
            for parameter in unfrozen
            if parameter not in self.always_saved and parameter not in self.loss_parameters
        ]
        if names and not self.model.model_format.saves_frozen:
            raise SurestepError(
                f"{list_names(sorted(names))} cannot be unfrozen during the run, because an adapter's checkpoints and "
                "exported models contain only the parameters that were trainable from the start. List it in the "
                "adapter's modules_to_save."
            )

    # During the run

    @contextmanager
    def training(self) -> Iterator[None]:
        """Put the model in training mode, and give the parameters the run's `requires_grad` until the context ends."""
        with self.freezing.applied():
            try:
                self._has_unapplied_changes = True
                self._modes.begin_training(set() if self._has_trained else self.current)
                yield
            finally:
                self._has_trained = True
                self._last_flags = self._read_flags()
                self._modes.end_training()

    def after_start(self, steps_done: int) -> None:
        """Record the flags and parameter groups that the on_train_start hooks have changed.

        Those hooks run again after a resume, and may undo a change that the run made later. So the flags from the
        checkpoint are set once more here, and take priority.
        """
        self._detect_user_changes()
        self._set_flags(self._flags_to_restore)
        self._flags_to_restore = {}
        self._modes.after_start()
        self._apply_unfreeze_option(steps_done)
        # Newly unfrozen parameters are added to an optimizer only in the first step, because a hook may call
        # `add_param_group` for them before then.
        self._refresh_and_notify(steps_done)

    def apply_changes(self, steps_done: int) -> None:
        """Bring the optimizers and the listeners up to date with all changes so far.

        Call this before a step's forward passes, and again after them, because a `forward` may set flags too.
        """
        self._detect_user_changes()
        self._apply_unfreeze_option(steps_done)
        if self._has_unapplied_changes:
            self._add_new_parameters_to_optimizers()
            self._has_unapplied_changes = False
            self._refresh_and_notify(steps_done)
        self._modes.enforce_eval()

    def _read_flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]

    def _set_flags(self, flags: Mapping[Parameter, bool]) -> None:
        """Set `requires_grad` as `flags` says, and record all flags, so that none is mistaken for a user's change."""
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)
        self._last_flags = self._read_flags()
        self._has_unapplied_changes = True

    def _find_changed_flags(self) -> list[Parameter]:
        """Return the parameters whose `requires_grad` is not what it was when last seen."""
        pairs = zip(self._parameters, self._last_flags, strict=True)
        return [parameter for parameter, last_flag in pairs if parameter.requires_grad != last_flag]

    def _detect_user_changes(self) -> None:
        """Record the flags that the user's code has set, and the parameter groups that it has added."""
        flags = self._read_flags()
        if flags != self._last_flags:
            changed = self._find_changed_flags()
            if self.no_changes_reason:
                names = [self.names[parameter] for parameter in changed]
                raise SurestepError(f"requires_grad of {list_names(names)} changed. {self.no_changes_reason}")
            self._refuse_adapter_base(parameter for parameter in changed if parameter.requires_grad)
            self._changed_by_user.update(changed)
            self._last_flags = flags
            self._has_unapplied_changes = True
        for updater in self.updaters:
            if len(updater.optimizer.param_groups) > len(updater.initial_settings):
                if self.no_changes_reason:
                    raise SurestepError(f"add_param_group was called. {self.no_changes_reason}")
                self._additions += adopt_user_groups(updater, self.names)
                self._has_unapplied_changes = True

    def _apply_unfreeze_option(self, steps_done: int) -> None:
        switched = self.freezing.advance_to(steps_done)
        if switched:
            self._changed_by_user.difference_update(switched)
            self._set_flags({})  # `advance_to` has set the flags already, so they need only be recorded.

    def _plan_additions(self, parameters: Iterable[Parameter]) -> tuple[list[ParameterAddition], list[str]]:
        """Choose an optimizer for each parameter that has none. Return the additions, and the names left unassigned."""
        new = set(parameters) - self.in_optimizers()
        names = [name for name, parameter in self.by_name.items() if parameter in new]
        additions = plan_additions(self.updaters, self.by_name, names) if names else []
        accepted = {name for addition in additions for name in addition["names"]}
        return additions, [name for name in names if name not in accepted]

    def _add_new_parameters_to_optimizers(self) -> None:
        """Give each parameter that requires a gradient to an optimizer, or freeze it again if none takes it."""
        requiring_grad = [parameter for parameter in self._parameters if parameter.requires_grad]
        additions, rejected_names = self._plan_additions(requiring_grad)
        self._apply_additions(additions)
        if additions and len(self.updaters) == 1 and self.updaters[0].is_user_made:
            log.warning(
                f"{list_names(additions[0]['names'])} is now trainable, but was not in your optimizer. It has been "
                "added to the first parameter group, with that group's settings. To use other settings, give it to the "
                "optimizer from the start."
            )
        if rejected_names:
            self._warn_once(
                f"requires_grad was set for {list_names(rejected_names)}, but it is in no optimizer, so it stays "
                "frozen. Give it to an optimizer from the start.",
                key=frozenset(rejected_names),
            )
        self._set_flags({self.by_name[name]: False for name in rejected_names})

    def _apply_additions(self, additions: Sequence[ParameterAddition]) -> None:
        """Add the parameters to their optimizers, and record that."""
        updaters = {updater.name: updater for updater in self.updaters}
        for addition in additions:
            # After a resume with other options, the optimizer or a parameter may no longer exist, or an optimizer may
            # hold the parameter already.
            held = self.in_optimizers()
            names = [name for name in addition["names"] if name in self.by_name and self.by_name[name] not in held]
            updater = updaters.get(addition["optimizer"])
            if updater and names:
                new_parameters = {name: self.by_name[name] for name in names}
                add_parameters(updater, self.model.model_with_loss, new_parameters, addition.get("group"))
            self._additions.append(addition)

    def _refresh_and_notify(self, steps_done: int) -> None:
        """Bring `current` and `ever_trained` up to date, log the trained set if it is new, and call the listeners."""
        self.current = {parameter for parameter in self.in_optimizers() if parameter.requires_grad}
        if not self.current <= self.ever_trained:
            self._modes.train_pretrained_parts(self.current, trained_before=self.ever_trained)
        self.ever_trained |= self.current
        frozen_layers = find_frozen_norm_layers(self.model.module, self.current)
        if self.config.freeze_statistics:
            self._modes.hold_in_eval(frozen_layers.values())
        if frozenset(self.current) not in self._logged_sets:
            self._logged_sets.add(frozenset(self.current))
            count = count_parameters(self.current)
            total = count_parameters(self._parameters)
            message = f"From step {steps_done + 1}, {count:,} of {total:,} parameters are trainable"
            note = describe_updating_frozen_stats(frozen_layers)
            log.info(f"{message}; {note}." if note else f"{message}.")
        for listener in self.listeners:
            listener()

    # Checkpoints

    def state_dict(self) -> TrainableState:
        """Return what a checkpoint stores of the changes.

        "ever" names the parameters that began to train in mid-run, "moved" has the flags that the user's code has set,
        "joinings" lists the additions to the optimizers, and "modes" has the `training` attribute of each module that
        a hook has switched between train and eval mode.
        """
        with self.freezing.applied():
            self._detect_user_changes()
        trained_later = self.ever_trained - self._initially_trained
        flags = zip(self._parameters, self._last_flags, strict=True)
        return {
            "ever": [name for name, parameter in self.by_name.items() if parameter in trained_later],
            "moved": {self.names[parameter]: flag for parameter, flag in flags if parameter in self._changed_by_user},
            "joinings": [dict(addition) for addition in self._additions],
            "modes": self._modes.state_dict(),
        }

    def undo_additions_since(self, state: TrainableState) -> None:
        """Remove the parameters that were added to optimizers after `state` was saved, to rerun earlier steps."""
        while len(self._additions) > len(state.get("joinings", [])):
            addition = self._additions.pop()
            updater = next(updater for updater in self.updaters if updater.name == addition["optimizer"])
            remove_parameters(updater, {self.by_name[name] for name in addition["names"]} - self._initially_trained)

    def load_state_dict(self, state: TrainableState, steps_done: int) -> None:
        """Repeat a checkpoint's changes. Call it before the optimizers' state is loaded, which needs the same groups.

        An empty `state` stands for the start of the run.
        """
        saved_additions = state.get("joinings", [])
        already_applied = len(self._additions)
        if saved_additions[:already_applied] != self._additions:
            raise SurestepError(
                "Parameters have been added to this Trainer's optimizer since the checkpoint was saved. To go back to "
                "that checkpoint, create a new Trainer, and a new optimizer too if you pass your own."
            )
        saved_flags = {
            self.by_name[name]: flag for name, flag in state.get("moved", {}).items() if name in self.by_name
        }
        flags_differ = any(parameter.requires_grad != flag for parameter, flag in saved_flags.items())
        if self.no_changes_reason and (saved_additions or flags_differ):
            raise SurestepError(f"This run has changed which parameters are trainable. {self.no_changes_reason}")
        self._apply_additions(saved_additions[already_applied:])  # type: ignore[arg-type]

        # The user's program may have set flags outside of training. Between two train() calls that is a new decision,
        # and overrides the checkpoint. Before the first call it is set-up code, which runs again on every resume, so
        # the checkpoint overrides it.
        program_flags = {parameter: parameter.requires_grad for parameter in self._find_changed_flags()}
        self._detect_user_changes()
        flags = (saved_flags | program_flags) if self._has_trained else (program_flags | saved_flags)

        # Reset the flags to their initial values, which undoes what hooks have set since the checkpoint. Then repeat
        # the changes up to the checkpoint.
        self._set_flags({parameter: parameter in self._initially_trained for parameter in self._changed_by_user})
        self.freezing.refreeze()
        # The checkpoint's flags are those of its last step. `after_start` applies `unfreeze` for the step after that.
        self._apply_unfreeze_option(steps_done - 1)
        self._set_flags(flags)
        self._modes.load_state_dict(state.get("modes", {}))
        self._changed_by_user = set(flags)
        self._flags_to_restore = flags
        trained_later = {self.by_name[name] for name in state.get("ever", []) if name in self.by_name}
        self.ever_trained = self._initially_trained | (trained_later & self.in_optimizers())


# A back end calls this once it has sharded the model, with the new parameter for each one that it has replaced.
BuildTrainable = Callable[[ParameterReplacements], TrainableParameters]
