"""Lets only one thread of a process use Trainers at a time.

The random generators, Accelerate's state and the process groups belong to the process. Trainers in two threads would
seed and draw from each other's generators. Waiting for the other thread would not help, because this one has drawn from
them already, when it built its model.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import SurestepError

_lock = threading.RLock()  # It is reentrant, because a hook may evaluate, or run another Trainer.


@contextmanager
def in_one_thread() -> Iterator[None]:
    """Raise if another thread is inside this context. It is also a decorator."""
    lock = _lock
    if not lock.acquire(blocking=False):
        raise SurestepError(
            f'The thread "{threading.current_thread().name}" uses a Trainer while another thread does. They would '
            "share the process's random generators, and the results of both would change. Run them one after another, "
            "or each in a process of its own (with Optuna, leave n_jobs at 1)."
        )
    try:
        yield
    finally:
        lock.release()


def _forget_parents_threads() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)
