"""Removing a run's oldest checkpoints."""

import os
from pathlib import Path

from . import checkpoint, files


class Rotation:
    """Owns the checkpoints' steps, so that a save need not read the state.json of all before it again."""

    def __init__(self) -> None:
        self._steps: dict[str, float | None] = {}  # None for what is no checkpoint.

    def _step_of(self, folder: Path) -> float | None:
        return checkpoint.step_of(folder) if checkpoint.is_one(folder) else None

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
        last = checkpoint.step_of(newest)
        older = sorted(
            (step, name) for name, step in steps.items() if step is not None and step <= last and name != newest.name
        )
        linked = {os.path.realpath(each.path) for each in entries if each.is_symlink()}
        for _, name in older[: max(0, len(older) + 1 - keep)]:
            folder = work_dir / name
            if folder != spared and (folder.is_symlink() or os.path.realpath(folder) not in linked):
                files.remove(folder)
