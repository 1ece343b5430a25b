"""Checks on a resume that the companion models have the same weights as when the checkpoint was saved.

Companions are frozen models that are used alongside the trained one, such as a distillation teacher. Checkpoints hold
only a checksum of each.
"""

from typing import TYPE_CHECKING

from ..backend import Backend
from ..messages import WrappedLogger
from ..run.checksums import checksum_companions
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)


class CompanionCheck(Callback):
    """Saves the companions' checksums, and warns if they differ when the run resumes."""

    def __init__(self, backend: Backend) -> None:
        self.name = "the companions' checksums"
        self.backend = backend
        self._saved_checksums: dict[str, str] = {}

    def on_train_start(self, trainer: "Trainer") -> None:
        # This is not checked in `load_state_dict`, because another callback's state may yet restore a companion.
        saved = self._saved_checksums
        self._saved_checksums = {}
        if not saved:
            return
        for name, checksum in checksum_companions(self.backend).items():
            if name in saved and saved[name] != checksum:
                log.warning(
                    f'The companion "{name}" has other weights than it had at the checkpoint, which does not hold '
                    "them. Build it from a file or under a fixed seed. If a callback changes it, keep it in that "
                    "callback's state_dict()."
                )

    def state_dict(self) -> dict[str, str]:
        return checksum_companions(self.backend)

    def load_state_dict(self, state: dict[str, str]) -> None:
        self._saved_checksums = state
