"""The command line: read the options, and run the one command that they ask for."""

import sys
from collections.abc import Sequence
from importlib import import_module

from ..startup import importing
from .main import reporting_errors, subcommand_in


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    with reporting_errors():
        # Each command is imported only now, so that `show`, `--help` and a mistyped flag do not wait for torch.
        if arguments := subcommand_in(words):
            with importing():
                command = import_module(f".{arguments.module}", __name__)
            code = command.run(arguments)
        else:
            with importing():
                from .flags import parse

                request = parse(words)
                from .train import run

            code = run(request, words)
        if argv is None and (launcher := sys.modules.get("surestep.backend.ranks")):  # The process is about to end.
            launcher.leave_together()
        if code:
            raise SystemExit(code)
