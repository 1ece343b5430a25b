"""Messages for people, and helpers that format values for them.

Messages go through Python's `logging`, under the name "surestep". One handler prints them on the terminal, and a run
adds another that writes its log file. Metrics take a different path: see loggers/.
"""

import logging
import os
import re
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from tqdm import tqdm

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tab and newline.


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot move the cursor or recolour a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def list_names(names: Sequence[str], limit: int = 3) -> str:
    """Join the first `limit` names with commas and count the rest, as in "a, b, c and 4 more"."""
    listed = ", ".join(names[:limit])
    if len(names) > limit:
        return f"{listed} and {len(names) - limit} more"
    return listed


def shorten(text: str, width: int) -> str:
    """Fit `text` on one line of at most `width` characters, by leaving out its middle."""
    text = text.replace("\n", "\\n").replace("\t", "\\t")
    if len(text) <= width:
        return text
    separator = " … "
    start = text[: width * 2 // 3]
    end = text[-(width // 3 - len(separator)) :]
    return start + separator + end


def describe_differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Return a phrase such as "lr was 0.1 and is now 0.2" for each key whose value differs."""
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return [f"{key} was {old.get(key, 'absent')} and is now {new.get(key, 'absent')}" for key in changed]


def rank() -> int:
    """Return this process's rank as the launcher gave it. This works before a process group exists."""
    return int(os.environ.get("RANK", 0))


class TerminalHandler(logging.Handler):
    """Prints messages above any progress bar: warnings and errors on stderr, and the rest on stdout."""

    all_to_stderr = False  # The console logger sets this when stdout carries JSON.

    def emit(self, record: logging.LogRecord) -> None:
        process_rank = rank()
        if process_rank != 0 and not getattr(record, "every_rank", False):
            return

        is_serious = record.levelno >= logging.WARNING
        stream = sys.stderr if is_serious or self.all_to_stderr else sys.stdout
        prefix = f"[rank {process_rank}] " if process_rank else ""
        if is_serious:
            prefix += f"{record.levelname.lower()}: "
        try:
            text = prefix + printable(record.getMessage())
            encoding = stream.encoding or "utf-8"
            tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream)
            stream.flush()
        except (OSError, ValueError):
            pass  # A closed terminal must not end a run.


terminal = TerminalHandler(logging.INFO)
package_logger = logging.getLogger("surestep")
package_logger.setLevel(logging.DEBUG)
package_logger.addHandler(terminal)
package_logger.propagate = False


@contextmanager
def terminal_level(level: int) -> Iterator[None]:
    """Inside the block, show only messages of this `logging` level and above on the terminal."""
    previous_level = terminal.level
    terminal.setLevel(level)
    try:
        yield
    finally:
        terminal.setLevel(previous_level)


def hide_info() -> AbstractContextManager[None]:
    """Inside the block, show only warnings and errors on the terminal."""
    return terminal_level(logging.WARNING)


def show_info() -> AbstractContextManager[None]:
    """Inside the block, show informational messages again, even within `hide_info`."""
    return terminal_level(logging.INFO)


class WrappedLogger:
    """Prints messages from code that runs on all ranks, without disturbing a progress bar.

    By default only rank 0's message is shown. With `on_rank0=False`, every rank that makes the call shows it, and the
    other ranks put their number in front. During a run, messages also go to its log file.

    Args:
        name: The name of the Python logger, which becomes a child of the logger `surestep`.

    Examples:
        ```python
        from surestep.loggers import WrappedLogger

        log = WrappedLogger(__name__)
        log.info("The data is ready.")
        ```
    """

    def __init__(self, name: str = "user") -> None:
        self._logger = package_logger.getChild(name.removeprefix("surestep."))

    def debug(self, message: str, on_rank0: bool = True) -> None:
        """Write a message to the run's log file, and not to the terminal."""
        self._logger.debug(message, extra={"every_rank": not on_rank0})

    def info(self, message: str, on_rank0: bool = True) -> None:
        """Print a message on standard output, or on standard error if the `progress` option is json.

        Args:
            message: The text.
            on_rank0: Whether only rank 0 prints it.
        """
        self._logger.info(message, extra={"every_rank": not on_rank0})

    def warning(self, message: str, on_rank0: bool = True) -> None:
        """Print a message on standard error, after "warning:"."""
        self._logger.warning(message, extra={"every_rank": not on_rank0})

    def error(self, message: str, on_rank0: bool = True) -> None:
        """Print a message on standard error, after "error:". It raises no exception."""
        self._logger.error(message, extra={"every_rank": not on_rank0})


class WarnOnce:
    """Shows each warning only once. Each instance keeps its own record of the warnings that it has shown."""

    def __init__(self, logger: WrappedLogger) -> None:
        self._logger = logger
        self._shown: set[Hashable] = set()

    def __call__(self, message: str, key: Hashable | None = None, on_rank0: bool = True) -> None:
        """Warn, unless a warning with this `key` was shown before. The key defaults to the message."""
        key = message if key is None else key
        if key not in self._shown:
            self._shown.add(key)
            self._logger.warning(message, on_rank0)
