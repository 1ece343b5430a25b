"""Signals ask for a clean stop. A handler only raises a flag; the loop acts on it between two steps."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@contextmanager
def stopping_on_signals(stop: Callable[[str], None]) -> Iterator[None]:
    def handle(number: int, frame: Any) -> None:
        stop(signal.Signals(number).name)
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
