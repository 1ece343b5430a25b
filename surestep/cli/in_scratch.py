"""A Trainer whose folder is thrown away."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backend import Ranks
from ..callbacks.base import Bystander
from ..engine import Trainer
from ..replay.scratch import scratch_beside
from .build import build_trainer
from .flags import Request


def in_scratch(request: Request, folder: Path, **options: Any) -> Trainer:
    """A Trainer that sends nothing anywhere."""
    quiet = {"work_dir": folder, "resume": True, "overwrite": False, "mirror": None, "log_to": "none"}
    request = replace(request, config=request.config.changed(quiet | options))
    return build_trainer(request, lambda given: [each for each in given if not isinstance(each, Bystander)])


@contextmanager
def scratch_for_a_command(beside: Path, ranks: Ranks) -> Iterator[Path]:
    """It is removed after a SIGTERM too."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)))
        yield stack.enter_context(scratch_beside(beside, ranks))
