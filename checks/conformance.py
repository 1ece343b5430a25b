"""Checks a tiny model of every architecture that transformers maps to a task, and writes docs/reference/models.md.

    python checks/conformance.py --json results.json      # everything, which also writes the page
    python checks/conformance.py --only llama t5          # a few model types, with their tracebacks
    python checks/conformance.py --from_json results.json # the page again, from the results of a full run

conformance_case.py has the checks. Each architecture runs in a process of its own, which is forked from this one after
the imports. The exit code is 1 if a result is wrong, a run crashed, or fewer than 95% pass.
"""

import os

# The libraries read these as they are imported. Some default configs would fetch a backbone from the Hub.
os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import argparse
import gc
import importlib
import json
import pkgutil
import re
import resource
import shutil
import signal
import sys
import tempfile
import textwrap
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import transformers
from conformance_case import COUNTED, CRASHED, PASS, REFUSED, WRONG, Result, check_architecture
from tiny_architectures import TASKS, architectures, save_tiny

import surestep

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/models.md"
REQUIRED_SHARE = 0.95
TIMEOUT_SECONDS = 180
MEMORY_LIMIT_BYTES = 6 * 2**30
LIBRARIES = ("torch", "transformers", "peft")
# These would otherwise be imported anew for each architecture.
LATE_IMPORTS = ("torch._dynamo", "deepspeed", "bitsandbytes", "chardet")


def main() -> int:
    """Run the checks that the arguments select, and return the exit code."""
    arguments = parse_arguments()
    all_cases = [(task, model_type) for task in TASKS for model_type in architectures(task)]
    if arguments.from_json:
        stored = json.loads(arguments.from_json.read_text())
        versions, results = stored["versions"], [Result(**fields) for fields in stored["results"]]
    else:
        versions, results = {name: version(name) for name in LIBRARIES}, []
        for result in run_cases(select_cases(all_cases, arguments), arguments.jobs):
            print_result(result, with_details=bool(arguments.only))
            results.append(result)
            if arguments.json:
                stored = {"versions": versions, "results": [asdict(finished) for finished in results]}
                arguments.json.write_text(json.dumps(stored, indent=1))

    if {(result.task, result.model_type) for result in results} == set(all_cases):
        PAGE.write_text(render_page(results, versions))
        print("Wrote docs/reference/models.md.")
    elif arguments.from_json:
        print("These results do not cover every architecture, so docs/reference/models.md is left as it is.")
    verdicts = Counter(result.verdict for result in results)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    counted = sum(verdicts[verdict] for verdict in COUNTED)
    return int(bool(verdicts[WRONG] or verdicts[CRASHED]) or verdicts[PASS] < REQUIRED_SHARE * counted)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=TASKS, help="Check only this task.")
    parser.add_argument("--only", nargs="+", metavar="TYPE", help="Check only these model types.")
    parser.add_argument("--jobs", type=int, default=2, help="How many architectures are checked at a time.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write the results, with their tracebacks, here.")
    parser.add_argument("--from_json", type=Path, metavar="FILE", help="Check nothing, and use the results in FILE.")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs has to be at least 1")
    return arguments


def select_cases(all_cases: list[tuple[str, str]], arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """Return the pairs of a task and a model type that --task and --only leave."""
    cases = [(task, model_type) for task, model_type in all_cases if arguments.task in (None, task)]
    if not arguments.only:
        return cases
    unknown = set(arguments.only) - {model_type for _, model_type in cases}
    if unknown:
        sys.exit(f"transformers has no {', '.join(sorted(unknown))} for {arguments.task or 'any task'}.")
    return [(task, model_type) for task, model_type in cases if model_type in arguments.only]


def print_result(result: Result, with_details: bool) -> None:
    remarks = [result.reason[:300]] if result.reason else []
    if result.reads_padding:
        remarks.append("reads padding")
    line = f"{result.task:21}{result.model_type:28}{result.seconds:5.1f} s  {result.verdict}"
    print(line, *remarks, sep=" | ", flush=True)
    for name, finding in result.findings.items():
        if with_details and finding["verdict"] == CRASHED:
            print(textwrap.indent(f"{name}: {finding['details']}", "    "), flush=True)


# A process for each architecture


def run_cases(cases: list[tuple[str, str]], jobs: int) -> Iterator[Result]:
    """Check each pair of a task and a model type in a forked process, and yield the results as they come."""
    transformers.logging.disable_progress_bar()
    import_ahead()
    waiting = list(reversed(cases))
    running: dict[int, tuple[str, str, Path, float]] = {}
    with tempfile.TemporaryDirectory(prefix="conformance_") as scratch:
        save_tiny("llama", "causal_lm", Path(scratch, "warm_up"))  # This builds transformers' table of tensor names.
        gc.freeze()  # The collector would otherwise touch, and so copy, all of these objects in each process.
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    task, model_type = waiting.pop()
                    folder = Path(tempfile.mkdtemp(dir=scratch))
                    running[start_case(task, model_type, folder)] = (task, model_type, folder, time.monotonic())
                process_id, status = os.wait()
                if process_id in running:
                    task, model_type, folder, started = running.pop(process_id)
                    result = read_result(task, model_type, folder, os.waitstatus_to_exitcode(status))
                    result.seconds = round(time.monotonic() - started, 1)
                    shutil.rmtree(folder)
                    yield result
        finally:
            for process_id in running:
                os.kill(process_id, signal.SIGKILL)
                os.waitpid(process_id, 0)


def import_ahead() -> None:
    """Import what the forked processes will need. A module that fails here fails again in those that do need it."""
    own_modules = [module.name for module in pkgutil.walk_packages(surestep.__path__, "surestep.")]
    for name in (*LATE_IMPORTS, *own_modules):
        if not name.endswith("__main__"):
            with suppress(ImportError):
                importlib.import_module(name)


def start_case(task: str, model_type: str, folder: Path) -> int:
    """Fork a process that checks one architecture and writes result.json into `folder`. Return its id."""
    process_id = os.fork()
    if process_id:
        return process_id
    try:
        log = os.open(folder / "output.txt", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(folder)
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
        signal.alarm(TIMEOUT_SECONDS)
        result = check_architecture(task, model_type, folder)
        (folder / "result.json").write_text(json.dumps(asdict(result)))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # The child must never return into the parent's loop.


def read_result(task: str, model_type: str, folder: Path, exit_code: int) -> Result:
    """Return what a process that has ended found. If it left no result, it has crashed."""
    if exit_code == 0:
        return Result(**json.loads((folder / "result.json").read_text()))
    timed_out = exit_code == -signal.SIGALRM
    reason = f"it took over {TIMEOUT_SECONDS} s" if timed_out else f"its process ended with code {exit_code}"
    output = (folder / "output.txt").read_text(errors="replace")[-4000:]
    return Result(task, model_type, CRASHED, reason, {"process": {"verdict": CRASHED, "details": output}})


# The page

INTRODUCTION = """\
# Supported models

`make conformance` writes this page. It builds a tiny model with random weights for each architecture that transformers
maps to a task, image-text ones included, and trains it on four texts of unequal length, in fp32 on one CPU process.

| Check | What has to hold |
|---|---|
| Training | One step's loss and gradient are those of plain transformers on each example alone. A language model does not see later tokens. |
| Export | `final/` has the class, tensor names, shapes, types and ties that `save_pretrained` writes, and the processor's file. `--eval_only` gives the loss that transformers gives. |
| LoRA | The logged test loss is the one that peft gets from the adapter, and transformers from a merged export. Vision and audio towers are left alone. |
| Packing | In `causal_lm`, `--packing` gives the same loss and gradient. |

A model type is the `model_type` in a checkpoint's `config.json`. To check only a few, run
`python checks/conformance.py --only llama t5`. The tiny configs are the default ones, shrunk, so a checkpoint may use
settings that they do not. Sparse attention that picks its top tokens keeps all of them at these lengths.
"""  # noqa: E501


def render_page(results: list[Result], versions: dict[str, str]) -> str:
    """Return the text of docs/reference/models.md."""
    results = sorted(results, key=lambda result: (TASKS.index(result.task), result.model_type))
    libraries = ", ".join(f"{name} {number.partition('+')[0]}" for name, number in versions.items())
    parts = [INTRODUCTION.rstrip(), f"These results are for {libraries}.", render_counts(results), "## Passing"]
    parts.append("† marks a model that reads its padding in transformers too, so it is compared on the padded batch.")
    for task in TASKS:
        passing = [render_name(result) for result in results if result.task == task and result.verdict == PASS]
        parts += [f"### `{task}`", textwrap.fill(", ".join(passing), 140, break_on_hyphens=False)]

    failed = [result for result in results if result.verdict in (WRONG, CRASHED)]
    if failed:
        parts += ["## Failing", render_reasons(failed, with_verdict=True)]
    refused = [result for result in results if result.verdict == REFUSED]
    if refused:
        note = "A reason starts with the check that was refused. Unless that is training, the model trains without it."
        parts += ["## Refused", note, render_reasons(refused, with_verdict=False)]
    not_covered = [result for result in results if result.verdict not in COUNTED]
    if not_covered:
        note = "These have no reference to compare with, so they are outside the count."
        parts += ["## Not covered", note, render_reasons(not_covered, with_verdict=True)]
    return "\n\n".join(parts) + "\n"


def render_counts(results: list[Result]) -> str:
    lines = ["| Task | Pass | Refused | Crashed | Wrong | Share that passes | Not covered |", "|---" * 7 + "|"]
    groups = {f"`{task}`": [result for result in results if result.task == task] for task in TASKS} | {"All": results}
    for name, group in groups.items():
        verdicts = Counter(result.verdict for result in group)
        counts = [verdicts[verdict] for verdict in COUNTED]
        share = f"{verdicts[PASS] / max(1, sum(counts)):.1%}"
        lines.append(f"| {name} | {' | '.join(map(str, counts))} | {share} | {len(group) - sum(counts)} |")
    return "\n".join(lines)


def render_name(result: Result) -> str:
    return result.model_type + "†" * result.reads_padding


def render_reasons(results: list[Result], with_verdict: bool) -> str:
    """Return a table in which the model types of a task that have the same reason share a row."""
    rows: dict[tuple[str, str], list[str]] = {}
    for result in results:
        reason = shorten(result.reason)
        if with_verdict:
            reason = f"{result.verdict.capitalize()}. {reason}"
        rows.setdefault((result.task, reason), []).append(result.model_type)
    lines = [f"| `{task}` | {', '.join(model_types)} | {reason} |" for (task, reason), model_types in rows.items()]
    return "\n".join(["| Task | Model types | Reason |", "|---|---|---|", *lines])


def shorten(reason: str) -> str:
    """Return the first sentence of a reason, without the paths of this machine, fit for a table's cell."""
    reason = re.sub(r"(?<![\w./])/(?:[\w.-]+/)+base\b", "MODEL", reason)
    reason = re.sub(r"(?<![\w./])/(?:[\w.-]+/)+", "", reason)
    first_sentence = re.split(r"(?<=\w\.) (?=[A-Z])", reason)[0]
    return textwrap.shorten(first_sentence, 200, placeholder=" ...").replace("|", "\\|").replace("<", "\\<")


if __name__ == "__main__":
    sys.exit(main())
