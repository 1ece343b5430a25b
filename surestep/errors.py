"""The exception for mistakes that a user can correct, and helpers for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from .library_output import hiding_kernel_advice


class SurestepError(ValueError):
    """A mistake in the options, the data or your code, which you can correct. It is a `ValueError`.

    Its message says which value is wrong, where, and how to fix it. The command line prints it without a traceback,
    and exits with code 2.
    """


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of the `known` names, or "" if none is close.

    The sentence starts with a space, so that it can be appended to a message.
    """
    by_lowercase = {name.lower(): name for name in known}
    word = word.strip().lower()
    matches = get_close_matches(word, by_lowercase, n=1, cutoff=0.75)  # This allows a typo of a letter or two.
    if not matches:
        matches = [name for name in by_lowercase if name.startswith(f"{word}_")]
    return f' Did you mean "{by_lowercase[matches[0]]}"?' if matches else ""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency. If it is missing, raise an error that names the `extra` which installs it."""
    if find_spec(module) is None:
        raise SurestepError(
            f'{module} is not installed. It comes with surestep\'s "{extra}" extra: '
            f'run `pip install ".[{extra}]"` in the checkout, or `pip install {module}`.'
        )
    with hiding_kernel_advice():
        return import_module(module)


def is_pruned(error: BaseException) -> bool:
    """Return whether `error` is Optuna's TrialPruned, with which a sweep ends a trial on purpose."""
    return any(base.__name__ == "TrialPruned" and base.__module__.startswith("optuna") for base in type(error).__mro__)
