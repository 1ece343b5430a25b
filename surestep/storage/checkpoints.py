"""Removing a run's oldest checkpoints.

Checkpoint folders: seal, find and verify. It knows nothing of what is inside.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from itertools import count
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
USE = "use"  # The key, in an export's record and in the task's part of a state, for how to use a built-in task's model.
NUMBERING = "numbering"  # In the task's part of a state: the characters or labels that its data had.
NAME = re.compile(r"(step|epoch)_(\d+)")


def check_format(record: dict[str, Any], path: Path | str) -> None:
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


def _write_state(folder: Path, state: dict[str, Any]) -> None:
    files.write_json(folder / STATE, {**state, "sha256": _own_checksum(state)})


def listing(folder: Path, pattern: str = "*") -> dict[str, dict[str, Any]]:
    """The size and checksum of each file."""
    return {
        path.relative_to(folder).as_posix(): {"size": path.stat().st_size, "sha256": _checksum(path)}
        for path in sorted(folder.rglob(pattern))
        if path.is_file()
    }


def seal(draft: Path, state: dict[str, Any]) -> None:
    """Sync every file, then write state.json with the size and checksum of each, and of itself."""
    files.sync_inside(draft)
    _write_state(draft, json.loads(json.dumps({"format": FORMAT, **state, "files": listing(draft)}, default=str)))
    files.sync(draft)


def restate(folder: Path, changes: dict[str, Any]) -> None:
    """Give a whole checkpoint another state.json. The old file is not written into, since a link may share it."""
    _write_state(folder, read_state(folder) | changes)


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


class Faults(dict[Path, str | None]):
    """Each checkpoint's fault, found once: it takes a reading of every file."""

    def __missing__(self, folder: Path) -> str | None:
        return self.setdefault(folder, fault(folder))


def step_of(folder: Path) -> float:
    """The real step. A folder whose state is unreadable counts as the newest, so that it is looked at and reported."""
    return read_state(folder).get("step", float("inf"))


def is_one(path: Path) -> bool:
    """A folder of the user's is no checkpoint, whatever it is called."""
    return bool(NAME.fullmatch(path.name) and ((path / SHARDS).exists() or read_state(path)))


def listed(work_dir: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    return sorted(filter(is_one, work_dir.glob("*_*")), key=step_of)


def broken_links(work_dir: Path) -> list[Path]:
    """Checkpoints that were moved to a disk which is not mounted now."""
    return sorted(path for path in work_dir.glob("*_*") if NAME.fullmatch(path.name) and not path.exists())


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


def name_aside(name: str, is_taken: Callable[[str], bool]) -> str:
    names = (f"set_aside_{name}" + (f".{number}" if number else "") for number in count())
    return next(each for each in names if not is_taken(each))


def place_aside(path: Path) -> Path:
    return path.with_name(name_aside(path.name, lambda name: os.path.lexists(path.with_name(name))))


def set_aside(folder: Path) -> None:
    """Take a folder out of the run without deleting it."""
    folder.rename(target := place_aside(folder))
    log.warning(f"{folder} is not part of the run from here on. It is kept as {target.name}.")


def commit(draft: Path, folder: Path, state: dict[str, Any]) -> None:
    """Make a written draft a checkpoint."""
    seal(draft, state)
    if folder.exists() and step_of(folder) != state["step"]:
        set_aside(folder)
    files.publish(draft, folder)


class Rotation:
    """Owns the checkpoints' steps, so that a save need not read the state.json of all before it again."""

    def __init__(self) -> None:
        self._steps: dict[str, float | None] = {}  # None for what is no checkpoint.

    def _step_of(self, folder: Path) -> float | None:
        return step_of(folder) if is_one(folder) else None

    def rotate(self, newest: Path, keep: int | None, spared: Path | None = None) -> None:
        """Now that `newest` is whole. One that a symbolic link in the run folder leads to stays."""
        if not keep:
            return
        work_dir, entries = newest.parent, list(os.scandir(newest.parent))
        known = {name: step for name, step in self._steps.items() if name != newest.name}
        self._steps = steps = {
            each.name: known[each.name] if each.name in known else self._step_of(work_dir / each.name)
            for each in entries
        }
        last = step_of(newest)
        older = sorted(
            (step, name) for name, step in steps.items() if step is not None and step <= last and name != newest.name
        )
        linked = {os.path.realpath(each.path) for each in entries if each.is_symlink()}
        for _, name in older[: max(0, len(older) + 1 - keep)]:
            folder = work_dir / name
            if folder != spared and (folder.is_symlink() or os.path.realpath(folder) not in linked):
                files.remove(folder)
