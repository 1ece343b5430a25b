"""Callbacks: the base class for users' hooks, and the features that the engine itself builds on those hooks.

defaults.py says which option turns on which built-in callback.
"""

from .base import Callback

__all__ = ["Callback"]
