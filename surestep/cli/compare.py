"""`surestep compare RUN...`: prints a table of the options that differ between runs, beside the runs' results.

It reads only the runs' JSON records and metric logs, and does not import torch. `--plot` also draws their curves.

A run's options can change at each "launch", which is its first start or a resume. A "segment" is the range of steps
that one launch trained.
"""

import hashlib
import json
from argparse import Namespace
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ..config import Config
from ..errors import SurestepError
from ..messages import WrappedLogger, printable, shorten
from ..storage.history import RunHistory
from ..storage.records import BestMetric, ForkOrigin, StoredMetrics
from .charts import check_plot_path, needs_log_scale, plot_to_file, use_log_scale
from .summary import (
    TRAIN_LOSS,
    Spike,
    find_eval_loss_name,
    find_left_out_steps,
    format_metric,
    select_results,
    summarize,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

log = WrappedLogger(__name__)

# These options only say where a run is stored and how it was started. They differ between almost any two runs.
_IGNORED_OPTIONS = ("work_dir", "resume", "overwrite", "wandb_id", "wandb_name")
_TRAINING_DATA = "the training data"  # The key of the training set's digest in run.json, and the title of its column.
_MAX_PANELS = 4
_MAX_CELL_WIDTH = 60


class _Row(TypedDict):
    """One run in the table, and in the output of `--json`. `RunSummary` documents the keys that both share."""

    run: str
    status: str
    step: int
    best: BestMetric | None
    spikes: list[Spike]
    forked_from: ForkOrigin | None
    options: dict[str, object]  # Only those that differ between the runs.
    results: StoredMetrics


def run(arguments: Namespace) -> None:
    if arguments.plot:
        check_plot_path(arguments.plot)
    histories = _read_runs(arguments.folders)
    differing_options = _find_differing_options(histories)
    rows = [_build_row(history, options) for history, options in zip(histories, differing_options, strict=True)]
    if arguments.plot:
        _plot(histories, rows, arguments.plot)
    if arguments.json:
        print(json.dumps(rows))
    else:
        log.info(_format_table(rows))


def _read_runs(paths: Sequence[Path]) -> list[RunHistory]:
    """Read the runs. An existing path that is not a run is skipped, since a glob such as runs/* matches those too."""
    histories = []
    errors: dict[Path, SurestepError] = {}
    for path in dict.fromkeys(paths):
        try:
            histories.append(RunHistory(path, needs_launches=False))
        except SurestepError as error:
            if not path.exists():
                raise
            errors[path] = error
    if not histories:
        raise next(iter(errors.values()))
    for path in errors:
        log.warning(f"{path} is not a run directory, and is left out.")
    return histories


def _build_row(history: RunHistory, options: dict[str, object]) -> _Row:
    summary = summarize(history)
    return _Row(
        run=summary["run"],
        status=summary["status"],
        step=summary["step"],
        best=summary["best"],
        spikes=summary["spikes"],
        forked_from=summary["forked_from"],
        options=options,
        results=select_results(summary["last"]),
    )


# The options


def _find_differing_options(histories: Sequence[RunHistory]) -> list[dict[str, object]]:
    """Return each run's values of the options that are not the same in all runs."""
    recorded = [_collect_options(history) for history in histories]
    names = dict.fromkeys(name for options in recorded for name in options)
    # A run that was made before an option existed has behaved as that option's default does.
    defaults = dict(Config())
    completed = [defaults | options for options in recorded]
    differing = [name for name in names if any(options.get(name) != completed[0].get(name) for options in completed)]
    return [{name: options.get(name) for name in differing} for options in completed]


def _collect_options(history: RunHistory) -> dict[str, object]:
    """Return everything in which a run could differ from another.

    That is its options, its batch sizes, a hash of its training data, and the recorded settings of the user's Python
    objects, such as the optimizer and the loss.
    """
    options = {name: value for name, value in history.record["config"].items() if name not in _IGNORED_OPTIONS}
    if history.launches:
        options.update(history.launches[-1]["sizes"])
    digest = history.record.get("digests", {}).get(_TRAINING_DATA)
    if digest:
        options[_TRAINING_DATA] = hashlib.sha256(json.dumps(digest, sort_keys=True).encode()).hexdigest()[:6]
    options.update(history.record.get("objects", {}))
    options.update(_describe_changed_options(history))
    options["skip_steps"] = find_left_out_steps(history)
    return options


def _describe_changed_options(history: RunHistory) -> dict[str, str]:
    """Describe each option that has changed during the run, as in "0.01, 0.03 from step 14"."""
    timelines: dict[str, list[tuple[int, object]]] = {}  # For each option, every segment's start and its value there.
    for segment in history.segments_between(0, history.last_step):
        for name, value in {**segment.launch["config"], **segment.launch["sizes"]}.items():
            timelines.setdefault(name, []).append((segment.start, value))

    descriptions = {}
    for name, timeline in timelines.items():
        changes = [
            f"{_format_option(value)} from step {start + 1}"
            for (_, previous_value), (start, value) in pairwise(timeline)
            if value != previous_value
        ]
        if changes and name not in _IGNORED_OPTIONS:
            _, first_value = timeline[0]
            descriptions[name] = ", ".join([_format_option(first_value), *changes])
    return descriptions


# The table


def _format_table(rows: Sequence[_Row]) -> str:
    metric_names = list(dict.fromkeys(name for row in rows for name in row["results"]))
    header = ["run", *rows[0]["options"], "status", "step", *metric_names, "best"]
    table = [header, *(_format_cells(row, metric_names) for row in rows)]
    table = [[printable(cell) for cell in cells] for cells in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)


def _format_cells(row: _Row, metric_names: Sequence[str]) -> list[str]:
    options = [_format_option(value) for value in row["options"].values()]
    results = [format_metric(row["results"][name]) if name in row["results"] else "-" for name in metric_names]
    best = row["best"]
    best_cell = f"{best['monitor']} {format_metric(best['value'])} at {best['step']}" if best else "-"
    return [row["run"], *options, row["status"], str(row["step"]), *results, best_cell]


def _format_option(value: object) -> str:
    if value is None or value in ([], {}):
        return "-"
    if isinstance(value, list):
        value = ",".join(map(str, value))
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return shorten(text, _MAX_CELL_WIDTH)


# The plot


def _plot(histories: Sequence[RunHistory], rows: Sequence[_Row], path: Path) -> None:
    """Draw one panel each for the training loss, the validation loss and the monitored metrics."""
    eval_losses = filter(None, map(find_eval_loss_name, histories))
    monitored = [row["best"]["monitor"] for row in rows if row["best"]]
    metrics = list(dict.fromkeys([TRAIN_LOSS, *eval_losses, *monitored]))[:_MAX_PANELS]
    with plot_to_file(path, len(metrics)) as panels:
        curves = [_plot_metric(axes, metric, histories, rows) for axes, metric in zip(panels, metrics, strict=True)]
        # Each label starts with a space, since matplotlib hides a label that starts with an underscore.
        panels[0].legend(curves[0], [f" {printable(row['run'])}" for row in rows])


def _plot_metric(axes: "Axes", metric: str, histories: Sequence[RunHistory], rows: Sequence[_Row]) -> list["Line2D"]:
    """Draw each run's curve of one metric, and return the curves. Spikes of the training loss are circled."""
    curves = []
    all_values: list[float] = []
    for history, row in zip(histories, rows, strict=True):
        spikes = {spike["step"]: spike["loss"] for spike in row["spikes"]} if metric == TRAIN_LOSS else {}
        points = dict(sorted((history.metric_values(metric) | spikes).items()))
        (curve,) = axes.plot(list(points), list(points.values()), lw=1.2, marker="o" if len(points) < 30 else "")
        axes.scatter(list(spikes), list(spikes.values()), s=70, facecolors="none", edgecolors=curve.get_color())
        curves.append(curve)
        all_values += points.values()
    axes.set(title=metric, xlabel="step")
    if all_values and needs_log_scale(all_values):
        use_log_scale(axes, "y")
    return curves
