"""Checksums of exports (saved models, such as best/ and final/), for the local folders and for their remote copies.

An export's surestep.json, its "record", has the size and the checksum of its weights and of its JSON files. The weights
must stay as they were written. A user may edit a JSON file such as config.json, as long as it stays valid JSON. Other
files, and those that the user has added, are not checked. An older export has no checksums, so only the headers of its
safetensors files are checked, which shows whether a file was cut.
"""

import hashlib
import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..errors import SurestepError
from . import checkpoints, files
from .checkpoints import EXPORT_RECORD_FILE
from .records import ExportRecord, FileEntry

_WEIGHTS_SUFFIX = ".safetensors"


def compute_checksums(folder: Path) -> dict[str, FileEntry]:
    """Return the value of "checksums" for the record of the export in `folder`. This reads all of its weights."""
    checksums = checkpoints.describe_files(folder, f"*{_WEIGHTS_SUFFIX}") | checkpoints.describe_files(folder, "*.json")
    checksums.pop(EXPORT_RECORD_FILE, None)
    return checksums


def without_checksums(record: ExportRecord) -> ExportRecord:
    """Return a copy of `record` that compares equal to that of an older export of the same run, step and metrics."""
    copy = record.copy()
    copy.pop("checksums", None)
    return copy


def have_same_weights(first: ExportRecord, second: ExportRecord) -> bool:
    """Return whether two exports of one run hold the same weights. If one has no checksums, their steps decide."""
    if "checksums" in first and "checksums" in second:
        return _main_weights(first) == _main_weights(second)
    return first.get("step") == second.get("step")


def _main_weights(record: ExportRecord) -> dict[str, FileEntry]:
    """Return the checksums of the model's own weights, without those in raw/ and adapter/."""
    return {name: entry for name, entry in record["checksums"].items() if _is_weights(name) and "/" not in name}


def _is_weights(name: str) -> bool:
    return name.endswith(_WEIGHTS_SUFFIX)


def has_damaged_record(folder: Path) -> bool:
    """Return whether `folder` has a surestep.json that cannot be read."""
    path = folder / EXPORT_RECORD_FILE
    return path.exists() and not files.read_json(path)


def find_damage(folder: Path, quick: bool = False) -> str | None:
    """Return what is wrong with an export, or None if it is intact. A folder without a surestep.json passes.

    A `quick` check does not read the weights, so it finds a file that is missing or cut, but not a changed byte.
    """
    record = files.read_json(folder / EXPORT_RECORD_FILE)
    if not record:
        return f"{folder / EXPORT_RECORD_FILE} is damaged" if has_damaged_record(folder) else None
    if "checksums" not in record:
        return find_cut_weights(folder)
    try:
        problems = (_check_file(folder, name, entry, quick) for name, entry in record["checksums"].items())
        return next(filter(None, problems), None)
    except (AttributeError, KeyError, TypeError):  # The checksums have the wrong JSON types.
        return f"{folder / EXPORT_RECORD_FILE} is damaged"


def _check_file(folder: Path, name: str, expected: FileEntry, quick: bool) -> str | None:
    path = folder / name
    if not path.is_file():
        # The user may have deleted a side file, or all of raw/ or adapter/.
        return f"{path} is missing" if _is_weights(name) and path.parent.exists() else None
    size = path.stat().st_size
    if quick and size == expected["size"]:
        return None
    if not _is_weights(name):
        try:
            json.loads(path.read_bytes())
        except ValueError:
            return f"{path} is not valid JSON"
    elif size != expected["size"]:
        return f"{path} has {size} bytes instead of {expected['size']}"
    else:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected["sha256"]:
                return f"{path} does not match its checksum"
    return None


def find_cut_weights(folder: Path) -> str | None:
    """Return what is wrong with the weights in `folder`, as far as their headers show it."""
    paths = sorted(folder.rglob(f"*{_WEIGHTS_SUFFIX}"))
    if not paths and not any(folder.glob("*.bin")):
        return f"{folder} holds no weights"
    for path in paths:
        try:
            safe_open(path, "numpy")  # It checks the file's length against its header, and reads no tensor.
        except SafetensorError:
            return f"{path} is truncated or damaged"
    return None


def refuse_if_damaged(folder: Path) -> None:
    """Raise an error if `folder` is a damaged export. Any other path passes."""
    damage = find_damage(folder)
    if damage:
        raise SurestepError(
            f"{damage}. Restore the folder from a copy, or give other weights, such as a checkpoint of its run. If you "
            f"have changed its weights on purpose, delete its {EXPORT_RECORD_FILE}."
        )
