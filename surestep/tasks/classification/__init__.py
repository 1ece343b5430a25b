"""The built-in task for classifying texts or pairs."""

from .task import classification

__all__ = ["classification"]
