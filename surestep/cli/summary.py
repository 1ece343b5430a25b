"""A run in a few facts."""

import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from ..storage.files import METRICS
from ..storage.history import RecentLosses, RunHistory
from ..storage.run_directory import FORKED_FROM, export_record

LOSS = "train/loss"


def status_of(history: RunHistory) -> str:
    """status.json still says "running" after a kill."""
    said = history.status.get("status", "not started")
    if history.is_live():
        return "running"
    return "killed" if said == "running" else said


def last_figures(history: RunHistory) -> dict[str, Any]:
    """Each one's latest value. Those that name a single step are not carried on."""
    figures = {key: value for line in history.lines.values() for key, value in line.items()}
    return {key: value for key, value in figures.items() if not key.startswith(_OF_ONE_STEP)}


_OF_ONE_STEP = ("layers/", "skipped/", "train/spike_", "train/nan_step")


def best_of(history: RunHistory) -> dict[str, Any] | None:
    folder = history.exports.get("best")
    return export_record(folder).get("best") if folder else None


def spikes_of(history: RunHistory) -> list[dict[str, Any]]:
    """A run notes those of single steps itself. `first_step` is below `step` where only a line's mean is known."""
    spikes, recent, before, losses = [], RecentLosses(), 0, history.column(LOSS)
    for step, loss in losses.items():
        line, usual = history.lines[step], recent.usual_below(loss)
        if line.get("train/spike_step"):
            at, usual = line["train/spike_step"], usual or losses.get(before, loss)
            spikes.append({"step": at, "first_step": at, "loss": line["train/spike_loss"], "usual": usual})
        elif usual is not None:
            spikes.append({"step": step, "first_step": before + 1, "loss": loss, "usual": usual})
        before = step
    return spikes


def skipped_of(history: RunHistory) -> list[dict[str, Any]]:
    """Of those with a NaN, the first of each line."""
    skipped = []
    for step, line in history.lines.items():
        if line.get("train/nan_step"):
            skipped.append({"step": line["train/nan_step"], "why": "not finite"})
        if any(key.startswith("skipped/") for key in line):
            skipped.append({"step": step, "why": "skip_spikes"})
    return skipped


def left_out_of(history: RunHistory) -> list[str]:
    """As each launch has had it, for the steps that were its own."""
    found: list[list[float]] = []
    for leg in history.legs:
        stretches = (each.split("-") for each in leg.launch["config"].get("skip_steps", ()))
        for first, last in sorted(
            (max(int(each[0]), leg.start + 1), min(int(each[-1]), leg.end)) for each in stretches
        ):
            if first <= last:
                found.append([first, last])
    return [f"{first}-{last}" if first < last else str(first) for first, last in found]


def seconds_left(history: RunHistory, status: str) -> float | None:
    """By the launch's pace on the clock while it runs, and else by its steps alone, without evals and saves."""
    total, launch = history.record.get("total_steps"), history.launches[-1]
    if not total or status == "finished":
        return 0.0 if status == "finished" else None
    last = max(history.lines, default=0)
    if status == "running" and last > launch["step"]:
        logged_at = (history.path / METRICS).stat().st_mtime
        pace = (logged_at - datetime.fromisoformat(launch["time"]).timestamp()) / (last - launch["step"])
        return max(0.0, (total - last) * pace - min(time.time() - logged_at, launch["config"]["log_step"] * pace))
    rates = list(history.column("train/examples_per_second").values())[-10:]
    size = history.sizes_of(launch).get("global_batch_size")
    left = total - (history.reached if status == "running" else max(history.checkpoints, default=0))
    return max(0, left) * size * len(rates) / sum(rates) if size and sum(rates) else None


def summary_of(history: RunHistory) -> dict[str, Any]:
    status, parent = status_of(history), history.record.get(FORKED_FROM)
    epochs = [line["epoch"] for line in history.lines.values() if "epoch" in line]
    step = history.reached
    return {
        "run": str(history.path),
        "status": status,
        "reason": None
        if status in ("running", "killed")
        else history.status.get("error") or history.status.get("reason"),
        "step": step,
        "total_steps": history.record.get("total_steps") or history.record["config"].get("max_steps"),
        "epoch": history.status["epoch"] if history.status.get("step") == step else (epochs or [0.0])[-1],
        "seconds_left": seconds_left(history, status) if history.launches else None,
        "layout": history.launches[-1]["layout"] if history.launches else None,
        "forked_from": parent and {key: parent[key] for key in ("run", "id", "step")},
        "best": best_of(history),
        "last": {key: value for key, value in last_figures(history).items() if key != "epoch"},
        "checkpoints": [{"name": folder.name, "step": at} for at, folder in history.checkpoints.items()],
        "exports": list(history.exports),
        "spikes": spikes_of(history),
        "skipped": skipped_of(history),
        "left_out": left_out_of(history),
    }


def results_in(figures: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in figures.items() if key == LOSS or key.startswith(("eval/", "test/"))}


def eval_loss_of(history: RunHistory) -> str | None:
    """With several validation sets, the first one's."""
    names = [key for key in last_figures(history) if key.startswith("eval/") and key.endswith("/loss")]
    return "eval/loss" if "eval/loss" in names else next(iter(names), None)
