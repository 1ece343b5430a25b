"""Callbacks: features that watch the loop, one a file."""

from .base import Callback

__all__ = ["Callback"]
