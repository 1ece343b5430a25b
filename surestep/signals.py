"""Turns SIGTERM, SIGINT and SIGUSR1 into a clean stop with a checkpoint.

The handler only asks for a stop, and the training loop stops between two steps. The signal is also remembered, because
it is meant for the whole job: a script that trains several runs in turn must not go on to the next one.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple, NoReturn

import psutil

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_ACCELERATE_LAUNCHERS = ("accelerate", "accelerate-launch", "accelerate.commands.launch")


class _ReceivedSignal(NamedTuple):
    name: str
    notebook_cell: int | None  # The cell that was running when the signal arrived.


_last_signal: _ReceivedSignal | None = None


@contextmanager
def stopping_on_signals(stop: Callable[[str], None]) -> Iterator[None]:
    """Call `stop` with the signal's name whenever a stop signal arrives. The old handlers are restored on exit."""

    def handle(number: int, frame: FrameType | None) -> None:
        global _last_signal
        name = signal.Signals(number).name
        _last_signal = _ReceivedSignal(name, _current_notebook_cell())
        stop(name)
        if number == signal.SIGINT:
            _let_second_interrupt_kill()

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # Python lets no other thread set a handler.
        previous_handlers = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        with _following_the_launcher() if previous_handlers else nullcontext():
            yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def _following_the_launcher() -> Iterator[None]:
    """Send this process a SIGTERM if the `accelerate launch` that started it ends.

    With a single process, Accelerate 1.15's launcher dies of a SIGTERM without passing it on. The run would then go on
    training with nobody attached to it.
    """
    launcher = psutil.Process().parent()
    words: list[str] = []
    with suppress(psutil.Error):
        words = launcher.cmdline()[:3] if launcher else []
    has_ended = threading.Event()

    def watch(launcher_pid: int) -> None:
        while not has_ended.wait(0.2):
            if os.getppid() != launcher_pid:
                os.kill(os.getpid(), signal.SIGTERM)
                return

    watcher = None
    if launcher and any(Path(word).name in _ACCELERATE_LAUNCHERS for word in words):
        watcher = threading.Thread(target=watch, args=(launcher.pid,), daemon=True)
        watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        if watcher:
            watcher.join()


def _let_second_interrupt_kill() -> None:
    """Make a second Ctrl+C end the process, even inside a collective. A notebook's kernel is only interrupted."""
    signal.signal(signal.SIGINT, signal.default_int_handler if "IPython" in sys.modules else signal.SIG_DFL)
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torch's launcher passes the second Ctrl+C on as SIGTERM.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def ignore_stop_signals() -> None:
    """Ignore the stop signals in a DataLoader worker.

    Launchers and terminals signal the whole process group. The workers must survive that, or their rank cannot save.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def pop_received_signal() -> str | None:
    """Return the name of the signal that stopped an earlier run of this job, if any, and forget it.

    In a notebook or at Python's prompt, each input counts as a job of its own.
    """
    global _last_signal
    received = _last_signal
    _last_signal = None
    cell = _current_notebook_cell()
    is_at_prompt = cell is None and hasattr(sys, "ps1")
    if received is None or received.notebook_cell != cell or is_at_prompt:
        return None
    return received.name


def exit_job() -> NoReturn:
    """End the script with the exit code of a cleanly stopped run, or interrupt the notebook's cell."""
    if _current_notebook_cell() is None:
        raise SystemExit(0)
    raise KeyboardInterrupt


def _current_notebook_cell() -> int | None:
    """Return the number of the IPython cell that is running, or None outside of IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_ipython is None:
        return None
    return getattr(get_ipython(), "execution_count", None)
