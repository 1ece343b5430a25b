"""Hashes those of the user's functions whose effect the loss of one batch does not show: hooks, metrics, a custom step.

A finished run is not presented as the result of other code for these. The bytecode is hashed, so that comments and
formatting do not count.
"""

import inspect
import sys
from collections.abc import Mapping
from types import CodeType, FunctionType

from ..data.memory_hash import hash_value
from ..snapshot import is_users_code


def select_users_functions(candidates: Mapping[str, object]) -> dict[str, FunctionType]:
    """Return those of `candidates` that are functions or methods which the user has written, by the same names."""
    functions = {name: getattr(candidate, "__func__", candidate) for name, candidate in candidates.items()}
    return {
        name: function
        for name, function in functions.items()
        if isinstance(function, FunctionType) and is_users_code(function.__module__)
    }


def describe_functions(functions: Mapping[str, FunctionType]) -> dict[str, str]:
    """Return a hash of each function, under a name with Python's version, on which bytecode depends."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    description = {}
    for name, function in functions.items():
        inner = inspect.unwrap(function)
        content = _list_contents(getattr(inner, "__code__", function.__code__), inner.__doc__)
        description[f"the code of {name} (Python {version})"] = hash_value(content)[:8]
    return description


def _list_contents(code: CodeType, docstring: str | None = None) -> list[object]:
    constants = [
        _list_contents(constant) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
        if constant is not docstring
    ]
    return [code.co_code, code.co_names, constants]
