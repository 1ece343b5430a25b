"""The entry point of the command line: it runs the command that the arguments ask for, and reports errors.

A command's module is imported only once the arguments have been read, so that `show`, `--help` and a mistyped flag do
not wait for torch.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from ..config.secrets import redact
from ..errors import SurestepError
from ..messages import printable
from ..startup import fast_imports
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


@contextmanager
def report_errors() -> Iterator[None]:
    """Exit without a traceback after a user's mistake, a closed pipe or Ctrl-C, with the shell's usual exit codes."""
    try:
        yield
    except SurestepError as error:
        print(f"surestep: error: {printable(redact(str(error)))}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
    except BrokenPipeError:
        # This happens in `--help | head`. Python flushes stdout as it exits, which must not fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
