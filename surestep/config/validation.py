"""Validates options, and reports every mistake in one error that says where each value came from."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from pydantic import ValidationError

from ..errors import SurestepError
from .foreign.hints import explain_unknown_option
from .foreign.translation import Known

Model = TypeVar("Model")


def validate_options(
    model: Callable[..., Model], values: Mapping[str, object], known: Known, sources: Mapping[str, str]
) -> Model:
    """Build a pydantic model of options, or raise one SurestepError with a line for each option that is wrong.

    Args:
        model: The class to build.
        values: The options by name.
        known: All options by name, from which a correction of a misspelled name is suggested.
        sources: Where each value came from, such as "run.yaml line 3". It need not have every name.
    """
    try:
        return model(**values)
    except ValidationError as failure:
        problems: dict[str, str] = {}
        for error in failure.errors():
            path = [str(part) for part in error["loc"]]
            name = path[0] if path else ""
            reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if not name:  # A check of several options together has failed, and its message names them.
                problem = reason
            elif error["type"] == "extra_forbidden" and len(path) == 1:
                problem = explain_unknown_option(name, values, known)
            elif error["type"] == "extra_forbidden":
                problem = f'{name} has no setting "{path[-1]}".'
            elif error["type"] == "missing" and len(path) == 1:
                problem = f"{name} is required: give --{name}, or set it in the config."
            else:
                problem = f"{name} is {values.get(name)!r}, but {reason}."
            # A union reports an error for each of its members, and the first one says enough.
            problems.setdefault(name, f"{sources[name]}: {problem}" if name in sources else problem)
        raise SurestepError("\n".join(problems.values())) from None
