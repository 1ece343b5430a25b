"""Ends a call of `train()`: decides whether the run is finished or only interrupted, and records and reports that."""

from dataclasses import dataclass

from ..errors import SurestepError
from ..state import FINISH, Requests
from ..storage.records import Ending
from .folder import RunFolder
from .resume import ResumePlan


@dataclass(frozen=True)
class RunFinalizer:
    """Decides and records how training ends. All ranks must call each method, since any one may have asked to stop.

    `requests` holds what hooks and signal handlers have asked of the loop, such as to stop, or to finish the run early.
    """

    folder: RunFolder
    requests: Requests
    total_steps: int

    def ending(self) -> Ending | None:
        """Return how the run finishes at the current step, or None if it does not finish here."""
        folder = self.folder
        step = folder.progress.step
        recorded = folder.record["ending"] if folder.record.get("finished") else None
        if recorded and recorded["step"] == step:
            return recorded
        if step < self.total_steps and not any(folder.ranks.gather(FINISH in self.requests.local)):
            return None
        return {
            "step": step,
            "total_steps": self.total_steps,
            "patience": folder.launch.given_config.patience,
            "reason": self._gather_stop_reason(),
        }

    def close(self, plan: ResumePlan, finished: bool) -> str:
        """Write the last status.json, clear the requests, and return the line that tells the user how training ended.

        `plan` says how this call of `train()` began: from which checkpoint and step, and with which changed options.
        It is an error if the last upload to a mirror has failed.
        """
        folder = self.folder
        step = folder.progress.step
        ending = folder.record["ending"] if finished else None
        reason = ending["reason"] if ending else self._gather_stop_reason()
        self.requests.clear()
        where = f"at step {step} of {self.total_steps} ({reason})" if reason else f"at step {step}"
        command = "the command without overwrite" if folder.launch.given_config.overwrite else "the same command"
        if folder.launch.has_new_work_dir:
            command = f'the script with work_dir="{folder.path}"'

        failures = folder.ranks.on_rank0(lambda: [mirror.failure for mirror in folder.mirrors if mirror.failure])
        if failures:
            ended, goal = ("finished", "complete the upload") if finished else ("stopped", "resume")
            outcome = (
                f"The run has {ended} {where} in {folder.path}, but its mirror is not up to date. Fix the problem "
                f"above, and run {command} again to {goal}."
            )
            raise SurestepError("\n".join([*failures, outcome]))
        folder.set_status("finished" if finished else "interrupted", reason=reason)

        if not finished:
            return f"Stopped {where}. The checkpoint is {folder.last_checkpoint}; run {command} to resume."
        exports = f"The model is in {folder.path / 'final'}"
        if (folder.path / "best").exists():
            exports += f", and the best one in {folder.path / 'best'}"
        if step > plan.step or not plan.source:
            return f"Finished {where}. {exports}"
        plan.check_without_a_step()  # Its patience, or a hook, has finished the run before its first step.
        return f"The run had already finished {where}, so nothing was trained. {exports}"

    def _gather_stop_reason(self) -> str | None:
        """Return the first rank's reason for stopping before the last step, if there is one."""
        reasons = self.folder.ranks.gather(self.requests.reason)
        if self.folder.progress.step >= self.total_steps:
            return None
        return next(filter(None, reasons), None)
