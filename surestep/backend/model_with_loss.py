"""`ModelWithLoss`: the model and a `loss_fn` that has parameters or buffers of its own, seen as one module.

A loss such as ArcFace, or one with a learned temperature, must be trained, saved and put in train or eval mode
together with the model. The combined module is never called. It only lists modules and tensors, and does not add a
prefix to the model's parameter names.
"""

from collections.abc import Iterator, Mapping
from itertools import chain

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from ..errors import SurestepError
from ..storage.tensors import LOSS_PREFIX, is_loss_tensor
from ..user_types import StateDict


class ModelWithLoss(nn.Module):
    """The model's tensors under their own names, and the loss's under names that start with "loss_fn.".

    A loss may hold a reference to the model or to one of the `companions`, which are frozen helper models such as a
    distillation teacher. Those do not count as parts of the loss.
    """

    def __init__(self, model: nn.Module, loss: nn.Module, companions: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.model = model
        self.loss = loss
        self._excluded_from_loss = set(model.modules())
        for companion in companions.values():
            self._excluded_from_loss.update(companion.modules())
        for module in loss.modules():
            if is_torch_loss_module(module) and not list(module.parameters()):
                self._excluded_from_loss.add(module)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Yield the model's modules and then the loss's. torch derives `parameters()` and `buffers()` from this."""
        yield from self.model.named_modules(remove_duplicate=remove_duplicate)
        yield from self.loss.named_modules(set(self._excluded_from_loss), LOSS_PREFIX, remove_duplicate)

    def loss_tensors(self) -> dict[str, torch.Tensor]:
        """Return the tensors in the loss's state dict that belong to the loss alone."""
        only_in_loss = set(_all_tensors(self)).difference(_all_tensors(self.model))
        state = self.loss.state_dict(prefix=f"{LOSS_PREFIX}.", keep_vars=True)
        return {name: value for name, value in state.items() if torch.is_tensor(value) and value in only_in_loss}

    def state_dict(self, *_: object, keep_vars: bool = False, **__: object) -> StateDict:  # type: ignore[override]
        return self.model.state_dict(keep_vars=keep_vars) | self.loss_tensors()

    def load_state_dict(
        self, state_dict: Mapping[str, object], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Load whichever tensors `state_dict` has. The `strict` and `assign` arguments are ignored."""
        loss_names = [name for name in self.loss_tensors() if name in state_dict]
        self.loss.load_state_dict(
            {name.removeprefix(f"{LOSS_PREFIX}."): state_dict[name] for name in loss_names}, strict=False
        )
        return self.model.load_state_dict(state_dict, strict=False)

    def get_buffer(self, target: str) -> torch.Tensor:
        if is_loss_tensor(target):
            return self.loss.get_buffer(target.removeprefix(f"{LOSS_PREFIX}."))
        return self.model.get_buffer(target)


def find_loss_module(loss_fn: object) -> nn.Module | None:
    """Return the module that `loss_fn` is, or is a method of. A `functools.partial` is unwrapped first."""
    function = getattr(loss_fn, "func", loss_fn)
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


def combine_with_loss(model: nn.Module, loss: nn.Module | None, companions: Mapping[str, nn.Module]) -> nn.Module:
    """Return a `ModelWithLoss`, or the model itself if the loss adds no module to it."""
    if loss is None:
        return model
    combined = ModelWithLoss(model, loss, companions)
    if len(list(combined.modules())) == len(list(model.modules())):
        return model
    if combined.loss_tensors() and any(is_loss_tensor(name) for name in model.state_dict()):
        raise SurestepError(
            f'The model has a submodule named "{LOSS_PREFIX}", which is also the name that the tensors of your loss_fn '
            "are saved under. Rename that submodule, or give it as loss_fn."
        )
    return combined


def loss_tensor_names(model_with_loss: nn.Module) -> set[str]:
    """Return the state dict keys that belong to the loss. `model_with_loss` is a result of `combine_with_loss`."""
    return set(model_with_loss.loss_tensors()) if isinstance(model_with_loss, ModelWithLoss) else set()


def is_torch_loss_module(module: object) -> bool:
    """Return whether `module` is one of `torch.nn`'s losses, whose buffers (class weights) need not be saved."""
    return isinstance(module, nn.Module) and type(module).forward.__module__ == nn.MSELoss.__module__


def _all_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    return chain(module.parameters(), module.buffers())
