"""Finds another source for the weights of a run's export (best/, final/ or a snapshot) that is damaged or gone.

A source is an intact export with the same weights, in the run directory or in a mirror, or a checkpoint of the same
step. `wanted` is the export's record (its surestep.json), or as much of that as is still known.

The functions that take a `RunFolder` are collective. Only rank 0 calls the others.
"""

import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from ..checkpoint.export import Exporter
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoints, exports, files
from ..storage.checkpoints import EXPORT_RECORD_FILE
from ..storage.lineage import get_run_id
from ..storage.records import ExportRecord
from ..storage.run_directory import RunDirectory, read_export_record
from .folder import RunFolder
from .mirror import MirroredRun

log = WrappedLogger(__name__)

_COPY_PATTERNS = ("snapshots/[!.]*", "best", "final", "set_aside_best*", "set_aside_final*")


def describe_damaged(export: Path, known: ExportRecord) -> ExportRecord:
    """Return the record of a damaged export. If that is lost, return `known` with the checksums of intact weights."""
    record = read_export_record(export)
    if record:
        return record
    if exports.find_cut_weights(export):
        return known
    return {**known, "checksums": exports.compute_checksums(export)}


def rebuild(run: RunFolder, exporter: Exporter, export: Path, wanted: ExportRecord) -> str | None:
    """Write `export` again, and archive what was there. Return the source's path or URL, or None if there is none."""
    directories = [run.path]
    if run.last_checkpoint:  # The run may have resumed from a checkpoint in another directory.
        directories.append(run.last_checkpoint.parent)
    if "run" not in wanted:
        wanted = {**wanted, "run": run.lineage.stamp()["run"]}

    def copy() -> str | None:
        source = _find_copy(directories, export, wanted)
        if source is None:
            return None
        draft = files.temporary_path(export)
        with files.explain_write_errors(export):
            files.delete(draft)
            shutil.copytree(source, draft)
        _publish(draft, export, wanted)
        return str(source)

    source = run.ranks.on_rank0_without_timeout(copy)
    if source:
        return source
    checkpoint = run.ranks.on_rank0(lambda: _find_checkpoint(run.path, wanted))
    if checkpoint and exporter.rebuild(export, checkpoint, wanted):
        return str(checkpoint)
    return run.ranks.on_rank0_without_timeout(lambda: _download(run.mirrors, export, wanted))


def find_intact_weights(run: RunFolder, export: Path) -> Path:
    """Return `export` if it is intact, and else another path with its weights. It is an error if there is none.

    The run directory may be read-only, or in use by another job, so it is only written to for a download.
    """
    ranks = run.ranks
    damage = ranks.on_rank0(lambda: exports.find_damage(export))
    if not damage:
        return export
    wanted = ranks.on_rank0(lambda: describe_damaged(export, {}))
    source = ranks.on_rank0(lambda: _find_copy([run.path], export, wanted) or _find_checkpoint(run.path, wanted))
    if source:
        log.warning(f"{damage}. The weights of that step are read from {source}.")
        return source
    if run.mirrors:
        with nullcontext() if run.is_training else run.locked():
            url = ranks.on_rank0_without_timeout(lambda: _download(run.mirrors, export, wanted))
        if url:
            log.warning(f"{damage}. It was fetched again from {url}.")
            return export
    raise SurestepError(
        f"{damage}, and no intact copy of it was found. Restore {export} from a backup, or give the path of other "
        "weights. If the run has a checkpoint of that step, running its training command again rebuilds the folder."
    )


def _is_copy(record: ExportRecord, export: Path, wanted: ExportRecord) -> bool:
    """Return whether an export with this `record` holds the `wanted` weights, and can take the place of `export`."""
    if not record:
        return False
    if export.name == "best" and not _merge_records(record, export, wanted).get("best"):
        return False  # Without its score, any later step would replace it.
    if "checksums" in record and "checksums" in wanted:
        return exports.have_same_weights(record, wanted)
    if "best" in wanted and "best" in record:
        return record["best"] == wanted["best"]
    # An equal stamp also says that the run has not gone back and trained this step differently.
    return get_run_id(record) is not None and all(record.get(key) == wanted.get(key) for key in ("run", "step"))


def _merge_records(source: ExportRecord, export: Path, wanted: ExportRecord) -> ExportRecord:
    """Return the record that `export` gets as a copy of the export whose record is `source`."""
    record = source.copy()
    if not export.name.startswith("best"):
        record.pop("best", None)
    if wanted.get("step") == source.get("step"):
        record |= exports.without_checksums(wanted)
    elif "run" in wanted:
        record["run"] = wanted["run"]
    return record


def _find_copy(directories: Sequence[Path], export: Path, wanted: ExportRecord) -> Path | None:
    for directory in directories:
        for pattern in _COPY_PATTERNS:
            for source in sorted(directory.glob(pattern)):
                is_copy = source != export and _is_copy(read_export_record(source), export, wanted)
                if is_copy and not exports.find_damage(source):
                    return source
    return None


def _find_checkpoint(work_dir: Path, wanted: ExportRecord) -> Path | None:
    directory = RunDirectory(work_dir)
    for checkpoint in directory.checkpoints:
        state = directory.states[checkpoint]
        is_that_step = state and state["step"] == wanted.get("step")
        if is_that_step and get_run_id(state) in (None, get_run_id(wanted)) and not checkpoints.find_damage(checkpoint):
            return checkpoint
    return None


def _download(mirrors: Sequence[MirroredRun], export: Path, wanted: ExportRecord) -> str | None:
    """Replace `export` by a mirror's intact copy of it. Return that mirror's URL, or None if no mirror has one."""
    for mirror in mirrors:
        draft = mirror.download_copy(export, lambda record: _is_copy(record, export, wanted))
        if draft:
            _publish(draft, export, wanted)
            return mirror.url
    return None


def _publish(draft: Path, export: Path, wanted: ExportRecord) -> None:
    with files.explain_write_errors(export):
        files.write_json(draft / EXPORT_RECORD_FILE, _merge_records(read_export_record(draft), export, wanted))
        files.sync_contents(draft)
        if export.exists():
            checkpoints.archive(export)
        files.publish(draft, export)
