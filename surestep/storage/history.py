"""Reads a run's history, for `surestep show`, `surestep compare` and the commands that train past steps again.

The history is the run's checkpoints, its logged metrics, and its launches: the first start and every resume. It is read
from the run's JSON files without locking the directory, so the run may be training at the same time.
"""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import SurestepError
from . import files
from .lineage import Lineage
from .records import CheckpointState, LaunchRecord
from .run_directory import RUN_FILE, RunDirectory, read_status

MetricsByStep = dict[int, dict[str, Any]]  # The lines of metrics.jsonl, merged by step. Users may log any JSON value.


def read_metrics(path: Path) -> MetricsByStep:
    """Return the lines of a metrics.jsonl, in the order of their steps."""
    if not path.exists():
        return {}
    metrics: MetricsByStep = {}
    for text in path.read_bytes().splitlines():
        try:
            line = json.loads(text)
            metrics.setdefault(int(line.pop("step")), {}).update(line)
        except (ValueError, KeyError, TypeError, AttributeError):
            continue  # The line is being written, or a killed job has left it incomplete.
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
    """The run in the directory `path`, as it is at this moment. It raises a SurestepError if there is no run."""

    def __init__(self, path: Path) -> None:
        directory = RunDirectory(path)
        if not isinstance(directory.record.get("config"), dict):
            raise SurestepError(_explain_missing_run(path))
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
        self.metrics_by_step = read_metrics(path / files.METRICS_FILE)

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
        ends = [*(launch["step"] for launch in effective[1:]), math.inf]
        return [Segment(launch["step"], end, launch) for launch, end in zip(effective, ends, strict=False)]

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
        return f"{path} is a part of a run. Give the run's folder, {path.parent}."
    runs_inside = sorted(file.parent.name for file in path.glob(f"*/{RUN_FILE}"))
    if runs_inside:
        return f"{path} is not a run, but holds some. Give one, such as {path / runs_inside[0]}."
    file = path / RUN_FILE
    problem = f"{file} is damaged" if file.exists() else f"there is no {file}"
    return f"{path} is not a run folder: {problem}. Give the work_dir of a run."
