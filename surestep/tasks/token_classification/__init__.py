"""The built-in task for tagging words."""

from .task import token_classification

__all__ = ["token_classification"]
