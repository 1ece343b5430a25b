"""Finds the files that a run has recorded by a relative path, such as its base model, from any working directory.

Such a path was relative to the directory in which the run was launched. That directory is looked for in two places:
where it would be if it had been moved together with the run, and where it was. An export may be outside of its run, so
it also records where its base model is, under "local_paths".

The records may come from anyone, so an entry of the wrong type is ignored. Nothing here imports torch.
"""

import glob
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import SurestepError
from . import checkpoints
from .files import read_json
from .run_directory import RUN_FILE

_MAX_DEPTH = 3  # How far below its run's folder a saved model can be, as snapshots/step_5/adapter is.


def is_relative_local_path(name: str) -> bool:
    """Return whether `name` is a relative path that exists, as opposed to an absolute one or a name on the Hub."""
    return not name.startswith(("/", "~")) and os.path.exists(name)


def exists(name: str, directory: Path = Path()) -> bool:
    """Return whether `name` is found in `directory`. It may be a glob, and may end with a :split or a :sheet."""
    return any(
        os.path.exists(directory / path) or any(glob.iglob(path, root_dir=directory, recursive=True))
        for path in {name, name.partition(":")[0]} - {""}
    )


def find_enclosing_run(folder: Path) -> Path | None:
    """Return the run directory that `folder` is, or that it is a checkpoint or an export of."""
    for path in (Path(os.path.abspath(folder)), folder.resolve()):
        for candidate in [path, *path.parents][: _MAX_DEPTH + 1]:
            if os.path.isfile(candidate / RUN_FILE):
                return candidate
    return None


def locate(name: str, folder: Path) -> str:
    """Return a name that works in the current directory for what a run has recorded as `name`.

    Args:
        name: A path or a name on the Hub. It is returned as it is unless it is found as a relative path.
        folder: The run directory, checkpoint or export that `name` was read from.
    """
    if not name or name.startswith(("/", "~")) or "://" in name:
        return name
    run = find_enclosing_run(folder)
    directories = list_launch_directories(run) if run else []
    found = [directory.resolve() / name for directory in directories if exists(name, directory)]
    found += filter(os.path.exists, _list_recorded_locations(name, folder))
    if not found or os.path.realpath(found[0]) == os.path.realpath(name):
        return name
    # The result is relative too, since a new run may record it, and should survive a move of the project as well.
    return os.path.relpath(found[0])


def check_not_lost(name: str, folder: Path) -> None:
    """Refuse a model that was a local folder and is gone. A model of that name on the Hub would be another one."""
    locations = _list_recorded_locations(name, folder)
    if locations and not os.path.exists(name):
        raise SurestepError(
            f'{folder} was trained from the base model in the folder "{name}", which is no longer at {locations[-1]}. '
            "Give its new location as --model, and the trained weights as --work_dir, --eval_only or --init_from. An "
            "exported full model needs no base model: give it alone as --model."
        )


def list_launch_directories(run: Path) -> list[Path]:
    """Return the directories that the relative paths of a run may start from, the likeliest first."""
    launches = read_json(run / RUN_FILE).get("launches")
    directories: list[Path] = []
    for launch in reversed(launches if isinstance(launches, list) else []):
        work_dir = _look_up(launch, "config", "work_dir")
        started_in = _look_up(launch, "started_in")
        if isinstance(work_dir, str):
            directories += find_launch_directories(run, work_dir, started_in if isinstance(started_in, str) else None)
    return list(dict.fromkeys(directories))


def find_launch_directories(run: Path, work_dir: str, started_in: str | None) -> Iterator[Path]:
    """Yield where the working directory of one launch may be now, the likeliest place first.

    Args:
        run: Where the run directory is now.
        work_dir: The launch's `work_dir` option.
        started_in: The launch's working directory at that time. Runs of format 1 have not recorded it.
    """
    if not started_in and work_dir.startswith(("/", "..")):
        return
    old_directory = started_in or "/"  # Any directory serves, if `work_dir` is below it.
    old_run = os.path.normpath(os.path.join(old_directory, work_dir))
    way_back = os.path.relpath(old_directory, old_run)
    # If the run still has these last parts in its path, then it has not been moved or renamed on its own.
    own_parts = Path(old_run).relative_to(os.path.commonpath([old_directory, old_run])).parts
    less_likely = []
    for path in (Path(os.path.abspath(run)), run.resolve()):
        moved = Path(os.path.normpath(path / way_back))
        if path.parts[len(path.parts) - len(own_parts) :] == own_parts:
            yield moved
        elif not (started_in and os.path.isdir(started_in)):
            less_likely.append(moved)
    if started_in:
        yield Path(started_in)
        yield from less_likely


def _list_recorded_locations(name: str, folder: Path) -> list[Path]:
    """Return where an export, a checkpoint or a run's newest checkpoint says that the local path `name` is."""
    if folder.name == "adapter" and not (folder / checkpoints.EXPORT_RECORD_FILE).exists():
        folder = folder.parent  # The record is that of the merged export around the adapter.
    checkpoint = [folder, *checkpoints.list_checkpoints(folder)][-1]
    record = read_json(folder / checkpoints.EXPORT_RECORD_FILE) or read_json(checkpoint / checkpoints.STATE_FILE)
    locations = _look_up(record.get("task", record), "use", "local_paths", name)
    if not isinstance(locations, list):
        return []
    return [folder.resolve() / location for location in locations if isinstance(location, str)]


def _look_up(record: object, *keys: str) -> object:
    for key in keys:
        record = record.get(key) if isinstance(record, Mapping) else None
    return record


def list_paths(paths: object) -> list[str]:
    """Return the paths in a data option, which is one path, a list of paths, or a mapping of names to paths."""
    if isinstance(paths, dict):
        paths = list(paths.values())
    return [str(path) for path in (paths if isinstance(paths, list) else [paths]) if path]


def list_file_names(paths: object) -> list[str]:
    """Return the names of the files in a data option, without their folders."""
    return [Path(path).name for path in list_paths(paths)]
