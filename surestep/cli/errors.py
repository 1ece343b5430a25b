"""How the command line ends when something goes wrong."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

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
