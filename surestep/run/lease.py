"""Keeps a second job out of a run directory on a disk without POSIX locks, such as some mounts of Lustre and NFS.

The job that holds the directory writes its random token into the lock file again and again. A job that wants it writes
its own token once, and waits. If that is still there afterwards, no live job holds the directory, so a dead job blocks
nothing. Of two jobs that start together, the one that wrote last gets it.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

RENEWAL_SECONDS = 1.0
_RENEWALS_TO_WAIT = 4


@contextmanager
def holding_lease(file: Path) -> Iterator[bool]:
    """Yield whether this job has got the lease on the lock `file`, and if so, keep it until the block ends."""
    token = secrets.token_hex(8)
    file.write_text(token)
    time.sleep(_RENEWALS_TO_WAIT * RENEWAL_SECONDS)
    if file.read_text() != token:
        yield False
        return

    is_released = threading.Event()

    def renew() -> None:
        while not is_released.wait(RENEWAL_SECONDS):
            with suppress(OSError):  # A full disk is reported by the next save.
                file.write_text(token)

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield True
    finally:
        is_released.set()
        thread.join()
