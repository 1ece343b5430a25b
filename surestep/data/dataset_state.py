"""Read from a user's dataset without changing its state.

surestep reads a few examples outside of training, for instance to hash them. That may advance a random generator or a
counter in the dataset, or fill a cache, and so change what the run then trains on. `preserve_dataset_state` undoes such
changes in two ways. It restores the attributes of the dataset and of the objects in it, and it restores every random
generator that the dataset's code can reach, through attributes, closures or the globals of the user's modules.
"""

import copy
import gc
import io
import os
import random
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from operator import is_
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch

from .. import seeding

Undo = Callable[[], object]  # Calling it restores one thing to the state that it had.

GENERATOR_TYPES = (random.Random, torch.Generator, np.random.RandomState, np.random.Generator)


@contextmanager
def preserve_dataset_state(dataset: object, exclude: object = None) -> Iterator[bool]:
    """On exit, restore the attributes and random generators of `dataset`, and the global generators.

    `dataset` may also be a sampler or a collator. The attributes of the object `exclude` are left alone. The context
    yields True if all other attributes can be restored, and False if one cannot, such as an open file.
    """
    snapshot = _AttributeSnapshot(exclude)
    is_restorable = snapshot.record(dataset, MAX_DEPTH, owner_undos=[])
    undos = snapshot.undos + _snapshot_generators(dataset)
    try:
        with seeding.preserved():
            yield is_restorable
    finally:
        for undo in undos:
            undo()


# Attributes

MAX_DEPTH = 8
# A longer container is assumed to hold examples. Added and removed items are restored, but not changes inside an item.
MAX_RECORDED_ITEMS = 200
# Objects of these types are assumed not to change when a dataset is read. Random generators are restored separately.
UNRECORDED_TYPES = (
    NoneType, int, float, str, bytes, range, frozenset, Enum, PurePath, re.Pattern, type, ModuleType, FunctionType,
    np.ndarray, np.generic, np.dtype, torch.Tensor, torch.dtype, torch.device, *GENERATOR_TYPES,
)  # fmt: skip


class _AttributeSnapshot:
    """Records the attributes of an object and of the objects in it, and collects the calls that restore them.

    An open file or a decoder cannot be restored. The object that holds such a file may keep its position in another
    attribute, and restoring only that attribute would make the two disagree. So an object is restored completely or not
    at all.
    """

    def __init__(self, exclude: object) -> None:
        self.undos: list[Undo] = []
        self._is_restorable = {id(exclude): True}  # The result of `record` for every visited value, by its id().

    def record(self, value: object, depth: int, owner_undos: list[Undo]) -> bool:
        """Record `value` down to `depth` levels, and return whether all of it can be restored.

        A container is restored only together with the object that owns it, so its undo goes into `owner_undos`.
        """
        if isinstance(value, UNRECORDED_TYPES) or not depth:
            return True
        if id(value) not in self._is_restorable:
            self._is_restorable[id(value)] = True  # This ends the recursion if something inside refers back to it.
            if isinstance(value, tuple | list | dict | set | deque):
                self._is_restorable[id(value)] = self._record_container(value, depth, owner_undos)
            else:
                self._is_restorable[id(value)] = self._record_object(value, depth)
        return self._is_restorable[id(value)]

    def _record_container(self, container: tuple | list | dict | set | deque, depth: int, undos: list[Undo]) -> bool:
        if not isinstance(container, tuple):
            saved = dict(container) if isinstance(container, dict) else copy.copy(container)
            undos.append(partial(restore_container, container, saved))
        if len(container) > MAX_RECORDED_ITEMS:
            return True
        items = list(container.values() if isinstance(container, dict) else container)
        # With a generator expression, all() would stop at the first unrestorable item, and not record the rest.
        are_restorable = [self.record(item, depth - 1, undos) for item in items]
        return all(are_restorable)

    def _record_object(self, value: object, depth: int) -> bool:
        if isinstance(value, io.IOBase) or not hasattr(value, "__dict__"):
            return callable(value)  # Its state cannot be read, but a built-in function is assumed to have none.
        undos: list[Undo] = []
        is_restorable = self._record_container(vars(value), depth, undos)
        if is_restorable:
            self.undos += undos
        return is_restorable


def restore_container(container: list | dict | set | deque, saved: Any) -> None:
    """Give `container` the contents of `saved`, an earlier shallow copy of it. An unchanged one is not touched."""
    items = container.values() if isinstance(container, dict) else container
    saved_items = saved.values() if isinstance(container, dict) else saved
    if len(items) == len(saved_items) and all(map(is_, items, saved_items)):
        return
    container.clear()
    if isinstance(container, list | deque):
        container.extend(saved)
    else:
        container.update(saved)


# Random generators

MAX_SEARCHED_OBJECTS = 20_000
MAX_SEARCHED_ITEMS = 1000  # A longer container is assumed to hold examples, and is not searched.
UNSEARCHED_TYPES = (str, bytes, int, float, CodeType, np.ndarray, torch.Tensor)  # These cannot hold a generator.
LIBRARY_PATHS = (
    f"{Path(__file__).parents[1]}{os.sep}",  # In an editable install, surestep is not with the other libraries.
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
)


def _snapshot_generators(root: object) -> list[Undo]:
    """Return the calls that restore each random generator that can be reached from `root` to its current state."""
    undos: list[Undo] = []
    for generator in _find_generators(root):
        if isinstance(generator, np.random.Generator):
            undos.append(partial(setattr, generator.bit_generator, "state", generator.bit_generator.state))
        elif not isinstance(generator, random.Random):
            undos.append(partial(generator.set_state, generator.get_state()))
        elif not isinstance(generator, random.SystemRandom):  # SystemRandom has no state.
            undos.append(partial(generator.setstate, generator.getstate()))
    return undos


def _find_generators(root: object) -> Iterator[Any]:
    """Search breadth-first, so that the nearest generators are found before MAX_SEARCHED_OBJECTS is reached.

    The search checks type(value), because isinstance() reads `__class__`, which can make a lazy proxy object run code.
    """
    queue = deque([root])
    visited = {id(root): root}  # Holding the objects keeps their ids from being reused.
    while queue and len(visited) < MAX_SEARCHED_OBJECTS:
        for referent in _get_referents(queue.popleft()):
            if id(referent) in visited or issubclass(type(referent), UNSEARCHED_TYPES):
                continue
            visited[id(referent)] = referent
            if issubclass(type(referent), GENERATOR_TYPES):
                yield referent
            else:
                queue.append(referent)


def _get_referents(value: Any) -> list[object]:
    """Return the objects that `value` refers to. The globals and classes of libraries are not searched."""
    value_type = type(value)
    if issubclass(value_type, ModuleType):
        return [vars(value)]
    is_module_globals = value_type is dict and "__spec__" in value
    if is_module_globals and _is_library(value.get("__name__")):
        return []
    if issubclass(value_type, type) and _is_library(value.__module__):
        return []
    if issubclass(value_type, list | tuple | dict | set) and len(value) > MAX_SEARCHED_ITEMS:
        return []
    return gc.get_referents(value)


def _is_library(module_name: object) -> bool:
    """Whether the module of this name is built in or installed, and so is not the user's own code."""
    if module_name == "__main__":
        return False
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    file = getattr(module, "__file__", None)
    return not isinstance(file, str) or file.startswith(LIBRARY_PATHS)
