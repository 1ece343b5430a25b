"""`surestep verify RUN`, which checks that replaying a run gives bit-identical results.

The run is divided into intervals from one checkpoint to the next. Each interval is replayed from its start, and then
compared with the original run: the checkpoint at its end, its logged metrics, and the exports (saved models, such as
best/) that were written during it.
"""

import math
from argparse import Namespace
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path

from ..errors import SurestepError
from ..extension import Replay
from ..messages import WrappedLogger, show_info
from ..replay.causes import find_data_changes, find_environment_changes, guess_unrecorded_changes
from ..replay.compare_logs import ROUNDING_TOLERANCE, MetricComparison, compare_logs
from ..replay.compare_tensors import TensorComparison, compare_checkpoints, compare_exports, list_tensors
from ..replay.scratch import borrow_checkpoint, copy_with_links, step_of_checkpoint
from ..storage import files
from ..storage.history import MetricsByStep, RunHistory, is_training_line
from ..storage.run_directory import read_export_record
from .rebuild import Rebuilder, join_ranks_and_read_run, open_rebuilder
from .relaunch import enter_launch_directory, require_task

log = WrappedLogger(__name__)

# The exit codes. Code 2 is taken: the command line exits with it on any SurestepError.
IDENTICAL = 0
DIFFERENT = 1
UNPROVEN = 3  # The results differ, but by no more than another parallel setup, device or version can explain.


def run(arguments: Namespace) -> int:
    ranks, history = join_ranks_and_read_run(arguments.run)
    require_task(history, "In that code, call trainer.explain(step), which compares a replay with the logged metrics.")
    intervals = _choose_intervals(history, arguments.step)
    _, last_step = intervals[-1]

    verified_from = history.last_step
    environment_changes: list[str] = []
    with (
        enter_launch_directory(history, history.launch_of(last_step), arguments.flags) as flags,
        open_rebuilder(history, flags, ranks, history.path) as rebuilder,
    ):
        if ranks.on_rank0(history.is_live):  # `on_rank0` calls a function on rank 0, and gives all ranks the result.
            scratch = rebuilder.scratch
            history.checkpoints = ranks.on_rank0(lambda: _copy_needed_checkpoints(history, intervals, scratch))
        for start, end in intervals:
            check = _IntervalCheck(rebuilder, start, end)
            check.replay_and_compare()
            verified_from = min(verified_from, check.start)
            exit_code, report = check.verdict()
            with show_info():
                log.info(report)
            if exit_code == DIFFERENT:
                return DIFFERENT
            if exit_code == UNPROVEN:
                environment_changes += check.environment_changes

    if environment_changes:
        log.warning(
            f"The run could not be verified exactly, since {'; '.join(dict.fromkeys(environment_changes))}. "
            "Bit-identical results need the run's own parallel setup, or a run that was trained with bitwise."
        )
        return UNPROVEN
    summary = f"{history.path} is verified from step {verified_from + 1} to step {last_step}."
    if history.last_step > max(history.checkpoints):
        summary += f" The steps after {max(history.checkpoints)} have no checkpoint yet."
    log.info(summary)
    return IDENTICAL


def _choose_intervals(history: RunHistory, step: int | None) -> list[tuple[int, int]]:
    """Return the (start, end) steps between consecutive checkpoints. With `step`, return only the interval holding it.

    The first interval starts at the run's beginning. For a fork, that is the step at which it left its parent run.
    """
    beginning = history.record.get("forked_from", {}).get("step", history.segments[0].start)
    ends = sorted(saved_step for saved_step in history.checkpoints if saved_step > beginning)
    if not ends:
        raise SurestepError(f"{history.path} has no checkpoint yet to compare a replay with. Wait until it saves one.")
    intervals = list(pairwise([beginning, *ends]))
    if step is None:
        return intervals
    if not beginning < step <= ends[-1]:
        raise SurestepError(f"step is {step}, but the checkpoints cover the steps {beginning + 1} to {ends[-1]}.")
    return [(start, end) for start, end in intervals if start < step <= end]


def _copy_needed_checkpoints(history: RunHistory, intervals: list[tuple[int, int]], scratch: Path) -> dict[int, Path]:
    """Copy the checkpoints that `intervals` need into `scratch`, since a run that is still training may delete them.

    Return the paths of all checkpoints by step, with the copies in place of their originals.
    """
    paths = dict(history.checkpoints)
    for step in paths.keys() & chain(*intervals):
        pinned = scratch / "pinned" / paths[step].name
        with suppress(OSError):  # The checkpoint is gone already. Checking its interval will report that.
            copy_with_links(paths[step], pinned)
            paths[step] = pinned
    return paths


class _IntervalCheck:
    """Replays the steps after `start` up to the checkpoint of step `end`, and compares them with the run."""

    def __init__(self, rebuilder: Rebuilder, start: int, end: int) -> None:
        self.rebuilder = rebuilder  # It builds the run's Trainer again, in a scratch directory.
        self.history = rebuilder.history
        self.ranks = rebuilder.ranks
        self.start = start  # If this step's checkpoint is damaged, the replay sets this to an earlier one.
        self.end = end
        # Differences in the parallel setup, the device or a package's version. They can change the rounding.
        self.environment_changes: list[str] = []
        self._tolerance = 0.0  # The relative difference of a metric that such rounding can explain.
        self._input_changes: list[str] = []  # Changes to the data or to the task's code. They add no tolerance.
        self._unrecorded_changes: list[str] = []  # Possible changes that the run has no record to check against.
        self._originals = rebuilder.scratch / "originals"  # It holds copies of the run's files.
        self._export_steps: dict[str, int] = {}  # The step of each export that the run wrote in this interval.
        self._checkpoint_comparisons: dict[str, TensorComparison] = {}
        self._export_comparisons: dict[str, TensorComparison] = {}

    # Replaying

    def replay_and_compare(self) -> None:
        """Replay the interval, and compare the resulting tensors with the run's. All ranks must call this."""
        rebuilder = self.rebuilder
        original, self._export_steps = self.ranks.on_rank0(self._copy_originals)
        checkpoint = rebuilder.copy_checkpoint(self.start)
        self.start = step_of_checkpoint(checkpoint)

        with rebuilder.replaying(checkpoint, self.end, self._compare_exports_of_step, evaluates=True) as replay:
            if self.start == 0 and replay.step < rebuilder.segments[0].end:
                self.start = replay.step  # With init_step, a run begins after step 0.
            self._look_for_changes(replay)
            replay.run_to(self.end, after=self._compare_exports_of_step)
            if replay.step < self.end:
                raise SurestepError(f"The run now ends at step {replay.step}: {'; '.join(self._input_changes)}.")
            replayed = replay.save("replayed")

        weights, states = self.ranks.on_rank0(lambda: compare_checkpoints(original, replayed))
        self.ranks.on_rank0(lambda: files.delete(replayed))
        self._checkpoint_comparisons = {"the weights": weights, "the optimizer and the callbacks": states}

    def _copy_originals(self) -> tuple[Path, dict[str, int]]:
        """Copy the run's files to compare with. Return the copy of the checkpoint, and the steps of the exports."""
        files.delete(self._originals)
        exports = dict(self.history.exports)
        for snapshot in self.history.path.glob("snapshots/*"):
            if snapshot.name.startswith(("step_", "best_")):
                exports[f"snapshots/{snapshot.name}"] = snapshot
        export_steps = {}
        for name, folder in exports.items():
            if self.start < read_export_record(folder).get("step", 0) <= self.end:
                copy_with_links(folder, self._originals / name)
                # The step is read from the copy, because a live run may have replaced the export meanwhile.
                export_steps[name] = read_export_record(self._originals / name)["step"]
        return borrow_checkpoint(self.history.checkpoints[self.end], self._originals), export_steps

    def _look_for_changes(self, replay: Replay) -> None:
        trainer = replay.trainer
        self.environment_changes = find_environment_changes(
            trainer, self.history.segments_between(self.start, self.end)
        )
        if self.environment_changes:
            self._tolerance = ROUNDING_TOLERANCE[trainer.config.mixed_precision]
        data_changes = find_data_changes(trainer, self.history, self.end, allow_other_order=True)
        self._input_changes = [*data_changes, *self.rebuilder.causes]
        self._unrecorded_changes = guess_unrecorded_changes(trainer, self.start)

    def _compare_exports_of_step(self, replay: Replay) -> None:
        for name, step in self._export_steps.items():
            comparison = self._compare_export(replay, name) if step == replay.step else None
            if comparison is not None:
                self._export_comparisons[f"{name}/"] = comparison

    def _compare_export(self, replay: Replay, name: str) -> TensorComparison | None:
        """Compare an export with the replay's. Return None for an older one with other tensor names or dtypes."""
        original = self._originals / name
        replayed = replay.scratch / f"replayed_{Path(name).name}"
        replay.export(replayed)

        def compare() -> TensorComparison | None:
            is_older = read_export_record(original).get("has_memory_names")
            if is_older and list_tensors(original) != list_tensors(replayed):
                return None
            return compare_exports(original, replayed)

        comparison = self.ranks.on_rank0(compare)
        self.ranks.on_rank0(lambda: files.delete(replayed))
        return comparison

    # Reporting

    def verdict(self) -> tuple[int, str]:
        """Return the interval's exit code, and the text that reports it."""
        title = f"Steps {self.start + 1} to {self.end}"
        comparisons = self._checkpoint_comparisons | self._export_comparisons
        tensor_lines = [
            _describe_differing_tensors(subject, comparison)
            for subject, comparison in comparisons.items()
            if comparison.differing
        ]
        if not tensor_lines and self._find_first_differing_metric(tolerance=0) is None:
            tensor_count = sum(comparison.count for comparison in comparisons.values())
            return IDENTICAL, f"{title}: bit-identical in all {tensor_count:,} tensors{self._describe_coverage()}."

        first_difference = self._find_first_differing_metric(self._tolerance)
        if self.environment_changes and first_difference is None:
            headline = (
                f"{title}: not bit-identical, but every logged metric is within {self._tolerance:g} of its value."
            )
            warnings = [f"  Note: {change}." for change in self._input_changes]
            return UNPROVEN, "\n".join([headline, *tensor_lines, *warnings])

        cause = "; ".join([*self._input_changes, *self.environment_changes, *self._unrecorded_changes])
        if not cause:
            cause = "the run's device made an error, its files were changed, or the task is not deterministic"
        metric_line = self._describe_first_difference(first_difference)
        return DIFFERENT, "\n".join(
            [f"{title}: NOT THE SAME.", metric_line, *tensor_lines, f"  The likely cause: {cause}."]
        )

    def _replayed_log_lines(self) -> MetricsByStep:
        return {step: line for step, line in self.rebuilder.metrics_by_step.items() if self.start < step <= self.end}

    def _find_first_differing_metric(self, tolerance: float) -> MetricComparison | None:
        for comparison in compare_logs(self.history.metrics_by_step, self._replayed_log_lines()):
            if comparison.relative_difference > tolerance:
                return comparison
        return None

    def _describe_coverage(self) -> str:
        """Return the end of the sentence about an identical interval, which says what else was compared."""
        exports = f", including {' and '.join(self._export_comparisons)}" if self._export_comparisons else ""
        logged_steps = [step for step, line in self._replayed_log_lines().items() if is_training_line(line)]
        missing = sum(not is_training_line(self.history.metrics_by_step.get(step, {})) for step in logged_steps)
        if missing:
            return f"{exports}. The run's log lacks {missing} of its {len(logged_steps)} lines"
        return f"{exports}, and in the logged metrics"

    def _describe_first_difference(self, difference: MetricComparison | None) -> str:
        if difference is None:
            return "  No logged metric differs."
        line = f"  The first logged step that differs is {difference.step}: {difference}."
        earlier_steps = [step for step in self.history.metric_values("train/loss") if step < difference.step]
        first_covered_step = max(earlier_steps, default=0) + 1
        if first_covered_step < difference.step:
            line += f" That line covers the steps from {first_covered_step} on."
        return line


def _describe_differing_tensors(subject: str, comparison: TensorComparison) -> str:
    amount = "which is missing or unreadable"
    if comparison.largest_difference < math.inf:
        amount = f"at {comparison.largest_difference:.1g} of its largest value"
    return (
        f"  {comparison.differing:,} of {comparison.count:,} tensors differ in {subject}. The largest difference is in "
        f"{comparison.worst_name}, {amount}."
    )
