"""A base class for the torch modes that watch the user's code, and are turned off while surestep's own runs."""

from collections.abc import Iterator
from contextlib import contextmanager


class SwitchableMode:
    """A torch function mode or dispatch mode that can be turned on or off for a block."""

    is_enabled: bool

    def set_enabled(self, enabled: bool) -> None:
        """Enter or leave the mode, and set `is_enabled`."""
        raise NotImplementedError

    @contextmanager
    def temporarily(self, *, enabled: bool) -> Iterator[None]:
        """Turn the mode on or off inside the block, and back afterwards."""
        was_enabled = self.is_enabled
        self.set_enabled(enabled)
        try:
            yield
        finally:
            self.set_enabled(was_enabled)
