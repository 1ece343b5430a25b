"""Tracks whose weights the model holds, so that other weights are never mistaken for a run's result.

The model holds one of three things: the initial weights that the user gave it, the run's weights as `train()` left
them, or weights that `load()` brought. That decides under which names an evaluation is logged, which weights `test()`
scores, what an exported model (such as best/ or final/) records about itself, and whether an export or a checkpoint may
be written into a run directory. Each export has a "record", its surestep.json, with the run, step and metrics of its
weights.
"""

from collections.abc import Callable
from pathlib import Path

from ..checkpoint.weights import has_weights_of, read_matching_weights
from ..data.datasets import named_sets
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoints, exports, files
from ..storage.lineage import get_run_id
from ..storage.records import ExportRecord
from ..storage.run_directory import RunDirectory, is_inside, read_export_record
from ..storage.weights import resolve_weights_path
from ..user_types import Dataset
from .checksums import checksum_model, weights_differ
from .diff import STARTING_WEIGHTS
from .export_recovery import find_intact_weights
from .folder import RunFolder
from .resume import ResumePlan
from .shared_disk import check_weights_are_shared
from .spec import RunSpec

log = WrappedLogger(__name__)

RESULT_NAMES = ("best", "final", "last")  # What `load()` takes in place of a path, in the order that `test()` prefers.


class WeightsTracker:
    """Knows where the model's weights come from. All ranks must call a method together, unless it says otherwise."""

    def __init__(self, folder: RunFolder, spec: RunSpec, is_trained: bool = False) -> None:
        self.folder = folder
        self.ranks = folder.ranks
        self.spec = spec
        self.backend = spec.backend
        self.is_trained = is_trained  # Whether `train()` has started on this Trainer.
        self.loaded: ExportRecord | None = None  # Describes the weights that `load()` brought, while they are in use.
        self._has_looked_for_a_run = False

    @property
    def has_initial_weights(self) -> bool:
        """Whether the model still holds the weights that the user gave it."""
        return not self.is_trained and self.loaded is None

    @property
    def has_another_runs_weights(self) -> bool:
        """Whether this Trainer has trained a run, and has since loaded weights that are not from that run."""
        return self.is_trained and self.loaded is not None and get_run_id(self.loaded) != self.folder.lineage.id

    def check_loaded_weights(self, plan: ResumePlan) -> None:
        """Refuse a launch whose checkpoint would replace the weights that `load()` has brought, unless that is meant.

        It is meant if they are the checkpoint's, or those that the run began with: a script that loads its starting
        weights does so again when it resumes. A finished run's own weights are replaced too, since nothing is trained.
        """
        if self.loaded is None or not plan.source:
            return
        state = checkpoints.read_state(plan.source)
        is_same_run = get_run_id(self.loaded) == get_run_id(state) and "run" in self.loaded
        if is_same_run and (plan.stays_finished or self.loaded.get("step") == plan.step):
            return
        starting_weights = state.get("checksums", {}).get(STARTING_WEIGHTS, {})
        is_other_start = weights_differ(starting_weights, checksum_model(self.backend))
        if is_other_start or (is_same_run and not starting_weights):
            raise SurestepError(
                f"train() would resume from {plan.source}, not from the weights that load() has loaded. To resume the "
                'run, call trainer.load("last") first, or leave load() out. To train from the loaded weights, give '
                "another work_dir."
            )

    def begin_training(self, plan: ResumePlan) -> None:
        """Record that the model now holds the run's weights. `train()` calls this once any checkpoint is loaded."""
        if self.loaded is not None and plan.source:
            log.info(f"train() resumes from {plan.source}, whose weights replace the loaded ones.")
        self.backend.model_with_loss.zero_grad()  # A step that failed, or the user's own code, may have left gradients.
        if plan.ending:
            # The run had finished. If it stopped early, its last evaluation may have come after its last checkpoint,
            # so those metrics (stored under "figures") are restored from the record of how it ended.
            progress = self.folder.progress
            for name, value in plan.ending.get("figures", {}).items():
                if value is not None and value != progress.figures.get(name):
                    progress.figures[name] = value
                    progress.logged_at[name] = plan.step
        self.is_trained = True
        self.loaded = None

    # Evaluating

    def choose_eval_prefix(self, datasets: Dataset, val_dataset: Dataset) -> str:
        """Return the prefix for the names of an evaluation's metrics, which is normally "eval".

        It is "other" if metrics of other data, or of loaded weights, would overwrite the run's validation metrics.
        """
        self.warn_if_initial_weights("evaluate")
        if self.is_trained and self.loaded is not None:
            return "other"
        if datasets is not val_dataset and named_sets(datasets).keys() & named_sets(val_dataset).keys():
            return "other"
        return "eval"

    def find_weights_to_test(self) -> Path | None:
        """Return the path of the weights that `test()` scores, or None for those that the model holds."""
        if self.loaded is not None:
            return None
        if self.is_trained:
            best = self.folder.path / "best"
            if self.folder.best_export() or self.ranks.on_rank0(lambda: exports.has_damaged_record(best)):
                return find_intact_weights(self.folder, best)
            return None
        if not self._uses_run_in_work_dir() or self._find_export_matching_model():
            return None
        path, _ = self._locate_and_describe(lambda: _find_preferred_result(self.folder.fetch_directory()))
        if path:
            log.info(f"This Trainer has trained nothing, so test() evaluates {path}.")
        return path

    def warn_if_initial_weights(self, method: str) -> None:
        """Warn if the Trainer's `method` uses the initial weights although work_dir holds a run's trained ones."""
        if not self.has_initial_weights or self._has_looked_for_a_run or not self._uses_run_in_work_dir():
            return
        self._has_looked_for_a_run = True
        holds_run = self.ranks.on_rank0(lambda: RunDirectory(self.folder.path).holds_run)
        if holds_run and not self._find_export_matching_model():
            log.warning(
                f"{method}() uses the weights that the model was given, not those of the run in {self.folder.path}. To "
                'use the run\'s weights, call trainer.load("best"), "final" or "last" first.'
            )

    def _uses_run_in_work_dir(self) -> bool:
        """Return whether the user means this Trainer, which has not trained yet, to use the run in work_dir.

        A command that only evaluates, and was given no work_dir, has nothing to do with a run in the default one.
        """
        config = self.backend.config
        uses_work_dir = config.given("work_dir") or self.spec.data_pipeline.plan is not None
        return uses_work_dir and config.resume is not False and not self.folder.overwrites

    def _find_export_matching_model(self) -> Path | None:
        """Return the run's best/ or final/, if the user's own code has loaded those weights into the model."""

        def list_exports() -> list[Path | None]:
            directory = RunDirectory(self.folder.path)
            return [directory.export("best"), directory.export("final")]

        for export in self.ranks.on_rank0(list_exports):
            if export and has_weights_of(self.backend, export):
                return export
        return None

    # Loading

    def load(self, weights: str | Path) -> Path:
        """Load the run's "best", "final" or "last" weights, or those at a path, into the model. Return their path."""
        if self.folder.is_training:
            raise SurestepError(
                "load() cannot be called while train() runs. To start from other weights, use init_from."
            )
        path, record = self._locate_and_describe(lambda: self._locate(weights))
        assert path is not None
        self.backend.load_weights(read_matching_weights(self.backend, path))
        self.loaded = record
        return path

    def _locate(self, weights: str | Path) -> Path:
        """Return the path that the argument of `load()` stands for. Only rank 0 calls this."""
        if weights not in RESULT_NAMES:
            path = Path(weights).expanduser()
            if not path.exists():
                raise SurestepError(f'There is no {path} to load. Give "best", "final", "last" or a path.')
            return resolve_weights_path(path)

        directory = self.folder.fetch_directory()
        result = _find_result(directory, str(weights))
        if result:
            return result
        available = [name for name in ("best", "final") if directory.export(name)]
        if directory.checkpoints:
            available.append("last")
        hint = f"It has {' and '.join(available)}." if available else "It holds no run: check work_dir."
        raise SurestepError(f'{directory.path} has no "{weights}" weights to load. {hint}')

    def _locate_and_describe(self, find: Callable[[], Path | None]) -> tuple[Path | None, ExportRecord]:
        """Call `find` on rank 0, and return its path with a description of the weights there.

        A damaged best/ or final/ gives way to an intact source of the same weights. An adapter that was trained on
        other base weights than the model's is refused.
        """
        found = self.ranks.on_rank0_without_timeout(find)  # It may download the run from a mirror.
        if found is None:
            return None, {}
        path = found
        if path in (self.folder.path / "best", self.folder.path / "final"):
            path = find_intact_weights(self.folder, path)
        check_weights_are_shared(self.ranks, path, self.backend.config.timeout)
        record = self.ranks.on_rank0(lambda: self.describe_stored_weights(path))
        if record.get("base_weights") and weights_differ(record["base_weights"], self.spec.base_checksums):
            raise SurestepError(
                f"{path} contains an adapter that was trained on different base weights from this model's. Give the "
                "base model that it was trained on, quantized as it was then, or use init_from to load it anyway."
            )
        return path, record

    def describe_stored_weights(self, path: Path) -> ExportRecord:
        """Return the record for an export of the weights at `path`: a checkpoint, an export, or a plain file."""
        state = checkpoints.read_state(path)
        stored = state or read_export_record(path)
        record: ExportRecord = {"step": stored.get("step", 0), "epoch": stored.get("epoch", 0.0)}
        if stored.get("run"):
            record["run"] = stored["run"]
        elif stored and not path.name.startswith("set_aside") and is_inside(self.folder.path, path):
            # Weights without a run id belong to the run whose directory they are in, unless they were archived there
            # (as set_aside_NAME).
            lineage = RunDirectory(self.folder.path).lineage
            if lineage:
                record["run"] = lineage.stamp()["run"]
        if stored.get("base_weights"):
            record["base_weights"] = stored["base_weights"]
        inference_config = (state.get("task") or {}).get("use") if state else read_export_record(path).get("use")
        if inference_config:
            record["use"] = inference_config

        has_stale_eval = bool(state) and state["evaluated_at"] != state["step"]
        stale_prefixes = ("test/", "eval/") if has_stale_eval else ("test/",)
        metrics = stored.get("figures", {})
        record["figures"] = files.replace_non_finite(
            {name: metrics[name] for name in metrics if not name.startswith(stale_prefixes)}
        )
        return record

    # Exporting and saving

    def describe_weights(self) -> ExportRecord:
        """Return the record for an export of the model's current weights. A rank may call this on its own."""
        if self.loaded is not None:
            return self.loaded.copy()
        progress = self.folder.progress
        record: ExportRecord = {
            "step": progress.step,
            "epoch": progress.epoch,
            "figures": files.replace_non_finite(progress.current_metrics()),
        }
        if self.is_trained:
            task_state = self.folder.launch.task_state
            if "use" in task_state:  # A built-in task's settings for prediction, such as its labels.
                record["use"] = task_state["use"]
            record["run"] = self.folder.lineage.stamp()["run"]
            if self.spec.base_checksums:
                record["base_weights"] = self.spec.base_checksums
        return record

    def check_export(self, folder: Path) -> None:
        """Refuse an export to a run's best/, final/ or snapshots/, unless the model's weights are from that run."""
        run_directory = _find_enclosing_run(folder)
        if run_directory:
            if self.has_initial_weights:
                # The user's own code may have loaded one of the run's exports, which then counts as a `load()`.
                source = self._find_export_matching_model()
                if source:
                    _, self.loaded = self._locate_and_describe(lambda: source)
            if self.loaded is not None or not self._is_training_in(run_directory):
                run_step = self.ranks.on_rank0(lambda: self._check_weights_belong_to(run_directory, folder))
                if self.loaded is not None:
                    self.loaded["run_at_step"] = run_step
        self.warn_if_initial_weights("export")

    def _check_weights_belong_to(self, run_directory: Path, folder: Path) -> int | None:
        """Raise unless the weights are from the run in `run_directory`. Return the step that this run has reached."""
        record = self.describe_weights()
        directory = RunDirectory(run_directory)
        is_from_that_run = directory.lineage and get_run_id(record) and directory.lineage.owns(record)
        if directory.holds_run and not is_from_that_run:
            raise SurestepError(
                f"{folder} is reserved for the result of the run in {run_directory}, but the model's current weights "
                'are not from that run. Call trainer.load("best"), "final" or "last" first, or export to another '
                "folder."
            )
        return directory.newest_state().get("step")

    def _is_training_in(self, run_directory: Path) -> bool:
        return self.folder.is_training and run_directory == self.folder.path.resolve()

    def must_archive(self, folder: Path, old: ExportRecord, new: ExportRecord) -> bool:
        """Return whether the export `old` in `folder` must be kept under another name when `new` replaces it.

        Only rank 0 calls this.
        """
        run_directory = _find_enclosing_run(folder)
        # The run's lineage (its id and history) cannot decide this for a final/ that has no run id.
        is_anonymous_final = folder.name == "final" and get_run_id(old) is None
        if run_directory and not is_anonymous_final:
            is_training = self._is_training_in(run_directory)
            lineage = self.folder.lineage if is_training else RunDirectory(run_directory).lineage
            if lineage:
                return lineage.must_keep(old, new)
        # Anywhere else, trained weights may only be overwritten by weights of the same run.
        is_same_run = get_run_id(old) is not None and get_run_id(old) == get_run_id(new)
        return bool(old.get("step")) and not is_same_run

    def check_save(self) -> Path | None:
        """Check a `save()` outside of the loop, which must not put other weights among a run's checkpoints.

        Returns None if it may go ahead. If the Trainer has not resumed the run in its directory yet, there is nothing
        to save, and the run's newest checkpoint is returned.
        """

        def check() -> Path | None:
            directory = RunDirectory(self.folder.path)
            is_own_run = directory.lineage and directory.lineage.stamp() == self.folder.lineage.stamp()
            if not directory.holds_run or (is_own_run and self.loaded is None):
                return None
            if self.has_initial_weights and directory.checkpoints:
                log.warning(f"save() writes nothing: {directory.path} holds a run, which train() has not resumed yet.")
                return directory.checkpoints[-1]
            raise SurestepError(
                f"save() would put unrelated weights among the checkpoints of the run in {directory.path}. Use "
                "export(folder) to keep them."
            )

        self.spec.compute_digests()  # The checkpoint will store these hashes of the datasets.
        return self.ranks.on_rank0(check)


def _find_result(directory: RunDirectory, name: str) -> Path | None:
    """Return the path of the run's "best", "final" or "last" weights, if it has them."""
    if name == "last":
        return checkpoints.find_newest_intact(directory.checkpoints)
    return directory.export(name)


def _find_preferred_result(directory: RunDirectory) -> Path | None:
    """Return the first of the run's best, final and last weights that exists."""
    if not directory.holds_run:
        return None
    for name in RESULT_NAMES:
        result = _find_result(directory, name)
        if result:
            return result
    return None


def _find_enclosing_run(folder: Path) -> Path | None:
    """Return the run directory if `folder` is named like a run's best/, final/ or snapshots/NAME, and else None."""
    parent = folder.parent.resolve()
    if folder.name in ("best", "final"):
        return parent
    if parent.name == "snapshots":
        return parent.parent
    return None
