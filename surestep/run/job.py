"""Tells a job whose processes were restarted from a new job with the same command line.

The `overwrite` option needs to know: a new job starts the run again, and a restarted one carries on with it. So does
`time_limit`, which goes on counting through the restarts of torch's launcher.

Two programs restart a job's processes. SLURM does when it requeues the job. torch's elastic launcher does when a rank
fails, and when a node joins or leaves. Each such start is an "attempt". A launch is a restart if an earlier launch was
another attempt of the same SLURM job, or of any of the same launchers. There is one launcher on each node, and all are
recorded, because the nodes of a job change and any of them may get rank 0.

The launcher's own variables do not serve. Its restart count stays the same when a node joins, and its run id is
whatever the user gives as --rdzv_id.
"""

import hashlib
import os
import socket
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from ..backend import Ranks
from ..storage.records import RunRecord
from .launch import Launch

# The Trainers that this process has made, by their attempts and work_dir. A Trainer is identified by the time at which
# its launch began, since the command line asks about the same launch both before and while it builds the Trainer.
_trainers: defaultdict[str, list[float]] = defaultdict(list)


class Job:
    """Identifies the job in which one Trainer runs. All ranks must create it together.

    A script may make several Trainers for the same `work_dir`. Each counts as a job of its own, so that after a restart
    the first does not take the run of the second for its own.
    """

    def __init__(self, launch: Launch, work_dir: Path) -> None:
        attempts = _find_attempts()
        trainers = _trainers[f"{attempts} {work_dir.resolve()}"]
        if launch.started_at not in trainers:
            trainers.append(launch.started_at)
        trainer_number = trainers.index(launch.started_at)

        own = {_shorten(f"{trainer_number} {restarter}"): _shorten(attempt) for restarter, attempt in attempts.items()}
        self._attempts: dict[str, str] = {}
        for of_one_rank in launch.ranks.gather(own):
            self._attempts = of_one_rank | self._attempts  # Each node's first rank speaks for it.

    def describe(self) -> str:
        """Return what run.json stores under "job": a pair such as `a1b2:c3d4` for each restarter and its attempt."""
        return " ".join(f"{restarter}:{attempt}" for restarter, attempt in self._attempts.items())

    def is_restart_of(self, record: RunRecord) -> bool:
        """Return whether this job's latest launch in the run.json `record` was an earlier attempt."""
        for launch in reversed(record.get("launches", [])):
            pairs = [pair.partition(":") for pair in (launch.get("job") or "").split()]
            shared = {restarter: attempt for restarter, _, attempt in pairs if restarter in self._attempts}
            if shared:
                return any(attempt != self._attempts[restarter] for restarter, attempt in shared.items())
        return False


def measure_earlier_attempts(ranks: Ranks, is_restart: bool) -> float:
    """Return for how many seconds torch's launchers ran this job before they started these ranks. It is collective.

    `is_restart` says that run.json has an earlier attempt of this job. The launchers outlive restarts, so the age of
    the oldest one is used.
    """
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ
    # The count rises only on a machine where a rank has died, but also if that was before run.json was written.
    has_lost_a_rank = any(ranks.gather(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))))
    seconds = 0.0
    if has_lost_a_rank or (is_restart and is_launched):
        with suppress(psutil.Error):
            worker = _find_worker() if is_launched else psutil.Process()
            seconds = worker.create_time() - (worker.parent() or worker).create_time()
    return max(ranks.gather(seconds))


def _find_attempts() -> dict[str, str]:
    """Return the programs that may restart this process, each with a name for its present attempt."""
    attempts = {}
    if "SLURM_JOB_ID" in os.environ:
        attempts[f"SLURM {os.environ['SLURM_JOB_ID']}"] = os.environ.get("SLURM_RESTART_COUNT", "0")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        worker = _find_worker()
        # The launcher makes a log folder with a random name for each job. That tells jobs apart even where one process
        # launches several, as a notebook does. If logs are turned off, the launcher's process has to do.
        log_folder, has_log_folder, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")
        launcher = log_folder if has_log_folder else _name_process(worker.parent() or worker)
        attempts[f"torchrun {socket.gethostname()} {launcher}"] = _name_process(worker)
    return attempts


def _find_worker() -> psutil.Process:
    """Return the process that torch's launcher has started. It is this one, or a wrapper such as a shell script."""
    worker = psutil.Process()
    try:
        for parent in worker.parents():
            if "TORCHELASTIC_RUN_ID" not in parent.environ():
                break
            worker = parent
    except psutil.Error:
        pass  # The parent is another user's process, and so no wrapper.
    return worker


def _name_process(process: psutil.Process) -> str:
    """Return a process's id, with the time from boot to its start: ids are reused, and the clock may be set."""
    boot_time = psutil.boot_time()
    return f"{process.pid} {process.create_time() - boot_time:.2f}"


def _shorten(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]
