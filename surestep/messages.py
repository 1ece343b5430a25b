"""Messages for people. They go through Python's `logging`, under the name "surestep"."""

import logging
import os
import re
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def printable(text: str) -> str:
    """Show control characters, so that users' text cannot move the cursor or recolour a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def shortened(text: str, most: int) -> str:
    """On one line, with its start and its end."""
    text = text.replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= most else f"{text[: most * 2 // 3]} … {text[-(most // 3 - 3) :]}"


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return [f"{key} was {old.get(key, 'absent')} and is now {new.get(key, 'absent')}" for key in keys]


class Terminal(logging.Handler):
    """Writes above any progress bar."""

    all_to_stderr = False  # Set when standard output carries JSON.

    def emit(self, record: logging.LogRecord) -> None:
        if rank() == 0 or getattr(record, "every_rank", False):
            serious = record.levelno >= logging.WARNING
            stream = sys.stderr if serious or self.all_to_stderr else sys.stdout
            start = f"[rank {rank()}] " if rank() else ""
            if serious:
                start += f"{record.levelname.lower()}: "
            try:
                text, encoding = start + printable(record.getMessage()), stream.encoding or "utf-8"
                tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream)
                stream.flush()
            except (OSError, ValueError):
                pass  # A closed terminal must not end a run.


terminal = Terminal(logging.INFO)
root = logging.getLogger("surestep")
root.setLevel(logging.DEBUG)
root.addHandler(terminal)
root.propagate = False


@contextmanager
def showing(level: int) -> Iterator[None]:
    """The terminal shows only messages of this level and above."""
    before = terminal.level
    terminal.setLevel(level)
    try:
        yield
    finally:
        terminal.setLevel(before)


only_warnings, with_information = partial(showing, logging.WARNING), partial(showing, logging.INFO)


class WrappedLogger:
    """A logger that by default shows only rank 0's messages."""

    def __init__(self, name: str = "user") -> None:
        self._logger = root.getChild(name.removeprefix("surestep."))

    def debug(self, message: str, on_rank0: bool = True) -> None:
        self._logger.debug(message, extra={"every_rank": not on_rank0})

    def info(self, message: str, on_rank0: bool = True) -> None:
        self._logger.info(message, extra={"every_rank": not on_rank0})

    def warning(self, message: str, on_rank0: bool = True) -> None:
        self._logger.warning(message, extra={"every_rank": not on_rank0})

    def error(self, message: str, on_rank0: bool = True) -> None:
        self._logger.error(message, extra={"every_rank": not on_rank0})


class WarnOnce:
    """Shows each warning once for the life of this object, so its owner decides what "once" means."""

    def __init__(self, logger: WrappedLogger) -> None:
        self._logger = logger
        self._shown: set[Hashable] = set()

    def __call__(self, message: str, key: Hashable | None = None, on_rank0: bool = True) -> None:
        """Warn, unless a warning with this `key` was shown before. The key defaults to the message."""
        key = message if key is None else key
        if key not in self._shown:
            self._shown.add(key)
            self._logger.warning(message, on_rank0)
