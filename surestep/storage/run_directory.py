"""What a run folder holds, as far as its small files say.

Which checkpoints and exports belong to a run.

run.json holds the run's id, and the step that it went back to each time it took another way. Every checkpoint and
export is stamped with both, as they were when it was written. So one rule, here and in a mirror, tells the run's
own from another run's and from those of steps that it has abandoned.
"""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from . import checkpoints as checkpoint
from . import files

Record = Mapping[str, Any]  # A run.json, a checkpoint's state.json, or an export's surestep.json.


def id_in(item: Record) -> str | None:
    """Of the run that wrote a checkpoint or export. The first release stamped none."""
    return (item.get("run") or {}).get("id")


def _rewinds_in(item: Record) -> list[int]:
    return (item.get("run") or {}).get("rewinds", [])


@dataclass(frozen=True)
class Lineage:
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    rewinds: tuple[int, ...] = ()
    replaces: str | None = None  # The id of the run that `overwrite` set aside for this one.
    ending: Record | None = None  # How the run finished when it last did, stamped like a checkpoint.

    @classmethod
    def of_run(cls, record: Record) -> Self | None:
        if "id" in record:
            return cls(record["id"], tuple(record["rewinds"]), record["replaces"], record["ending"])
        if not record.get("launches"):
            return None
        # The first release gave no id. Every copy of its run.json agrees on the first launch.
        return cls(hashlib.sha256(json.dumps(record["launches"][0], sort_keys=True).encode()).hexdigest()[:16])

    @classmethod
    def of_item(cls, item: Record) -> Self | None:
        return cls(found, tuple(_rewinds_in(item))) if (found := id_in(item)) else None

    def for_run_json(self) -> dict[str, Any]:
        return {"id": self.id, "rewinds": list(self.rewinds), "replaces": self.replaces, "ending": self.ending}

    def stamp(self) -> dict[str, Any]:
        return {"run": {"id": self.id, "rewinds": list(self.rewinds)}}

    def is_same_run(self, other: "Lineage") -> bool:
        """Two copies of a run that have each taken a way of their own are two runs."""
        shared = min(len(self.rewinds), len(other.rewinds))
        return self.id == other.id and self.rewinds[:shared] == other.rewinds[:shared]

    def wrote(self, item: Record) -> bool:
        return id_in(item) in (None, self.id)

    def owns(self, item: Record) -> bool:
        """Whether this run wrote it, and has not gone back to before it since."""
        return self.wrote(item) and all(item.get("step", 0) <= step for step in self._rewinds_since(item))

    def _rewinds_since(self, item: Record) -> tuple[int, ...]:
        return self.rewinds[len(_rewinds_in(item)) :]

    def rewound_to(self, state: Record) -> Self:
        """To a checkpoint. If that was abandoned itself, all since the two ways parted is abandoned now."""
        return replace(self, rewinds=(*self.rewinds, min([state["step"], *self._rewinds_since(state)])))

    def must_keep(self, old: Record, new: Record) -> bool:
        """Whether the export `old` is a result, which `new` may not simply replace."""
        if not self.owns(old):
            return True
        if old.get("best") and old["best"]["monitor"] != new.get("best", {}).get("monitor"):
            return True
        ending = self.ending or {}
        return old.get("step", 0) <= ending.get("step", -1) and len(_rewinds_in(old)) <= len(_rewinds_in(ending))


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


class RunDirectory:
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
