"""Which checkpoint a launch resumes from, and whether it may. Only `clear_the_way` changes anything on disk."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import SurestepError
from ..storage import checkpoint, files


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return [f"{key} was {old.get(key, 'absent')} and is now {new.get(key, 'absent')}" for key in keys]


def stored_state(work_dir: Path, resume: bool | str) -> dict[str, Any]:
    """The state that a resume would start from, without reading the large files. Empty for a new run."""
    if not resume:
        return {}
    folders = [Path(resume)] if isinstance(resume, str) else checkpoint.listed(work_dir)
    return next((state for folder in reversed(folders) if (state := checkpoint.read_state(folder))), {})


def find_checkpoint(work_dir: Path, resume: bool | str) -> Path | None:
    """The checkpoint to resume from, verified."""
    own = checkpoint.listed(work_dir)
    if isinstance(resume, str):
        folder = Path(resume)
        if (fault := checkpoint.fault(folder)) is not None:
            raise SurestepError(
                f'resume is "{resume}", but {fault}. '
                "Give a step_N or epoch_N folder, or true for the newest in work_dir."
            )
        if own and folder.resolve().parent != work_dir.resolve():
            raise SurestepError(
                f"resume is {resume}, but {work_dir} has checkpoints of its own. "
                "Drop the resume option to carry on from those, or give another work_dir."
            )
        return folder
    has_result = (work_dir / "run.json").exists() and (work_dir / "final").exists()
    has_logs = (work_dir / files.METRICS).exists() and (work_dir / files.METRICS).stat().st_size > 0
    if not resume and (own or has_result or has_logs):
        raise SurestepError(
            f"resume is false, but {work_dir} already holds a run. "
            "Give another work_dir, or set resume to true to carry on."
        )
    if has_result and not own:
        raise SurestepError(
            f"{work_dir} holds a finished run, but no checkpoint to carry on from. "
            f"Give another work_dir, with init_from {work_dir / 'final'} to start from its weights."
        )
    return checkpoint.newest_whole(own)


def check_identity(folder: Path, identity: Mapping[str, Any]) -> None:
    if changes := differences(checkpoint.read_state(folder)["identity"], identity):
        if len(changes) > 8:
            changes[8:] = [f"and {len(changes) - 8} more"]
        lines = "\n  ".join([f"Cannot resume from {folder}:", *changes])
        raise SurestepError(
            f"{lines}\nPut the old values back, or start a new run from its weights: another work_dir, with "
            f"init_from {folder}."
        )


def clear_the_way(work_dir: Path, source: Path | None) -> None:
    """Set aside what does not belong to a run that goes on from `source`."""
    if source is None:
        if (
            work_dir / "best"
        ).exists():  # Left by a launch that died before its first save, perhaps with another model.
            checkpoint.set_aside(work_dir / "best")
        return
    step = checkpoint.step_of(source)
    for folder in checkpoint.listed(work_dir):
        if checkpoint.step_of(folder) > step:
            checkpoint.set_aside(folder)
    if files.read_json(work_dir / "final" / checkpoint.RECORD).get("step", 0) > step:
        checkpoint.set_aside(work_dir / "final")
