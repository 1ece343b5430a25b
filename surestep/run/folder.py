"""Locks the run directory, and writes its run.json, its status.json and each rank's log file.

run.json lists every "launch", which is one start of the run's processes: the first start, or a resume.

Rank 0 reads and writes the files, and shares the result. So the methods of `RunFolder` are collective (all ranks must
call them together), unless they say otherwise. storage/run_directory.py is the read-only view that needs no Trainer.
"""

import copy
import errno
import fcntl
import itertools
import json
import os
import secrets
import socket
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from ..checkpoint.background import PostSaveJobs
from ..config.secrets import redact
from ..errors import SurestepError, is_pruned
from ..messages import WrappedLogger
from ..state import Progress
from ..storage import checkpoints, files
from ..storage.lineage import Lineage
from ..storage.records import (
    FORMAT,
    CheckpointState,
    Ending,
    ExportRecord,
    LaunchRecord,
    RunRecord,
    SpecRecord,
    Status,
    extract_spec,
)
from ..storage.run_directory import (
    RUN_FILE,
    STATUS_FILE,
    RunDirectory,
    read_export_record,
    read_run_record,
    read_status,
)
from .archive import archive_damaged_records, finish_archiving_run
from .job import Job
from .launch import Launch
from .lease import holding_lease
from .mirror import MirroredRun
from .provenance import log_to_file, record_provenance
from .resume import NoStepTrained, ResumePlan, peek_state
from .shared_disk import check_work_dir_is_shared

log = WrappedLogger(__name__)


class RunFolder:
    """Reads and writes one Trainer's `work_dir`.

    Where a method takes a `plan`, that says which checkpoint the launch resumes from, if any. A `spec` is the stored
    description of what is trained: the options, the number of steps and hashes of the data.
    """

    def __init__(self, launch: Launch, progress: Progress) -> None:
        self.launch = launch
        self.ranks = launch.ranks
        self.progress = progress
        self.path = Path(launch.given_config.work_dir)
        self.record: RunRecord = {}  # The content of run.json. It is empty until `train()` has been called.
        self.lineage = Lineage()  # The run's id and the steps it went back to. They tell which folders are its own.
        self.is_training = False  # Whether `train()` is running.
        self.mirrors: list[MirroredRun] = []  # Copies of the directory in remote storage, such as S3.
        config = launch.given_config
        self._job = Job(launch, self.path) if config.overwrite or config.time_limit else None  # Nothing else needs it.
        # Whether a launcher or SLURM has restarted this job's processes since they last launched this run.
        self.is_restart = self._job is not None and self._is_restarted_job()
        # Whether the next `train()` moves the directory's existing run aside, for the `overwrite` option. A restarted
        # job must not, since that run is its own.
        self.overwrites = config.overwrite and not self.is_restart
        # Whether the run's earlier metrics were measured on other validation data, or by other code.
        self.has_stale_metrics = False
        self.last_checkpoint: Path | None = None
        self.post_save_jobs = PostSaveJobs()
        self._pending_spec: SpecRecord | None = None  # It goes into run.json when the launch trains its first step.

    def _is_restarted_job(self) -> bool:
        """Return whether the run in the directory, or in a mirror, is this job's own from before a restart."""

        def check() -> bool:
            records = [read_run_record(self.path), *(mirror.record for mirror in self.mirrors)]
            return self._job is not None and any(map(self._job.is_restart_of, records))

        return self.ranks.on_rank0(check)

    def _read_last_launch(self) -> LaunchRecord:
        launches = read_run_record(self.path).get("launches")
        return launches[-1] if launches else {}

    def for_replay(self, path: Path) -> "RunFolder":
        """Return a copy for a replay, which trains steps again without touching the run. This is not collective.

        The copy writes to the scratch folder `path`, and behaves as if `train()` were running.
        """
        scratch = copy.copy(self)
        scratch.path = path
        scratch.post_save_jobs = PostSaveJobs()
        scratch.mirrors = []
        scratch.last_checkpoint = None
        scratch.is_training = True
        scratch._pending_spec = None
        return scratch

    # Reading

    def read_resume_state(self, resume: bool | str) -> CheckpointState:
        """Return the state of the checkpoint that a launch would resume from, be it here or in a mirror."""
        # A job that was requeued on another machine may find its run only in a mirror, which has been read by now.
        if self.overwrites and self._is_restarted_job():
            self.overwrites = False

        def read() -> CheckpointState:
            directory = RunDirectory(self.path, empty=self.overwrites)
            local = peek_state(directory, resume)
            is_named_and_here = isinstance(resume, str) and local
            if self.overwrites or not resume or is_named_and_here:
                return local
            for mirror in self.mirrors:
                mirrored = mirror.peek_state(directory, resume)
                if mirrored:
                    return mirrored
            return local

        return self.ranks.on_rank0(read)

    def fetch_directory(self) -> RunDirectory:
        """Return a view of the directory, after downloading from any mirror that is ahead. Only rank 0 calls this."""
        if not self.record:  # Once this Trainer has called `train()`, the local directory is the newest copy.
            for mirror in self.mirrors:
                mirror.fetch_if_ahead(self._lock_on_rank0)
        return RunDirectory(self.path)

    def export_record(self, name: str) -> ExportRecord:
        """Return the metadata of the exported model `name`, such as "best". It is empty if there is no such model."""
        return self.ranks.on_rank0(lambda: read_export_record(self.path / name))

    def best_export(self) -> Path | None:
        """Return the path of best/, the best exported model, if this Trainer has launched the run that wrote it."""
        record = self.export_record("best")
        return self.path / "best" if record and self.record and self.lineage.owns(record) else None

    # The lock

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the directory's lock. It raises a SurestepError if another job has it, or a rank cannot see it."""
        with ExitStack() as stack:
            self.ranks.on_rank0(lambda: stack.enter_context(self._lock_on_rank0()))
            check_work_dir_is_shared(self.ranks, self.path, self.launch.given_config.timeout)
            yield

    @contextmanager
    def _lock_on_rank0(self) -> Iterator[None]:
        """Take the lock, and complete any rename that a kill has interrupted.

        It is a POSIX lock, because that is released when its process dies, and DataLoader workers do not inherit it.
        """
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self.path / ".lock").open("a"))
            except OSError as error:
                raise SurestepError(
                    f"Cannot use work_dir {self.path}: {error.strerror}. Give another work_dir."
                ) from None
            last_launch = self._read_last_launch()  # This also refuses a newer format, before anything is changed.
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                has_locks = error.errno in (errno.EACCES, errno.EAGAIN)
                if has_locks or not stack.enter_context(holding_lease(self.path / ".lock")):
                    owner = last_launch.get("process", "unknown")
                    raise SurestepError(
                        f"Another live job (process {owner}) is using {self.path}. Stop it, or give another work_dir."
                    ) from None
            files.restore_backups(self.path)
            finish_archiving_run(self.path)
            yield

    # run.json

    @contextmanager
    def record_launch(self, plan: ResumePlan, spec: SpecRecord, details: LaunchRecord) -> Iterator[None]:
        """Add this launch to run.json, with these `details`. Inside the block, log to a file and record any failure."""

        def write() -> RunRecord:
            try:
                files.clean_up(self.path)
                record = self._build_record(plan, spec, details)
                archive_damaged_records(self.path)
                files.write_json(self.path / RUN_FILE, record)
            except OSError as error:
                raise SurestepError(
                    f"Cannot write to {self.path}: {error}. Free some space or correct the permissions."
                ) from None
            return record

        with ExitStack() as stack:
            try:
                self.record = self.ranks.on_rank0(write)
                self.lineage = plan.lineage
                self._pending_spec = spec
                log_file = self.path / "logs" / f"rank_{self.ranks.rank}.log"
                stack.enter_context(log_to_file(log_file, self.launch.task_file))
                self.is_training = True
                yield
            except NoStepTrained:
                raise  # The run is finished, and only this launch is refused.
            except BaseException as error:
                # A finished run keeps its status if the launch fails before the block is entered.
                if self.is_training or not plan.has_final:
                    self._record_failure(error)
                raise
            finally:
                self.is_training = False

    def _build_record(self, plan: ResumePlan, spec: SpecRecord, details: LaunchRecord) -> RunRecord:
        # The old record may hold a secret that was not known as one when it was written.
        previous: RunRecord = redact(read_run_record(self.path))
        launches = previous.get("launches", [])
        # If run.json was rebuilt, the launches that it has lost still have their folders.
        folders = (self.path / "launches" / str(number) for number in itertools.count(len(launches) + 1))
        unused_folder = next(folder for folder in folders if not folder.exists())
        launch: LaunchRecord = {
            **record_provenance(unused_folder, self.launch.task_file),
            "process": f"{os.getpid()} on {socket.gethostname()}",
            "job": self._job.describe() if self._job else None,
            **details,
            "threads": torch.get_num_threads(),
            "resumed_from": plan.source.name if plan.source else None,
            "step": plan.step,
            "config": spec["config"],
        }
        record: RunRecord = {"format": FORMAT, **plan.lineage.for_run_json(), "finished": plan.has_final}

        # Until this launch trains a step, run.json goes on describing the options and the code that trained the run.
        is_same_run = previous.get("id") == plan.lineage.id
        record |= extract_spec(previous) if is_same_run else spec
        code = previous if is_same_run else launch
        if "versions" in code:
            record["versions"] = code["versions"]
            record["git_commit"] = code["git_commit"]

        # A fork is a run that branches off another. One from step 0 has no checkpoint yet, and so gets a new id.
        origin = previous.get("forked_from")
        if origin and (is_same_run or not origin["step"]):
            record["forked_from"] = origin
        record["wandb_id"] = self.launch.given_config.wandb_id or previous.get("wandb_id") or secrets.token_hex(4)
        record["launches"] = [*launches, launch]
        return record

    def mark_training(self) -> None:
        """Call this before each step. The first call records the launch's options and code versions as the run's."""
        if self._pending_spec is None:
            return
        spec = self._pending_spec
        self._pending_spec = None
        launch = self.record["launches"][-1]
        self._update_record(
            {**spec, "versions": launch["versions"], "git_commit": launch["git_commit"], "finished": False}
        )

    def mark_finished(self, ending: Ending) -> None:
        """Mark the run as finished, once final/ is written. Its options are then those of its last checkpoint."""
        metrics = {name: value for name, value in self.progress.figures.items() if name.startswith("eval/")}
        stamped: Ending = {**ending, "figures": files.replace_non_finite(metrics), **self.lineage.stamp()}
        self.lineage = replace(self.lineage, ending=stamped)
        state = self.ranks.on_rank0(lambda: checkpoints.read_state(self.last_checkpoint or self.path))
        self._update_record({**extract_spec(state), "ending": stamped, "finished": True})

    def _update_record(self, changes: RunRecord) -> None:
        self.record = self.record | changes
        self.ranks.on_rank0(lambda: files.write_json(self.path / RUN_FILE, self.record))

    # status.json

    def set_status(self, status: Status, **details: str | None) -> None:
        """Write status.json, with the current step and metrics. `details` are further keys, such as the `reason`."""
        self.ranks.on_rank0(lambda: self._write_status(status, **details))

    def _write_status(self, status: Status, **details: object) -> None:
        content = {
            "status": status,
            **self.progress.train_state,
            **details,
            "launch": self._launch_number,
            "best": read_export_record(self.path / "best").get("best"),
            "last": files.replace_non_finite(self.progress.figures),
        }
        files.write_json(self.path / STATUS_FILE, content)

    @property
    def _launch_number(self) -> int:
        return len(self.record.get("launches", []))

    def _record_failure(self, error: BaseException) -> None:
        """Write this rank's error to status.json, unless another rank has failed first. This is not collective.

        When one rank fails, the others fail in their next collective, with a RuntimeError that says nothing useful.
        They raise the first rank's error in its place.
        """
        log.debug("".join(traceback.format_exception(error)))
        status = read_status(self.path)
        if status.get("status") == "pruned" and status.get("launch") == self._launch_number:
            return
        if status.get("status") == "failed" and status.get("launch") == self._launch_number:
            if isinstance(error, RuntimeError):
                raise SurestepError(
                    f"rank {status['rank']} failed: {status['error']}\nSee {self.path / status['log']}"
                ) from error
            return

        if is_pruned(error):
            self._write_status("pruned", reason=redact(str(error)) or "Optuna has pruned this trial")
            return

        rank = self.ranks.rank
        timed_out = isinstance(error, RuntimeError) and self.ranks.dp_size > 1 and "timed out" in str(error).lower()
        if timed_out:
            message = (
                f"Rank {rank} waited {self.launch.given_config.timeout:g} s for the other ranks at step "
                f"{self.progress.step}. Look for the rank that hangs in {self.path / 'logs'}, or raise timeout."
            )
        elif isinstance(error, SurestepError):
            message = str(error)
        else:
            message = f"{type(error).__name__}: {error}"
        details = {"rank": rank, "error": redact(message), "log": f"logs/rank_{rank}.log"}
        try:
            self._write_status("failed", **details)
        except OSError:
            self._overwrite_status({"status": "failed", "step": self.progress.step, **details})
        if timed_out:
            raise SurestepError(message) from error

    def _overwrite_status(self, status: dict[str, object]) -> None:
        """Write into the existing status.json, since a full disk has no room for a new file. Write as much as fits."""
        for content in (status, {"status": status["status"]}):
            line = json.dumps(content).encode() + b"\n"
            with suppress(OSError), (self.path / STATUS_FILE).open("r+b", buffering=0) as file:
                if file.write(line) == len(line):
                    file.truncate()
                    return
