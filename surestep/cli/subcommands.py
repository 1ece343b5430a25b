"""Declares the subcommands that work on an existing run, such as `surestep show RUN`, and parses their arguments.

Each subcommand is implemented by `run(arguments)` in the module of the same name, such as show.py. Nothing here imports
torch or pydantic.
"""

import argparse
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from ..errors import SurestepError

# The values of `export --dtype`, with torch's name for each.
DTYPE_NAMES = {
    "float32": "float32", "fp32": "float32", "bfloat16": "bfloat16", "bf16": "bfloat16", "float16": "float16",
    "fp16": "float16",
}  # fmt: skip
HELP_WIDTH = 100


@dataclass(frozen=True)
class Subcommand:
    """The help text of a subcommand, and the arguments that it takes."""

    synopsis: str  # The arguments, as the help shows them. `_build_parser` adds a flag only if it appears here.
    summary: str  # One line, for the list of subcommands.
    description: str
    arguments: Mapping[str, str]  # The help on each argument of the synopsis.
    directory_count: int | None = 1  # The number of run directories that come first. None allows one or more.
    needs_step: bool = False
    takes_options: bool = True  # Whether other flags may follow, which override the run's stored options.


_RUN = {"RUN": "The run directory, which was given as --work_dir."}
_JSON = {"--json": "Print the result as JSON, and nothing else, on standard output."}
_REBUILD_OPTIONS = {
    "--OPTION VALUE": "Override one of the run's stored options, such as --train_data if that file has moved."
}
_TRUST = "This command executes the run's task code, so use it only on runs that you trust."

SUBCOMMANDS = {
    "show": Subcommand(
        "RUN [--json]",
        "Show a run's status, metrics, checkpoints and loss curve.",
        "It also lists loss spikes and skipped steps. It only reads the run's logs, and works while the run trains.",
        _RUN | _JSON,
        takes_options=False,
    ),
    "compare": Subcommand(
        "RUN... [--plot FILE] [--json]",
        "List the options that differ between runs, beside the runs' results.",
        "It only reads the runs' logs, and works while they train.",
        {
            "RUN...": "The run directories, as in runs/*.",
            "--plot FILE": "Also draw the losses and the monitored metrics into a .png, .svg or .pdf file. This needs "
            "matplotlib.",
        }
        | _JSON,
        directory_count=None,
        takes_options=False,
    ),
    "resume": Subcommand(
        "RUN [--OPTION VALUE ...]",
        "Continue a run from its latest checkpoint, with its stored options.",
        f"For several GPUs, write `accelerate launch -m surestep resume RUN`. {_TRUST}",
        _RUN | {"--OPTION VALUE": "Change an option for the remaining steps, as in --max_steps 5000."},
    ),
    "export": Subcommand(
        "RUN OUT [--from WEIGHTS] [--as model|adapter] [--dtype TYPE] [--push_to_hub REPO]",
        "Save a run's best or final weights, or a checkpoint's, as a model or a LoRA adapter.",
        f"The run is not changed. {_TRUST}",
        _RUN
        | {
            "OUT": "The directory to write. It must be new or empty.",
            "--from WEIGHTS": "best, final, last (the latest checkpoint), or a name such as step_500. The default is "
            "the first of best, final and last that the run has.",
            "--as model|adapter": "model, the default, writes a complete model, with any LoRA adapter merged in. "
            "adapter writes only the adapter.",
            "--dtype TYPE": "float32, bfloat16 or float16 (or fp32, bf16, fp16). The default is the original model's "
            "type, or float32 if rounding to 16 bits would lose what was learned.",
            "--push_to_hub REPO": "Also upload the result to this Hugging Face Hub repository, as in owner/name.",
        }
        | _REBUILD_OPTIONS,
        directory_count=2,
    ),
    "fork": Subcommand(
        "RUN NEW [--step N] [--OPTION VALUE ...]",
        "Start a new run from a step of another run, with changed options.",
        "The new run gets the state and the log up to that step, and then trains. The original run is not changed. "
        f"Run the same command again to resume the new run. {_TRUST}",
        _RUN
        | {
            "NEW": "The directory of the new run.",
            "--step N": "The last step that the two runs share. If it has no checkpoint, training is replayed up to "
            "it. The default is the latest checkpoint's step. If --skip_steps names an earlier step, the new run "
            "starts just before that one.",
            "--OPTION VALUE": "Change an option in the new run, as in --lr 1e-4.",
        },
        directory_count=2,
    ),
    "explain": Subcommand(
        "RUN --step N [--data_only] [--json]",
        "List the examples of a training step, from the highest loss down.",
        "Use it to find the cause of a loss spike. Training is replayed from the last checkpoint before that step, and "
        f"the run is not changed. {_TRUST}",
        _RUN
        | {
            "--step N": "The optimizer step to look at, counted from 1.",
            "--data_only": "List the step's examples without their losses, which needs no replay.",
        }
        | _JSON
        | _REBUILD_OPTIONS,
        needs_step=True,
    ),
    "verify": Subcommand(
        "RUN [--step N]",
        "Check that replaying a run gives bit-identical results.",
        "It trains again from each checkpoint to the next, and compares all tensors and the logged metrics. That takes "
        "as long as the training did, and the run is not changed. The exit code is 0 if all are identical, 1 if they "
        f"differ, and 3 if another parallel setup, device or library version can explain the difference. {_TRUST}",
        _RUN
        | {"--step N": "Check only the interval between two checkpoints that contains this step."}
        | _REBUILD_OPTIONS,
    ),
}


def format_usage() -> str:
    """Return the list of subcommands for `--help commands`."""
    return "\n".join(
        f"  surestep {name} {subcommand.synopsis}\n      {subcommand.summary}"
        for name, subcommand in SUBCOMMANDS.items()
    )


def format_subcommand_help(name: str) -> str:
    """Return the text of `surestep NAME --help`."""
    subcommand = SUBCOMMANDS[name]
    usage = f"Usage:\n  surestep {name} {subcommand.synopsis}"
    lines = [usage, "", textwrap.fill(f"{subcommand.summary} {subcommand.description}", HELP_WIDTH), ""]
    indent = max(map(len, subcommand.arguments)) + 4
    for argument, text in subcommand.arguments.items():
        label = f"  {argument}".ljust(indent)
        lines.append(textwrap.fill(text, HELP_WIDTH, initial_indent=label, subsequent_indent=" " * indent))
    return "\n".join(lines)


def parse_subcommand(argv: Sequence[str]) -> argparse.Namespace | None:
    """Parse a subcommand's arguments, or return None if the first word is not a subcommand.

    Besides the subcommand's own flags, the result has these attributes:

    - `subcommand`: its name.
    - `folders`: the run directories that were given, and `run`, the first of them.
    - `flags`: the remaining words, which override options of the run.
    """
    words = [word for word in argv if not word.startswith("--local_rank=")]  # The deepspeed launcher adds that.
    if not words or words[0] not in SUBCOMMANDS:
        return None
    name, *words = words
    subcommand = SUBCOMMANDS[name]
    parser = _build_parser(name, subcommand.synopsis)
    if "-h" in words or "--help" in words:
        print(format_subcommand_help(name))
        raise SystemExit(0)

    arguments, other_words = parser.parse_known_args(words)
    folders = [_parse_path(word) for word in takewhile(lambda word: not word.startswith("-"), other_words)]
    flags = other_words[len(folders) :]
    if flags and not subcommand.takes_options:
        parser.error(f"{name} has no option {flags[0]}")
    if not folders or subcommand.directory_count not in (None, len(folders)):
        needed = {None: "at least one run directory", 1: "one run directory", 2: "two directories"}
        parser.error(f"{name} needs {needed[subcommand.directory_count]} before its options, but got {len(folders)}")
    if subcommand.needs_step and arguments.step is None:
        parser.error(f"{name} needs a step")
    return argparse.Namespace(**vars(arguments), subcommand=name, folders=folders, run=folders[0], flags=flags)


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises a SurestepError instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise SurestepError(f"{message}. Write: {self.usage}")


def _build_parser(name: str, synopsis: str) -> _Parser:
    parser = _Parser(usage=f"surestep {name} {synopsis}", add_help=False, allow_abbrev=False)
    if "--step" in synopsis:
        parser.add_argument("--step", type=_parse_step)
    if "--data_only" in synopsis:
        parser.add_argument("--data_only", "--data-only", action="store_true")
    if "--plot" in synopsis:
        parser.add_argument("--plot", type=_parse_path)
    if "--from" in synopsis:
        parser.add_argument("--from", dest="weights")
        parser.add_argument("--as", dest="kind", choices=["model", "adapter"], default="model")
        parser.add_argument("--dtype", choices=list(DTYPE_NAMES))
        parser.add_argument("--push_to_hub", "--push-to-hub")
    if "--json" in synopsis:
        parser.add_argument("--json", action="store_true")
    return parser


def _parse_path(word: str) -> Path:
    return Path(word).expanduser()


def _parse_step(word: str) -> int:
    """Accept a step in the forms that surestep shows it in: 1200, 1,200 and step_1200."""
    digits = word.removeprefix("step_").replace(",", "")
    if not digits.isdecimal() or len(digits) > 18:
        raise argparse.ArgumentTypeError(f'"{word[:40]}" is not the number of a step')
    return int(digits)
