"""Which checkpoint a launch resumes from, and whether it may. Nothing here changes anything on disk."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import SurestepError
from ..messages import WrappedLogger, differences
from ..storage import checkpoints, files
from ..storage.run_directory import (
    STATUS,
    Lineage,
    Record,
    RunDirectory,
    export_record,
    id_in,
    is_inside,
    named_checkpoint,
)
from .spec import RunSpec

log = WrappedLogger(__name__)

START_AGAIN = "give another work_dir, or set overwrite to true, which sets this run aside"
TRAINED_WITH = ("config", "objects", "total_steps", "digests", "base_weights")


@dataclass(frozen=True)
class ResumePlan:
    """How a launch begins."""

    lineage: Lineage
    source: Path | None = None
    step: int = 0
    is_saved: bool = False  # Whether the source is one of the folder's own checkpoints.
    ending: Record | None = None  # How the run had finished at this step, if it had.
    has_result: bool = False  # Whether that ending got as far as final/.
    stays_finished: bool = False
    changes: tuple[str, ...] = ()  # Of the options and data that decide the result.

    @property
    def in_words(self) -> str:
        if self.stays_finished:
            return f"finished already, at step {self.step:,}"
        return f"resuming from {self.source} at step {self.step:,}" if self.source else "a new run"


def stored_state(held: RunDirectory, resume: bool | str) -> Record:
    """The state that a resume would start from, without reading the large files. Empty for a new run."""
    if isinstance(resume, str):
        return checkpoints.read_state(named_checkpoint(held.path, resume))
    return held.newest_state() if resume else {}


def _named(held: RunDirectory, resume: str, faults: checkpoints.Faults) -> Path:
    work_dir, folder = held.path, named_checkpoint(held.path, resume)
    if (fault := faults[folder]) is not None:
        raise SurestepError(
            f'resume is "{resume}", but {fault}. Give a step_N or epoch_N folder, or true for the newest in work_dir.'
        )
    if held.is_empty and is_inside(work_dir, folder):
        raise SurestepError(f"overwrite would set {folder} aside, which resume names. Drop one of the two options.")
    if held.states and not is_inside(work_dir, folder):
        raise SurestepError(
            f"resume is {resume}, but {work_dir} has checkpoints of its own. "
            "Drop the resume option to carry on from those, or give another work_dir."
        )
    return folder


def find_checkpoint(held: RunDirectory, resume: bool | str, faults: checkpoints.Faults) -> Path | None:
    """The checkpoint to resume from, verified."""
    if isinstance(resume, str):
        return _named(held, resume, faults)
    work_dir, metrics = held.path, held.path / files.METRICS
    has_logs = not held.is_empty and metrics.exists() and metrics.stat().st_size > 0
    if not resume and (held.holds_run or has_logs):
        raise SurestepError(
            f"resume is false, but {work_dir} already holds a run. Set resume to true to carry on; or {START_AGAIN}."
        )
    if broken := held.broken_links():
        fault = f"{broken[-1]} is a link to {broken[-1].readlink()}, which is not there"
        if not held.checkpoints:
            raise SurestepError(f"{fault}. Bring that disk back to carry on; or {START_AGAIN}.")
        log.warning(f"{fault}. The run goes on from the newest of its other checkpoints.")
    if held.has_result and not held.checkpoints:
        raise SurestepError(
            f"{work_dir} holds a finished run, but no checkpoint to carry on from. Give another work_dir, with "
            f"init_from {work_dir / 'final'} to start from its weights; or set overwrite to true to start again."
        )
    return checkpoints.newest_whole(held.checkpoints, faults.__getitem__)


def _listing(title: str, changes: list[str]) -> str:
    return "\n  ".join([title, *changes[:8], *([f"and {len(changes) - 8} more"] if len(changes) > 8 else [])])


@dataclass(frozen=True)
class StoredRun:
    """What a run has been through: its run.json, the state of the checkpoint to go on from, and its status.json."""

    identity: RunSpec
    record: Record
    state: Record
    status: Record

    @property
    def trained(self) -> Record:
        """With the options and digests that the run's weights come from."""
        if self.record.get("finished"):
            return {**self.state, **{key: self.record[key] for key in TRAINED_WITH if key in self.record}}
        return self.state

    @property
    def ending(self) -> Record | None:
        """A checkpoint notes it too, since a kill may come between that and final/."""
        if self.record.get("finished"):
            return self.record["ending"]
        if "ending" in self.state:
            return self.state["ending"]
        # The first release noted it only in status.json.
        step, length = self.state["step"], self.identity.length_in(self.state)
        if step < length and (self.status.get("status"), self.status.get("step")) != ("finished", step):
            return None
        reason = self.status.get("reason") if step < length else None
        return {"step": step, "total_steps": length, "patience": self.state["config"]["patience"], "reason": reason}

    def is_raised(self, ending: Record) -> bool:
        patience = self.identity.options["patience"] or math.inf
        return self.identity.data_pipeline.total_steps > ending["total_steps"] or patience > (
            ending["patience"] or math.inf
        )

    def refusal(self, place: str, is_named: bool) -> str | None:
        """Why this Trainer may not go on from the checkpoint at `place`."""
        identity, ending = self.identity, self.ending
        if misfits := identity.misfits(self.state):
            return (
                f"{_listing(f'Cannot resume from {place}:', misfits)}\nPut the old values back. To start a new run, "
                f"{START_AGAIN}; init_from starts one from a checkpoint's weights."
            )
        earlier, step = self.record.get("ending"), self.state["step"]
        if not ending and earlier and earlier["total_steps"] == identity.data_pipeline.total_steps < step:
            return (
                f"The run had finished with this length, and has since been trained on to step {step}. Give the "
                f"greater length to carry on, or max_steps {step} to finish it there. Its earlier result is in final/."
            )
        if not ending or is_named or self.is_raised(ending):
            return None
        limits = {"its length in steps": identity.data_pipeline.total_steps, "patience": identity.options["patience"]}
        changes = identity.other_recipe(self.trained) + identity.other_data(
            self.trained, ending["step"] == self.state["step"]
        )
        changes += differences(dict(zip(limits, (ending["total_steps"], ending["patience"]), strict=True)), limits)
        if not changes:
            return None
        title = f"{place.rpartition('/')[0]} holds a finished run, which was not trained this way:"
        return (
            f"{_listing(title, changes)}\nTo train a new one, {START_AGAIN}. To train this one further, raise its "
            "length or patience, or have resume name one of its checkpoints. trainer.load() gives its weights."
        )


def decide(
    held: RunDirectory, resume: bool | str, identity: RunSpec, faults: checkpoints.Faults, new: Lineage
) -> ResumePlan:
    """`new` is the lineage that the run gets unless the folder has one."""
    source = find_checkpoint(held, resume, faults)
    if source is None:
        return ResumePlan(new)
    state, is_named, lineage = checkpoints.read_state(source), isinstance(resume, str), held.lineage
    if lineage and not lineage.wrote(state):
        raise SurestepError(
            f"{source} is from run {id_in(state)}, but {held.path} holds run {lineage.id}. Move that checkpoint out "
            "of the folder to carry on with this run, or give it as resume with another work_dir."
        )
    record = held.record if lineage == Lineage.of_run(held.record) else {}
    past = StoredRun(identity, record, state, files.read_json(held.path / STATUS) if record else {})
    if refusal := past.refusal(str(source), is_named):
        raise SurestepError(refusal)

    step, total = state["step"], identity.data_pipeline.total_steps
    ending = past.ending if past.ending and past.ending["step"] == step else None
    final = export_record(held.path / "final") if lineage else {}
    is_exported = step in (final.get("step"), final.get("run_at_step"))  # The second, where load() chose its weights.
    if lineage and ending and not lineage.ending:
        lineage = replace(lineage, ending={**ending, **lineage.stamp()})
    # A best/ that is ahead of the checkpoint stays only if these steps will be trained just as they were.
    turns = identity.goes_another_way(record if "config" in record else state)
    ahead = max(final.get("step", 0), (past.ending or {}).get("step", 0), *map(checkpoints.step_of, held.checkpoints))
    if lineage and (is_named or turns or ahead > step):
        lineage = lineage.rewound_to(state)
    return ResumePlan(
        lineage or new,
        source,
        step,
        is_saved=any(source.samefile(each) for each in held.checkpoints),
        ending=ending,
        has_result=bool(ending and is_exported and (record.get("finished") or "id" not in record)),
        stays_finished=bool(ending and (step >= total or not (is_named or past.is_raised(ending)))),
        changes=(*identity.other_recipe(past.trained), *identity.other_data(past.trained)),
    )
