"""Reading from a user's dataset without leaving a trace in it.

Reading may move a generator or a counter of its own, or fill a cache, and so change what the run then trains on.

Finding the random generators that a dataset's code can reach: in attributes, closures and the user's modules.

Hashes of examples. sample.py chooses the few that stand for a dataset.
"""

import copy
import gc
import hashlib
import io
import os
import random
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from .containers import attributes, has_attributes

EXAMPLES = 16
Digest = dict[str, str]  # A hash for each field of the examples, and for whatever else is known of the set.


def _is_data(value: Any) -> bool:
    return torch.is_tensor(value) or not (hasattr(value, "__dict__") or hasattr(value, "__slots__"))


def content_hash(value: Any) -> str:
    """Of the numbers and texts in `value`. It is the same in any process, so nothing goes by an object's address."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach().to_dense().cpu().resolve_conj().contiguous()
        content = tensor.reshape(-1).view(torch.uint8).numpy().tobytes() + repr(list(tensor.shape)).encode()
    elif isinstance(value, str | bytes | int | float | PurePath) and not isinstance(value, np.generic):
        content = repr(value).encode()
    elif isinstance(value, Mapping):
        content = "".join(sorted(content_hash([key, each]) for key, each in value.items())).encode()
    elif isinstance(value, list | tuple | range):
        are_numbers = set(map(type, value)) <= {int, float}
        content = (repr(list(value)) if are_numbers else "".join(map(content_hash, value))).encode()
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype == object:
            return content_hash(array.tolist())
        content = array.tobytes() + repr(array.shape).encode()
    elif (hasattr(value, "__dict__") or hasattr(value, "__slots__")) and not callable(value):
        # Not into further objects, which may lead back to the whole dataset.
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
        parts = {**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name in slots}}.items()
        return content_hash({key: each for key, each in parts if _is_data(each)})
    else:
        content = b""
    return hashlib.sha256(content).hexdigest()[:16]


def _fields(example: Any) -> Mapping[Any, Any]:
    if isinstance(example, Mapping):
        return example
    if has_attributes(example):
        return attributes(example)
    return dict(enumerate(example)) if isinstance(example, tuple | list) and len(example) <= 8 else {"": example}


def digest_of(examples: Sequence[Any]) -> Digest:
    hashes: dict[str, list[str]] = {}
    for example in examples[:EXAMPLES]:
        for name, value in _fields(example).items():
            hashes.setdefault(f"field {name}".strip(), []).append(content_hash(value))
    return {f"{name} of {len(each)} examples": content_hash(each) for name, each in hashes.items()}


def agreed(first: Digest, second: Digest) -> Digest:
    """What two readings agree on. A field that draws from a generator of its own tells nothing."""
    return {name: value for name, value in first.items() if second.get(name) == value}


def differ(one: Digest, other: Digest) -> bool:
    return any(other.get(name, value) != value for name, value in one.items())


def fingerprint_of(dataset: Any) -> str:
    """What a dataset says of its own content. One that does is not read."""
    return found if isinstance(found := getattr(dataset, "fingerprint", None), str) else ""


GENERATORS = (random.Random, torch.Generator, np.random.RandomState, np.random.Generator)
MOST_OBJECTS = 20_000  # The nearest come first.
MOST_PARTS = 1000  # What has more holds examples.
_OURS = f"{Path(__file__).parents[1]}{os.sep}"  # In an editable install, that is not with the others.
_LIBRARIES = (_OURS, *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_HOLD_NONE = (str, bytes, int, float, CodeType, np.ndarray, torch.Tensor)


def _is_librarys(module_name: Any) -> bool:
    file = getattr(sys.modules.get(module_name), "__file__", None) if isinstance(module_name, str) else None
    return module_name != "__main__" and (not isinstance(file, str) or file.startswith(_LIBRARIES))


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return [vars(value)]
    if kind is dict and "__spec__" in value and _is_librarys(value.get("__name__")):
        return []
    if issubclass(kind, type) and _is_librarys(value.__module__):
        return []
    if issubclass(kind, list | tuple | dict | set) and len(value) > MOST_PARTS:
        return []
    return gc.get_referents(value)


def _reachable(start: Any) -> Iterator[Any]:
    waiting, seen = deque([start]), {id(start): start}
    while waiting and len(seen) < MOST_OBJECTS:
        for part in _parts(waiting.popleft()):
            if id(part) not in seen and not issubclass(type(part), _HOLD_NONE):
                seen[id(part)] = part
                if issubclass(type(part), GENERATORS):
                    yield part
                else:
                    waiting.append(part)


def undo_of_generators(start: Any) -> list[Callable[[], Any]]:
    """For each one, what puts it back as it is now."""
    undo: list[Callable[[], Any]] = []
    for each in _reachable(start):
        if isinstance(each, np.random.Generator):
            undo.append(partial(setattr, each.bit_generator, "state", each.bit_generator.state))
        elif not isinstance(each, random.Random):
            undo.append(partial(each.set_state, each.get_state()))
        elif not isinstance(each, random.SystemRandom):
            undo.append(partial(each.setstate, each.getstate()))
    return undo


DEPTH = 8
MOST_ITEMS = 200  # A longer list or dict holds examples, and is not looked into.
_UNCHANGING = (
    NoneType, int, float, str, bytes, range, frozenset, Enum, PurePath, re.Pattern, type, ModuleType, FunctionType,
    np.ndarray, np.generic, np.dtype, torch.Tensor, torch.dtype, torch.device, *GENERATORS,
)  # fmt: skip


def refill(container: Any, before: Any) -> None:
    now, then = (container.values(), before.values()) if isinstance(container, dict) else (container, before)
    if len(now) != len(then) or not all(map(is_, now, then)):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(before)


Undo = list[Callable[[], Any]]


class _Snapshot:
    """An open file or a decoder cannot be put back. What lies beside one may say where it stands, and is left too."""

    def __init__(self, passed_over: Any) -> None:
        self.undo: Undo = []
        self._is_whole = {id(passed_over): True}

    def take(self, value: Any, depth: int, of_owner: Undo) -> bool:
        """Returns whether all of `value` can be put back. A list or dict is put back only with its owner."""
        if isinstance(value, _UNCHANGING) or not depth:
            return True
        if id(value) not in self._is_whole:
            self._is_whole[id(value)] = True  # For a part that leads back here.
            if isinstance(value, tuple | list | dict | set | deque):
                self._is_whole[id(value)] = self._take_container(value, depth, of_owner)
            else:
                self._is_whole[id(value)] = self._take_object(value, depth)
        return self._is_whole[id(value)]

    def _take_container(self, value: Any, depth: int, of_owner: Undo) -> bool:
        if not isinstance(value, tuple):
            of_owner.append(partial(refill, value, dict(value) if isinstance(value, dict) else copy.copy(value)))
        parts: Iterable[Any] = () if len(value) > MOST_ITEMS else value.values() if isinstance(value, dict) else value
        return False not in [self.take(part, depth - 1, of_owner) for part in list(parts)]

    def _take_object(self, value: Any, depth: int) -> bool:
        if isinstance(value, io.IOBase) or not hasattr(value, "__dict__"):
            return callable(value)
        its_own: Undo = []
        is_whole = self._take_container(vars(value), depth, its_own)
        self.undo += its_own if is_whole else []
        return is_whole


@contextmanager
def preserve_dataset_state(value: Any, passed_over: Any = None) -> Iterator[bool]:
    """Afterwards its generators and the global ones are as they were. Yields whether all its attributes will be."""
    snapshot = _Snapshot(passed_over)
    is_whole = snapshot.take(value, DEPTH, [])
    snapshot.undo += undo_of_generators(value)
    try:
        with seeding.preserved():
            yield is_whole
    finally:
        for put_back in snapshot.undo:
            put_back()
