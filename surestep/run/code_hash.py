"""Hashes those of the user's functions whose effect the loss of one batch does not show: hooks, metrics, a custom step.

A finished run is not presented as the result of other code for these. The bytecode is hashed, so that comments and
formatting do not count.
"""

import inspect
import sys
from collections.abc import Mapping
from types import CodeType

from ..data.memory_hash import hash_value
from ..snapshot import is_users_code


def describe_functions(functions: Mapping[str, object]) -> dict[str, str]:
    """Return a hash for each of `functions` that the user has written, under a name for messages.

    That name has Python's version, since bytecode is comparable only within one.
    """
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    description = {}
    for name, function in functions.items():
        function = getattr(function, "__func__", function)
        if inspect.isfunction(function) and is_users_code(function.__module__):
            function = inspect.unwrap(function)
            content = _list_contents(function.__code__, function.__doc__)
            description[f"the code of {name} (Python {version})"] = hash_value(content)[:8]
    return description


def _list_contents(code: CodeType, docstring: str | None = None) -> list[object]:
    constants = [
        _list_contents(constant) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
        if constant is not docstring
    ]
    return [code.co_code, code.co_names, constants]
