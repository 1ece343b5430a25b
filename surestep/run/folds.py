"""Recognizes a script that trains several runs in turn, such as the folds of a cross-validation, and was cut short."""

from contextlib import suppress
from pathlib import Path

from ..errors import SurestepError
from ..storage.run_directory import RUN_FILE, read_run_record


def was_script_cut_short(work_dir: Path) -> bool:
    """Return whether a process went on from the finished run in `work_dir` to another, and left that one unfinished.

    The other run is looked for beside this one, as in runs/fold_2 or runs/fold_2/model.
    """
    work_dir = work_dir.absolute()
    own = read_run_record(work_dir)
    processes = {launch.get("process") for launch in own.get("launches", [])}
    patterns = {work_dir.parent: f"*/{RUN_FILE}", work_dir.parent.parent: f"*/{work_dir.name}/{RUN_FILE}"}
    for path in (path for parent, pattern in patterns.items() for path in parent.glob(pattern)):
        with suppress(SurestepError, OSError):  # A folder that cannot be read is not one of this script's.
            other = read_run_record(path.parent)
            if not other.get("launches") or other["finished"] or other["id"] == own["id"]:
                continue
            came_later = path.stat().st_mtime > (work_dir / "final").stat().st_mtime
            if came_later and other["launches"][-1].get("process") in processes:
                return True
    return False
