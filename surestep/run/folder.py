"""The run folder's lock, and what the folder says about itself: run.json and status.json.

Taking things out of a run folder without deleting them.
"""

import copy
import errno
import fcntl
import json
import os
import secrets
import shutil
import socket
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.background import PostSaveJobs
from ..config.secrets import redacted
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..state import Progress
from ..storage import checkpoints as checkpoint
from ..storage import files
from ..storage.run_directory import FORKED_FROM, MOVING, RUN, STATUS, Lineage, Record, RunDirectory, export_record
from .launch import Launch
from .mirror import MirroredRun
from .provenance import describe_launch, job_name, log_file, was_restarted
from .resume import TRAINED_WITH, ResumePlan, stored_state

log = WrappedLogger(__name__)


_OURS = (
    STATUS, files.METRICS, "logs", "launches", "tensorboard", "wandb", "media", "profile", "best", "final", "snapshots",
)  # fmt: skip


def clear_the_way(work_dir: Path, lineage: Lineage, source: Path | None) -> None:
    """Set aside what does not belong to the run that goes on from `source`."""
    step = checkpoint.step_of(source) if source else 0
    abandoned = [
        folder
        for folder in checkpoint.listed(work_dir)
        if checkpoint.step_of(folder) > step or not lineage.owns(checkpoint.read_state(folder))
    ]
    if abandoned and (work_dir / files.METRICS).exists():  # Their lines are about to be withdrawn.
        shutil.copyfile(work_dir / files.METRICS, checkpoint.place_aside(work_dir / files.METRICS))
    for folder in abandoned:
        if not (source and folder.samefile(source)):
            checkpoint.set_aside(folder)
    snapshots = [*work_dir.glob("snapshots/step_*"), *work_dir.glob("snapshots/best_*")]
    for folder in (work_dir / "best", work_dir / "final", *snapshots):
        record = export_record(folder)
        # Without a source, it is from a launch that died before its first save, perhaps with another model.
        if record and (not lineage.owns(record) or (source is None and record.get("step"))):
            checkpoint.set_aside(folder)


def set_run_aside(work_dir: Path) -> None:
    """For `overwrite`. The user's own files stay where they are."""
    if (work_dir / RUN).exists() or checkpoint.listed(work_dir):
        files.tidy(work_dir)
        (work_dir / MOVING).mkdir()
        finish_moving(work_dir)


def finish_moving(work_dir: Path) -> None:
    """Once the hidden folder exists, the run counts as gone. So a later launch ends a move that a kill has cut."""
    moving = work_dir / MOVING
    if not moving.exists():
        return
    was_launched = (work_dir / RUN).exists() or (moving / RUN).exists()
    earlier = [each for each in work_dir.glob("set_aside_*") if not each.name.startswith("set_aside_run")]
    others = [work_dir / name for name in (*_OURS, RUN) if was_launched]
    checkpoints = [*checkpoint.listed(work_dir), *checkpoint.broken_links(work_dir)]
    parts = [each for each in (*checkpoints, *earlier, *others) if os.path.lexists(each)]
    for path in parts:
        target = os.readlink(path) if path.is_symlink() else "/"
        if os.path.isabs(target) or ((work_dir / target).name == target and work_dir / target in parts):
            path.rename(moving / path.name)
        else:  # A relative link would lead elsewhere from one folder further down.
            (moving / path.name).unlink(missing_ok=True)
            (moving / path.name).symlink_to(Path("..", target))
            path.unlink()
    moving.rename(place := checkpoint.place_aside(work_dir / "run"))
    log.warning(f"The run that {work_dir} held is set aside, in {place}.")


_CODE = ("versions", "git_commit")
_ABSENT = object()


def _picked(record: Record, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: record[key] for key in keys if key in record}


class RunFolder:
    """Owns the lock, run.json, status.json and the ranks' log files."""

    def __init__(self, launch: Launch, progress: Progress) -> None:
        self.launch = launch
        self.ranks = launch.ranks
        self.progress = progress
        self.path = Path(launch.given.work_dir)
        self.record: dict[str, Any] = {}  # run.json, once this process has trained in the folder.
        self.lineage = Lineage()
        self.is_launched = False
        self.overwrites = launch.given.overwrite and not self._is_restart()
        self.last_checkpoint: Path | None = None
        self.followers = PostSaveJobs()
        self.mirrors: list[MirroredRun] = []
        self._untrained: Record | None = None  # What this launch will train with, until it does.

    def for_replay(self, path: Path) -> "RunFolder":
        """Return a launched copy of this folder at a replay's scratch `path`. It has no mirrors and no checkpoint."""
        scratch = copy.copy(self)
        scratch.path = path
        scratch.followers = PostSaveJobs()
        scratch.mirrors = []
        scratch.last_checkpoint = None
        scratch.is_launched = True
        scratch._untrained = None
        return scratch

    def _is_restart(self) -> bool:
        """Whether the job that last overwrote this folder has been started again."""
        last = self.ranks.on_rank0(lambda: files.read_json(self.path / RUN).get("launches", [{}])[-1].get("job"))
        return any(self.ranks.gather(was_restarted())) and last == self.ranks.gather(job_name())[0]

    def stored_state(self, resume: bool | str) -> Record:
        def read() -> Record:
            held = RunDirectory(self.path, self.overwrites)
            own = stored_state(held, resume)
            if self.overwrites or not resume or (own and isinstance(resume, str)):
                return own
            return next(filter(None, (mirror.stored_state(held, resume) for mirror in self.mirrors)), own)

        return self.ranks.on_rank0(read)

    def fetched(self) -> RunDirectory:
        """For rank 0: the folder, once it has what a mirror has more of."""
        for mirror in () if self.record else self.mirrors:
            mirror.fetch_if_ahead(self.locked)
        return RunDirectory(self.path)

    def export_record(self, name: str) -> dict[str, Any]:
        """What an export says about itself. Empty if there is none."""
        return self.ranks.on_rank0(lambda: export_record(self.path / name))

    def best(self) -> Path | None:
        """best/, if the run that this process trained has chosen one."""
        record = self.export_record("best")
        return self.path / "best" if record and self.record and self.lineage.owns(record) else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For rank 0. A POSIX lock dies with its process, and loader workers do not inherit it."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self.path / ".lock").open("a"))
            except OSError as error:
                raise SurestepError(f"Cannot use work_dir {self.path}: {error.strerror}. Give another.") from None
            record = files.read_json(self.path / RUN)
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    owner = record.get("launches", [{}])[-1].get("process", "unknown")
                    raise SurestepError(
                        f"Another live job (process {owner}) is using {self.path}. Stop it, or give another work_dir."
                    ) from None
                log.warning(f"{self.path} is on a disk without locks ({error.strerror}). Start only one job in it.")
            checkpoint.check_format(record, self.path)
            files.recover(self.path)
            finish_moving(self.path)
            yield

    @contextmanager
    def held(self) -> Iterator[None]:
        """Own the folder."""
        with ExitStack() as stack:
            self.ranks.on_rank0(lambda: stack.enter_context(self.locked()))
            yield

    @contextmanager
    def recorded(self, start: ResumePlan, trains_with: Record, facts: Record) -> Iterator[None]:
        """Add this launch to the record, and keep its log and any failure."""

        def write() -> dict[str, Any]:
            files.tidy(self.path)
            before = redacted(files.read_json(self.path / RUN))  # An older release hid less.
            launches = before.get("launches", [])
            launch = describe_launch(self.path / "launches" / str(len(launches) + 1), self.launch.task_file) | {
                "process": f"{os.getpid()} on {socket.gethostname()}",
                "job": job_name(),
                **facts,
                "threads": torch.get_num_threads(),
                "resumed_from": start.source and start.source.name,
                "step": start.step,
                "config": trains_with["config"],
            }
            is_same_run = getattr(Lineage.of_run(before), "id", None) == start.lineage.id
            record = {"format": checkpoint.FORMAT, **start.lineage.for_run_json(), "finished": start.has_result}
            record |= _picked(before if is_same_run else {**launch, **trains_with}, (*TRAINED_WITH, *_CODE))
            if is_same_run or not before.get(FORKED_FROM, {}).get("step"):  # A fork from step 0 has no checkpoint yet.
                record |= _picked(before, (FORKED_FROM,))
            if start.has_result and not before.get("finished"):  # The first release wrote any launch's options here.
                record |= _picked(checkpoint.read_state(start.source or self.path), TRAINED_WITH)
            record |= {
                "wandb_id": self.launch.given.wandb_id or before.get("wandb_id") or secrets.token_hex(4),
                "launches": [*launches, launch],
            }
            files.write_json(self.path / RUN, record)
            return record

        def write_or_explain() -> dict[str, Any]:
            try:
                return write()
            except OSError as error:
                raise SurestepError(
                    f"Cannot write to {self.path}: {error}. Free some space or correct the permissions."
                ) from None

        with ExitStack() as stack:
            try:
                self.record = self.ranks.on_rank0(write_or_explain)
                self.ranks.on_every_rank(self._check_shared)
                self.lineage, self._untrained = start.lineage, trains_with
                stack.enter_context(log_file(self.path / "logs" / f"rank_{self.ranks.rank}.log"))
                self.is_launched = True
                yield
            except BaseException as error:
                if self.is_launched or not start.has_result:
                    self._report(error)
                raise
            finally:
                self.is_launched = False

    def _check_shared(self) -> None:
        if not self.path.is_dir():
            raise SurestepError(
                f"There is no {self.path}, though rank 0 has made its work_dir. Every rank needs the same one, on a "
                "shared disk. Leave times and process ids out of its name."
            )

    def _update_record(self, **changes: Any) -> None:
        self.record = {key: value for key, value in (self.record | changes).items() if value is not _ABSENT}
        self.ranks.on_rank0(lambda: files.write_json(self.path / RUN, self.record))

    def note_training(self) -> None:
        """Before each step. Only a launch that trains makes its options the run's."""
        if self._untrained is not None:
            trains_with, self._untrained = self._untrained, None
            self._update_record(**trains_with, **_picked(self.record["launches"][-1], _CODE), finished=False)

    def note_ending(self, ending: Record) -> None:
        """Once final/ is written. The run's options are those of its last checkpoint."""
        figures = {key: value for key, value in self.progress.figures.items() if key.startswith("eval/")}
        self.lineage = replace(
            self.lineage, ending={**ending, "figures": files.finite(figures), **self.lineage.stamp()}
        )
        state = self.ranks.on_rank0(lambda: checkpoint.read_state(self.last_checkpoint or self.path))
        trained_with = {key: state.get(key, _ABSENT) for key in TRAINED_WITH}
        self._update_record(**trained_with, ending=self.lineage.ending, finished=True)

    def _report(self, error: BaseException) -> None:
        """The first rank to fail says why. The others then fail for want of it, and repeat its error, not theirs."""
        rank, status = self.ranks.rank, files.read_json(self.path / STATUS)
        log.debug("".join(traceback.format_exception(error)))
        if status.get("status") == "failed" and status.get("launch") == len(self.record.get("launches", [])):
            if isinstance(error, RuntimeError):
                raise SurestepError(
                    f"rank {status['rank']} failed: {status['error']}\nSee {self.path / status['log']}"
                ) from error
            return
        timed_out = isinstance(error, RuntimeError) and self.ranks.dp_size > 1 and "timed out" in str(error).lower()
        if timed_out:
            message = (
                f"Rank {rank} waited {self.launch.given.timeout:g} s for the others at step "
                f"{self.progress.step}. "
                f"Look for the one that hangs in {self.path / 'logs'}, or raise timeout."
            )
        else:
            message = str(error) if isinstance(error, SurestepError) else f"{type(error).__name__}: {error}"
        facts = {"rank": rank, "error": redacted(message), "log": f"logs/rank_{rank}.log"}
        try:
            self._write_status("failed", **facts)
        except OSError:
            self._write_in_place({"status": "failed", "step": self.progress.step, **facts})
        if timed_out:
            raise SurestepError(message) from error

    def _write_in_place(self, status: dict[str, Any]) -> None:
        """A full disk has no room for a new file, but the old one has its own. As much is written as fits."""
        for content in (status, {"status": status["status"]}):
            with suppress(OSError), (self.path / STATUS).open("r+b", buffering=0) as file:
                if file.write(line := json.dumps(content).encode() + b"\n") == len(line):
                    file.truncate()
                    return

    def _write_status(self, status: str, **more: Any) -> None:
        best = export_record(self.path / "best").get("best")
        content = {
            "status": status,
            **self.progress.train_state,
            **more,
            "launch": len(self.record.get("launches", [])),
        }
        files.write_json(self.path / STATUS, content | {"best": best, "last": files.finite(self.progress.figures)})

    def set_status(self, status: str, **more: Any) -> None:
        self.ranks.on_rank0(lambda: self._write_status(status, **more))
