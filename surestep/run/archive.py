"""Takes abandoned steps, or a whole run, out of a run directory. Nothing is deleted: it is renamed to `set_aside_*`.

Steps are abandoned when a run is resumed from an earlier checkpoint than its latest one. Damaged records are kept under
such names too.

Only rank 0 calls these functions, and only while it holds the directory's lock.
"""

import os
from pathlib import Path

from ..messages import WrappedLogger
from ..storage import checkpoints, files
from ..storage.history import parse_metrics_line
from ..storage.lineage import Lineage
from ..storage.run_directory import ARCHIVING_FOLDER, RUN_FILE, STATUS_FILE, list_damaged_records, read_export_record

log = WrappedLogger(__name__)

# What a run writes to its directory, other than checkpoints. run.json is last, so that it is moved last.
_RUN_ENTRIES = (
    STATUS_FILE, files.METRICS_FILE, "logs", "launches", "tensorboard", "wandb", "media", "profile", "best", "final",
    "snapshots", "trained_inputs", RUN_FILE,
)  # fmt: skip


def archive_abandoned(work_dir: Path, lineage: Lineage, source: Path | None) -> None:
    """Archive the checkpoints and exported models that will not be part of the run from here on.

    `source` is the checkpoint that the run resumes from, or None for a new run. `lineage` holds the run's id and the
    steps that it has gone back to. `lineage.owns` says whether this run wrote a folder, and has not abandoned its step.
    """
    step = checkpoints.read_step(source) if source else 0
    abandoned = [
        folder
        for folder in checkpoints.list_checkpoints(work_dir)
        if checkpoints.read_step(folder) > step or not lineage.owns(checkpoints.read_state(folder))
    ]
    metrics = work_dir / files.METRICS_FILE
    if abandoned and metrics.exists():  # The lines of the abandoned steps are about to be cut from it.
        checkpoints.archive_copy(metrics)
    for folder in abandoned:
        if not (source and folder.samefile(source)):
            checkpoints.archive(folder)

    snapshots = [*work_dir.glob("snapshots/step_*"), *work_dir.glob("snapshots/best_*")]
    for folder in (work_dir / "best", work_dir / "final", *snapshots):
        record = read_export_record(folder)
        # If a new run finds a trained model here, that is from a job that died before its first checkpoint. It may be a
        # different model.
        is_orphan = source is None and record.get("step")
        if record and (is_orphan or not lineage.owns(record)):
            checkpoints.archive(folder)


def archive_damaged_records(work_dir: Path) -> None:
    """Keep a damaged run.json or status.json under another name, and tell the user. Call it before writing new ones."""
    for file in list_damaged_records(work_dir):
        # run.json stays until it is replaced: without one, the folder's final/ and logs would not count as a run's.
        kept = checkpoints.archive_copy(file)
        if file.name == STATUS_FILE:
            file.unlink()
        log.warning(f"{file} is damaged. It is kept as {kept.name}, and a new one is written.")


def archive_unshared_metrics(file: Path, replacement: Path) -> None:
    """Keep a copy of the metrics.jsonl `file` if it has damaged lines, or metrics that its `replacement` lacks."""

    def list_contents(path: Path) -> set[object]:
        contents: set[object] = set()
        with path.open("rb") as lines:
            for text in filter(bytes.strip, lines):
                line = parse_metrics_line(text)
                # Values are not compared, since a step that was trained again has taken another time.
                contents.add((line.step, frozenset(line.metrics)) if line else text)
        return contents

    if file.exists() and list_contents(file) - list_contents(replacement):
        kept = checkpoints.archive_copy(file)
        log.warning(f"{file} has lines that are damaged, or that the mirror's copy lacks. It is kept as {kept.name}.")


def archive_run(work_dir: Path) -> None:
    """Move the whole run to `set_aside_run`, for the `overwrite` option. The user's own files stay where they are."""
    if (work_dir / RUN_FILE).exists() or checkpoints.list_checkpoints(work_dir):
        files.clean_up(work_dir)
        (work_dir / ARCHIVING_FOLDER).mkdir()
        finish_archiving_run(work_dir)


def finish_archiving_run(work_dir: Path) -> None:
    """Complete the move that `archive_run` has begun, if any. Every start calls this, in case a job died midway."""
    collecting = work_dir / ARCHIVING_FOLDER
    if not collecting.exists():
        return
    candidates = [*checkpoints.list_checkpoints(work_dir), *checkpoints.list_broken_links(work_dir)]
    candidates += [path for path in work_dir.glob("set_aside_*") if not path.name.startswith("set_aside_run")]
    # Without a run.json, no run has written here, so a folder named "logs" or "best" is the user's.
    if (work_dir / RUN_FILE).exists() or (collecting / RUN_FILE).exists():
        candidates += [work_dir / name for name in _RUN_ENTRIES]
    entries = [path for path in candidates if os.path.lexists(path)]
    for path in entries:
        moved = collecting / path.name
        if _is_link_that_would_break(path, entries):
            moved.unlink(missing_ok=True)
            moved.symlink_to(Path("..", os.readlink(path)))
            path.unlink()
        else:
            path.rename(moved)
    target = checkpoints.find_archive_path(work_dir / "run")
    collecting.rename(target)
    log.info(f"The previous run in {work_dir} was moved to {target}.")


def _is_link_that_would_break(path: Path, moving: list[Path]) -> bool:
    """Return whether `path` is a relative link to something that does not move one folder down along with it."""
    if not path.is_symlink():
        return False
    target = os.readlink(path)
    if os.path.isabs(target):
        return False
    sibling = path.parent / target
    return not (sibling.name == target and sibling in moving)
