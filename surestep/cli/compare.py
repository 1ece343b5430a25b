"""`surestep compare RUN...`."""

import hashlib
import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..errors import SurestepError
from ..messages import WrappedLogger, printable, shortened
from ..storage.history import RunHistory
from .charts import check_picture, is_wide, logarithmic, picture
from .show import number
from .summary import LOSS, eval_loss_of, left_out_of, results_in, summary_of

log = WrappedLogger(__name__)

_OF_THE_FOLDER = ("work_dir", "resume", "overwrite", "wandb_id", "wandb_name")
_DATA = "the training data"


def _histories(paths: Sequence[Path]) -> list[RunHistory]:
    """A glob brings other things too."""
    found, faults = [], []
    for path in dict.fromkeys(paths):
        try:
            found.append(RunHistory(path))
        except SurestepError as error:
            if not path.exists():
                raise
            faults.append((path, error))
    if not found:
        raise faults[0][1]
    for path, _ in faults:
        log.warning(f"{path} is not a run folder, and is left out.")
    return found


def _options_of(history: RunHistory) -> dict[str, Any]:
    """With what a run has noted of its own objects, such as an optimizer's settings."""
    options = {key: value for key, value in history.record["config"].items() if key not in _OF_THE_FOLDER}
    options |= history.sizes_of(history.launches[-1]) if history.launches else {}
    if digest := history.record.get("digests", {}).get(_DATA):
        options[_DATA] = hashlib.sha256(json.dumps(digest, sort_keys=True).encode()).hexdigest()[:6]
    return options | history.record.get("objects", {}) | _changed_in(history) | {"skip_steps": left_out_of(history)}


def _changed_in(history: RunHistory) -> dict[str, str]:
    """The options that have changed during the run, as in "0.01, 0.03 from step 14"."""
    legs, found = history.legs_between(0, history.reached), {}
    by_start = {leg.start: leg.launch["config"] | history.sizes_of(leg.launch) for leg in legs}
    for name in {name for options in by_start.values() for name in options}.difference(_OF_THE_FOLDER):
        known = [(start, options[name]) for start, options in by_start.items() if name in options]
        later = [f"{_cell(new)} from step {start + 1}" for (_, old), (start, new) in pairwise(known) if old != new]
        if later:
            found[name] = ", ".join([_cell(known[0][1]), *later])
    return found


def _differing(histories: Sequence[RunHistory]) -> list[dict[str, Any]]:
    everyones = list(map(_options_of, histories))
    names = dict.fromkeys(name for options in everyones for name in options)
    if any(len(options) < len(names) for options in everyones):
        from ..config import Config  # An older release had no such option, and did as its default does.

        defaults = dict(Config())
        everyones = [defaults | options for options in everyones]
    chosen = [name for name in names if any(each.get(name) != everyones[0].get(name) for each in everyones)]
    return [{name: options.get(name) for name in chosen} for options in everyones]


def _cell(value: Any) -> str:
    if value is None or value in ([], {}):
        return "-"
    if isinstance(value, list):
        value = ",".join(map(str, value))
    return shortened(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 60)


def _table(runs: Sequence[Mapping[str, Any]]) -> str:
    figures = dict.fromkeys(key for each in runs for key in each["results"])
    rows = [["run", *runs[0]["options"], "status", "step", *figures, "best"]]
    for each in runs:
        best = each["best"]
        rows.append(
            [
                each["run"],
                *map(_cell, each["options"].values()),
                each["status"],
                str(each["step"]),
                *(number(each["results"][key]) if key in each["results"] else "-" for key in figures),
                f"{best['monitor']} {number(best['value'])} at {best['step']}" if best else "-",
            ]
        )
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _draw(histories: Sequence[RunHistory], runs: Sequence[Mapping[str, Any]], path: Path) -> None:
    monitored = (each["best"]["monitor"] for each in runs if each["best"])
    names = list(dict.fromkeys([LOSS, *filter(None, map(eval_loss_of, histories)), *monitored]))[:4]
    with picture(path, len(names)) as panels:
        for axes, name in zip(panels, names, strict=True):
            curves = []
            values: list[float] = []
            for history, each in zip(histories, runs, strict=True):
                points = history.column(name)
                spikes = {spike["step"]: spike["loss"] for spike in each["spikes"] if name == LOSS}
                points = dict(sorted((points | spikes).items()))
                curves += axes.plot(list(points), list(points.values()), lw=1.2, marker="o" if len(points) < 30 else "")
                color = curves[-1].get_color()
                axes.scatter(list(spikes), list(spikes.values()), s=70, facecolors="none", edgecolors=color)
                values += points.values()
            axes.set(title=name, xlabel="step")
            if values and is_wide(values):
                logarithmic(axes, "y")
            if axes is panels[0]:
                axes.legend(
                    curves, [f" {printable(each['run'])}" for each in runs]
                )  # One that starts with _ is hidden.


def run(arguments: Namespace) -> None:
    if arguments.plot:
        check_picture(arguments.plot)
    histories, runs = _histories(arguments.folders), []
    for history, options in zip(histories, _differing(histories), strict=True):
        found = summary_of(history)
        kept = {key: found[key] for key in ("run", "status", "step", "best", "spikes", "forked_from")}
        runs.append(kept | {"options": options, "results": results_in(found["last"])})
    if arguments.plot:
        _draw(histories, runs, arguments.plot)
    if arguments.json:
        print(json.dumps(runs))
    else:
        log.info(_table(runs))
