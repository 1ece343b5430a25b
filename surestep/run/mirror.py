"""A run's copy in a mirror: whose it is, bringing it back, and keeping it up to date. Rank 0 alone does these."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from ..config import Config
from ..config.secrets import redacted
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoints, files
from ..storage.files import METRICS
from ..storage.remote import CHECKSUMS, Remote, checksums_of, has_same_weights, without_checksums
from ..storage.run_directory import RUN, Lineage, Record, RunDirectory, export_record, is_inside, named_checkpoint

log = WrappedLogger(__name__)

EXPORTS = ("best", "final")
Result = TypeVar("Result")
Check = Callable[[Record, Record, str], None]  # Given a run.json, a checkpoint's state and its place, it may refuse.


class MirroredRun:
    """Owns what is known of the mirror, so that an upload need not read every checkpoint there again."""

    def __init__(self, remote: Remote, config: Config, attempts: int = 4, pause: float = 1.0) -> None:
        self.remote, self.url, self.attempts, self.pause = remote, remote.url, attempts, pause
        self.config = config
        self.work_dir = Path(config.work_dir)
        self.record: Record = {}
        self.states: dict[str, dict[str, Any]] = {}
        self._damaged: dict[str, str] = {}  # Faults, by the checksum of the checkpoint's state.
        self._is_known = self._has_result = False

    def _retried(self, what: str, work: Callable[[], Result]) -> Result:
        for attempt in range(1, self.attempts + 1):
            try:
                return work()
            except SurestepError:
                raise
            except Exception as error:  # Each back end has errors of its own.
                self._is_known = False
                failure = f"Could not {what} {self.url} (attempt {attempt} of {self.attempts}): {redacted(str(error))}"
                if attempt < self.attempts:
                    log.warning(failure)
                    time.sleep(self.pause * 2 ** (attempt - 1))
        raise SurestepError(failure)

    # Whose it is

    def _look(self) -> None:
        self.states, self.record = self.remote.checkpoints(), self.remote.json(RUN)
        checkpoints.check_format(dict(self.record), self.url)
        self._is_known, self._has_result = True, bool(self.record and self.remote.marker_of("final"))

    @property
    def lineage(self) -> Lineage | None:
        """None if the mirror holds no run."""
        whole = sorted(filter(None, self.states.values()), key=lambda state: -state["step"])
        return (Lineage.of_run(self.record) or Lineage.of_item(whole[0])) if whole or self._has_result else None

    def _is_replaced(self, held: RunDirectory) -> bool:
        """Whether `overwrite` has set that run aside here, and not yet there."""
        return self.lineage is not None and held.record.get("replaces") == self.lineage.id

    def _another_runs(self) -> SurestepError:
        theirs = self.record.get("config", {}).get("work_dir", "another folder")
        return SurestepError(
            f"The mirror {self.url} holds another run than {self.work_dir}: one that was trained in {theirs}. "
            "Give each run a mirror of its own. To carry on with that one, give an empty work_dir."
        )

    def check(self, held: RunDirectory, resume: bool | str, overwrites: bool, trains: bool = True) -> Lineage | None:
        """Reads the mirror, and refuses another run's. Returns the lineage of the run there."""
        if self.remote.root == str(self.work_dir.resolve()):
            raise SurestepError(f"mirror is {self.url}, which is work_dir itself. Give a place on another disk.")
        self._retried("read", self._look)
        theirs = self.lineage
        if not (any(self.states.values()) or self._has_result) or self._is_replaced(held):
            return theirs
        if held.holds_run:
            if theirs and not (held.lineage and held.lineage.is_same_run(theirs)):
                raise self._another_runs()
        elif overwrites:
            if self.record.get("config", {}).get("work_dir") != self.config.work_dir:
                raise SurestepError(
                    f"overwrite would set aside the run in {self.url}, which was not trained in {self.work_dir}. "
                    "Give the new run a mirror of its own."
                )
        elif trains and not any(self.states.values()):
            raise SurestepError(
                f"{self.url} holds a finished run, but no checkpoint to carry on from. Give another mirror."
            )
        elif isinstance(resume, str) and not is_inside(self.work_dir, named_checkpoint(self.work_dir, resume)):
            raise SurestepError(
                f"resume is {resume}, but {self.url} has checkpoints of its own. "
                "Drop the resume option to carry on from those, or give another mirror."
            )
        if not resume and not overwrites:
            raise SurestepError(f"resume is false, but {self.url} already holds a run. Give another mirror, or resume.")
        return theirs

    # Down

    def _offered(self, held: RunDirectory) -> dict[str, dict[str, Any]]:
        """The whole checkpoints there that neither side has abandoned, oldest first."""
        runs = list(filter(None, [held.lineage, self.lineage]))
        whole = [] if self._is_replaced(held) else [pair for pair in self.states.items() if pair[1]]
        owned = [(name, state) for name, state in whole if all(run.owns(state) for run in runs)]
        return dict(sorted(owned, key=lambda pair: pair[1]["step"]))

    def is_ahead_of(self, held: RunDirectory) -> bool:
        def reach(lineage: Lineage | None, step: int, record: Record) -> tuple[int, int, int]:
            return len(lineage.rewinds) if lineage else 0, step, len(record.get("launches", []))

        steps = [state["step"] for state in self._offered(held).values()]
        here = reach(held.lineage, held.newest_state().get("step", -1), held.record)
        return bool(steps) and reach(self.lineage, steps[-1], self.record) > here

    def stored_state(self, held: RunDirectory, resume: bool | str) -> Record:
        """Of the checkpoint that `fetch` would bring."""
        offered = self._offered(held)
        if isinstance(resume, str):
            return offered.get(named_checkpoint(self.work_dir, resume).name, {})
        return list(offered.values())[-1] if self.is_ahead_of(held) else {}

    def fetch_if_ahead(self, locked: Callable[[], AbstractContextManager[None]]) -> None:
        """For a Trainer that only wants the run's weights."""
        self.check(held := RunDirectory(self.work_dir), True, False, trains=False)
        if self.is_ahead_of(held):
            with locked():
                self.fetch(True, lambda record, state, place: None, checkpoints.Faults())
        elif self._has_result and not held.holds_run and not self._is_replaced(held):
            with locked():
                self._retried("download from", self._get_the_rest)

    def fetch(self, resume: bool | str, check: Check, faults: checkpoints.Faults) -> None:
        """Bring what is newer or more whole than this machine's. Nothing is changed before `check` has passed."""
        held = RunDirectory(self.work_dir)
        if not (offered := self._offered(held)):
            return
        is_ahead, theirs = self.is_ahead_of(held), self.lineage
        own = [each for each in held.checkpoints if not theirs or theirs.owns(held.states[each])]
        if isinstance(resume, str):
            named = named_checkpoint(self.work_dir, resume)
            own = [named]
            offered = {name: state for name, state in offered.items() if named == self.work_dir / name}
        # At the same step, this machine's comes first.
        choices = [(state["step"], False, self.work_dir / name) for name, state in offered.items()]
        choices += [(checkpoints.step_of(folder), True, folder) for folder in own]
        failures = []
        for _, is_here, folder in sorted(choices, reverse=True):
            if is_here and faults[folder] is not None:
                continue  # If nothing better comes, the resume reports it.
            state = checkpoints.read_state(folder) if is_here else offered[folder.name]
            if is_ahead or not is_here:
                place = str(folder) if is_here else f"{self.url}/{folder.name}"
                check(self.record if is_ahead else held.record, state, place)
            if not is_here and (fault := self._download(folder.name, state)):
                failures.append(fault)
                continue
            for fault in failures:
                log.warning(f"{fault}. Going back to {folder.name}.")
            if is_ahead:
                self._retried("download from", self._get_the_rest)
            if not is_here:
                self._take_in(folder, faults)
            return
        if failures and not held.states:
            lines = "\n  ".join(["No checkpoint is whole:", *failures])
            raise SurestepError(f"{lines}\nRestore one from a copy, or start over with another mirror.")

    def _download(self, name: str, state: Record) -> str | None:
        """Returns what is wrong with the checkpoint."""
        key = state.get("sha256", name)
        if key not in self._damaged:
            draft = self._retried(f"download {name} from", lambda: self.remote.get(name, self.work_dir))
            if fault := checkpoints.fault(draft):
                self._damaged[key] = fault.replace(str(draft), f"{self.url}/{name}")
                files.delete(draft)
        return self._damaged.get(key)

    def _take_in(self, folder: Path, faults: checkpoints.Faults) -> None:
        if folder.exists():
            if faults[folder]:
                log.warning(f"{faults[folder]}. The mirror's copy is whole.")
            checkpoints.set_aside(folder)
        files.publish(files.draft_of(folder), folder)
        faults[folder] = None
        log.info(f"Fetched {folder.name} from {self.url}.")

    def _get_the_rest(self) -> None:
        for name in EXPORTS:
            self._get_export(self.lineage or Lineage(), self.work_dir / name)
        for name in (METRICS, RUN) if self.record else (METRICS,):  # A kill may have cut its run.json.
            self.remote.get_file(self.work_dir / name)

    def _get_export(self, run: Lineage, folder: Path) -> None:
        mine, there = export_record(folder), self.remote.marker_of(folder.name)
        theirs = without_checksums(there)
        is_newer_here = mine and run.owns(mine) and mine.get("step", 0) > theirs.get("step", 0)
        if not theirs or not run.owns(theirs) or theirs == mine or is_newer_here:
            return
        if mine and run.owns(mine) and has_same_weights(there, {**mine, CHECKSUMS: checksums_of(folder)}):
            self.remote.get_file(folder / "README.md", folder.name)  # Only what they scored is new.
            files.write_json(folder / checkpoints.RECORD, theirs)
            return
        draft = self.remote.get(folder.name, self.work_dir)
        if not has_same_weights(there, {**theirs, CHECKSUMS: checksums_of(draft)}):
            log.warning(f"{self.url}/{folder.name} does not match its checksums, and is not fetched.")
            files.delete(draft)
            return
        files.write_json(draft / checkpoints.RECORD, theirs)
        if folder.exists() and (not mine or run.must_keep(mine, theirs)):
            checkpoints.set_aside(folder)
        files.publish(draft, folder)

    # Up

    def upload(self, run: Lineage, folder: Path | None, exports: tuple[str, ...] = ()) -> None:
        """`run` is the lineage that the launch began with. Without a checkpoint, this only clears the way."""

        def work() -> None:
            self._make_way(run)
            for name in (RUN, METRICS):
                self.remote.put_file(self.work_dir / name)
            for name in exports:
                self._put_export(run, self.work_dir / name)
            if folder:
                self._put_checkpoint(folder)

        what = folder.name if folder else RUN
        try:
            self._retried(f"upload {what} to", work)
        except SurestepError as error:
            log.error(
                f"{error}\n{self.work_dir / what} is only on this machine. "
                "The next save, or the next launch, tries again."
            )

    def needs_clearing(self, run: Lineage) -> bool:
        theirs = self.lineage
        return theirs is not None and theirs.stamp() != run.stamp()

    def _make_way(self, run: Lineage) -> None:
        """Another job may have taken the mirror since the last upload, so its run.json is read each time."""
        there = Lineage.of_run(self.remote.json(RUN))
        if self._is_known and there and there.stamp() == run.stamp():
            return
        self._look()
        theirs = self.lineage
        if (old := theirs or there) and old.id == run.replaces:
            self.remote.set_all_aside([*EXPORTS, *self.states, METRICS, RUN], f"set_aside_run_{old.id}")
            self.states, self._has_result = {}, False
        elif theirs and (not run.is_same_run(theirs) or len(theirs.rewinds) > len(run.rewinds)):
            raise self._another_runs()
        for name, item in (self.states | {name: self.remote.marker_of(name) for name in EXPORTS}).items():
            if item and not run.owns(item):
                self.remote.set_aside(name)
                self.states.pop(name, None)

    def _put_export(self, run: Lineage, folder: Path) -> None:
        if mine := export_record(folder):
            theirs = self.remote.marker_of(folder.name)
            self.remote.put(folder, is_result=run.must_keep(theirs, mine))

    def _put_checkpoint(self, folder: Path) -> None:
        self.remote.put(folder)
        self.states[folder.name] = newest = checkpoints.read_state(folder)
        steps = {name: state.get("step") for name, state in self.states.items()}
        older = sorted(
            (step, name == folder.name, name)
            for name, step in steps.items()
            if step is not None and step <= newest["step"]
        )
        stale = [name for _, _, name in older[: -(self.config.save_total_limit or len(older))]]
        for name in (*stale, *(name for name, step in steps.items() if step is None)):
            self.remote.remove(name)
            del self.states[name]
