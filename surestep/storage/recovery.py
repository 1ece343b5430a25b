"""Rebuilds a damaged run.json from the run's other files, in memory.

Checkpoints and exports repeat the run's id, its rewinds, its options and how it finished, so the run stays the same
run. Only the list of its launches is lost. The next launch keeps a copy of the damaged file, and writes a new one.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .lineage import Lineage, Stamped, get_run_id
from .records import FORMAT, CheckpointState, Ending, ExportRecord, RunRecord, StatusRecord, extract_spec


def rebuild_run_record(
    work_dir: Path, states: Sequence[CheckpointState], final: ExportRecord, best: ExportRecord, status: StatusRecord
) -> RunRecord:
    """Return what the other files in `work_dir` reveal of its run.json. It is empty if there is no checkpoint.

    `states` are those of the readable checkpoints, oldest first. Any of the other records may be empty.
    """
    # The folder may also hold another run's checkpoints. The exports then say which run is its own.
    exported_by = get_run_id(final) or get_run_id(best)
    states = [state for state in states if get_run_id(state) == exported_by] or states
    if not states:
        return {}
    lineage = _find_lineage(states[-1], [*states, final, best])
    states = [state for state in states if lineage.owns(state)]
    if not states:
        return {}

    newest = states[-1]
    is_finished = False
    if final and lineage.owns(final):
        # If the user has exported loaded weights to final/, "run_at_step" holds the step that the run had reached.
        step = final.get("run_at_step") or final.get("step", 0)
        ending, has_ended = _find_ending(step, states, status)
        ending["figures"] = {name: value for name, value in final["figures"].items() if name.startswith("eval/")}
        ending["run"] = final.get("run") or lineage.stamp()["run"]
        lineage = replace(lineage, ending=ending)
        is_finished = has_ended and step >= newest["step"]

    record: RunRecord = {"format": FORMAT, **lineage.for_run_json(), "finished": is_finished, **extract_spec(newest)}
    if "forked_from" in states[0]:
        record["forked_from"] = {**states[0]["forked_from"], "launches": []}
    wandb_runs = sorted(work_dir.glob("wandb/*run-*_*-*"))  # W&B names them run-DATE_TIME-ID.
    if wandb_runs:
        record["wandb_id"] = wandb_runs[-1].name.removeprefix("offline-").split("-", 2)[2]
    return record


def _find_lineage(newest: CheckpointState, records: Sequence[Stamped]) -> Lineage:
    """Return the lineage of the run that wrote `newest`, with the most rewinds that any of its `records` knows of."""
    # The oldest checkpoints name no run. They get an id that is the same whenever they are read.
    unstamped = Lineage(newest["sha256"][:16])
    stamped = [Lineage.from_stamp(record) for record in records if get_run_id(record) == get_run_id(newest)]
    return max(filter(None, stamped), key=lambda lineage: len(lineage.rewinds), default=unstamped)


def _find_ending(step: int, states: Sequence[CheckpointState], status: StatusRecord) -> tuple[Ending, bool]:
    """Return the ending for a final/ of `step`, and whether the run is known to have finished there.

    final/ alone is no proof, since `trainer.export()` writes it too. It gets an ending all the same, because a run that
    trains on keeps the exports that it had at its ending.
    """
    for state in states:
        if state["step"] == step and state["ending"]:
            return state["ending"].copy(), True
    newest = states[-1]
    has_finished_status = status.get("status") == "finished" and status.get("step") == step
    patience = newest["config"].get("patience")
    ending: Ending = {
        "step": step,
        "total_steps": newest["total_steps"],
        "patience": patience if isinstance(patience, int) else None,
        "reason": status.get("reason") if has_finished_status else None,
    }
    return ending, has_finished_status or step == newest["total_steps"]
