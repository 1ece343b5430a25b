"""The entry point of the command line: it runs the command that the arguments ask for, and reports errors.

A command's module is imported only once the arguments have been read, so that `show`, `--help` and a mistyped flag do
not wait for torch.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from ..startup import fast_imports
from .error_reporting import report_errors
from .subcommands import parse_subcommand


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line, and raise SystemExit unless it succeeds.

    Args:
        argv: The arguments, without the program's name. By default they are this process's own. The process is then
            about to end, so the ranks also leave their process group.
    """
    with report_errors():
        exit_code = _run_command(sys.argv[1:] if argv is None else argv)
        # Only a command that has imported the engine can have joined a process group.
        if argv is None and "surestep.engine" in sys.modules:
            from ..extension import destroy_process_groups

            destroy_process_groups()
        if exit_code:
            raise SystemExit(exit_code)


def _run_command(argv: Sequence[str]) -> int | None:
    if not argv:
        # The exit code is that of a usage error, so that a job whose arguments were lost does not count as done.
        with suppress(SystemExit):
            _run_command(["--help"])
        return 2
    if argv[0] == "help":
        argv = ["--help", *argv[1:]]

    arguments = parse_subcommand(argv)
    if arguments is not None:
        with fast_imports():
            module = import_module(f".{arguments.subcommand}", __package__)
        return module.run(arguments)

    with fast_imports():
        from .flags import parse

        request = parse(argv)
        from .train import run

    return run(request, argv)
