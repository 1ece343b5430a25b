"""Checkpoint folders: seal, find, verify and rotate. It knows nothing of what is inside."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import SurestepError
from ..messages import WrappedLogger
from . import files

log = WrappedLogger(__name__)

FORMAT = 1
STATE = "state.json"
SHARDS = "shards.json"
CALLBACKS = "callbacks.pt"
RECORD = "surestep.json"  # What an export has in place of state.json.
NAME = re.compile(r"(step|epoch)_(\d+)")


def check_format(record: dict[str, Any], path: Path) -> None:
    if isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise SurestepError(
            f"{path} has format {record['format']}, and this surestep reads up to {FORMAT}. Upgrade surestep."
        )


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_checksum(state: dict[str, Any]) -> str:
    rest = {key: value for key, value in state.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def seal(draft: Path, state: dict[str, Any]) -> None:
    """Sync every file, then write state.json with the size and checksum of each, and of itself."""
    listed = {}
    for path in sorted(draft.rglob("*")):
        files.sync(path)
        if path.is_file():
            listed[path.relative_to(draft).as_posix()] = {"size": path.stat().st_size, "sha256": _checksum(path)}
    state = json.loads(json.dumps({"format": FORMAT, **state, "files": listed}, default=str))
    files.write_json(draft / STATE, {**state, "sha256": _own_checksum(state)})
    files.sync(draft)


def read_state(folder: Path) -> dict[str, Any]:
    """The folder's state.json; empty unless it is whole."""
    state = files.read_json(folder / STATE)
    return state if state.get("sha256") == _own_checksum(state) else {}


def fault(folder: Path) -> str | None:
    """What is wrong with this checkpoint, naming the file."""
    if not (state := read_state(folder)):
        return f"{folder / STATE} is {'damaged' if (folder / STATE).exists() else 'missing'}"
    check_format(state, folder)
    for name, listed in state["files"].items():
        path = folder / name
        if not path.is_file():
            return f"{path} is missing"
        if (size := path.stat().st_size) != listed["size"]:
            return f"{path} has {size} bytes instead of {listed['size']}"
        if _checksum(path) != listed["sha256"]:
            return f"{path} does not match its checksum"
    return None


def step_of(folder: Path) -> float:
    """The real step. A folder whose state is unreadable counts as the newest, so that it is looked at and reported."""
    return read_state(folder).get("step", float("inf"))


def listed(work_dir: Path) -> list[Path]:
    """The run's checkpoints, oldest first. A folder of the user's is not one, whatever it is called."""
    folders = [path for path in work_dir.glob("*_*") if NAME.fullmatch(path.name)]
    return sorted((folder for folder in folders if (folder / SHARDS).exists() or read_state(folder)), key=step_of)


def newest_whole(folders: list[Path], check: Callable[[Path], str | None] = fault) -> Path | None:
    faults: list[str] = []
    for folder in reversed(folders):
        if (found := check(folder)) is None:
            for found in faults:
                log.warning(f"{found}. Going back to {folder}.")
            return folder
        faults.append(found)
    if faults:
        lines = "\n  ".join(["No checkpoint is whole:", *faults])
        raise SurestepError(f"{lines}\nRestore one from a copy, or start over in another work_dir.")
    return None


def set_aside(folder: Path) -> None:
    """Take a folder out of the run without deleting it."""
    target = folder.with_name(f"set_aside_{folder.name}")
    count = 0
    while target.exists():
        count += 1
        target = folder.with_name(f"set_aside_{folder.name}.{count}")
    folder.rename(target)
    log.warning(f"{folder} is not part of the run from here on. It is kept as {target.name}.")


def commit(draft: Path, folder: Path, state: dict[str, Any]) -> None:
    """Make a written draft a checkpoint."""
    seal(draft, state)
    if folder.exists() and step_of(folder) != state["step"]:
        set_aside(folder)
    files.publish(draft, folder)


def rotate(newest: Path, keep: int | None, spared: Path | None = None) -> None:
    """Remove the oldest checkpoints, now that `newest` is whole."""
    if keep:
        step = step_of(newest)
        older = [each for each in listed(newest.parent) if each != newest and step_of(each) <= step]
        for folder in older[: max(0, len(older) + 1 - keep)]:
            if folder != spared:
                files.remove(folder)
