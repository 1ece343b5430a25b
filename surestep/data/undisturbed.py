"""Reading from a user's dataset without leaving a trace in it.

Reading may move a generator or a counter of its own, or fill a cache, and so change what the run then trains on.
"""

import copy
import io
import random
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from operator import is_
from pathlib import PurePath
from types import FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch

from .. import seeding

DEPTH = 8
MOST_ITEMS = 200  # A longer list or dict holds examples, and is not looked into.
_UNCHANGING = (
    NoneType, int, float, str, bytes, range, frozenset, Enum, PurePath, re.Pattern, type, ModuleType, FunctionType,
    np.ndarray, np.generic, np.dtype, torch.Tensor, torch.dtype, torch.device, random.SystemRandom,
)  # fmt: skip


def _refill(container: Any, before: Any) -> None:
    now, then = (container.values(), before.values()) if isinstance(container, dict) else (container, before)
    if len(now) != len(then) or not all(map(is_, now, then)):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(before)


class _Snapshot:
    def __init__(self) -> None:
        self.undo: list[Callable[[], Any]] = []
        self._seen: dict[int, bool] = {}

    def take(self, value: Any, depth: int) -> bool:
        """Returns whether all of `value` can be put back.

        An open file or a decoder cannot. The attributes beside one may say where it stands, so they are left too.
        """
        if isinstance(value, _UNCHANGING) or not depth:
            return True
        if id(value) not in self._seen:
            self._seen[id(value)] = True
            self._seen[id(value)] = self._take_generator(value) or self._take_parts(value, depth)
        return self._seen[id(value)]

    def _take_generator(self, value: Any) -> bool:
        if isinstance(value, random.Random):
            self.undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self.undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self.undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        else:
            return False
        return True

    def _take_parts(self, value: Any, depth: int) -> bool:
        if isinstance(value, io.IOBase):
            return False
        if not isinstance(value, tuple | list | dict | set | deque):
            return self.take(vars(value), depth + 1) if hasattr(value, "__dict__") else callable(value)
        parts: Iterable[Any] = () if len(value) > MOST_ITEMS else value.values() if isinstance(value, dict) else value
        is_whole = False not in [self.take(part, depth - 1) for part in list(parts)]
        if is_whole and not isinstance(value, tuple):
            self.undo.append(partial(_refill, value, dict(value) if isinstance(value, dict) else copy.copy(value)))
        return is_whole


@contextmanager
def undisturbed(*objects: Any) -> Iterator[None]:
    """Afterwards, their attributes, their generators and the global ones are as they were."""
    snapshot = _Snapshot()
    snapshot.take(objects, DEPTH)
    try:
        with seeding.preserved():
            yield
    finally:
        for put_back in snapshot.undo:
            put_back()
