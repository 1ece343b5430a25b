"""The built-in task for encoder-decoder models."""

from .task import seq2seq

__all__ = ["seq2seq"]
