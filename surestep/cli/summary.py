"""Summarizes a run from its records and its logged metrics, for `show` and `compare`.

`RunSummary` is also what `show --json` prints, so its keys are part of the public interface.
A "launch" is one start of the run: the first, or a resume.
"""

import time
from datetime import datetime
from typing import Literal, TypedDict

from ..storage.files import METRICS_FILE
from ..storage.history import RunHistory
from ..storage.records import BestMetric, ForkOrigin, StoredMetrics
from ..storage.run_directory import STATUS_FILE, read_export_record
from ..storage.spikes import LossSpikeDetector

TRAIN_LOSS = "train/loss"

# These metrics describe a single step, so their latest values say nothing about the run as a whole.
_SINGLE_STEP_PREFIXES = ("layers/", "skipped/", "train/spike_", "train/nan_step")
_THROUGHPUT_LINES = 10  # The time that is left is estimated from the throughput in this many of the latest log lines.


class Spike(TypedDict):
    """A loss that is far above those before it."""

    step: int
    # If only the mean loss of a logging interval is known, this is the interval's first step. Otherwise it is `step`.
    first_step: int
    loss: float
    usual: float  # The level of the loss before the spike.


class SkippedStep(TypedDict):
    """A step whose optimizer update was skipped, for a non-finite loss or gradient or by the `skip_spikes` option."""

    step: int
    why: Literal["not finite", "skip_spikes"]


class CheckpointEntry(TypedDict):
    """A checkpoint's folder name and step."""

    name: str
    step: int


class RunSummary(TypedDict):
    """The main facts about a run."""

    run: str  # The path of the run directory.
    status: str  # The value in status.json, or "killed", "not started" or "unknown".
    reason: str | None  # Why the run has stopped or failed.
    step: int
    total_steps: int | None
    epoch: float
    seconds_left: float | None
    layout: str | None  # The parallel setup of the latest launch, in words.
    forked_from: ForkOrigin | None
    best: BestMetric | None
    last: StoredMetrics  # The latest value of each metric.
    checkpoints: list[CheckpointEntry]
    exports: list[str]  # The folders with exported model weights that exist: "best", "final" or both.
    spikes: list[Spike]
    skipped: list[SkippedStep]
    left_out: list[str]  # The steps that the `skip_steps` option has left out, such as "800" and "1200-1210".


def summarize(history: RunHistory) -> RunSummary:
    """Return the summary of a run, which may still be training."""
    status = _determine_status(history)
    reason = history.status.get("error") or history.status.get("reason")
    best_export = history.exports.get("best")
    return {
        "run": str(history.path),
        "status": status,
        "reason": None if status in ("running", "killed") else reason,
        "step": history.last_step,
        "total_steps": _find_total_steps(history),
        "epoch": _find_epoch(history),
        "seconds_left": _estimate_seconds_left(history, status) if history.launches else None,
        "layout": history.launches[-1]["layout"] if history.launches else None,
        "forked_from": _find_parent(history),
        "best": read_export_record(best_export).get("best") if best_export else None,
        "last": {name: value for name, value in _collect_latest_metrics(history).items() if name != "epoch"},
        "checkpoints": [{"name": folder.name, "step": step} for step, folder in history.checkpoints.items()],
        "exports": list(history.exports),
        "spikes": _find_spikes(history),
        "skipped": _find_skipped_steps(history),
        "left_out": find_left_out_steps(history),
    }


def select_results(metrics: StoredMetrics) -> StoredMetrics:
    """Return the metrics that say how good the model is: the training loss, and those of validation and test sets."""
    return {name: value for name, value in metrics.items() if name == TRAIN_LOSS or name.startswith(("eval/", "test/"))}


def find_eval_loss_name(history: RunHistory) -> str | None:
    """Return the validation loss's metric name: "eval/loss" if that is logged, or else the first validation set's."""
    names = [name for name in _collect_latest_metrics(history) if name.startswith("eval/") and name.endswith("/loss")]
    return "eval/loss" if "eval/loss" in names else next(iter(names), None)


def find_left_out_steps(history: RunHistory) -> list[str]:
    """Return the steps that the `skip_steps` option leaves out.

    A resume may change the option, so each launch's value is applied only to the steps that this launch has trained.
    """
    left_out = []
    for segment in history.segments:
        skip_steps = segment.launch["config"].get("skip_steps")
        if not isinstance(skip_steps, list):
            continue
        ranges = []
        for text in skip_steps:
            bounds = text.split("-")
            first = max(int(bounds[0]), segment.start + 1)
            last = min(int(bounds[-1]), segment.end)
            if first <= last:
                ranges.append((first, last))
        left_out += [f"{first}-{last}" if first < last else str(first) for first, last in sorted(ranges)]
    return left_out


def format_metric(value: object) -> str:
    """Format a logged value for a terminal. metrics.jsonl holds None for a value that was not finite."""
    if value is None:
        return "NaN/inf"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _determine_status(history: RunHistory) -> str:
    if history.is_live():
        return "running"
    status = history.status.get("status")
    if status is None:  # status.json is missing or damaged.
        if history.record["finished"]:
            return "finished"
        has_started = history.record.get("launches") or (history.path / STATUS_FILE).exists()
        return "unknown" if has_started else "not started"
    return "killed" if status == "running" else status  # A process that is killed cannot update status.json.


def _find_total_steps(history: RunHistory) -> int | None:
    max_steps = history.record["config"].get("max_steps")
    return history.record.get("total_steps") or (max_steps if isinstance(max_steps, int) else None)


def _find_epoch(history: RunHistory) -> float:
    if history.status.get("step") == history.last_step and "epoch" in history.status:
        return history.status["epoch"]
    logged_epochs = [line["epoch"] for line in history.metrics_by_step.values() if "epoch" in line]
    return logged_epochs[-1] if logged_epochs else 0.0


def _find_parent(history: RunHistory) -> ForkOrigin | None:
    origin = history.record.get("forked_from")
    return {"run": origin["run"], "id": origin["id"], "step": origin["step"]} if origin else None


def _collect_latest_metrics(history: RunHistory) -> StoredMetrics:
    latest: StoredMetrics = {}
    for line in history.metrics_by_step.values():
        latest |= line
    return {name: value for name, value in latest.items() if not name.startswith(_SINGLE_STEP_PREFIXES)}


def _find_spikes(history: RunHistory) -> list[Spike]:
    """Return the loss spikes: the single steps that were flagged in training, and outliers among the logged means."""
    spikes: list[Spike] = []
    detector = LossSpikeDetector()
    losses = history.metric_values(TRAIN_LOSS)
    previous_step = 0
    for step, loss in losses.items():
        line = history.metrics_by_step[step]
        usual = detector.add_loss(loss)
        spike_step = line.get("train/spike_step")
        if spike_step:
            usual = usual or losses.get(previous_step, loss)
            spikes.append(Spike(step=spike_step, first_step=spike_step, loss=line["train/spike_loss"], usual=usual))
        elif usual is not None:
            spikes.append(Spike(step=step, first_step=previous_step + 1, loss=loss, usual=usual))
        previous_step = step
    return spikes


def _find_skipped_steps(history: RunHistory) -> list[SkippedStep]:
    """Return the skipped steps that are in the log. It has only the first NaN step of each logging interval."""
    skipped: list[SkippedStep] = []
    for step, line in history.metrics_by_step.items():
        if line.get("train/nan_step"):
            skipped.append(SkippedStep(step=line["train/nan_step"], why="not finite"))
        if any(name.startswith("skipped/") for name in line):
            skipped.append(SkippedStep(step=step, why="skip_spikes"))
    return skipped


def _estimate_seconds_left(history: RunHistory, status: str) -> float | None:
    """Estimate how much longer the run needs.

    For a run that is still training, the estimate uses the wall-clock time of the current launch. Otherwise it uses the
    logged throughput, which leaves out evaluations and saves.
    """
    if status in ("finished", "pruned"):
        return 0.0
    total_steps = history.record.get("total_steps")
    if not total_steps:
        return None
    launch = history.launches[-1]
    last_logged_step = max(history.metrics_by_step, default=0)
    if status == "running" and last_logged_step > launch["step"]:
        logged_at = (history.path / METRICS_FILE).stat().st_mtime
        launched_at = datetime.fromisoformat(launch["time"]).timestamp()
        seconds_per_step = (logged_at - launched_at) / (last_logged_step - launch["step"])
        # The run has moved on since its last log line, but by less than the steps between two lines.
        log_interval = int(str(launch["config"]["log_step"]))
        seconds_since_line = min(time.time() - logged_at, log_interval * seconds_per_step)
        return max(0.0, (total_steps - last_logged_step) * seconds_per_step - seconds_since_line)

    throughputs = list(history.metric_values("train/examples_per_second").values())[-_THROUGHPUT_LINES:]
    global_batch_size = launch["sizes"].get("global_batch_size")
    if not (global_batch_size and sum(throughputs)):
        return None
    steps_done = history.last_step if status == "running" else max(history.checkpoints, default=0)
    return max(0, total_steps - steps_done) * global_batch_size * len(throughputs) / sum(throughputs)
