"""Writing so that a crash leaves the old or the new, never half."""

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

METRICS = "metrics.jsonl"


def finite(numbers: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN, and strict readers refuse a file that holds one."""
    return {key: value if math.isfinite(value) else None for key, value in numbers.items()}


def read_json(path: Path) -> dict[str, Any]:
    """One of our own JSON files; empty when it is missing or unreadable."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_inside(folder: Path) -> None:
    for path in folder.rglob("*"):
        sync(path)


def write_json(path: Path, content: Any) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps(content, indent=1, default=str) + "\n", encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def delete(folder: Path) -> None:
    """Of a symbolic link, only the link."""
    if folder.is_symlink() or folder.is_file():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def remove(folder: Path) -> None:
    """Delete a folder. It loses its name first, so that a half-deleted one is never taken for whole."""
    doomed = folder.with_name(f".removing_{folder.name}")
    delete(doomed)
    folder.rename(doomed)
    delete(doomed)


def publish(draft: Path, folder: Path) -> None:
    """Give a finished draft its name. `recover` brings the old folder back after a crash between the two renames."""
    old = replaced(folder)
    if os.path.lexists(folder):
        delete(old)
        folder.rename(old)
    draft.rename(folder)
    sync(folder.parent)
    with suppress(OSError):  # As on NFS, while a reader has a file open. `tidy` tries again.
        delete(old)


def replaced(folder: Path) -> Path:
    return folder.with_name(f".replaced_{folder.name}")


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".writing_{folder.name}")


def recover(parent: Path) -> None:
    for old in parent.glob(".replaced_*"):
        if not os.path.lexists(folder := parent / old.name.removeprefix(".replaced_")):
            old.rename(folder)


def tidy(parent: Path) -> None:
    """Clear away what a killed job left of its saves."""
    recover(parent)
    for pattern in (".writing_*", ".removing_*", ".replaced_*"):
        for leftover in parent.glob(pattern):
            delete(leftover)


@contextmanager
def explaining_failure(folder: Path) -> Iterator[None]:
    """Word a failure to write the draft of `folder`."""
    try:
        yield
    except SurestepError:
        raise
    except Exception as error:
        cause = error
        if not isinstance(error, OSError):
            # torch and safetensors hide the system's reason. Writing a little of our own brings it out.
            try:
                with tempfile.TemporaryFile(dir=draft_of(folder)) as probe:
                    probe.write(bytes(1 << 20))
            except OSError as reason:
                cause = reason
            if cause is error and "inline_container" not in str(error):
                raise
        raise SurestepError(
            f"Cannot write {folder}: {cause}. Older checkpoints are intact. "
            "Free some space or correct the permissions, then start the same command again."
        ) from error
