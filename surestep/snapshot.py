"""Records the state of the user's Python objects, so that it can be put back.

surestep calls the user's code outside of training, for example to read one batch or to compute its loss. That may
advance a random generator or a counter, fill a cache or append to a list, and so change what the run does afterwards.
A `Snapshot` finds such state by following attributes, containers, closures and the globals that the user's code names.
"""

import copy
import io
import os
import random
import re
import sys
import sysconfig
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cache, partial
from operator import is_
from pathlib import Path, PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from . import seeding

_MAX_DEPTH = 8
MAX_SEARCHED_ITEMS = 200  # A longer container is assumed to hold examples, whose own state is not recorded.
_MAX_BUFFER_NUMEL = 1 << 24  # A larger buffer or array is assumed to be a lookup table that is never written to.
_MAX_TENSOR_NUMEL = 1 << 16  # A larger tensor that is no buffer is only listed in `Snapshot.uncopied_tensors`.

_CONTAINERS = (list, dict, set, deque)
GENERATORS = (random.Random, torch.Generator, np.random.RandomState, np.random.Generator)
CONSTANTS = (
    NoneType, int, float, str, bytes, range, frozenset, Enum, PurePath, re.Pattern, np.generic, np.dtype, torch.dtype,
    torch.device, random.SystemRandom,
)  # fmt: skip
_PLAIN_TYPES = (*CONSTANTS, *_CONTAINERS, *GENERATORS, tuple, np.ndarray, torch.Tensor)
# These attributes of a module belong to torch, DeepSpeed and FSDP, which keep track of a forward pass in them.
_TORCH_ATTRIBUTES = vars(nn.Module()).keys() - {"training"}
_WRAPPER_PREFIXES = ("ds_", "_ds_", "_z3_", "applied_pre_backward", "__composable", "_is_fsdp", "_fsdp")
_WRAPPER_METHODS = ("forward", "_original_forward", "_old_forward", "pre_backward_fn", "post_backward_fn")
_LIBRARY_PATHS = (
    f"{Path(__file__).parent}{os.sep}",  # In an editable install, surestep is not with the other libraries.
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
)


class _Variable(NamedTuple):
    """One piece of state, such as the content of a list."""

    read: Callable[[], Any]  # Returns a copy of the current value.
    write: Callable[[Any], object]
    recorded: Any
    name: str  # It is the same in each launch of a program, such as the name of a global or of an object's class.


class Snapshot:
    """The state that can be reached from some objects, as it was when this was made.

    Args:
        roots: The objects to start from.
        exclude: An object to leave out.
        enters_libraries: Whether to record the attributes of other libraries' objects too. A dataset may keep its
            position in one. What a model refers to, such as a dashboard's client, is better left alone.
        records_buffers: Whether to record the buffers that a module's state dict holds.

    Attributes:
        is_complete: Whether all of the roots' own state could be recorded. That of an open file cannot.
        has_iterator: Whether an iterator was found. What is taken from one cannot be put back.
        uncopied_tensors: The parameters and the large tensors that were found. Their values are not recorded.
    """

    def __init__(
        self,
        roots: Iterable[object],
        exclude: object = None,
        enters_libraries: bool = False,
        records_buffers: bool = True,
    ) -> None:
        self._records_buffers = records_buffers
        self._variables: list[_Variable] = []
        self._generators: list[Any] = []
        self.has_iterator = False
        self.uncopied_tensors: list[torch.Tensor] = []
        # For each visited object's id: the object, which keeps that id from being reused, and the result of `_record`.
        self._visited: dict[int, tuple[object, bool]] = {id(exclude): (exclude, True)}
        results = [self._record(root, _MAX_DEPTH, self._variables, enters_libraries) for root in roots]
        self.is_complete = all(results)
        self._visited.clear()

    def restore(self) -> None:
        """Put the recorded state back."""
        for variable in self._variables:
            variable.write(variable.recorded)

    def has_changed(self) -> bool:
        """Return whether any state, other than a random generator's, is no longer as it was recorded."""
        return any(
            not _is_same(variable.read(), variable.recorded)
            for variable in self._variables
            if not isinstance(variable.recorded, _RandomState)
        )

    def find_changed_numbers(self) -> dict[str, float]:
        """Return the present value of each number that has changed, under a key that another launch can apply it by."""
        changed = {}
        for prefix, variable in self._name_variables():
            recorded = _get_numbers(variable.recorded)
            for key, number in _get_numbers(variable.read()).items():
                if number != recorded.get(key):
                    changed[f"{prefix}/{key}"] = number
        return changed

    def _name_variables(self) -> Iterator[tuple[str, _Variable]]:
        counts: Counter[str] = Counter()
        for variable in self._variables:
            if variable.name:
                counts[variable.name] += 1
                yield f"{variable.name} {counts[variable.name]}", variable

    @contextmanager
    def applied(self, numbers: Mapping[str, float]) -> Iterator[None]:
        """Go back to the recorded state inside the block, except for `numbers`, a result of `find_changed_numbers`.

        Afterwards the state is the present one again.
        """
        by_prefix: dict[str, dict[str, float]] = {}
        for name, number in numbers.items():
            prefix, _, key = name.partition("/")
            by_prefix.setdefault(prefix, {})[key] = number
        present = [variable.read() for variable in self._variables]
        try:
            self.restore()
            for prefix, variable in self._name_variables():
                if prefix in by_prefix:
                    variable.write(_with_numbers(variable.recorded, by_prefix[prefix]))
            yield
        finally:
            for variable, value in zip(self._variables, present, strict=True):
                variable.write(value)

    def seed_generators(self) -> None:
        """Give each random generator that was found a fixed seed, so that its next draws are the same in every run."""
        for generator in self._generators:
            seeding.seed_generator(generator, 0)

    # Finding the state. These methods test type(value), since isinstance() can make a lazy proxy object run code.

    def _record(self, value: Any, depth: int, owners: list[_Variable], enters_libraries: bool) -> bool:
        """Record `value` down to `depth` levels, and return whether all of it could be recorded.

        A container is restored only together with the object that owns it, so its variable goes into `owners`.
        """
        kind = type(value)
        if issubclass(kind, CONSTANTS) or not depth:
            return True
        if id(value) in self._visited:
            return self._visited[id(value)][1]
        self._visited[id(value)] = (value, True)  # This ends the recursion if something inside refers back to it.
        is_complete = True
        if issubclass(kind, GENERATORS):
            self._generators.append(value)
            _add(self._variables, partial(_get_random_state, value), partial(_set_random_state, value))
        elif issubclass(kind, torch.Tensor):
            self._record_tensor(value, owners, _MAX_TENSOR_NUMEL)
        elif issubclass(kind, np.ndarray):
            if not enters_libraries:  # A dataset's arrays are its examples.
                _add_array(owners, value)
        elif issubclass(kind, (tuple, *_CONTAINERS)):
            is_complete = self._record_container(value, depth, owners, enters_libraries)
        elif issubclass(kind, nn.Module):
            self._record_module(value)
        elif issubclass(kind, FunctionType | MethodType | BuiltinMethodType | partial | type | ModuleType):
            self._record_code(value, depth)
        else:
            is_complete = self._record_object(value, depth, enters_libraries)
        self._visited[id(value)] = (value, is_complete)
        return is_complete

    def _record_container(
        self, container: Any, depth: int, owners: list[_Variable], enters_libraries: bool, name: str = ""
    ) -> bool:
        if not isinstance(container, tuple):
            if isinstance(container, dict) and not name and len(container) <= MAX_SEARCHED_ITEMS:
                name = f"dict of {len(container)}"
            _add(owners, partial(_copy_container, container), partial(_fill_container, container), name)
        if len(container) > MAX_SEARCHED_ITEMS:
            return True
        items = list(container.values() if isinstance(container, dict) else container)
        # With a generator expression, all() would stop at the first incomplete item, and not record the rest.
        results = [self._record(item, depth - 1, owners, enters_libraries) for item in items]
        return all(results)

    def _record_object(self, value: object, depth: int, enters_libraries: bool) -> bool:
        """Record an object's attributes, completely or not at all.

        An object that holds an open file may keep its position in another attribute, and restoring only that attribute
        would make the two disagree.
        """
        kind = type(value)
        is_users = is_users_code(kind.__module__)
        self.has_iterator |= hasattr(kind, "__next__") and not is_users and not hasattr(kind, "write")
        if issubclass(kind, io.IOBase) or not kind.__dictoffset__:
            return callable(value)  # Its state cannot be read, but a compiled function is assumed to have none.
        attributes = object.__getattribute__(value, "__dict__")
        if not (enters_libraries or is_users or issubclass(kind, Namespace | SimpleNamespace)):
            # A library's object that holds only plain values, such as an AverageMeter, is safe to record.
            is_plain = all(issubclass(type(attribute), _PLAIN_TYPES) for attribute in attributes.values())
            if not is_plain or kind.__module__.startswith("surestep."):
                return False
        self._record(kind, depth, self._variables, enters_libraries=False)
        variables: list[_Variable] = []
        is_complete = self._record_container(attributes, depth, variables, enters_libraries, kind.__name__)
        if is_complete or not enters_libraries:
            self._variables += variables
        return is_complete

    def _record_tensor(self, tensor: torch.Tensor, owners: list[_Variable], max_numel: int) -> None:
        is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
        if is_dense and tensor.numel() <= max_numel:
            _add_tensor(owners, tensor)
        else:
            self.uncopied_tensors.append(tensor)

    def _record_module(self, module: nn.Module) -> None:
        variables = self._variables
        _add(
            variables,
            lambda: _Contents(get_own_attributes(module)),
            partial(_set_own_attributes, module),
            type(module).__name__,
        )
        for name, buffer in module._buffers.items():
            if self._records_buffers or name in module._non_persistent_buffers_set:
                _add(variables, partial(module._buffers.get, name), partial(module._buffers.__setitem__, name))
                if buffer is not None and id(buffer) not in self._visited:
                    self._record_tensor(
                        buffer, variables, _MAX_BUFFER_NUMEL if self._records_buffers else _MAX_TENSOR_NUMEL
                    )
            self._visited[id(buffer)] = (buffer, True)
        self.uncopied_tensors += module.parameters(recurse=False)
        hooks: list[object] = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        hooks += [vars(module).get(name) for name in _WRAPPER_METHODS]
        for item in (type(module), *get_own_attributes(module).values(), *hooks, *module.children()):
            self._record(item, _MAX_DEPTH, variables, enters_libraries=False)

    def _record_code(self, code: Any, depth: int) -> None:
        """Record what a function, a method or a class of the user's refers to."""
        referents: list[object] = []
        if isinstance(code, partial):
            referents = [code.func, *code.args, *code.keywords.values()]
        elif isinstance(code, MethodType | BuiltinMethodType):
            referents = [code.__self__, getattr(code, "__func__", None)]
        elif isinstance(code, type) and is_users_code(code.__module__):
            for name, attribute in vars(code).items():
                if type(attribute) in (int, float, bool):
                    _add(self._variables, partial(getattr, code, name), partial(_set_class_attribute, code, name), name)
                if not name.startswith("__") or isinstance(attribute, FunctionType):
                    referents.append(attribute)
            referents += code.__bases__
        elif isinstance(code, FunctionType):
            referents = [vars(code).get("__wrapped__")]
            if is_users_code(code.__globals__.get("__name__")):
                referents += [*(code.__defaults__ or ()), *self._record_names(code)]
        for referent in referents:
            self._record(referent, depth - 1, self._variables, enters_libraries=False)

    def _record_names(self, function: FunctionType) -> list[object]:
        """Record to what the closure variables and the globals of `function` are bound, and return those objects."""
        referents = []
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is still empty.
                referents.append(cell.cell_contents)
                _add(
                    self._variables,
                    partial(getattr, cell, "cell_contents"),
                    partial(setattr, cell, "cell_contents"),
                    name,
                )

        for namespace, name in list_globals_of(function):
            referents.append(namespace[name])
            _add(self._variables, partial(namespace.get, name), partial(namespace.__setitem__, name), name)
        return referents


@contextmanager
def preserved(roots: Iterable[object]) -> Iterator[Snapshot]:
    """On exit, restore the global random generators, and the state of `roots`, such as a model and its loss."""
    with _restoring(Snapshot(roots)) as snapshot:
        yield snapshot


@contextmanager
def preserved_data(*roots: object, exclude: object = None) -> Iterator[Snapshot]:
    """Like `preserved`, but for a dataset, a sampler or a collator, with the other libraries' objects in it."""
    with _restoring(Snapshot(roots, exclude, enters_libraries=True)) as snapshot:
        yield snapshot


@contextmanager
def _restoring(snapshot: Snapshot) -> Iterator[Snapshot]:
    with seeding.preserved():
        try:
            yield snapshot
        finally:
            snapshot.restore()


def is_users_code(module_name: object) -> bool:
    """Return whether the Python module of this name is the user's own, and neither built in nor installed."""
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    if module is None or module_name == "__main__":  # A file that was run by its path need not be in sys.modules.
        return isinstance(module_name, str)
    file = vars(module).get("__file__")
    return isinstance(file, str) and not file.startswith(_LIBRARY_PATHS)


@cache
def list_names_in_code(code: CodeType) -> frozenset[str]:
    """Return the names of the globals and attributes that `code` uses, also in the functions that it defines."""
    inner = [list_names_in_code(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(*inner)


def list_globals_of(function: FunctionType) -> list[tuple[dict[str, Any], str]]:
    """Return each global variable that `function` names, as its module's namespace and its name."""
    names = list_names_in_code(function.__code__)
    namespaces = [function.__globals__]
    for name in sorted(names):  # As in `settings.BETA`, a name may be a global of another of the user's modules.
        module = function.__globals__.get(name)
        if type(module) is ModuleType and is_users_code(module.__name__):
            namespaces.append(vars(module))
    return [(namespace, name) for namespace in namespaces for name in sorted(names & namespace.keys())]


# Reading and writing each kind of state. What has not changed is not written, since it may be read-only.


def _add(variables: list[_Variable], read: Callable[[], Any], write: Callable[[Any], object], name: str = "") -> None:
    variables.append(_Variable(read, write, read(), name))


class _TensorValues(NamedTuple):
    values: torch.Tensor


class _RandomState(NamedTuple):
    state: Any


class _Contents(NamedTuple):
    items: Any  # A shallow copy of a container.


def _get_numbers(value: object) -> dict[str, float]:
    """Return the single numbers in a variable's value, by their keys. A bare number has the empty key."""
    if isinstance(value, _TensorValues):
        value = value.values.item() if value.values.numel() == 1 else None
    items: dict[object, Any] = value.items if isinstance(value, _Contents) else {"": value}
    return {
        key: item.item() if isinstance(item, np.generic) else item
        for key, item in items.items()
        if type(key) is str and issubclass(type(item), int | float | np.floating) and not issubclass(type(item), Enum)
    }


def _with_numbers(value: object, numbers: Mapping[str, float]) -> object:
    """Return a variable's value with `numbers` in place of those that `_get_numbers` finds."""
    if isinstance(value, _Contents):
        return _Contents(value.items | dict(numbers))
    if isinstance(value, _TensorValues):
        return _TensorValues(torch.full_like(value.values, numbers[""])) if "" in numbers else value
    return numbers.get("", value)


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, _TensorValues) and isinstance(second, _TensorValues):
        return torch.equal(first.values, second.values)
    if isinstance(first, _Contents) and isinstance(second, _Contents):
        return _holds_same_items(first.items, second.items)
    return first == second if isinstance(first, bytes) else first is second


def _holds_same_items(first: Any, second: Any) -> bool:
    if len(first) != len(second) or not all(map(is_, first, second)):
        return False
    return not isinstance(first, dict) or all(map(is_, first.values(), second.values()))


def _copy_container(container: Any) -> _Contents:
    return _Contents(dict(container) if isinstance(container, dict) else copy.copy(container))


def _fill_container(container: Any, contents: _Contents) -> None:
    if _holds_same_items(container, contents.items):
        return
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict  # A subclass may refuse to be changed.
        base.clear(container)
        for key, item in contents.items.items():
            base.__setitem__(container, key, item)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents.items)


def get_own_attributes(module: nn.Module) -> dict[str, object]:
    """Return a module's attributes, without torch's, and without a `forward` that a wrapper has put in."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _TORCH_ATTRIBUTES and not name.startswith(_WRAPPER_PREFIXES) and name not in _WRAPPER_METHODS
    }


def _set_own_attributes(module: nn.Module, attributes: _Contents) -> None:
    for name in get_own_attributes(module).keys() - attributes.items.keys():
        del vars(module)[name]
    vars(module).update(attributes.items)


def _set_class_attribute(owner: type, name: str, value: object) -> None:
    if getattr(owner, name) is not value:
        setattr(owner, name, value)


def _add_tensor(variables: list[_Variable], tensor: torch.Tensor) -> None:
    def write(recorded: _TensorValues) -> None:
        if tensor.shape == recorded.values.shape and not torch.equal(tensor, recorded.values):
            with suppress(RuntimeError):  # An expanded tensor cannot be written to.
                tensor.data.copy_(recorded.values)

    _add(variables, lambda: _TensorValues(tensor.detach().clone()), write, "tensor" if tensor.numel() == 1 else "")


def _add_array(variables: list[_Variable], array: np.ndarray) -> None:
    def write(recorded: bytes) -> None:
        if array.nbytes == len(recorded) and array.tobytes() != recorded:
            array[...] = np.frombuffer(recorded, array.dtype).reshape(array.shape)

    holds_numbers = type(array) is np.ndarray and array.dtype.kind in "biufc"
    if holds_numbers and array.flags.writeable and array.size <= _MAX_BUFFER_NUMEL:
        _add(variables, array.tobytes, write)


def _get_random_state(generator: object) -> _RandomState:
    return _RandomState(seeding.get_state(generator))


def _set_random_state(generator: object, recorded: _RandomState) -> None:
    seeding.set_state(generator, recorded.state)
