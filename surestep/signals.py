"""Signals ask for a clean stop. A handler only raises a flag; the loop acts on it between two steps."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_received: tuple[str, int | None] | None = None  # The last signal's name, and the notebook's cell that it came in.


def _cell() -> int | None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return getattr(shell, "execution_count", None)


def take_received() -> str | None:
    """The signal that has stopped a run of this job, once. In a notebook or at a prompt, each input is a job."""
    global _received
    received, _received = _received, None
    is_at_prompt = _cell() is None and hasattr(sys, "ps1")
    return received[0] if received and received[1] == _cell() and not is_at_prompt else None


def leave() -> NoReturn:
    """End the script as a stopped run does, or the notebook's cell."""
    raise SystemExit(0) if _cell() is None else KeyboardInterrupt


@contextmanager
def stopping_on_signals(stop: Callable[[str], None]) -> Iterator[None]:
    def handle(number: int, frame: Any) -> None:
        global _received
        _received = signal.Signals(number).name, _cell()
        stop(_received[0])
        if number == signal.SIGINT:
            # A second Ctrl+C ends the process, even inside a collective. A notebook's kernel is only interrupted.
            signal.signal(number, signal.default_int_handler if "IPython" in sys.modules else signal.SIG_DFL)
            if "TORCHELASTIC_RUN_ID" in os.environ:  # torch's launcher passes the second one on as SIGTERM.
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    numbers = STOPPING if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def ignore_in_worker() -> None:
    """Launchers and terminals signal the whole group. Loader workers must outlive that, or the rank cannot save."""
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)
