"""Whose weights the model holds: those that it was given, the run's as trained, or those that load() brought."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..checkpoint.weights import holds_weights_of, matched_weights
from ..data.datasets import named_sets
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoints, files
from ..storage.run_directory import Record, RunDirectory, export_record, id_in, is_inside
from ..storage.weights import locate
from .folder import RunFolder
from .resume import ResumePlan
from .spec import RunSpec, is_other_base

log = WrappedLogger(__name__)

NAMES = ("best", "final", "last")


def _find(held: RunDirectory, name: str) -> Path | None:
    return checkpoints.newest_whole(held.checkpoints) if name == "last" else held.export(name)


def _home_of(folder: Path) -> Path | None:
    """The run folder whose result an export at this place would be."""
    parent = folder.parent.resolve()
    return parent if folder.name in ("best", "final") else parent.parent if parent.name == "snapshots" else None


class WeightsTracker:
    """Keeps other weights from being taken for a run's result, and from replacing one. All ranks call it together."""

    def __init__(self, folder: RunFolder, identity: RunSpec) -> None:
        self.folder = folder
        self.ranks = folder.ranks
        self.identity = identity
        self.is_trained = False
        self.loaded: dict[str, Any] | None = None  # What an export of the loaded weights says about them.
        self._has_warned = False

    def note_resumed(self, start: ResumePlan) -> None:
        if self.loaded is not None and start.source:
            log.warning(f"train() goes on from {start.source}, not from the loaded weights. For those, use init_from.")
        self.identity.backend.whole.zero_grad()  # From a step that failed, or from the user's own trial.
        # A run that was declared finished may have had its last eval after its last save.
        for key, value in (start.ending or {}).get("figures", {}).items():
            if value is not None and value != self.folder.progress.figures.get(key):
                self.folder.progress.figures[key], self.folder.progress.logged_at[key] = value, start.step
        self.is_trained, self.loaded = True, None

    @property
    def is_as_given(self) -> bool:
        return not self.is_trained and self.loaded is None

    @property
    def is_foreign(self) -> bool:
        """Whether figures of these weights would pass for the run's in its logs."""
        return self.is_trained and self.loaded is not None and id_in(self.loaded) != self.folder.lineage.id

    def eval_prefix(self, sets: Any, val_dataset: Any) -> str:
        """Figures of other data or other weights must not take the names of the run's own."""
        self.warn_if_as_given("evaluate")
        takes_their_names = sets is not val_dataset and named_sets(sets).keys() & named_sets(val_dataset).keys()
        return "other" if takes_their_names or (self.is_trained and self.loaded is not None) else "eval"

    def _is_meant(self) -> bool:
        """Whether the run in the folder is this Trainer's, before it has trained."""
        config = self.identity.backend.config
        is_chosen = config.given("work_dir") or self.identity.data_pipeline.plan is not None
        return is_chosen and config.resume is not False and not self.folder.overwrites

    # Getting a run's weights

    def _described(self, path: Path) -> dict[str, Any]:
        state = checkpoints.read_state(path)
        record = state or export_record(path)
        stale = ("test/", "eval/") if state and state["evaluated_at"] != state["step"] else ("test/",)
        figures = {key: value for key, value in record.get("figures", {}).items() if not key.startswith(stale)}
        described = {"step": record.get("step", 0), "epoch": record.get("epoch", 0.0)}
        described |= {key: record[key] for key in ("run", "base_weights") if key in record}
        is_unstamped_own = record and "run" not in record and not path.name.startswith("set_aside")
        if (
            is_unstamped_own
            and is_inside(self.folder.path, path)
            and (lineage := RunDirectory(self.folder.path).lineage)
        ):
            described |= lineage.stamp()
        return described | {"figures": files.finite(figures) if state else figures}

    def _checked(self, find: Callable[[], Path | None]) -> tuple[Path | None, dict[str, Any]]:
        path, described = self.ranks.on_rank0(lambda: (found := find(), self._described(found) if found else {}))
        if described.get("base_weights") and is_other_base(described["base_weights"], self.identity.base):
            raise SurestepError(
                f"{path} holds an adapter that was trained on other base weights than this model's. "
                "Give the base model that it was trained on, quantized as it was then, or use init_from "
                "to take it all the same."
            )
        return path, described

    def load(self, which: str | Path) -> Path:
        if self.folder.is_launched:
            raise SurestepError(
                "load() cannot be called while train() runs. To start from other weights, use init_from."
            )

        def find() -> Path:
            if which not in NAMES:
                if not (path := Path(which).expanduser()).exists():
                    raise SurestepError(f'There is no {path} to load. Give "best", "final", "last" or a path.')
                return locate(path)
            held = self.folder.fetched()
            if found := _find(held, str(which)):
                return found
            others = [name for name in NAMES if (held.checkpoints if name == "last" else held.export(name))]
            way_out = f"It has {' and '.join(others)}." if others else "It holds no run: check work_dir."
            raise SurestepError(f'{held.path} has no "{which}" weights to load. {way_out}')

        path, described = self._checked(find)
        assert path is not None
        backend = self.identity.backend
        backend.load_weights(matched_weights(backend, path))
        self.loaded = described
        return path

    def to_test(self) -> Path | None:
        """The weights that test() scores. None stands for the model's own."""
        if self.is_trained and self.loaded is None:
            return self.folder.best()
        if self.loaded is not None or not self._is_meant() or self._given_export():
            return None
        path, _ = self._checked(lambda: self._first_of(self.folder.fetched()))
        if path:
            log.info(f"This Trainer has trained nothing, so test() scores {path}.")
        return path

    def _given_export(self) -> Path | None:
        """The run's export whose weights the user has put into the model themselves, if any."""
        exports = self.ranks.on_rank0(
            lambda: list(filter(None, map(RunDirectory(self.folder.path).export, ("best", "final"))))
        )
        return next((each for each in exports if holds_weights_of(self.identity.backend, each)), None)

    def _first_of(self, held: RunDirectory) -> Path | None:
        return next(filter(None, (_find(held, name) for name in NAMES)), None) if held.holds_run else None

    def warn_if_as_given(self, call: str) -> None:
        if self.is_as_given and not self._has_warned and self._is_meant():
            self._has_warned = True
            if self.ranks.on_rank0(lambda: RunDirectory(self.folder.path).holds_run) and not self._given_export():
                log.warning(
                    f"{call}() uses the weights that the model was given, not those of the run in {self.folder.path}. "
                    'For the run\'s, call trainer.load("best"), "final" or "last" first.'
                )

    # Writing weights

    def record(self) -> dict[str, Any]:
        """What an export says about the model's weights."""
        if self.loaded is not None:
            return dict(self.loaded)
        progress = self.folder.progress
        figures = {key: value for key, value in progress.figures.items() if progress.is_of_these_weights(key)}
        record = {**progress.train_state, "figures": files.finite(figures)}
        if self.is_trained:
            record |= {key: value for key, value in self.folder.launch.settled.items() if key == checkpoints.USE}
            record |= self.folder.lineage.stamp() | ({"base_weights": base} if (base := self.identity.base) else {})
        return record

    def check_export(self, folder: Path) -> None:
        def check(home: Path) -> int | None:
            record, held = self.record(), RunDirectory(home)
            if held.holds_run and not (held.lineage and id_in(record) and held.lineage.owns(record)):
                raise SurestepError(
                    f"{folder} is for the result of the run in {home}, and the model's weights are not that run's. "
                    'Call trainer.load("best"), "final" or "last" first, or export to another folder.'
                )
            return held.newest_state().get("step")

        if self.is_as_given and _home_of(folder) and (source := self._given_export()):
            self.loaded = self._checked(lambda: source)[1]
        if (home := _home_of(folder)) and not (self._is_launched_in(home) and self.loaded is None):
            step = self.ranks.on_rank0(lambda: check(home))
            if self.loaded is not None:
                self.loaded["run_at_step"] = step
        self.warn_if_as_given("export")

    def _is_launched_in(self, home: Path) -> bool:
        return self.folder.is_launched and home == self.folder.path.resolve()

    def must_keep(self, folder: Path, old: Record, new: Record) -> bool:
        """Whether the export in `folder` is set aside, where `new` takes its place. Rank 0 alone asks."""
        home = _home_of(folder)
        is_from_before_stamps = folder.name == "final" and id_in(old) is None
        if (
            home
            and not is_from_before_stamps
            and (lineage := self.folder.lineage if self._is_launched_in(home) else RunDirectory(home).lineage)
        ):
            return lineage.must_keep(old, new)
        return bool(old.get("step")) and (id_in(old) is None or id_in(old) != id_in(new))

    def instead_of_saving(self) -> Path | None:
        """For save() outside the loop: the checkpoint that stands, if this Trainer has nothing of the run to save."""

        def check() -> Path | None:
            held, mine = RunDirectory(self.folder.path), self.folder.lineage
            is_mine = held.lineage and held.lineage.stamp() == mine.stamp()
            if not held.holds_run or (is_mine and self.loaded is None):
                return None
            if self.is_as_given and held.checkpoints:
                log.warning(f"save() writes nothing: {held.path} holds a run, which train() has not resumed yet.")
                return held.checkpoints[-1]
            raise SurestepError(
                f"save() would put other weights among the checkpoints of the run in {held.path}. "
                "Use export(folder) to keep them."
            )

        self.identity.measure()
        return self.ranks.on_rank0(check)
