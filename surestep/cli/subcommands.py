"""Declares the subcommands that work on an existing run, such as `surestep show RUN`, and parses their arguments.

Each subcommand is implemented by `run(arguments)` in the module of the same name, such as show.py. Nothing here imports
torch or pydantic.
"""

import argparse
from collections.abc import Sequence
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


@dataclass(frozen=True)
class Subcommand:
    """The help text of a subcommand, and the arguments that it takes."""

    synopsis: str  # The arguments, as the help shows them. `_build_parser` adds a flag only if it appears here.
    summary: str
    directory_count: int | None = 1  # The number of run directories that come first. None allows one or more.
    needs_step: bool = False
    takes_options: bool = True  # Whether other flags may follow, which override the run's stored options.


SUBCOMMANDS = {
    "show": Subcommand(
        "RUN [--json]", "show the status, the best metrics, the checkpoints, and the loss curve", takes_options=False
    ),
    "compare": Subcommand(
        "RUN... [--plot FILE] [--json]",
        "list the options that differ between runs, and their results",
        directory_count=None,
        takes_options=False,
    ),
    "explain": Subcommand(
        "RUN --step N [--data_only] [--json]",
        "replay to step N, and list its examples from the highest loss down",
        needs_step=True,
    ),
    "verify": Subcommand("RUN [--step N]", "replay from each checkpoint to the next, and compare every tensor"),
    "fork": Subcommand(
        "RUN NEW [--step N] [--option value ...]", "start a new run from after step N", directory_count=2
    ),
    "export": Subcommand(
        "RUN OUT [--from WEIGHTS] [--as model|adapter] [--dtype TYPE] [--push_to_hub REPO]",
        "write best, final or a checkpoint as a whole model or as an adapter",
        directory_count=2,
    ),
    "resume": Subcommand("RUN [--option value ...]", "continue a run with its stored options"),
}


def format_usage() -> str:
    """Return the list of subcommands for `--help`."""
    return "\n".join(
        f"  surestep {name} {subcommand.synopsis}\n      {subcommand.summary}"
        for name, subcommand in SUBCOMMANDS.items()
    )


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
        print(f"{parser.format_help()}\n{subcommand.summary[0].upper()}{subcommand.summary[1:]}.")
        raise SystemExit(0)

    arguments, other_words = parser.parse_known_args(words)
    folders = [_parse_path(word) for word in takewhile(lambda word: not word.startswith("-"), other_words)]
    flags = other_words[len(folders) :]
    if flags and not subcommand.takes_options:
        parser.error(f"{name} has no option {flags[0]}")
    if not folders or subcommand.directory_count not in (None, len(folders)):
        parser.error(f"{name} got {len(folders)} folder(s) before its options")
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
        parser.add_argument("--step", metavar="N", type=_parse_step)
    if "--data_only" in synopsis:
        parser.add_argument("--data_only", "--data-only", action="store_true", help="list the examples, with no replay")
    if "--plot" in synopsis:
        parser.add_argument("--plot", metavar="FILE", type=_parse_path, help="draw the curves, as .png, .svg or .pdf")
    if "--from" in synopsis:
        parser.add_argument(
            "--from", dest="weights", metavar="WEIGHTS", help="best (the default), final, last, or a name like step_500"
        )
        parser.add_argument("--as", dest="kind", choices=["model", "adapter"], default="model", help="default: model")
        parser.add_argument("--dtype", choices=list(DTYPE_NAMES), help="default: the type that the model came in")
        parser.add_argument("--push_to_hub", "--push-to-hub", metavar="REPO", help="also upload it, as in owner/name")
    if "--json" in synopsis:
        parser.add_argument("--json", action="store_true", help="write JSON, and nothing else, to standard output")
    return parser


def _parse_path(word: str) -> Path:
    return Path(word).expanduser()


def _parse_step(word: str) -> int:
    """Accept a step in the forms that surestep shows it in: 1200, 1,200 and step_1200."""
    digits = word.removeprefix("step_").replace(",", "")
    if not digits.isdecimal() or len(digits) > 18:
        raise argparse.ArgumentTypeError(f'"{word[:40]}" is not the number of a step')
    return int(digits)
