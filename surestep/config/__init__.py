"""The options of a run, their types, and the files that hold them."""

from .options import Config, FrozenConfig

__all__ = ["Config", "FrozenConfig"]
