"""The commands that take a run folder, and their own arguments. Nothing here imports torch or pydantic."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..errors import SurestepError

# By name: its module, its arguments, and what it does.
COMMANDS = {
    "show": ("looking.show", "RUN [--json]", "status, best figures, checkpoints, and the loss with its spikes"),
    "compare": ("looking.compare", "RUN... [--plot FILE] [--json]", "the options that differ, and the results"),
    "explain": (
        "rerunning.explain",
        "RUN --step N [--data_only] [--json]",
        "replay to step N, and list its examples from the highest loss down",
    ),
    "verify": (
        "rerunning.verify",
        "RUN [--step N]",
        "replay from each checkpoint to the next, and compare every tensor",
    ),
    "fork": ("rerunning.fork", "RUN NEW [--step N] [--option value ...]", "start a new run from after step N"),
    "resume": ("rerunning.resume", "RUN [--option value ...]", "carry on with the run's own options"),
}


def usage() -> str:
    return "\n".join(f"  surestep {name} {takes}\n      {does}" for name, (_, takes, does) in COMMANDS.items())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SurestepError(f"{message[:1].upper()}{message[1:]}. Write: {self.usage}")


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
    parser = _Parser(usage=f"surestep {name} {takes}", description=f"{does.capitalize()}.", allow_abbrev=False)
    parser.add_argument("run", metavar="RUN", type=_folder, nargs="+" if "RUN..." in takes else None)  # type: ignore[arg-type]
    if "NEW" in takes:
        parser.add_argument("new", metavar="NEW", type=_folder)
    if "--step" in takes:
        parser.add_argument("--step", metavar="N", type=_step, required="[--step" not in takes)
    if "--data_only" in takes:
        parser.add_argument("--data_only", "--data-only", action="store_true", help="list them at once, with no replay")
    if "--plot" in takes:
        parser.add_argument("--plot", metavar="FILE", type=_folder, help="draw the curves, as .png, .svg or .pdf")
    if "--json" in takes:
        parser.add_argument("--json", action="store_true", help="write JSON, and nothing else, to standard output")
    if module.startswith("looking"):
        return parser.parse_intermixed_args(rest, argparse.Namespace(module=module))
    # The folders come first, or an option's value would be taken for one.
    if any(word.startswith("-") for word in rest[: 1 + ("NEW" in takes)]) and not {"-h", "--help"} & set(rest):
        parser.error("the folder must come before the options")
    arguments, flags = parser.parse_known_args(rest)
    return argparse.Namespace(**vars(arguments), module=module, flags=flags)
