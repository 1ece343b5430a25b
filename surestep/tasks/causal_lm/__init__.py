"""The built-in task for language models."""

from .task import causal_lm

__all__ = ["causal_lm"]
