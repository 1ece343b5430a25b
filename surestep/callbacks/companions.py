"""Checkpoints leave companions out, so a resume checks that they are the ones that the run had."""

from typing import TYPE_CHECKING, Any

from ..backend import Backend
from ..messages import WrappedLogger
from ..run.spec import companion_checksums
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)


class CompanionCheck(Callback):
    def __init__(self, backend: Backend) -> None:
        self.name = "the companions' checksums"
        self.backend = backend
        self._saved: dict[str, str] = {}

    def on_train_start(self, trainer: "Trainer") -> None:
        """By now, a callback that keeps a companion in its own state has put it back."""
        saved, self._saved = self._saved, {}
        for name, checksum in companion_checksums(self.backend).items() if saved else ():
            if saved.get(name, checksum) != checksum:
                log.warning(
                    f'The companion "{name}" has other weights than it had at the checkpoint, which does not hold '
                    "them. Build it from a file or under a fixed seed. If a callback changes it, keep it in that "
                    "callback's state_dict()."
                )

    def state_dict(self) -> dict[str, Any]:
        return companion_checksums(self.backend)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state
