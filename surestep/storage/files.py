"""File operations that survive a crash: afterwards there is the old content or the new, and never half of either.

A folder is first written under a hidden name, as a "draft", and then "published" by renaming it. These hidden names are
used for a folder NAME:

- `.writing_NAME` is the draft.
- `.replaced_NAME` is the old folder, between the two renames that replace it.
- `.removing_NAME` is a folder that is being deleted.

The run's lock protects those. What is written without that lock goes into a scratch folder: see scratch.py.
"""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import SurestepError
from .records import StoredMetrics
from .scratch import remove_abandoned

METRICS_FILE = "metrics.jsonl"
PREDICTIONS_FOLDER = "predictions"


def replace_non_finite(metrics: Mapping[str, float | None]) -> StoredMetrics:
    """Return the metrics with None for NaN and infinity. JSON has neither, and strict readers refuse them."""
    return {name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()}


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file is missing or holds something else."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def write_json(path: Path, content: object) -> None:
    """Replace `path` atomically. Values that JSON cannot hold are written as strings."""
    draft = temporary_path(path.with_name(f"{path.name}.{os.getpid()}"))
    try:
        draft.write_text(json.dumps(content, indent=1, default=str) + "\n", encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_contents(folder: Path) -> None:
    """Flush everything inside `folder` to the disk."""
    for path in folder.rglob("*"):
        sync(path)


def temporary_path(folder: Path) -> Path:
    """Return where `folder` is written before it is published."""
    return folder.with_name(f".writing_{folder.name}")


def backup_path(folder: Path) -> Path:
    """Return where `publish` keeps the old `folder` while it puts the new one in place."""
    return folder.with_name(f".replaced_{folder.name}")


def publish(draft: Path, folder: Path) -> None:
    """Rename a finished draft to `folder`. After a crash in between, `restore_backups` brings the old one back."""
    backup = backup_path(folder)
    if os.path.lexists(folder):
        delete(backup)
        folder.rename(backup)
    draft.rename(folder)
    sync(folder.parent)
    # On NFS this fails while a reader has one of the files open. `clean_up` tries again at the next start.
    with suppress(OSError):
        delete(backup)


def delete(path: Path) -> None:
    """Delete a file or a folder, if it exists. Of a symbolic link, only the link is deleted."""
    if path.is_symlink() or path.is_file():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)


def delete_atomically(folder: Path) -> None:
    """Rename a folder and then delete it, so that a half-deleted one is never taken for complete."""
    renamed = folder.with_name(f".removing_{folder.name}")
    delete(renamed)
    folder.rename(renamed)
    delete(renamed)


def restore_backups(parent: Path) -> None:
    """Rename each `.replaced_NAME` in `parent` back to NAME, if `publish` crashed before the new NAME existed."""
    for backup in parent.glob(".replaced_*"):
        folder = parent / backup.name.removeprefix(".replaced_")
        if not os.path.lexists(folder):
            backup.rename(folder)


def clean_up(parent: Path) -> None:
    """Delete what killed jobs have left in and around the run directory `parent`, after restoring what is needed."""
    remove_abandoned(parent / PREDICTIONS_FOLDER)  # This includes `parent` and the folders above it.
    restore_backups(parent)
    for pattern in (".writing_*", ".removing_*", ".replaced_*"):
        for leftover in parent.glob(pattern):
            delete(leftover)


@contextmanager
def explain_write_errors(folder: Path) -> Iterator[None]:
    """Turn a failure to write the draft of `folder` into a SurestepError that gives the system's reason."""
    try:
        yield
    except SurestepError:
        raise
    except Exception as error:
        cause = error if isinstance(error, OSError) else _try_writing(temporary_path(folder))
        is_from_torch_save = "inline_container" in str(error)  # That is the source file of torch's zip writer.
        if cause is None and not is_from_torch_save:
            raise
        raise SurestepError(
            f"Cannot write {folder}: {cause or error}. Older checkpoints are intact. Free some space or correct the "
            "permissions, then run the same command again."
        ) from error


def _try_writing(folder: Path) -> OSError | None:
    """Return the OSError of a trial write to `folder`, if any. torch and safetensors hide the one that they got."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(1 << 20))
    except OSError as error:
        return error
    return None
