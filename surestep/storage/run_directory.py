"""A read-only view of a run directory: its run.json, its checkpoints, and its exported models (best/ and final/).

A directory may also hold checkpoints that were copied from another run, or that its run abandoned when it went back to
an earlier step. Each checkpoint stores a "stamp": its run's id, and the steps that the run had gone back to.
A `Lineage` holds the same for the run as it is now, and so tells which checkpoints are the run's own.

Only the small JSON files are read, and no checkpoint is verified. run/folder.py is what locks and writes the directory.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

from . import checkpoints, exports, files
from .lineage import Lineage, Stamped
from .migrate import migrate_export_record, migrate_run_record, needs_migration
from .records import (
    CheckpointState,
    ExportRecord,
    RunRecord,
    StatusRecord,
)
from .recovery import rebuild_run_record

RUN_FILE = "run.json"
STATUS_FILE = "status.json"
# The `overwrite` option moves the old run's files into this folder, and then renames it to set_aside_run. If the folder
# exists, that move is under way or was interrupted, so what is left in the directory does not count as a run.
ARCHIVING_FOLDER = ".setting_aside"
_REQUIRED_RUN_KEYS = {"config", "id", "rewinds", "replaces", "ending", "finished"}


def read_run_record(work_dir: Path) -> RunRecord:
    """Return the run.json of `work_dir` in the current format. It is empty if the file is missing.

    If the file is damaged, the record is rebuilt from the checkpoints and exports, and lists no launches.
    """
    record = _read_stored_run_record(work_dir)
    if record.keys() >= _REQUIRED_RUN_KEYS or not (work_dir / RUN_FILE).exists():
        return record
    states = [state for state in map(checkpoints.read_state, checkpoints.list_checkpoints(work_dir)) if state]
    final = read_export_record(work_dir / "final")
    best = read_export_record(work_dir / "best")
    return rebuild_run_record(work_dir, states, final, best, read_status(work_dir))


def list_damaged_records(work_dir: Path) -> list[Path]:
    """Return those of run.json and status.json that exist, but are cut short or hold something else."""
    is_intact = {
        RUN_FILE: _read_stored_run_record(work_dir).keys() >= _REQUIRED_RUN_KEYS,
        STATUS_FILE: "status" in read_status(work_dir),
    }
    return [work_dir / name for name in is_intact if not is_intact[name] and (work_dir / name).exists()]


def _read_stored_run_record(work_dir: Path) -> RunRecord:
    stored = files.read_json(work_dir / RUN_FILE)
    if not needs_migration(stored):
        return migrate_run_record(stored, work_dir, newest={}, status={}, final={})
    states = map(checkpoints.read_state, reversed(checkpoints.list_checkpoints(work_dir)))
    newest = next(filter(None, states), CheckpointState())
    return migrate_run_record(stored, work_dir, newest, read_status(work_dir), read_export_record(work_dir / "final"))


def read_status(work_dir: Path) -> StatusRecord:
    """Return the status.json of `work_dir`, which all formats share. It is empty if the file is missing or damaged."""
    stored: Any = files.read_json(work_dir / STATUS_FILE)
    return stored


def read_export_record(folder: Path) -> ExportRecord:
    """Return the surestep.json of an export in the current format. It is empty if `folder` is no export."""
    return migrate_export_record(files.read_json(folder / checkpoints.EXPORT_RECORD_FILE), folder)


def resolve_checkpoint(work_dir: Path, resume: str) -> Path:
    """Return the path that the `resume` option names. A bare `step_N` is in `work_dir`, unless it exists as given."""
    if checkpoints.CHECKPOINT_NAME.fullmatch(resume) and not Path(resume).exists():
        return work_dir / resume
    return Path(resume)


def is_inside(work_dir: Path, path: Path) -> bool:
    """Return whether `path` lies directly in `work_dir`, or is the target of a symbolic link that does."""
    if work_dir.resolve() in (path.parent.resolve(), path.resolve().parent):
        return True
    return any(entry.resolve() == path.resolve() for entry in work_dir.glob("*_*"))


class RunDirectory:
    """What `work_dir` holds at the time of construction.

    With `empty`, nothing is read and the directory appears to hold no run, as it will once `overwrite` has cleared it.
    """

    def __init__(self, work_dir: Path, empty: bool = False) -> None:
        self.path = work_dir
        self.is_empty = empty or (work_dir / ARCHIVING_FOLDER).exists()
        self.record: RunRecord = {}  # The content of run.json.
        # The state.json of every checkpoint in the directory, oldest first. That of a damaged one may be empty.
        self.states: dict[Path, CheckpointState] = {}
        self.has_final = False
        if not self.is_empty:
            self.record = read_run_record(work_dir)
            self.states = {folder: checkpoints.read_state(folder) for folder in checkpoints.list_checkpoints(work_dir)}
            self.has_final = (work_dir / RUN_FILE).exists() and (work_dir / "final").exists()

    @property
    def holds_run(self) -> bool:
        """Whether there is a checkpoint or a final/. A job that died before its first save has left no run."""
        return bool(self.states) or self.has_final

    @cached_property
    def lineage(self) -> Lineage | None:
        """The id and the history of the run that the directory holds, or None if it holds no run."""
        saved: list[Stamped] = list(self.states.values())
        if self.has_final:
            saved.append(read_export_record(self.path / "final"))
        recorded = Lineage.from_run_record(self.record)
        if recorded and any(recorded.wrote(record) for record in saved):
            return recorded
        # The checkpoints were copied here without their run.json.
        for state in reversed(self.states.values()):
            stamped = Lineage.from_stamp(state)
            if stamped:
                return stamped
        return None

    @cached_property
    def checkpoints(self) -> list[Path]:
        """The checkpoints, oldest first, without those that the run abandoned by going back to an earlier step.

        Another run's checkpoints are included, so that a resume finds them and raises an error.
        """
        lineage = self.lineage
        if lineage is None:
            return list(self.states)
        return [folder for folder, state in self.states.items() if lineage.owns(state) or not lineage.wrote(state)]

    def list_broken_links(self) -> list[Path]:
        """Return the checkpoints that are symbolic links to nowhere."""
        return [] if self.is_empty else checkpoints.list_broken_links(self.path)

    def newest_state(self) -> CheckpointState:
        """Return the state of the newest checkpoint whose state.json is readable, or an empty one."""
        for folder in reversed(self.checkpoints):
            if self.states[folder]:
                return self.states[folder]
        return {}

    def export(self, name: str) -> Path | None:
        """Return the run's own "best" or "final" export, or its backup if a job was killed while replacing it."""
        if self.is_empty:
            return None
        for folder in (self.path / name, files.backup_path(self.path / name)):
            record = read_export_record(folder)
            if record or exports.has_damaged_record(folder):  # No other weights may silently stand in for these.
                lineage = self.lineage or Lineage.from_run_record(self.record)
                return folder if lineage is None or lineage.owns(record) else None
        return None
