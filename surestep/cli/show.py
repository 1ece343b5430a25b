"""`surestep show RUN`: prints a run's status and results, its loss curve, and its loss spikes and skipped steps.

It only reads the run's JSON records and logged metrics, and does not import torch.
"""

import json
import shlex
from argparse import Namespace

from ..messages import WrappedLogger, list_names
from ..storage.history import RunHistory
from .charts import LEFT_MARGIN, render_chart
from .summary import TRAIN_LOSS, RunSummary, Spike, find_eval_loss_name, format_metric, select_results, summarize

log = WrappedLogger(__name__)

_MAX_SPIKES_SHOWN = 5


def run(arguments: Namespace) -> None:
    history = RunHistory(arguments.run, needs_launches=False)
    summary = summarize(history)
    if arguments.json:
        names = filter(None, [TRAIN_LOSS, find_eval_loss_name(history)])
        curves = {name: list(history.metric_values(name).items()) for name in names}
        print(json.dumps({**summary, "curves": curves}))
        return
    sections = [
        _format_overview(summary),
        _format_curves(history, summary["spikes"]),
        _format_anomalies(summary, has_task="task" in history.record["config"]),
    ]
    log.info("\n\n".join("\n".join(lines) for lines in sections if lines))


def _format_overview(summary: RunSummary) -> list[str]:
    lines = [_format_headline(summary)]
    if summary["reason"]:
        lines.append(f"reason       {summary['reason']}")
    parent = summary["forked_from"]
    if parent:
        lines.append(f"forked from  {parent['run']}, after step {parent['step']:,}")
    best = summary["best"]
    if best:
        lines.append(f"best         {best['monitor']} {format_metric(best['value'])} at step {best['step']:,}")
    results = [f"{name} {format_metric(value)}" for name, value in select_results(summary["last"]).items()]
    if results:
        lines.append(f"last         {'  '.join(results)}")
    names = [checkpoint["name"] for checkpoint in summary["checkpoints"]]
    if len(names) > 8:  # Only the first two and the last five are named.
        names = [*names[:2], f"({len(names) - 7} more)", *names[-5:]]
    lines.append(f"checkpoints  {'  '.join(names) or 'none'}")
    return lines


def _format_headline(summary: RunSummary) -> str:
    step, total_steps = summary["step"], summary["total_steps"]
    headline = f"{summary['run']}: {summary['status']}, at step {step:,}"
    if total_steps:
        headline += f" of {total_steps:,} ({step * 100 // total_steps}%)"
    headline += f", epoch {summary['epoch']:.2f}"
    if summary["seconds_left"]:
        headline += f", about {_format_duration(summary['seconds_left'])} left"
    return headline


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _format_curves(history: RunHistory, spikes: list[Spike]) -> list[str]:
    """Return a chart of the training loss, the validation loss and the spikes, followed by its legend."""
    spike_losses = {spike["step"]: spike["loss"] for spike in spikes}
    train_losses = {step: loss for step, loss in history.metric_values(TRAIN_LOSS).items() if step not in spike_losses}
    eval_name = find_eval_loss_name(history)
    eval_losses = history.metric_values(eval_name) if eval_name else {}
    all_series = {"*": train_losses, "o": eval_losses, "!": spike_losses}
    series = {marker: points for marker, points in all_series.items() if points}
    if not series:
        return []
    titles = {"*": TRAIN_LOSS, "o": eval_name, "!": "spike"}
    legend = "   ".join(f"{marker} {titles[marker]}" for marker in series)
    return [*render_chart(series), " " * LEFT_MARGIN + legend]


def _format_anomalies(summary: RunSummary, has_task: bool) -> list[str]:
    """Describe the highest loss spikes and the skipped steps, and suggest an `explain` command for the worst one.

    `has_task` is true if the run was started from the command line, and false if the user's script built its Trainer.
    """
    lines = []
    spikes = sorted(summary["spikes"], key=_measure_relative_height, reverse=True)
    for spike in sorted(spikes[:_MAX_SPIKES_SHOWN], key=lambda spike: spike["step"]):
        first, last = spike["first_step"], spike["step"]
        where = f"at step {last}" if first == last else f"in steps {first} to {last}"
        loss, usual = format_metric(spike["loss"]), format_metric(spike["usual"])
        lines.append(f"Spike {where}: the loss is {loss}, up from about {usual}.")
    if len(spikes) > _MAX_SPIKES_SHOWN:
        lines.append(f"There are {len(spikes) - _MAX_SPIKES_SHOWN} smaller spikes, which --json lists.")

    for reason in ("not finite", "skip_spikes"):
        steps = [str(skipped["step"]) for skipped in summary["skipped"] if skipped["why"] == reason]
        if steps:
            lines.append(f"Skipped ({reason}): step {list_names(steps, 10)}.")
    if summary["left_out"]:
        lines.append(f"Left out (skip_steps): step {list_names(summary['left_out'], 10)}.")

    suspect_steps = [spike["step"] for spike in spikes] + [skipped["step"] for skipped in summary["skipped"]]
    if suspect_steps and has_task:
        lines.append(
            f"To see that step's examples: surestep explain {shlex.quote(summary['run'])} --step {suspect_steps[0]}"
        )
    elif suspect_steps:  # A script has made this run, and only that script can build its Trainer.
        lines.append(f"To see that step's examples: trainer.explain({suspect_steps[0]})")
    return lines


def _measure_relative_height(spike: Spike) -> float:
    return (spike["loss"] - spike["usual"]) / (abs(spike["usual"]) or 1)
