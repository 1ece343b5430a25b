"""Finds the module in which a NaN or an infinity first appears, in the forward pass or else in the backward pass.

Hooks on every module look at its inputs and outputs. For the backward pass, each node of the autograd graph is
assigned to the module whose forward pass created it, and gets a hook that compares its incoming and outgoing gradients.
"""

from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import nn
from torch.autograd.graph import Node

from ..extension import map_tensors
from ..storage.tensors import strip_compile_prefix


class _RunningModule(NamedTuple):
    title: str  # The module's name and class, as messages show them.
    input_fault: str | None  # "a NaN" or "an infinity" if its input holds one.


class NaNFinder:
    """A context manager that watches the forward and backward passes of `model`. The result is in `origin`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._hooks = ExitStack()
        self._running: list[_RunningModule] = []  # The modules whose forward pass is running, the outermost first.
        self._watched_nodes: set[Node] = set()
        self._origin_in_model: str | None = None
        self._origin_in_input: str | None = None

    def __enter__(self) -> Self:
        for name, module in self._model.named_modules():
            title = f"{strip_compile_prefix(name) or 'the model'} ({type(module).__name__})"
            before = module.register_forward_pre_hook(partial(self._before_forward, title), with_kwargs=True)
            self._hooks.enter_context(before)
            after = module.register_forward_hook(partial(self._after_forward, title))
            self._hooks.enter_context(after)
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.close()

    @property
    def origin(self) -> str | None:
        """A phrase that says where the first NaN or infinity appeared, or None if there was none.

        The model's input may hold a NaN on purpose, so it is named only if no module has produced one.
        """
        return self._origin_in_model or self._origin_in_input

    def _blame(self, origin: str) -> None:
        if self._origin_in_model is None:
            self._origin_in_model = origin

    def _before_forward(self, title: str, module: nn.Module, *inputs: object) -> None:
        fault = _find_fault(inputs)
        if self._running:
            # What a submodule receives was computed by its caller.
            caller = self._running[-1]
            if fault and not caller.input_fault:
                self._blame(f"{caller.title} is the first to produce {fault}, which it passes to {title}")
            self._watch_backward(caller.title, inputs)
        elif fault and self._origin_in_input is None:
            self._origin_in_input = f"the input contains {fault}"
        self._running.append(_RunningModule(title, fault))

    def _after_forward(self, title: str, module: nn.Module, inputs: object, output: object) -> None:
        input_fault = self._running.pop().input_fault if self._running else None
        if self._origin_in_model is None and not input_fault:
            fault = _find_fault(output)
            if fault:
                self._blame(f"{title} is the first to produce {fault}")
        self._watch_backward(title, output)

    def _watch_backward(self, title: str, results: object) -> None:
        """Hook the autograd nodes that lead to `results` and have no hook yet, and attribute them to `title`."""
        pending = [tensor.grad_fn for tensor in _find_float_tensors(results)]
        while pending:
            node = pending.pop()
            is_leaf = hasattr(node, "variable")
            if node is None or is_leaf or node in self._watched_nodes:
                continue
            self._watched_nodes.add(node)
            self._hooks.enter_context(node.register_hook(partial(self._after_backward, title, node.name())))
            pending += [earlier_node for earlier_node, _ in node.next_functions]

    def _after_backward(self, title: str, operation: str, grad_inputs: object, grad_outputs: object) -> None:
        if self._origin_in_model is None and _is_finite(grad_outputs) and not _is_finite(grad_inputs):
            self._blame(f"{title} is the first to produce a gradient that is not finite, in {operation}")


def _find_float_tensors(value: object) -> list[torch.Tensor]:
    """Return the dense floating-point tensors anywhere inside `value`."""
    tensors = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() and tensor.layout == torch.strided:
            tensors.append(tensor)
        return tensor

    map_tensors(collect, value)
    return tensors


def _find_fault(value: object) -> str | None:
    """Return "a NaN" or "an infinity" if `value` holds one. Minus infinity is allowed, since masks are made of it."""
    tensors = [tensor.detach() for tensor in _find_float_tensors(value)]
    if any(tensor.isnan().any() for tensor in tensors):
        return "a NaN"
    if any(tensor.isposinf().any() for tensor in tensors):
        return "an infinity"
    return None


def _is_finite(gradients: object) -> bool:
    return all(tensor.isfinite().all() for tensor in _find_float_tensors(gradients))
