"""What a run has been through, read from its small files while it may still be training.

What counts as a spike of the loss. A run judges each of its steps by it, and `show` each logged line.
"""

import json
import os
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from ..errors import SurestepError
from . import checkpoints, files
from .run_directory import FORKED_FROM, RUN, STATUS, Lineage, Record, RunDirectory

RECENT, FEWEST, LEVEL = 40, 12, 7  # The level is the median of the last few, so that it follows a loss that falls.


class RecentLosses:
    """Owns the losses that the next one is judged by."""

    def __init__(self, losses: Iterable[float] = ()) -> None:
        self.losses = deque(losses, RECENT)

    def usual_below(self, loss: float) -> float | None:
        """Take in a finite loss. If it is a spike, returns the level before it.

        A spike lies above that level by a tenth of it, and by four times the jump that nine in ten stay within.
        """
        usual = None
        if len(self.losses) >= FEWEST and loss > self.losses[-1]:
            level = sorted(islice(reversed(self.losses), LEVEL))[LEVEL // 2]
            if loss - level > 0.1 * abs(level):
                jumps = sorted([abs(after - before) for before, after in pairwise(self.losses)])
                usual = level if loss - level > 4 * jumps[len(jumps) * 9 // 10] else None
        self.losses.append(loss)
        return usual


Lines = dict[int, dict[str, Any]]  # The logged figures, by step.


@dataclass(frozen=True)
class Segment:
    """The steps after `start` and up to `end`, which one launch has trained."""

    start: int
    end: float
    launch: Record


def read_lines(path: Path) -> Lines:
    lines: Lines = {}
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            line = json.loads(text)
            lines.setdefault(int(line.pop("step")), {}).update(line)
        except (ValueError, KeyError, TypeError, AttributeError):
            continue  # It is being written, or was cut by a kill.
    return dict(sorted(lines.items()))


def _no_run(path: Path) -> SurestepError:
    if (path.parent / RUN).exists():
        return SurestepError(f"{path} is a part of a run. Give the run's folder, {path.parent}.")
    if inside := sorted(each.parent.name for each in path.glob(f"*/{RUN}")):
        return SurestepError(f"{path} is not a run, but holds some. Give one, such as {path / inside[0]}.")
    fault = f"{path / RUN} is damaged" if (path / RUN).exists() else f"there is no {path / RUN}"
    return SurestepError(f"{path} is not a run folder: {fault}. Give the work_dir of a run.")


class RunHistory:
    """A look at a run at one moment. It writes nothing, and takes no lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        held = RunDirectory(path)
        self.record = held.record
        checkpoints.check_format(self.record, path)
        if not isinstance(self.record.get("config"), dict):
            raise _no_run(path)
        self.status = files.read_json(path / STATUS)
        # By step, oldest first.
        self.checkpoints = {state["step"]: each for each in held.checkpoints if (state := held.states[each])}
        self.states = {step: held.states[folder] for step, folder in self.checkpoints.items()}
        self.newest_state = held.newest_state()
        self.exports = {name: folder for name in ("best", "final") if (folder := held.export(name))}
        self.lines = read_lines(path / files.METRICS)
        self.id = getattr(held.lineage or Lineage.of_run(self.record), "id", None)

    def pin_paths(self) -> None:
        """Before the process goes to another folder."""
        self.path = self.path.absolute()
        self.checkpoints = {step: folder.absolute() for step, folder in self.checkpoints.items()}
        self.exports = {name: folder.absolute() for name, folder in self.exports.items()}

    @cached_property
    def reached(self) -> int:
        """The last step that has left a trace."""
        return max([0, *self.lines, *self.checkpoints, self.status.get("step", 0)])

    @cached_property
    def launches(self) -> list[Record]:
        """For a fork, those of its parent come first. The first release noted only the last one's options."""
        listed = [*self.record.get(FORKED_FROM, {}).get("launches", []), *self.record.get("launches", [])]
        return [{"config": self.record["config"], **each} for each in listed]

    @cached_property
    def legs(self) -> list[Segment]:
        """Without what a later launch has trained again."""
        standing: list[Record] = []
        for launch in self.launches:
            standing = [*(each for each in standing if each["step"] < launch["step"]), launch]
        ends = [*(each["step"] for each in standing[1:]), float("inf")]
        return [Segment(each["step"], end, each) for each, end in zip(standing, ends, strict=False)]

    def legs_between(self, start: int, end: int) -> list[Segment]:
        return [leg for leg in self.legs if leg.start < end and start < leg.end]

    def launch_of(self, step: int) -> Record:
        return next(leg.launch for leg in self.legs if step <= leg.end)

    def sizes_of(self, launch: Record) -> dict[str, int]:
        """An older release has them only in its checkpoints."""
        if "sizes" in launch or not (state := self.newest_state):
            return launch.get("sizes", {})
        return {"global_batch_size": state["identity"]["global_batch_size"], "batch_size": state["batch_size"]}

    def column(self, figure: str) -> dict[int, float]:
        return {step: line[figure] for step, line in self.lines.items() if line.get(figure) is not None}

    def line_that_covers(self, step: int) -> int | None:
        """The first training line from `step` on."""
        return next((at for at, line in self.lines.items() if at >= step and is_of_training(line)), None)

    def is_live(self) -> bool:
        """Whether another process holds the folder."""
        try:
            with (self.path / ".lock").open("rb") as lock:
                os.lockf(lock.fileno(), os.F_TEST, 0)
        except (PermissionError, BlockingIOError) as error:
            return error.filename is None
        except FileNotFoundError:
            return False
        except OSError:  # A disk without locks.
            return self.status.get("status") == "running"
        return False


def is_of_training(line: Record) -> bool:
    """Such a line always has a rate. It has no loss if none of its steps had a finite one."""
    return any(key == "train/lr" or key.startswith("train/lr/") for key in line)
