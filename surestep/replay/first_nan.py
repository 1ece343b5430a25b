"""Finds the module in which a NaN or an infinity begins, in the forward pass or else in the backward pass."""

from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from ..data.devices import map_tensors
from ..storage.tensors import plain_name


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return [each for each in found if each.is_floating_point() and each.layout == torch.strided]


def _fault_in(value: Any) -> str | None:
    """Masks hold minus infinity on purpose."""
    tensors = [each.detach() for each in _tensors(value)]
    if any(each.isnan().any() for each in tensors):
        return "a NaN"
    return "an infinity" if any(each.isposinf().any() for each in tensors) else None


def _is_finite(gradients: Any) -> bool:
    return all(each.isfinite().all() for each in _tensors(gradients))


class FirstNaN(ExitStack):
    """Owns its hooks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._made: str | None = None
        self._given: str | None = None
        self._inside: list[tuple[str, str | None]] = []  # The modules that are running, and their inputs' faults.
        self._watched: set[Any] = set()  # Autograd's nodes.

    def __enter__(self) -> Self:
        for name, module in self.model.named_modules():
            title = f"{plain_name(name) or 'the model'} ({type(module).__name__})"
            self.enter_context(module.register_forward_pre_hook(partial(self._enter, title), with_kwargs=True))
            self.enter_context(module.register_forward_hook(partial(self._leave, title)))
        return self

    @property
    def found(self) -> str | None:
        """In words. An input may hold a NaN on purpose, so it is named only if no module has made one."""
        return self._made or self._given

    def _enter(self, title: str, module: nn.Module, *inputs: Any) -> None:
        fault = _fault_in(inputs)
        if self._inside:
            outer, outers_fault = self._inside[-1]
            if fault and not outers_fault:
                self._made = self._made or f"{outer} is the first to give {fault}, which it hands to {title}"
            self._watch_backward(outer, inputs)
        elif fault:
            self._given = self._given or f"the input holds {fault}"
        self._inside.append((title, fault))

    def _leave(self, title: str, module: nn.Module, inputs: Any, output: Any) -> None:
        _, given = self._inside.pop() if self._inside else (title, None)
        if not (self._made or given) and (fault := _fault_in(output)):
            self._made = f"{title} is the first to give {fault}"
        self._watch_backward(title, output)

    def _watch_backward(self, title: str, results: Any) -> None:
        """The operations behind `results` that are no other module's are this one's."""
        nodes = [each.grad_fn for each in _tensors(results)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._watched and not hasattr(node, "variable"):
                self._watched.add(node)
                self.enter_context(node.register_hook(partial(self._after_backward, title, node.name())))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _after_backward(self, title: str, operation: str, given: Any, received: Any) -> None:
        if not self._made and _is_finite(received) and not _is_finite(given):
            self._made = f"{title} is the first to give a gradient that is not finite, in {operation}"
