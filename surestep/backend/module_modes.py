"""Tracks which modules are in training mode and which in eval mode, during a run and across a resume.

The user may keep a part of the model in eval mode, and a callback's hook may switch modes in mid-run. A checkpoint
records such switches. A frozen BatchNorm layer in training mode still updates its running statistics, unless the
`freeze_statistics` option keeps it in eval mode.

`from_pretrained` returns a model in eval mode, which is not the user's choice. So a pretrained part of the model goes
into training mode when its parameters begin to train.
"""

from collections.abc import Collection, Iterator, Mapping, Set

from torch import nn

from ..messages import list_names
from ..storage.tensors import strip_compile_prefix
from .model import UserModel

_PRETRAINED_PACKAGES = {"transformers", "diffusers", "sentence_transformers"}


class ModuleModes:
    """Sets the modules' modes for training, and records those that the user's hooks change afterwards."""

    def __init__(self, model: UserModel) -> None:
        self._model = model
        self._modules = {strip_compile_prefix(name): module for name, module in model.model_with_loss.named_modules()}
        for name, companion in model.companions.items():
            self._modules.update(companion.named_modules(prefix=f"companions.{name}"))
        self._held_in_eval: list[nn.Module] = []  # The layers that `freeze_statistics` has put in eval mode.
        # Each module's `training` flag just after the on_train_start hook. This is empty outside of training.
        self._initial_modes: dict[str, bool] = {}
        self._changed_modes: dict[str, bool] = {}  # The flag of each module that a later hook has switched.

    def begin_training(self, trained: Set[nn.Parameter]) -> None:
        """Put the model in training mode. If it is in that mode already, parts that are in eval mode stay so.

        The exception is a pretrained part with any of the `trained` parameters.
        """
        model = self._model.module
        kept_in_eval = []
        if self._model.model_format.is_in_training_mode():
            kept_in_eval = [module for module in model.modules() if not module.training]
        model.train()
        for module in kept_in_eval:
            module.training = False
        self.train_pretrained_parts(trained, trained_before=set())

    def train_pretrained_parts(self, trained: Set[nn.Parameter], trained_before: Set[nn.Parameter]) -> None:
        """Switch on training mode in the pretrained parts that have begun to train, and leave all other modules."""
        for root in (self._model.module, self._model.loss_module):
            switched: set[nn.Module] = set()
            for part in _find_pretrained_parts_in_eval(root) if root is not None else ():
                parameters = set(part.parameters())
                if parameters & trained and not parameters & trained_before:
                    switched.update(part.modules())
            if root is None or not switched:
                continue
            other_modes = {module: module.training for module in root.modules() if module not in switched}
            root.train()  # The user's own train() may keep the part in eval mode.
            for module, mode in other_modes.items():
                module.training = mode

    def after_start(self) -> None:
        """Record the modes after on_train_start. When a run continues, reapply the switches that later hooks made."""
        self._initial_modes = {name: module.training for name, module in self._modules.items()}
        for name, mode in self._changed_modes.items():
            self._modules[name].training = mode

    def end_training(self) -> None:
        """Undo `hold_in_eval`, and remember the hooks' switches for the next call of `Trainer.train()`."""
        self.hold_in_eval([])
        self._record_changes()
        self._initial_modes = {}

    def hold_in_eval(self, layers: Collection[nn.Module]) -> None:
        """Keep `layers` in eval mode from now on. Any other layer that was held so far returns to training mode."""
        # A layer that the user has put in eval mode is not held, or it would be switched to training mode later.
        held = [layer for layer in layers if layer.training or layer in self._held_in_eval]
        for layer in (*self._held_in_eval, *held):
            layer.train(layer not in held)
        self._held_in_eval = held

    def enforce_eval(self) -> None:
        """Undo any switch to training mode of the `hold_in_eval` layers."""
        for module in self._held_in_eval:
            if module.training:
                module.eval()

    def _record_changes(self) -> None:
        for name, initial_mode in self._initial_modes.items():
            module = self._modules[name]
            mode = module.training or module in self._held_in_eval
            if mode != initial_mode or name in self._changed_modes:
                self._changed_modes[name] = mode

    def state_dict(self) -> dict[str, bool]:
        """Return the `training` flag of each module that a hook has switched, by the module's name."""
        self._record_changes()
        return dict(self._changed_modes)

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        # Undo the switches that a hook in this process has made since the checkpoint.
        for name in self._changed_modes.keys() - state.keys():
            self._modules[name].training = not self._changed_modes[name]
        self._changed_modes = {name: mode for name, mode in state.items() if name in self._modules}


def _find_pretrained_parts_in_eval(module: nn.Module, is_inside_training_part: bool = False) -> Iterator[nn.Module]:
    """Yield the outermost modules in eval mode that come from `from_pretrained`: whole models, or pieces of one.

    A layer in eval mode inside such a model in training mode is left out, because only the user can have switched it.
    """
    is_whole_model = hasattr(type(module), "from_pretrained")
    is_list_of_layers = isinstance(module, nn.ModuleList) and any(map(_is_from_library, module))
    is_pretrained = _is_from_library(module) or is_list_of_layers
    if is_pretrained and not module.training and (is_whole_model or not is_inside_training_part):
        yield module
        return
    for child in module.children():
        yield from _find_pretrained_parts_in_eval(child, is_inside_training_part or is_pretrained)


def _is_from_library(module: nn.Module) -> bool:
    return any(cls.__module__.partition(".")[0] in _PRETRAINED_PACKAGES for cls in type(module).__mro__)


def find_frozen_norm_layers(model: nn.Module, trainable: Collection[nn.Parameter]) -> dict[str, nn.Module]:
    """Return the layers that track running statistics and have no parameter in `trainable`, by name.

    A layer without parameters counts as frozen if the module around it is frozen.
    """
    layers = {}

    def visit(name: str, module: nn.Module, is_frozen: bool) -> None:
        parameters = list(module.parameters())
        if parameters:
            is_frozen = not any(parameter in trainable for parameter in parameters)
        if is_frozen and getattr(module, "track_running_stats", False):
            layers[strip_compile_prefix(name)] = module
        for child_name, child in module.named_children():
            visit(f"{name}.{child_name}".lstrip("."), child, is_frozen)

    visit("", model, is_frozen=False)
    return layers


def describe_updating_frozen_stats(frozen_layers: Mapping[str, nn.Module]) -> str:
    """Return a note about the frozen layers that still update their statistics, or "" if all are in eval mode."""
    names = [name for name, layer in frozen_layers.items() if layer.training]
    if not names:
        return ""
    return (
        f"the running statistics of frozen {list_names(names)} are still updated; set freeze_statistics to freeze them "
        "too"
    )
