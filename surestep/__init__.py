"""surestep is a thin, reproducible training engine on Accelerate and DeepSpeed.

A run that is killed and resumed gives the same result as an uninterrupted one. With the `bitwise` option, the result is
also bit-identical on any number of processes.

Start with `Trainer`. docs/architecture.md follows one step, one save and one resume through the package.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .startup import fast_imports
from .version import __version__

if TYPE_CHECKING:
    from .backend.collectives import gather_rows
    from .callbacks import Callback
    from .config import Config
    from .data.mix import Mix
    from .engine import Trainer
    from .errors import SurestepError
    from .losses.chunked import chunked_cross_entropy
    from .tasks import Task

__all__ = [
    "Callback",
    "Config",
    "Mix",
    "SurestepError",
    "Task",
    "Trainer",
    "__version__",
    "chunked_cross_entropy",
    "gather_rows",
]

_MODULES = {
    "Callback": "callbacks",
    "Config": "config",
    "Mix": "data.mix",
    "SurestepError": "errors",
    "Task": "tasks",
    "Trainer": "engine",
    "chunked_cross_entropy": "losses.chunked",
    "gather_rows": "backend.collectives",
}


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that `--help` does not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'surestep' has no attribute {name!r}")
    with fast_imports():
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)
