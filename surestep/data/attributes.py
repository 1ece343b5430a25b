"""Lists what can be reached from the user's objects, each value under a path that is the same at every launch.

The walk follows attributes, short containers, and the closure variables and globals that the user's functions name. It
runs none of the objects' code and copies nothing, so it is safe in a loader worker. A path looks like
"dataset.transform.transforms.0.rng".
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from ..snapshot import CONSTANTS, GENERATORS, MAX_SEARCHED_ITEMS, get_own_attributes, is_users_code, list_globals_of

_MAX_DEPTH = 12  # It is counted anew from each nn.Module.
_MAX_OBJECTS = 50_000  # The walk goes breadth first, so what it leaves out of a huge graph is the farthest away.
_LEAVES = (*CONSTANTS, *GENERATORS, torch.Tensor, np.ndarray, ModuleType)

Part = tuple[Any, Any, Any]  # The `owner`, `key` and `value` of an Attribute.


class Attribute(NamedTuple):
    """A value, and the place that holds it."""

    path: str
    owner: Any  # An object, a class, a container, a module's globals, or the cell of a closure variable.
    key: Any
    value: Any


def walk(roots: Mapping[str, object], enters: Callable[[object], bool] = lambda value: True) -> Iterator[Attribute]:
    """Yield the `roots` by their names, and then all that they refer to. Only values that `enters` accepts are opened.

    A value is yielded once for each place that holds it, and is opened only the first time.
    """
    queue = deque((Attribute(name, None, name, root), 0) for name, root in roots.items())
    opened: dict[int, object] = {}  # Keeping the objects keeps their ids from being reused.
    while queue:
        attribute, depth = queue.popleft()
        yield attribute
        value = attribute.value
        kind = type(value)  # isinstance() can make a lazy proxy object run code.
        if issubclass(kind, _LEAVES) or id(value) in opened or depth > _MAX_DEPTH or len(opened) > _MAX_OBJECTS:
            continue
        if _is_engine_part(kind) or not enters(value):
            continue
        opened[id(value)] = value
        depth = 0 if issubclass(kind, nn.Module) else depth + 1
        for owner, key, part in _list_parts(value):
            # torch.compile's wrapper is left out, so that a path is the same with and without it.
            path = attribute.path if key == "_orig_mod" else f"{attribute.path}.{key}"
            queue.append((Attribute(path, owner, key, part), depth))
        for base in kind.__mro__:
            if id(base) not in opened and is_users_code(base.__module__):
                queue.append((Attribute(base.__name__, None, base.__name__, base), depth))


def get_instance_dict(value: object) -> dict[str, Any] | None:
    """Return the `__dict__` of an ordinary object, or None if it has none."""
    kind = type(value)
    if not kind.__dictoffset__ or issubclass(kind, (*_LEAVES, type, FunctionType)):
        return None
    return object.__getattribute__(value, "__dict__")


def is_part_of_data(value: object) -> bool:
    """Whether this is the user's object, a dataset, a transform or a container. An open archive is none of those."""
    kind = type(value)
    return issubclass(kind, dict | list | tuple | Dataset) or callable(value) or is_users_code(kind.__module__)


def _is_engine_part(kind: type) -> bool:
    """Whether this is the Trainer, a logger or the like, through which the walk would reach the whole program."""
    modules = [str(base.__module__) for base in kind.__mro__]
    if "surestep.engine" in modules or "logging" in modules:
        return True
    return modules[0].startswith(("surestep.", "accelerate.", "deepspeed.")) and not issubclass(kind, Dataset)


def _list_parts(value: Any) -> list[Part]:
    kind = type(value)
    if issubclass(kind, nn.Module):
        # The other buffers, and the parameters, are in the module's state dict.
        buffers = {name: value._buffers.get(name) for name in sorted(value._non_persistent_buffers_set)}
        members = get_own_attributes(value) | value._modules | buffers
        return [(value, name, member) for name, member in members.items()]
    if issubclass(kind, partial):
        fixed: list[Part] = [(None, key, argument) for key, argument in [("func", value.func), *enumerate(value.args)]]
        return fixed + _list_items(value.keywords)
    if issubclass(kind, MethodType | BuiltinMethodType):
        return [(None, "self", value.__self__), (None, "func", getattr(value, "__func__", None))]
    if issubclass(kind, staticmethod | classmethod):
        return [(None, "func", value.__func__)]
    if issubclass(kind, FunctionType):
        return _list_variables(value)
    if issubclass(kind, type):
        members = dict(vars(value)) if is_users_code(value.__module__) else {}
        return [
            (value, name, member)
            for name, member in members.items()
            if not name.startswith("__") or type(member) is FunctionType
        ]
    return [*_list_items(value), *_list_object_attributes(value)]


def _list_items(container: Any) -> list[Part]:
    """Return the items of a container, unless it is so long that they must be examples. It may list many datasets."""
    kind = type(container)
    if issubclass(kind, dict) and dict.__len__(container) <= MAX_SEARCHED_ITEMS:
        return [(container, key, item) for key, item in dict.items(container) if type(key) in (str, int)]
    if issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple  # A subclass may load examples when it is read.
        if base.__len__(container) <= MAX_SEARCHED_ITEMS or issubclass(type(base.__getitem__(container, 0)), Dataset):
            return [(container, index, item) for index, item in enumerate(base.__iter__(container))]
    return []


def _list_object_attributes(value: object) -> list[Part]:
    members = dict(get_instance_dict(value) or {})
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError):  # The slot is still empty.
                        members[name] = slot.__get__(value)
    return [(value, name, member) for name, member in members.items()]


def _list_variables(function: FunctionType) -> list[Part]:
    """Return the defaults, closure variables and globals of a function of the user's."""
    parts: list[Part] = []
    if "__wrapped__" in vars(function):
        parts.append((None, "func", vars(function)["__wrapped__"]))
    if not is_users_code(function.__globals__.get("__name__")):
        return parts
    parts += [(None, index, default) for index, default in enumerate(function.__defaults__ or ())]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            parts.append((cell, name, cell.cell_contents))

    for namespace, name in list_globals_of(function):
        parts.append((namespace, name, namespace[name]))
    return parts
