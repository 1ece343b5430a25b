"""`surestep show RUN`."""

import json
import shlex
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from ..messages import WrappedLogger, some
from ..storage.history import RunHistory
from .charts import chart
from .summary import LOSS, eval_loss_of, results_in, summary_of

log = WrappedLogger(__name__)

MOST_SPIKES = 5


def number(value: Any) -> str:
    return "NaN/inf" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    return f"{seconds:.0f} s" if seconds < 90 else f"{minutes // 60} h {minutes % 60} min".removeprefix("0 h ")


def _facts(found: Mapping[str, Any]) -> Iterator[str]:
    total, left = found["total_steps"], found["seconds_left"]
    line = f"{found['run']}: {found['status']}, at step {found['step']:,}"
    line += f" of {total:,} ({found['step'] * 100 // total}%)" if total else ""
    line += f", epoch {found['epoch']:.2f}"
    yield line + (f", about {_duration(left)} left" if left else "")
    if found["reason"]:
        yield f"reason       {found['reason']}"
    if parent := found["forked_from"]:
        yield f"forked from  {parent['run']}, after step {parent['step']:,}"
    if best := found["best"]:
        yield f"best         {best['monitor']} {number(best['value'])} at step {best['step']:,}"
    if shown := results_in(found["last"]):
        yield f"last         {'  '.join(f'{key} {number(value)}' for key, value in shown.items())}"
    names = [each["name"] for each in found["checkpoints"]]
    names = names if len(names) <= 8 else [*names[:2], f"({len(names) - 7} more)", *names[-5:]]
    yield f"checkpoints  {'  '.join(names) or 'none'}"


def _curve(history: RunHistory, spikes: list[dict[str, Any]]) -> Iterator[str]:
    name, at_spikes = eval_loss_of(history), {each["step"]: each["loss"] for each in spikes}
    usual = {step: loss for step, loss in history.column(LOSS).items() if step not in at_spikes}
    series = {"*": (LOSS, usual), "o": (name, history.column(name or "")), "!": ("spike", at_spikes)}
    if series := {mark: each for mark, each in series.items() if each[1]}:
        yield ""
        yield from chart({mark: points for mark, (_, points) in series.items()})
        yield " " * 11 + "   ".join(f"{mark} {title}" for mark, (title, _) in series.items())


def _steps_to_look_at(found: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[str]:
    highest = sorted(found["spikes"], key=lambda each: (each["usual"] - each["loss"]) / (abs(each["usual"]) or 1))
    for each in sorted(highest[:MOST_SPIKES], key=lambda each: each["step"]):
        first, last = each["first_step"], each["step"]
        where = f"at step {last}" if first == last else f"in steps {first} to {last}"
        yield f"Spike {where}: the loss is {number(each['loss'])}, where {number(each['usual'])} is usual."
    if len(highest) > MOST_SPIKES:
        yield f"There are {len(highest) - MOST_SPIKES} lower ones, which --json lists."
    for why in ("not finite", "skip_spikes"):
        if steps := [str(each["step"]) for each in found["skipped"] if each["why"] == why]:
            yield f"Skipped ({why}): step {some(steps, 10)}."
    if found["left_out"]:
        yield f"Left out (skip_steps): step {some(found['left_out'], 10)}."
    if step := next((each["step"] for each in (*highest, *found["skipped"])), None):
        run = shlex.quote(found["run"])
        yield "Look inside: " + (
            f"surestep explain {run} --step {step}" if "task" in config else f"trainer.explain({step})"
        )


def run(arguments: Namespace) -> None:
    history = RunHistory(arguments.run)
    found = summary_of(history)
    if arguments.json:
        curves = {name: list(history.column(name).items()) for name in (LOSS, eval_loss_of(history)) if name}
        print(json.dumps(found | {"curves": curves}))
        return
    notes = list(_steps_to_look_at(found, history.record["config"]))
    log.info("\n".join([*_facts(found), *_curve(history, found["spikes"]), *([""] if notes else []), *notes]))
