"""Shortens start-up by pausing the garbage collector while large libraries are imported."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def fast_imports() -> Iterator[None]:
    """Pause the garbage collector inside the block.

    Importing torch or transformers creates many objects that live as long as the process. The collector would scan
    them again and again, and free none of them.
    """
    was_enabled = gc.isenabled()
    module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # Freezing and unfreezing moves the new objects to the oldest generation without scanning them. If the user's
        # program has frozen objects of its own, they must stay frozen.
        if len(sys.modules) > module_count and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
