"""What a run folder holds, as far as its small files say."""

from functools import cached_property
from pathlib import Path
from typing import Any

from . import checkpoint, files
from .lineage import Lineage

RUN = "run.json"
STATUS = "status.json"
FORKED_FROM = "forked_from"  # In run.json, and in the state of the checkpoint that a fork begins with.
MOVING = ".setting_aside"  # A run that is on its way out of the folder.


def export_record(folder: Path) -> dict[str, Any]:
    return files.read_json(folder / checkpoint.RECORD)


def named_checkpoint(work_dir: Path, resume: str) -> Path:
    """A bare step_N that is not in the current folder is the run's."""
    return work_dir / resume if checkpoint.NAME.fullmatch(resume) and not Path(resume).exists() else Path(resume)


def is_inside(work_dir: Path, path: Path) -> bool:
    """Directly inside, be it as a symbolic link or as the target of one."""
    return work_dir.resolve() in (path.parent.resolve(), path.resolve().parent) or any(
        each.resolve() == path.resolve() for each in work_dir.glob("*_*")
    )


class Holdings:
    """A look at the folder at one moment. With `empty`, it is as `overwrite` will leave it."""

    def __init__(self, work_dir: Path, empty: bool = False) -> None:
        self.path = work_dir
        self.is_empty = empty = empty or (work_dir / MOVING).exists()
        self.record = {} if empty else files.read_json(work_dir / RUN)
        # Oldest first. The state of one that is damaged may be empty.
        self.states = {} if empty else {each: checkpoint.read_state(each) for each in checkpoint.listed(work_dir)}
        self.has_result = not empty and (work_dir / RUN).exists() and (work_dir / "final").exists()

    @cached_property
    def lineage(self) -> Lineage | None:
        """None without a run. A launch that died before its first save has left none."""
        recorded = Lineage.of_run(self.record)
        items = [*self.states.values(), *([export_record(self.path / "final")] if self.has_result else [])]
        if recorded and any(map(recorded.wrote, items)):
            return recorded
        # Checkpoints that were copied here without their run.json.
        return next(filter(None, map(Lineage.of_item, reversed(self.states.values()))), None)

    @property
    def holds_run(self) -> bool:
        return bool(self.states) or self.has_result

    @cached_property
    def checkpoints(self) -> list[Path]:
        """Oldest first, and without those of abandoned steps."""
        run = self.lineage
        return [each for each, state in self.states.items() if not (run and run.wrote(state)) or run.owns(state)]

    def broken_links(self) -> list[Path]:
        return [] if self.is_empty else checkpoint.broken_links(self.path)

    def newest_state(self) -> dict[str, Any]:
        return next(filter(None, map(self.states.get, reversed(self.checkpoints))), {})

    def export(self, name: str) -> Path | None:
        """The run's own best or final, also where a kill has left it in the middle of being replaced."""
        for folder in () if self.is_empty else (self.path / name, files.replaced(self.path / name)):
            if record := export_record(folder):
                run = self.lineage or Lineage.of_run(self.record)
                return folder if run is None or run.owns(record) else None
        return None
