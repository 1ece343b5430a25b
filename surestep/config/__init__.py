"""The options of a run: their declarations and types, the YAML files that hold them, and the secrets among them."""

from .options import Config, FrozenConfig

__all__ = ["Config", "FrozenConfig"]
