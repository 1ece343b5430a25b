"""Makes a change that a hook makes to the training set or the collator hold from the next step on.

A DataLoader reads ahead, and its workers hold copies of the dataset, so they would see such a change late or never. So
the attributes that the dataset's code reads are compared before and after each step. If one has changed, what was read
ahead is dropped, and a new DataLoader starts with the next step.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain, islice
from types import FunctionType
from typing import Any

import numpy as np
from torch import nn

from ..snapshot import is_users_code, list_names_in_code
from .attributes import get_instance_dict, is_part_of_data, walk
from .plan import Step, Steps

_MAX_WATCHED = 256  # This bounds the cost for each step. The attributes nearest to the dataset come first.


def load_following_edits(
    steps: Iterable[Step], load: Callable[[Iterable[Step]], Steps], roots: Mapping[str, object]
) -> Steps:
    """Yield the `steps` through `load`, and call that again for the rest whenever `roots` have been changed."""
    planned = iter(steps)
    pending: deque[Step] = deque()  # The steps that the loader has taken, and not yet delivered.

    def hand_out() -> Iterator[Step]:
        yield from list(pending)
        for step in planned:
            pending.append(step)
            yield step

    while True:
        watched = _find_watched(roots)
        with closing(load(hand_out())) as loaded:
            for step in loaded:
                pending.popleft()
                before = [holder.get(key) for holder, key in watched]
                yield step
                if any(_differ(holder.get(key), old) for (holder, key), old in zip(watched, before, strict=True)):
                    break
        if not pending:
            pending.extend(islice(planned, 1))
        if not pending:
            return


def _find_watched(roots: Mapping[str, object]) -> list[tuple[dict[str, Any], str]]:
    """Return the attributes and the globals that the objects' code names, each as a dict and a key."""
    attributes = list(walk(roots, _is_watched))
    objects = [attribute.value for attribute in attributes if _is_watched(attribute.value)]
    classes = {base for value in objects for base in type(value).__mro__} - {nn.Module}
    functions = chain(objects, (member for kind in classes for member in vars(kind).values()))
    names: set[str] = set()
    for function in functions:
        function = function.fget if type(function) is property else function
        if type(function) is FunctionType and function.__name__ != "__init__":
            names |= list_names_in_code(function.__code__)

    watched: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
    for _, owner, key, value in attributes:
        if type(owner) is dict and "__builtins__" in owner:
            watched[id(owner), key] = owner, key
        holder = get_instance_dict(value)
        if holder is not None and _is_watched(value):
            # A hook may also set an attribute of which the class has the default.
            defaults = [vars(base) for base in type(value).__mro__ if is_users_code(base.__module__)]
            keys = {*holder, *(key for members in defaults for key in members if not callable(members[key]))}
            watched |= {(id(holder), key): (holder, key) for key in sorted(keys & names)}
        if len(watched) >= _MAX_WATCHED:
            break
    return list(watched.values())


def _is_watched(value: Any) -> bool:
    """Whether this is a part of the data. A model that the dataset refers to changes in every step, and is not."""
    has_parameters = issubclass(type(value), nn.Module) and next(value.parameters(), None) is not None
    return is_part_of_data(value) and not has_parameters


def _differ(new: object, old: object) -> bool:
    if new is old:
        return False
    return not (isinstance(new, int | float | str | np.generic) and type(new) is type(old) and new == old)
