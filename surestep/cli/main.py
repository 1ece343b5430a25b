"""The commands that take a run folder, and their own arguments. Nothing here imports torch or pydantic.

How the command line ends when something goes wrong.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from ..config.secrets import redacted
from ..errors import SurestepError
from ..messages import printable


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except SurestepError as error:
        print(f"surestep: error: {printable(redacted(str(error)))}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
    except BrokenPipeError:  # As in `--help | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


# By name: its module, its arguments, and what it does.
COMMANDS = {
    "show": ("show", "RUN [--json]", "status, best figures, checkpoints, and the loss with its spikes"),
    "compare": ("compare", "RUN... [--plot FILE] [--json]", "the options that differ, and the results"),
    "explain": (
        "explain",
        "RUN --step N [--data_only] [--json]",
        "replay to step N, and list its examples from the highest loss down",
    ),
    "verify": (
        "verify",
        "RUN [--step N]",
        "replay from each checkpoint to the next, and compare every tensor",
    ),
    "fork": ("fork", "RUN NEW [--step N] [--option value ...]", "start a new run from after step N"),
    "resume": ("resume", "RUN [--option value ...]", "carry on with the run's own options"),
}


def usage() -> str:
    return "\n".join(f"  surestep {name} {takes}\n      {does}" for name, (_, takes, does) in COMMANDS.items())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SurestepError(f"{message}. Write: {self.usage}")


def _folder(word: str) -> Path:
    return Path(word).expanduser()


def _step(word: str) -> int:
    if not (digits := word.removeprefix("step_").replace(",", "")).isdecimal() or len(digits) > 18:
        raise argparse.ArgumentTypeError(f'"{word[:40]}" is not the number of a step')
    return int(digits)


def subcommand_in(words: Sequence[str]) -> argparse.Namespace | None:
    """`flags` are the words that it leaves for the run's options."""
    name, *rest = [word for word in words if not word.startswith("--local_rank=")] or [""]  # deepspeed's launcher.
    if name not in COMMANDS:
        return None
    module, takes, does = COMMANDS[name]
    own = _Parser(usage=f"surestep {name} {takes}", add_help=False, allow_abbrev=False)
    if "--step" in takes:
        own.add_argument("--step", metavar="N", type=_step)
    if "--data_only" in takes:
        own.add_argument("--data_only", "--data-only", action="store_true", help="list them at once, with no replay")
    if "--plot" in takes:
        own.add_argument("--plot", metavar="FILE", type=_folder, help="draw the curves, as .png, .svg or .pdf")
    if "--json" in takes:
        own.add_argument("--json", action="store_true", help="write JSON, and nothing else, to standard output")
    if {"-h", "--help"} & set(rest):
        print(f"{own.format_help()}\n{does[0].upper()}{does[1:]}.")
        raise SystemExit(0)
    arguments, others = own.parse_known_args(rest)
    folders = list(map(_folder, takewhile(lambda word: not word.startswith("-"), others)))
    arguments.module, arguments.flags = module, others[len(folders) :]
    if arguments.flags and module in ("show", "compare"):
        own.error(f"{name} has no option {arguments.flags[0]}")
    if not folders or ("RUN..." not in takes and len(folders) != 1 + ("NEW" in takes)):
        own.error(f"{name} got {len(folders)} folder(s) before its options")
    if "--step" in takes and "[--step" not in takes and arguments.step is None:
        own.error(f"{name} needs a step")
    arguments.folders, arguments.run = folders, folders[0]
    return arguments
