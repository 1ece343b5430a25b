"""Turns an expected failure into a message and an exit code."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..config.secrets import redact
from ..errors import SurestepError
from ..messages import printable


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
