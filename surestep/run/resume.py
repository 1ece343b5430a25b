"""Decides which checkpoint a launch (one start of the program) resumes from, and whether it may. It writes nothing.

`find_checkpoint` finds the newest intact checkpoint, or the one that the `resume` option names. `StoredRun` compares it
with the Trainer's `RunSpec` (its options, data and model), and refuses the launch by the kinds of the differences:

| What differs                                      | Unfinished run | Finished run | Named checkpoint | Fork     |
|---------------------------------------------------|----------------|--------------|------------------|----------|
| shapes, labels, the optimizer, an adapter's base  | refused        | refused      | refused          | refused  |
| `model` or `init_from` names other weights        | refused        | refused      | refused          | refused  |
| the order of the data                             | refused        | refused      | refused          | applies  |
| training data, code, a teacher                    | refused        | refused      | applies          | applies  |
| validation data, a setting such as `lr`           | applies        | refused      | applies          | applies  |
| the starting weights                              | replaced       | refused      | replaced         | replaced |

A finished run that is given a greater length counts as unfinished. No change applies unless a step is trained with it,
so a launch that would train none is refused. `plan_resume` returns the outcome as a `ResumePlan`.

Below, `state` is a checkpoint's state.json, and `record` is the run's run.json. `damage` maps a checkpoint to what is
corrupt in it, or to None if it is intact. A run that finishes saves its model in final/.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..config import Config
from ..data.hashing import digests_differ
from ..data.skipped_steps import SkippedSteps
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoints, files
from ..storage.checkpoints import DamageCache
from ..storage.lineage import Lineage, get_run_id
from ..storage.records import CheckpointState, Ending, RunRecord, extract_spec
from ..storage.run_directory import RunDirectory, is_inside, read_export_record, resolve_checkpoint
from .diff import AFFECTS_RESULT, SOURCE_FILES, Change, Kind, describe
from .spec import RunSpec

log = WrappedLogger(__name__)

_HOW_TO_START_AGAIN = "give another work_dir, or set overwrite to true, which moves this run to set_aside_run/"
_MAX_LISTED_CHANGES = 8
# The changes that take effect only through the steps that are trained with them.
_NEEDS_A_STEP = Kind.SETTING | Kind.DATA_ORDER | Kind.TRAINING_DATA | Kind.SOURCE_MODEL | Kind.CODE


class NoStepTrained(SurestepError):
    """Refuses a launch that would return the results of earlier steps as those of its own settings, data or code."""


@dataclass(frozen=True)
class ResumePlan:
    """How a launch begins. The defaults describe a new run."""

    lineage: Lineage  # The run's id, and the steps that it has gone back to, including any that this launch adds.
    source: Path | None = None  # The checkpoint to resume from.
    step: int = 0  # That checkpoint's step.
    is_own_checkpoint: bool = False  # Whether `source` is one of the run directory's own checkpoints.
    ending: Ending | None = None  # How the run had finished at this step, if it had.
    has_final: bool = False  # Whether the run also wrote final/ when it finished at this step.
    stays_finished: bool = False  # Whether the run had finished, and this launch trains no step.
    changes: tuple[Change, ...] = ()  # How the launch differs from the checkpoint, or from the finished run.
    has_stale_metrics: bool = False  # Whether the run's earlier metrics were measured on other data, or by other code.
    is_loaded: bool = False  # Whether the Trainer has loaded `source` already, to compare its loss.

    @property
    def description(self) -> str:
        """A phrase for the summary that is printed when training starts."""
        if self.stays_finished:
            return f"already finished at step {self.step:,}"
        return f"resuming from {self.source} at step {self.step:,}" if self.source else "a new run"

    def check_without_a_step(self) -> None:
        """Raise an error if the launch, which trains no step, has changes that only a step would apply."""
        # A run that finishes only now is evaluated once more, on the validation data that it has now.
        kinds = _NEEDS_A_STEP | Kind.VALIDATION_DATA if self.stays_finished else _NEEDS_A_STEP
        changes = describe(self.changes, kinds)
        if changes:
            title = f"The run ends at {self.source}, so no step would be trained with these changes:"
            raise NoStepTrained(
                f"{_format_changes(title, changes)}\n"
                "Make the run longer (and raise patience, if it stopped early), or set resume to an earlier "
                f"checkpoint. To start a new run, {_HOW_TO_START_AGAIN}."
            )


def plan_resume(
    directory: RunDirectory,
    source: Path | None,
    is_named: bool,
    spec: RunSpec,
    new_lineage: Lineage,
    found_by_loading: Sequence[Change] = (),
    compares_starting_weights: bool = False,
) -> ResumePlan:
    """Return how the launch begins, or raise a SurestepError.

    Args:
        directory: The run directory.
        source: The checkpoint to resume from, if there is one.
        is_named: Whether the `resume` option names that checkpoint.
        spec: What the Trainer would train.
        new_lineage: The lineage to use if the directory holds no run.
        found_by_loading: The changes that only showed once the checkpoint was loaded.
        compares_starting_weights: Whether a finished run must have begun with the Trainer's weights.
    """
    if source is None:
        return ResumePlan(new_lineage)
    state = checkpoints.read_state(source)
    lineage = directory.lineage
    if lineage and not lineage.wrote(state):
        raise SurestepError(
            f"{source} is from run {get_run_id(state)}, but {directory.path} holds run {lineage.id}. Move that "
            "checkpoint out of the run directory to resume this run, or set resume to that checkpoint and give another "
            "work_dir."
        )
    # run.json may be left over from another run that saved no checkpoint. It is then ignored.
    record: RunRecord = directory.record if lineage == Lineage.from_run_record(directory.record) else {}
    stored = StoredRun(spec, record, state, found_by_loading)
    stored.check(str(source), is_named, compares_starting_weights)

    step = state["step"]
    ending = stored.ending if stored.ending and stored.ending["step"] == step else None
    stays_finished = False
    if ending:
        may_continue = is_named or stored.has_higher_limits(ending)
        stays_finished = step >= spec.data_pipeline.total_steps or not may_continue

    final = read_export_record(directory.path / "final") if lineage else {}
    # If the user has exported loaded weights to final/, "run_at_step" holds the step that the run had reached.
    is_exported = step in (final.get("step"), final.get("run_at_step"))
    # run.json describes the last launch that trained a step, which may have been killed before it saved one.
    since_last_launch = [*spec.diff(stored.record or stored.state), *found_by_loading]
    if lineage:
        if ending and not lineage.ending:  # The job was killed after its last save, before updating run.json.
            lineage = replace(lineage, ending=ending | lineage.stamp())
        # If the job was killed, the best model (best/) may be from a later step than the checkpoint. It stays valid
        # only if the lost steps will be trained exactly as before. Otherwise the run records that it went back to
        # `step`, and whatever was saved at later steps no longer counts as part of the run.
        trains_differently = trains_other_steps(since_last_launch)
        if not stays_finished:  # An older surestep's steps may have had other data, which `diff` passes over.
            trains_differently |= spec.reader_changes.changes_any_data(state, spec.identity(), spec.eval_fingerprints())
        saved_steps = [final.get("step", 0), *map(checkpoints.read_step, directory.checkpoints)]
        if stored.ending:
            saved_steps.append(stored.ending["step"])
        if is_named or trains_differently or max(saved_steps) > step:
            lineage = lineage.rewound_to(state)
    plan = ResumePlan(
        lineage or new_lineage,
        source,
        step,
        is_own_checkpoint=any(source.samefile(folder) for folder in directory.checkpoints),
        ending=ending,
        has_final=bool(ending and is_exported and record.get("finished")),
        stays_finished=stays_finished,
        changes=tuple(stored.changes),
        has_stale_metrics=not stays_finished and any(map(_changes_metrics, [*stored.changes, *since_last_launch])),
    )
    if stays_finished or step >= spec.data_pipeline.total_steps:
        plan.check_without_a_step()
    return plan


def trains_other_steps(changes: Sequence[Change]) -> bool:
    """Return whether steps that are trained again would give other weights or metrics, after these `changes`."""
    kinds = AFFECTS_RESULT & ~Kind.STARTING_WEIGHTS
    return any(change.kind in kinds and change.name != "patience" for change in changes)


def _changes_metrics(change: Change) -> bool:
    is_eval_setting = change.name.startswith(("eval_max_batches", "the metric"))
    return change.kind in Kind.VALIDATION_DATA | Kind.CODE or is_eval_setting


# Finding the checkpoint


def peek_state(directory: RunDirectory, resume: bool | str) -> CheckpointState:
    """Return the state that a resume would start from, without verifying the large files. It is empty for a new run."""
    if isinstance(resume, str):
        return checkpoints.read_state(resolve_checkpoint(directory.path, resume))
    return directory.newest_state() if resume else {}


def find_checkpoint(directory: RunDirectory, resume: bool | str, damage: DamageCache) -> Path | None:
    """Return the verified checkpoint to resume from, or None for a new run."""
    if isinstance(resume, str):
        return _find_named_checkpoint(directory, resume, damage)
    work_dir = directory.path
    metrics = work_dir / files.METRICS_FILE
    has_logs = not directory.is_empty and metrics.exists() and metrics.stat().st_size > 0
    if not resume and (directory.holds_run or has_logs):
        raise SurestepError(
            f"resume is false, but {work_dir} already holds a run. Set resume to true to continue it; or "
            f"{_HOW_TO_START_AGAIN}."
        )
    broken_links = directory.list_broken_links()
    if broken_links:
        problem = f"{broken_links[-1]} is a link to {broken_links[-1].readlink()}, which does not exist"
        if not directory.checkpoints:
            raise SurestepError(f"{problem}. Make that path available again to resume; or {_HOW_TO_START_AGAIN}.")
        log.warning(f"{problem}. The run resumes from the newest of its other checkpoints.")
    if directory.has_final and not directory.checkpoints:
        raise SurestepError(
            f"{work_dir} holds a finished run, but no checkpoint to resume from. Give another work_dir, with init_from "
            f"{work_dir / 'final'} to start from its weights; or set overwrite to true to start again."
        )
    return checkpoints.find_newest_intact(directory.checkpoints, lambda folder: damage[folder])


def _find_named_checkpoint(directory: RunDirectory, resume: str, damage: DamageCache) -> Path:
    work_dir = directory.path
    folder = resolve_checkpoint(work_dir, resume)
    if damage[folder] is not None:
        raise SurestepError(
            f'resume is "{resume}", but {damage[folder]}. Give a step_N or epoch_N folder, or true for the newest in '
            "work_dir."
        )
    if directory.is_empty and is_inside(work_dir, folder):
        raise SurestepError(
            f"resume names {folder}, but overwrite would move it to set_aside_run/. Remove one of the two options."
        )
    if directory.states and not is_inside(work_dir, folder):
        raise SurestepError(
            f"resume is {resume}, but {work_dir} has checkpoints of its own. Remove the resume option to resume from "
            "those, or give another work_dir."
        )
    return folder


# Checking that the Trainer may resume it


class StoredRun:
    """Compares a Trainer's `spec` with a run's `record`, which may be empty, and with its checkpoint's `state`.

    Attributes:
        changes: How the Trainer differs from the checkpoint, or from the run if that has finished. They include those
            that were `found_by_loading` the checkpoint.
    """

    def __init__(
        self, spec: RunSpec, record: RunRecord, state: CheckpointState, found_by_loading: Sequence[Change] = ()
    ) -> None:
        self._spec = spec
        # Ignore differences in the data that only come from an older surestep reading the same files differently.
        self.record = spec.accept_reader_changes(record)
        self.state = spec.accept_reader_changes(state)
        self._original_state = state
        # The last checkpoint also records how the run finished, since the job may be killed before it writes final/.
        self.ending = self.record["ending"] if self.record.get("finished") else self.state["ending"]

        self._trained_as = self.state.copy()
        if self.record.get("finished"):
            self._trained_as.update(extract_spec(self.record))  # type: ignore[typeddict-item]
        if self.ending:
            self._trained_as["total_steps"] = self.ending["total_steps"]
            self._trained_as["config"] = self._trained_as["config"] | {"patience": self.ending["patience"]}
        self._trained_as["reader_changes"] = []  # They have been accepted.
        self.changes = [*spec.diff(self._trained_as), *found_by_loading]

    def has_higher_limits(self, ending: Ending) -> bool:
        """Return whether a greater length, or more early-stopping patience, gives the finished run steps to train."""
        total_steps = self._spec.data_pipeline.total_steps
        return total_steps > ending["total_steps"] or (self._has_more_patience(ending) and total_steps > ending["step"])

    def _has_more_patience(self, ending: Ending) -> bool:
        return (self._spec.options["patience"] or math.inf) > (ending["patience"] or math.inf)

    def check(self, place: str, is_named: bool, compares_starting_weights: bool = False) -> None:
        """Raise a SurestepError if the Trainer may not resume from the checkpoint at the path or URL `place`.

        `is_named` says that the `resume` option names it. That is how a user asks to go on from there with other data
        or code, or to train a finished run further.
        """
        title = f"Cannot resume from {place}:"
        mismatches = self.find_mismatches()
        if mismatches:
            raise SurestepError(
                f"{_format_changes(title, mismatches)}\n"
                f"To resume, restore the old values. To start a new run, {_HOW_TO_START_AGAIN}; init_from starts one "
                "from a checkpoint's weights."
            )
        is_finished_here = self.ending and self.ending["step"] == self.state["step"]
        if is_named or not is_finished_here:
            self._check_length()
        if is_named or "forked_from" in self.state:
            self._check_skipped_steps()
            return
        if self.ending and not self.has_higher_limits(self.ending):
            self._check_same_result(self.ending, place.rpartition("/")[0], compares_starting_weights)
        self._check_skipped_steps()

        kinds = Kind.TRAINING_DATA | Kind.SOURCE_MODEL | Kind.CODE
        task_options = self._spec.options.keys() - Config.model_fields.keys()
        has_new_option = any(change.kind == Kind.SETTING and change.name in task_options for change in self.changes)
        if has_new_option and not digests_differ(
            self.state.get("checksums", {}).get(SOURCE_FILES, {}), self._spec.checksums.get(SOURCE_FILES, {})
        ):
            kinds &= ~Kind.CODE  # The task's code is as it was, so the option is what has changed the loss.
        changes = describe(self.changes, kinds)
        if changes:
            fork = "use surestep fork, or " if "task" in self._spec.options else ""
            message = (
                f"{_format_changes(title, changes)}\n"
                f"To resume with this change, {fork}confirm it by naming the checkpoint once, as in resume: "
                f"{place.rpartition('/')[2]}. To start a new run, {_HOW_TO_START_AGAIN}."
            )
            if not self._spec.task_state:  # The data and the model come from the user's code.
                message += (
                    " If you have changed nothing, something that the checkpoint does not save is random, such as a "
                    "split of the data or a teacher model: seed it. If a dataset has a `fingerprint` attribute, that "
                    "is compared instead of its examples, and compare_loss: false turns off the comparison of the loss."
                )
            raise SurestepError(message)

    def find_mismatches(self) -> list[str]:
        """Return the differences with which the checkpoint cannot be trained on at all."""
        # A position in a stream and a reference model's scores are valid only for the data that they are from. So are
        # the rows of a head, in a checkpoint that does not say what each of them stands for.
        task = self._original_state["task"]
        has_unknown_rows = "numbering" in self._spec.task_state and "numbering" not in task
        is_bound_to_data = self._spec.data_pipeline.data.is_stream or "reference" in task or has_unknown_rows
        kinds = Kind.STRUCTURE | Kind.IGNORED_WEIGHTS
        if is_bound_to_data or "forked_from" not in self.state:
            kinds |= Kind.DATA_ORDER
        mismatches = describe(self.changes, kinds)
        if is_bound_to_data or mismatches:
            mismatches += describe(_select_fingerprints(self.changes), Kind.TRAINING_DATA)
        return mismatches

    def _check_length(self) -> None:
        """Raise an error if the checkpoint has had more steps than the Trainer asks for."""
        earlier_ending = self.record.get("ending")
        total_steps = self._spec.data_pipeline.total_steps
        step = self.state["step"]
        if earlier_ending and earlier_ending["total_steps"] == total_steps and total_steps < step:
            raise SurestepError(
                f"The run finished at this length before, and has since been trained further, to step {step}. Give the "
                f"greater length to resume it, or set max_steps to {step} to finish it there. Its earlier result is in "
                "final/."
            )
        # An older surestep may have made more steps of the same files, and the user has then shortened nothing.
        spec = self._spec
        is_read_differently = spec.reader_changes.changes_any_data(
            self._original_state, spec.identity(), spec.eval_fingerprints()
        )
        if total_steps < step and not is_read_differently:
            raise SurestepError(
                f"The run's length is now {total_steps} steps, but its checkpoint is already at step {step}. Set "
                f"max_steps to {step} to finish it there, or set resume to an earlier checkpoint."
            )

    def _check_skipped_steps(self) -> None:
        """Raise an error if `skip_steps` names a step that the checkpoint has trained."""
        stored = self.state["config"].get("skip_steps")
        skipped_before = SkippedSteps(stored if isinstance(stored, list) else [])
        first_new = self._spec.data_pipeline.skipped_steps.first_not_in(skipped_before)
        step = self.state["step"]
        if first_new and first_new <= step:
            raise SurestepError(
                f"skip_steps names step {first_new}, but the run is at step {step} and has trained it. To undo that, "
                f"fork the run, or set resume to an earlier checkpoint. Otherwise name only steps after {step}."
            )

    def _check_same_result(self, ending: Ending, work_dir: str, compares_starting_weights: bool) -> None:
        """Refuse to present a finished run as the result of anything else than it was trained with."""
        spec = self._spec
        found = self.changes
        if ending["step"] == self.state["step"]:
            found = [*found, *spec.diff(self._trained_as, read_streams=True)]
        if self._has_more_patience(ending):  # The run has reached its last step, as it would have with that patience.
            found = [change for change in found if change.name != "patience"]
        changes = describe(
            found, AFFECTS_RESULT if compares_starting_weights else AFFECTS_RESULT & ~Kind.STARTING_WEIGHTS
        )
        # This version of surestep may build another character vocabulary from the same files. A checkpoint is converted
        # to that vocabulary only if the run trains further, so here it counts as a change.
        if spec.reader_changes.changes_characters(self._original_state, spec.identity()):
            changes.append("this version of surestep builds a different character vocabulary from its files")
        if not changes:
            return
        title = f"{work_dir} holds a finished run that was trained differently:"
        message = (
            f"{_format_changes(title, changes)}\n"
            f"To train a new one, {_HOW_TO_START_AGAIN}. To train this one further, make it longer (or raise patience, "
            "if it stopped early), or set resume to an earlier checkpoint. To use its weights in Python, call "
            "trainer.load()."
        )
        if compares_starting_weights:
            message += (
                " A model gets different initial weights each time the script runs, unless torch.manual_seed is called "
                "before it is built."
            )
        raise SurestepError(message)


def _select_fingerprints(changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if "fingerprint" in change.name]


def _format_changes(title: str, changes: list[str]) -> str:
    lines = [title, *changes[:_MAX_LISTED_CHANGES]]
    if len(changes) > _MAX_LISTED_CHANGES:
        lines.append(f"and {len(changes) - _MAX_LISTED_CHANGES} more")
    return "\n  ".join(lines)
