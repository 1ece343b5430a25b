"""Reads a run's history, for `surestep show`, `surestep compare` and the commands that train past steps again.

The history is the run's checkpoints, its logged metrics, and its launches: the first start and every resume. It is read
from the run's JSON files without locking the directory, so the run may be training at the same time.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SurestepError
from ..messages import WrappedLogger, list_names
from . import files
from .lineage import Lineage
from .records import CheckpointState, LaunchRecord
from .run_directory import RUN_FILE, RunDirectory, list_damaged_records, read_status

log = WrappedLogger(__name__)

MetricsByStep = dict[int, dict[str, Any]]  # The lines of metrics.jsonl, merged by step. Users may log any JSON value.


class MetricsLine(NamedTuple):
    """One line of metrics.jsonl."""

    step: int
    metrics: dict[str, Any]


def parse_metrics_line(text: bytes) -> MetricsLine | None:
    """Return a line of metrics.jsonl, or None if it is damaged or empty."""
    try:
        metrics = json.loads(text)
        return MetricsLine(int(metrics.pop("step")), metrics)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None


def describe_damaged_lines(path: Path, numbers: Sequence[int]) -> str:
    """Return a sentence which says that these lines of the metrics.jsonl at `path` are left out."""
    listed = list_names([str(number) for number in numbers], 5)
    if len(numbers) == 1:
        return f"Line {listed} of {path} is damaged, and is left out."
    return f"Lines {listed} of {path} are damaged, and are left out."


def read_metrics(path: Path, is_live: bool) -> MetricsByStep:
    """Return the lines of a metrics.jsonl in the order of their steps, and warn of damaged ones.

    `is_live` says that the run is training, so that an incomplete last line is just being written.
    """
    if not path.exists():
        return {}
    metrics: MetricsByStep = {}
    damaged_lines = []
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            line = parse_metrics_line(text)
            if line is not None:
                metrics.setdefault(line.step, {}).update(line.metrics)
            elif is_live and not text.endswith(b"\n"):
                break
            elif text.strip():
                damaged_lines.append(number)
    if damaged_lines:
        log.warning(describe_damaged_lines(path, damaged_lines))
    return dict(sorted(metrics.items()))


def is_training_line(line: Mapping[str, object]) -> bool:
    """Return whether a line has training metrics. It looks for the learning rate, since a NaN loss is not logged."""
    return any(key == "train/lr" or key.startswith("train/lr/") for key in line)


@dataclass(frozen=True)
class Segment:
    """The steps after `start` and up to `end`, which one launch has trained. The last segment ends at infinity."""

    start: int
    end: float
    launch: LaunchRecord


class RunHistory:
    """The run in the directory `path`, as it is at this moment. It raises a SurestepError if there is no run.

    Damaged files get a warning. A damaged run.json has lost the run's launches, which is an error unless
    `needs_launches` is false.
    """

    def __init__(self, path: Path, needs_launches: bool = True) -> None:
        directory = RunDirectory(path)
        if not isinstance(directory.record.get("config"), dict):
            raise SurestepError(_explain_missing_run(path))
        for file in list_damaged_records(path):
            if needs_launches and file.name == RUN_FILE:
                raise SurestepError(
                    f"{file} is damaged, and no other file records how the run was started. Restore it from a copy. Or "
                    f"run the training command or script again with work_dir {path}, which resumes the run and writes "
                    "a new file."
                )
            log.warning(f"{file} is damaged. The run's other files are used instead.")
        self.path = path
        self.record = directory.record  # The content of run.json.
        self.status = read_status(path)  # The content of status.json.
        lineage = directory.lineage or Lineage.from_run_record(self.record)
        self.id = lineage.id if lineage else None  # The run's id.

        # The readable checkpoints and the content of their state.json, by step, oldest first.
        self.checkpoints: dict[int, Path] = {}
        self.states: dict[int, CheckpointState] = {}
        for folder in directory.checkpoints:
            state = directory.states[folder]
            if state:
                self.checkpoints[state["step"]] = folder
                self.states[state["step"]] = state
        self.newest_state = directory.newest_state()

        exports = {name: directory.export(name) for name in ("best", "final")}
        self.exports = {name: folder for name, folder in exports.items() if folder}  # The saved models that exist.
        self.metrics_by_step = read_metrics(path / files.METRICS_FILE, self.is_live())

    def make_paths_absolute(self) -> None:
        """Make all paths absolute. Call this before the process changes its working directory."""
        self.path = self.path.absolute()
        self.checkpoints = {step: folder.absolute() for step, folder in self.checkpoints.items()}
        self.exports = {name: folder.absolute() for name, folder in self.exports.items()}

    @cached_property
    def last_step(self) -> int:
        """The last step that a log line, a checkpoint or the status mentions."""
        return max([0, *self.metrics_by_step, *self.checkpoints, self.status.get("step", 0)])

    def is_live(self) -> bool:
        """Return whether another process holds the directory's lock."""
        try:
            with (self.path / ".lock").open("rb") as lock:
                os.lockf(lock.fileno(), os.F_TEST, 0)
        except (PermissionError, BlockingIOError) as error:
            return error.filename is None  # An error with a file name comes from open(), and not from the lock.
        except FileNotFoundError:
            return False
        except OSError:  # The file system has no locks.
            return self.status.get("status") == "running"
        return False

    # Launches

    @cached_property
    def launches(self) -> list[LaunchRecord]:
        """All launches, oldest first. For a run that was forked from another, the list begins with that run's."""
        inherited = self.record["forked_from"]["launches"] if "forked_from" in self.record else []
        return [*inherited, *self.record.get("launches", [])]

    @cached_property
    def segments(self) -> list[Segment]:
        """The run's steps, grouped by the launch that trained them. A step trained twice goes to the later launch."""
        effective: list[LaunchRecord] = []
        for launch in self.launches:
            effective = [earlier for earlier in effective if earlier["step"] < launch["step"]]
            effective.append(launch)
        starts = [launch["step"] for launch in effective]
        # If run.json was rebuilt, the run has steps from before its first known launch. That one stands in for them.
        first_logged_step = self.first_logged_step_from(1)
        if starts and first_logged_step and first_logged_step <= starts[0]:
            starts[0] = 0
        return list(map(Segment, starts, [*starts[1:], math.inf], effective))

    def segments_between(self, start: int, end: int) -> list[Segment]:
        """Return the segments that hold any of the steps after `start` and up to `end`."""
        return [segment for segment in self.segments if segment.start < end and start < segment.end]

    def launch_of(self, step: int) -> LaunchRecord:
        """Return the launch that trained `step`."""
        return next(segment.launch for segment in self.segments if step <= segment.end)

    # Metrics

    def metric_values(self, metric: str) -> dict[int, float]:
        """Return the finite values of one metric, by step."""
        return {step: line[metric] for step, line in self.metrics_by_step.items() if line.get(metric) is not None}

    def first_logged_step_from(self, step: int) -> int | None:
        """Return the first step from `step` on at which training metrics were logged. Their averages include `step`."""
        for logged_step, line in self.metrics_by_step.items():
            if logged_step >= step and is_training_line(line):
                return logged_step
        return None


def _explain_missing_run(path: Path) -> str:
    if (path.parent / RUN_FILE).exists():
        return f"{path} is inside a run directory. Give the run directory itself, {path.parent}."
    runs_inside = sorted(file.parent.name for file in path.glob(f"*/{RUN_FILE}"))
    if runs_inside:
        return f"{path} is not a run directory, but contains some. Give one of them, such as {path / runs_inside[0]}."
    file = path / RUN_FILE
    problem = f"{file} is damaged" if file.exists() else f"there is no {file}"
    return f"{path} is not a run directory: {problem}. Give the work_dir of a run."
