"""Keeps a copy of the run directory at a URL, such as a bucket on S3, which is called its "mirror".

This module checks that the mirror holds the same run, downloads from it on a machine that is behind, and uploads to it.

Only rank 0 uses this module. The `Mirror` callback creates a `MirroredRun` and has each checkpoint uploaded, and
storage/remote.py does the transfers. As in the local directory, the run's `Lineage` (its id, and the steps that it has
gone back to) decides which of the mirror's folders belong to the run. Going back to an earlier checkpoint "abandons"
the later ones. They are then "archived": renamed to `set_aside_NAME`, and not deleted.

A checkpoint's "state" is its state.json. An "export" is a folder with only the model, such as best/ or final/.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..config import Config
from ..config.secrets import redact
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoints, exports, files, trained_inputs
from ..storage.checkpoints import EXPORT_RECORD_FILE, DamageCache
from ..storage.files import METRICS_FILE
from ..storage.lineage import Lineage, Stamped
from ..storage.records import CheckpointState, ExportRecord, RunRecord
from ..storage.remote import RemoteDirectory
from ..storage.run_directory import RUN_FILE, RunDirectory, is_inside, read_export_record, resolve_checkpoint
from .archive import archive_damaged_records, archive_unshared_metrics

log = WrappedLogger(__name__)

EXPORTS = ("best", "final")  # The exports that are mirrored.

Result = TypeVar("Result")
# It is given a run.json, a checkpoint's state, and that checkpoint's path or URL. It raises an error to refuse them.
ResumeCheck = Callable[[RunRecord, CheckpointState, str], None]


class _Candidate(NamedTuple):
    """A checkpoint to resume from. Candidates sort by step, and at the same step the local one is preferred."""

    step: float
    is_local: bool
    folder: Path  # Where it is, or where it would be downloaded to.


class _Position(NamedTuple):
    """How far a copy of a run has come. A copy that has gone back to an earlier step is newer than one that has not."""

    rewinds: int  # How often it has gone back to an earlier checkpoint.
    step: int
    launches: int  # How often it has been started or resumed.

    @staticmethod
    def of(lineage: Lineage | None, step: int, record: RunRecord) -> "_Position":
        return _Position(len(lineage.rewinds) if lineage else 0, step, len(record.get("launches", [])))


class MirroredRun:
    """The copy at `remote` of the run in `config.work_dir`. It caches what it has read of the mirror.

    A failed transfer is tried `attempts` times in all. The wait before a retry is `pause` seconds, and then doubles.
    """

    def __init__(self, remote: RemoteDirectory, config: Config, attempts: int = 4, pause: float = 1.0) -> None:
        self.remote = remote
        self.url = remote.url
        self.config = config
        self.attempts = attempts
        self.pause = pause
        self.work_dir = Path(config.work_dir)
        self.record: RunRecord = {}  # The mirror's run.json.
        self.states: dict[str, CheckpointState] = {}  # By checkpoint name. An interrupted upload has an empty state.
        self._has_final = False
        self._is_cache_valid = False  # Whether the three attributes above are current. A failed transfer resets it.
        self._damage: dict[str, str] = {}  # Why a downloaded checkpoint was corrupt, by its state's checksum.
        self._damaged_exports: set[str] = set()  # The mirror's exports that were corrupt when they were downloaded.
        self.failure: str | None = None  # Why the latest upload failed, if it did.

    def _with_retries(self, action: str, work: Callable[[], Result]) -> Result:
        """Call `work` until it succeeds. `action` completes the message "Could not ... URL"."""
        for attempt in range(1, self.attempts + 1):
            try:
                return work()
            except SurestepError:
                raise
            except Exception as error:  # Each of fsspec's file systems has exceptions of its own.
                self._is_cache_valid = False
                reason = redact(str(error))
                failure = f"Could not {action} {self.url} (attempt {attempt} of {self.attempts}): {reason}"
                if attempt < self.attempts:
                    log.warning(failure)
                    time.sleep(self.pause * 2 ** (attempt - 1))
        raise SurestepError(failure)

    # Whose run the mirror holds

    def check(
        self, directory: RunDirectory, resume: bool | str, overwrites: bool, trains: bool = True
    ) -> Lineage | None:
        """Read the mirror, and raise an error if this job may not use it. Return the lineage of the run that it holds.

        `overwrites` is the `overwrite` option, which archives an existing run and starts a new one. `trains` is false
        if the caller only wants the run's weights.
        """
        if self.remote.root == str(self.work_dir.resolve()):
            raise SurestepError(f"mirror is {self.url}, which is work_dir itself. Give a location on another disk.")
        self._with_retries("read", self._refresh)
        mirrored = self.lineage
        has_checkpoint = any(self.states.values())
        if not (has_checkpoint or self._has_final) or self._was_replaced_locally(directory):
            return mirrored
        if directory.holds_run:
            if mirrored and not (directory.lineage and directory.lineage.is_same_run(mirrored)):
                raise self._make_other_run_error()
        elif overwrites:
            if self.record.get("config", {}).get("work_dir") != self.config.work_dir:
                raise SurestepError(
                    f"overwrite would move the run in {self.url} to set_aside_run_ID/, but that run was not trained in "
                    f"{self.work_dir}. Give the new run a mirror of its own."
                )
        elif trains and not has_checkpoint:
            raise SurestepError(
                f"{self.url} holds a finished run, but no checkpoint to resume from. Give another mirror."
            )
        elif isinstance(resume, str) and not is_inside(self.work_dir, resolve_checkpoint(self.work_dir, resume)):
            raise SurestepError(
                f"resume is {resume}, but {self.url} has checkpoints of its own. Remove the resume option to resume "
                "from those, or give another mirror."
            )
        if not resume and not overwrites:
            raise SurestepError(
                f"resume is false, but {self.url} already holds a run. Give another mirror, or set resume to true."
            )
        return mirrored

    def _refresh(self) -> None:
        self.record = self.remote.read_run_record()
        self.states = self.remote.read_states()
        self._has_final = bool(self.record and self.remote.read_export_record("final"))
        self._is_cache_valid = True

    @property
    def lineage(self) -> Lineage | None:
        """The lineage of the mirror's run, or None if it holds no run."""
        complete = [state for state in self.states.values() if state]
        if not complete and not self._has_final:
            return None
        recorded = Lineage.from_run_record(self.record)
        if recorded or not complete:
            return recorded
        return Lineage.from_stamp(max(complete, key=lambda state: state["step"]))

    def _was_replaced_locally(self, directory: RunDirectory) -> bool:
        """Return whether `overwrite` has archived the mirror's run locally, and not yet in the mirror."""
        return self.lineage is not None and directory.record.get("replaces") == self.lineage.id

    def _make_other_run_error(self) -> SurestepError:
        trained_in = self.record.get("config", {}).get("work_dir", "another folder")
        return SurestepError(
            f"The mirror {self.url} holds a different run from the one in {self.work_dir}: it was trained in "
            f"{trained_in}. Give each run a mirror of its own. To resume the mirror's run, give an empty work_dir."
        )

    # Downloading

    def _list_usable(self, directory: RunDirectory) -> dict[str, CheckpointState]:
        """Return the mirror's complete checkpoints by name, oldest first, except those that either copy abandoned."""
        if self._was_replaced_locally(directory):
            return {}
        lineages = [lineage for lineage in (directory.lineage, self.lineage) if lineage]
        usable = [
            (name, state)
            for name, state in self.states.items()
            if state and all(lineage.owns(state) for lineage in lineages)
        ]
        return dict(sorted(usable, key=lambda entry: entry[1]["step"]))

    def is_ahead_of(self, directory: RunDirectory) -> bool:
        """Return whether the mirror's copy of the run has come further than the local one."""
        steps = [state["step"] for state in self._list_usable(directory).values()]
        if not steps:
            return False
        local = _Position.of(directory.lineage, directory.newest_state().get("step", -1), directory.record)
        return _Position.of(self.lineage, steps[-1], self.record) > local

    def peek_state(self, directory: RunDirectory, resume: bool | str) -> CheckpointState:
        """Return the state of the checkpoint that `fetch` would download. It is empty if there is none."""
        usable = self._list_usable(directory)
        if isinstance(resume, str):
            return usable.get(resolve_checkpoint(self.work_dir, resume).name, {})
        return list(usable.values())[-1] if self.is_ahead_of(directory) else {}

    def fetch_if_ahead(self, lock: Callable[[], AbstractContextManager[None]]) -> None:
        """Download what is newer, for a Trainer that only wants the run's weights. `lock` locks the run directory."""
        directory = RunDirectory(self.work_dir)
        self.check(directory, resume=True, overwrites=False, trains=False)
        if self.is_ahead_of(directory):
            with lock():
                self.fetch(resume=True, check=lambda record, state, place: None, damage=DamageCache())
        elif self._has_final and not directory.holds_run and not self._was_replaced_locally(directory):
            with lock():
                self._with_retries("download from", self._download_exports_and_logs)

    def fetch(self, resume: bool | str, check: ResumeCheck, damage: DamageCache) -> None:
        """Download the mirror's newest checkpoint, if it is newer than the intact local ones.

        No file changes before `check` has accepted the checkpoint. `damage` maps a local checkpoint to what is corrupt
        in it, or to None if it is intact.
        """
        directory = RunDirectory(self.work_dir)
        usable = self._list_usable(directory)
        if not usable:
            return
        is_ahead = self.is_ahead_of(directory)
        record = self.record if is_ahead else directory.record
        failures = []
        for _, is_local, folder in self._list_candidates(directory, usable, resume):
            if is_local:
                if damage[folder] is not None:
                    continue  # The code that resumes reports a corrupt local checkpoint.
                if is_ahead:
                    check(record, checkpoints.read_state(folder), str(folder))
            else:
                check(record, usable[folder.name], f"{self.url}/{folder.name}")
                failure = self._download_checkpoint(folder.name, usable[folder.name])
                if failure:
                    failures.append(failure)
                    continue
            for failure in failures:
                log.warning(f"{failure}. Falling back to {folder.name}.")
            if is_ahead:
                self._with_retries("download from", self._download_exports_and_logs)
            if not is_local:
                self._publish_checkpoint(folder, damage)
            return
        if failures and not directory.states:
            lines = "\n  ".join(["No checkpoint is complete and undamaged:", *failures])
            raise SurestepError(f"{lines}\nRestore one from a copy, or start over with another mirror.")

    def _list_candidates(
        self, directory: RunDirectory, usable: dict[str, CheckpointState], resume: bool | str
    ) -> list[_Candidate]:
        """Return the local and the `usable` remote checkpoints that `resume` allows, the best first."""
        remote = [_Candidate(state["step"], False, self.work_dir / name) for name, state in usable.items()]
        if isinstance(resume, str):
            named = resolve_checkpoint(self.work_dir, resume)
            folders = [named]
            remote = [candidate for candidate in remote if candidate.folder == named]
        else:
            lineage = self.lineage
            folders = [path for path in directory.checkpoints if not lineage or lineage.owns(directory.states[path])]
        local = [_Candidate(checkpoints.read_step(folder), True, folder) for folder in folders]
        return sorted(remote + local, reverse=True)

    def _download_checkpoint(self, name: str, state: CheckpointState) -> str | None:
        """Download a checkpoint into a temporary folder. Return what is wrong with it, or None if it is intact."""
        key = state.get("sha256", name)
        if key not in self._damage:
            draft = self._with_retries(
                f"download {name} from", lambda: self.remote.download_folder(name, self.work_dir)
            )
            problem = checkpoints.find_damage(draft)
            if problem:
                self._damage[key] = problem.replace(str(draft), f"{self.url}/{name}")
                files.delete(draft)
        return self._damage.get(key)

    def _publish_checkpoint(self, folder: Path, damage: DamageCache) -> None:
        """Rename the downloaded checkpoint to `folder`, after archiving any folder of that name."""
        if folder.exists():
            if damage[folder]:
                log.warning(f"{damage[folder]}. The mirror's copy is intact.")
            checkpoints.archive(folder)
        files.publish(files.temporary_path(folder), folder)
        damage[folder] = None
        log.info(f"Fetched {folder.name} from {self.url}.")

    def _download_exports_and_logs(self) -> None:
        for name in EXPORTS:
            self._download_export(self.lineage or Lineage(), self.work_dir / name)
        self.remote.download_new_files(self.work_dir / trained_inputs.FOLDER)
        metrics = self.work_dir / METRICS_FILE
        self.remote.download_file(metrics, before_replacing=partial(archive_unshared_metrics, metrics))
        if self.record:  # An empty record may mean that a killed upload has truncated the mirror's run.json.
            archive_damaged_records(self.work_dir)
            self.remote.download_file(self.work_dir / RUN_FILE)

    def _download_export(self, lineage: Lineage, folder: Path) -> None:
        local = read_export_record(folder)
        remote = self.remote.read_export_record(folder.name)
        if not remote or not lineage.owns(remote):
            return
        is_local_current = bool(local) and lineage.owns(local)
        if is_local_current:
            if local.get("step", 0) > remote.get("step", 0):
                return
            if exports.have_same_weights(remote, local):
                if exports.without_checksums(remote) != exports.without_checksums(local):  # Only the metrics are new.
                    self.remote.download_file(folder / "README.md", folder.name)
                    files.write_json(folder / EXPORT_RECORD_FILE, remote)
                return
        # A damaged copy is put in place too, since no worse model may silently take its name. Whatever uses it next
        # will rebuild or refuse it.
        draft = self._download_and_verify(folder.name)
        is_damaged = folder.name in self._damaged_exports
        if folder.exists() and (not local or is_damaged or lineage.must_keep(local, remote)):
            checkpoints.archive(folder)
        files.publish(draft, folder)

    def _download_and_verify(self, name: str) -> Path:
        """Download an export into a temporary folder, and note in `_damaged_exports` whether it is corrupt."""
        draft = self.remote.download_folder(name, self.work_dir)
        damage = exports.find_damage(draft)
        self._damaged_exports.discard(name)
        if damage:
            log.warning(f"{damage.replace(str(draft), f'{self.url}/{name}')}.")
            self._damaged_exports.add(name)
        return draft

    def download_copy(self, export: Path, is_wanted: Callable[[ExportRecord], bool]) -> Path | None:
        """Download the mirror's copy of `export` into a temporary folder, if it is intact and its record is wanted."""

        def download() -> Path | None:
            if export.name not in EXPORTS or not is_wanted(self.remote.read_export_record(export.name)):
                return None
            draft = self._download_and_verify(export.name)
            if export.name in self._damaged_exports:
                files.delete(draft)
                return None
            return draft

        return self._with_retries(f"download {export.name} from", download)

    # Uploading

    def upload(self, lineage: Lineage, checkpoint: Path | None, export_names: tuple[str, ...] = ()) -> None:
        """Archive what the run has abandoned in the mirror, and upload run.json, the metrics and these folders.

        `lineage` is the run's lineage when this job began. A failure is not raised, but kept in `failure`.
        """

        def transfer() -> None:
            self._archive_abandoned(lineage)
            for name in (RUN_FILE, METRICS_FILE):
                self.remote.upload_file(self.work_dir / name)
            self.remote.upload_new_files(self.work_dir / trained_inputs.FOLDER)
            damage = [self._upload_export(lineage, self.work_dir / name) for name in export_names]
            if checkpoint:
                self._upload_checkpoint(checkpoint)
            for problem in filter(None, damage):
                raise SurestepError(f"{problem}, so that exported model was not uploaded to {self.url}.")

        try:
            self._with_retries(f"upload {checkpoint.name if checkpoint else RUN_FILE} to", transfer)
            self.failure = None
        except SurestepError as error:
            self.failure = str(error)

    def holds_abandoned_steps(self, lineage: Lineage) -> bool:
        """Return whether the mirror still holds a replaced run, or steps that `lineage` has abandoned."""
        mirrored = self.lineage
        return mirrored is not None and mirrored.stamp() != lineage.stamp()

    def _archive_abandoned(self, lineage: Lineage) -> None:
        # Another job may have taken the mirror over since the last upload, so its run.json is read every time.
        recorded = Lineage.from_run_record(self.remote.read_run_record())
        if self._is_cache_valid and recorded and recorded.stamp() == lineage.stamp():
            return
        self._refresh()
        mirrored = self.lineage
        previous = mirrored or recorded
        if previous and previous.id == lineage.replaces:
            self.remote.move_into([*EXPORTS, *self.states, METRICS_FILE, RUN_FILE], f"set_aside_run_{previous.id}")
            self.states = {}
            self._has_final = False
        elif mirrored and (not lineage.is_same_run(mirrored) or len(mirrored.rewinds) > len(lineage.rewinds)):
            raise self._make_other_run_error()
        records: dict[str, Stamped] = dict(self.states)
        records |= {name: self.remote.read_export_record(name) for name in EXPORTS}
        for name, record in records.items():
            if record and not lineage.owns(record):
                self.remote.archive(name)
                self.states.pop(name, None)

    def _upload_export(self, lineage: Lineage, folder: Path) -> str | None:
        """Upload an export if there is one. If it is damaged, return what is wrong with it instead."""
        local = read_export_record(folder)
        if not local:
            return None
        keep_old = lineage.must_keep(self.remote.read_export_record(folder.name), local)
        damage = self.remote.upload_export(folder, keep_old, force=folder.name in self._damaged_exports)
        self._damaged_exports.discard(folder.name)
        return damage

    def _upload_checkpoint(self, folder: Path) -> None:
        """Upload a checkpoint, and then delete old ones as the run directory does, and any interrupted uploads."""
        self.remote.upload_checkpoint(folder)
        newest = checkpoints.read_state(folder)
        self.states[folder.name] = newest
        older = [
            checkpoints.Saved(state["step"], name, state.get("is_timed", False))
            for name, state in self.states.items()
            if state and state["step"] <= newest["step"] and name != folder.name
        ]
        surplus = checkpoints.choose_surplus(older, newest.get("is_timed", False), self.config.save_total_limit)
        interrupted = [name for name, state in self.states.items() if not state]
        for name in (*surplus, *interrupted):
            self.remote.delete(name)
            del self.states[name]
