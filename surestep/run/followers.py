"""Slow work that follows each checkpoint, such as a mirror's upload. No save ever waits for it."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..messages import WrappedLogger
from ..storage.rotation import Rotation

log = WrappedLogger(__name__)


class Followers:
    """Owns the thread that hands each checkpoint to the listeners, and keeps rotation off the one that they read."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Path], None]] = []
        self._thread: ThreadPoolExecutor | None = None
        self._lock = threading.Lock()
        self._in_use: Path | None = None
        self._rotation = Rotation()
        self._newest_and_limit: tuple[Path, int | None] | None = None

    def rotate_and_announce(self, newest: Path, keep: int | None) -> None:
        with self._lock:
            self._newest_and_limit = newest, keep
            self._rotation.rotate(newest, keep, spared=self._in_use)
        if self.listeners:
            self._thread = self._thread or ThreadPoolExecutor(1, "surestep-upload")
            self._thread.submit(self._announce, newest)

    def _announce(self, folder: Path) -> None:
        with self._lock:
            if not folder.exists():  # Rotated out while it waited its turn.
                return
            self._in_use = folder
        try:
            try:
                for listener in self.listeners:
                    listener(folder)
            finally:
                with self._lock:
                    self._in_use = None
                    if self._newest_and_limit:
                        self._rotation.rotate(*self._newest_and_limit)
        except Exception as error:  # Nobody waits for this thread's result.
            log.error(f"After saving {folder}: {type(error).__name__}: {error}")

    def finish(self) -> None:
        """Wait for all that was announced."""
        if self._thread:
            self._thread.shutdown()
        self._thread = None
        self._rotation = Rotation()  # Until the next launch, others may change the folder.
