"""The built-in task for learning from better and worse answers."""

from .task import preference

__all__ = ["preference"]
