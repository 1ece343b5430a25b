"""The end of a launch: whether the run is finished, and saying so."""

from dataclasses import dataclass
from typing import Any

from ..messages import WrappedLogger
from ..state import FINISH, Requests
from ..storage.lineage import Record
from .folder import RunFolder
from .resume import Start

log = WrappedLogger(__name__)


@dataclass(frozen=True)
class Ender:
    """All ranks call it together."""

    folder: RunFolder
    requests: Requests
    total_steps: int

    def reason(self) -> str | None:
        """For a stop before the last step."""
        reasons = self.folder.ranks.gather(self.requests.reason)
        return next(filter(None, reasons), None) if self.folder.progress.step < self.total_steps else None

    def ending(self) -> Record | None:
        """How the run finishes at the present step, if it does. A rank may have asked for that just now."""
        folder, step = self.folder, self.folder.progress.step
        if folder.record.get("finished") and folder.record["ending"]["step"] == step:
            return folder.record["ending"]
        if step < self.total_steps and not any(folder.ranks.gather(FINISH in self.requests.mine)):
            return None
        limits: dict[str, Any] = {"total_steps": self.total_steps, "patience": folder.launch.given.patience}
        return {"step": step, **limits, "reason": self.reason()}

    def close(self, start: Start, finished: bool) -> str:
        """Set the status. Returns the launch's last line."""
        folder, step = self.folder, self.folder.progress.step
        reason = folder.record["ending"]["reason"] if finished else self.reason()
        folder.set_status("finished" if finished else "interrupted", reason=reason)
        self.requests.clear()
        where = f"at step {step} of {self.total_steps} ({reason})" if reason else f"at step {step}"
        if not finished:
            command = "the command without overwrite" if folder.launch.given.overwrite else "the same command"
            return f"Stopped {where}. The checkpoint is {folder.last_checkpoint}; start {command} to carry on."
        best = folder.path / "best"
        models = f"The model is in {folder.path / 'final'}" + (f", and the best one in {best}" if best.exists() else "")
        if step > start.step or not start.source:
            return f"Finished {where}. {models}"
        if start.changes:
            log.warning(f"No step was trained, so the figures are those of before: {'; '.join(start.changes)}.")
        return f"The run was finished already, {where}, and this launch trained nothing. {models}"
