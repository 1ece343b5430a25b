"""Waits for a file that another machine has written. A network disk may show it only after a delay."""

import time
from collections.abc import Callable

MAX_DELAY_SECONDS = 90.0  # By default, an NFS client trusts what it has cached of a folder for up to 60 seconds.


def wait_until(is_visible: Callable[[], bool], at_most: float = float("inf")) -> bool:
    """Call `is_visible` until it returns true, and return whether it did. `at_most` seconds can shorten the wait."""
    deadline = time.monotonic() + min(at_most, MAX_DELAY_SECONDS)
    while not is_visible():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.1)
    return True
