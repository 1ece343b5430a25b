"""Checks on a resume that the companion models have the same weights as when the checkpoint was saved.

Companions are frozen models that are used alongside the trained one, such as a distillation teacher. Checkpoints hold
only a checksum of each.
"""

from ..backend import Backend
from ..run.checksums import checksum_companions
from ..run.diff import Change, Kind
from .base import Callback


class CompanionCheck(Callback):
    """Saves the companions' checksums, and compares them when the run resumes."""

    def __init__(self, backend: Backend) -> None:
        self.name = "the companions' checksums"
        self.backend = backend
        self._saved_checksums: dict[str, str] = {}

    def diff(self) -> list[Change]:
        """Return a change for each companion that differs from the checkpoint's.

        Call it once the whole checkpoint is loaded, since another callback's state may restore a companion.
        """
        saved = self._saved_checksums
        return [
            Change(
                Kind.SOURCE_MODEL,
                name,
                f'the companion "{name}" has other weights (a callback that changes them must save them in its state)',
            )
            for name, checksum in checksum_companions(self.backend).items()
            if saved.get(name, checksum) != checksum
        ]

    def state_dict(self) -> dict[str, str]:
        return checksum_companions(self.backend)

    def load_state_dict(self, state: dict[str, str]) -> None:
        self._saved_checksums = state
