"""Describes the user's code whose effect the loss of one batch does not show: callbacks, metrics and a custom step.

A finished run is not presented as the result of other code for these. Their bytecode is hashed, so that comments and
formatting do not count, together with the settings that their constructors have stored.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType

from ..data.memory_hash import hash_value
from ..snapshot import is_users_code

_STEP_METHODS = ("train_step", "micro_batches", "forward", "backward", "update")  # A Trainer's subclass may have these.
# A callback that uses one of these names may change the training. Any other is taken to only watch it.
_TRAINING_NAMES = {"model", "parameters", "optimizer", "optimizers", "param_groups", "train_dataset", "grad"}


def describe_code(trainer_class: type, callbacks: Sequence[object], metrics: Mapping[str, object]) -> dict[str, object]:
    """Return the descriptions, by names for messages. A hash's name has Python's version, on which bytecode depends."""
    functions = {name: _list_functions(getattr(trainer_class, name)) for name in _STEP_METHODS}
    functions = {name: own for name, own in functions.items() if own}
    objects = {f"the metric {name}".strip(): metric for name, metric in metrics.items()}
    for callback in callbacks:
        if any(_may_change_training(function.__code__) for function in _list_functions(callback)):
            objects[f"the callback {type(callback).__name__}"] = callback
    in_training = [*functions, *(name for name in objects if name.startswith("the callback"))]

    description: dict[str, object] = {"your code in the training loop": sorted(in_training)}
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    for name, value in objects.items():
        functions[name] = _list_functions(value)
        description |= {f"{name}: {key}": setting for key, setting in _list_settings(value)}
    for name, own in functions.items():
        if own:
            content = [_list_contents(function.__code__, function.__doc__) for function in own]
            description[f"{name}: its code for Python {version}"] = hash_value(content)[:8]
    return description


def _list_functions(value: object) -> list[FunctionType]:
    """Return the user's own functions in `value`, which is a function, a tuple of them, or an object with methods."""
    candidates: Iterable[object] = value if isinstance(value, tuple) else [getattr(value, "__func__", value)]
    if not isinstance(value, tuple) and not inspect.isroutine(value):
        candidates = [method for base in type(value).__mro__ for _, method in sorted(vars(base).items())]
    functions = [inspect.unwrap(candidate) for candidate in candidates if isinstance(candidate, FunctionType)]
    return [function for function in functions if inspect.isfunction(function) and is_users_code(function.__module__)]


def _may_change_training(code: CodeType) -> bool:
    names = {*code.co_names, *code.co_freevars}
    writes_in_place = any(name.endswith("_") and not name.endswith("__") for name in names)  # As `clamp_` does.
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return writes_in_place or bool(names & _TRAINING_NAMES) or any(map(_may_change_training, inner))


def _list_settings(value: object) -> Iterator[tuple[str, object]]:
    """Yield the numbers and single words that an object has stored under the names of its constructor's parameters."""
    constructor = type(value).__init__
    for name in inspect.signature(constructor).parameters if inspect.isfunction(constructor) else ():
        setting = getattr(value, "__dict__", {}).get(name)
        if type(setting) in (int, float, bool) or (isinstance(setting, str) and setting.isalpha()):
            yield name, setting


def _list_contents(code: CodeType, docstring: str | None = None) -> list[object]:
    constants = [
        _list_contents(constant) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
        if constant is not docstring
    ]
    return [code.co_code, code.co_names, constants]
