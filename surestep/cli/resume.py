"""`surestep resume RUN`: continues a run with the options that its run.json holds."""

import os
from argparse import Namespace
from collections.abc import Sequence

from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage.history import RunHistory
from ..storage.records import LaunchRecord
from . import train
from .relaunch import (
    build_training_request,
    enter_launch_directory,
    find_last_launch,
    get_launch_options,
    pin_global_batch_size,
    require_task,
)

log = WrappedLogger(__name__)


def run(arguments: Namespace) -> int:
    return resume(RunHistory(arguments.run), arguments.flags)


def resume(history: RunHistory, flags: Sequence[str]) -> int:
    """Train the run further, with `flags` overriding its stored options. Return the exit code."""
    require_task(history, "Run that code again to resume it.")
    launch = find_last_launch(history)  # A launch is one start of the run: the first, or a resume.
    options = get_launch_options(launch)
    if not history.checkpoints:  # Otherwise the global batch size is restored from the checkpoint.
        options = pin_global_batch_size(options, launch["sizes"])
    with enter_launch_directory(history, launch, flags) as absolute_flags:
        request = build_training_request(options, absolute_flags, history.path, launch)
        if request.config.overwrite:
            raise SurestepError(
                f"overwrite cannot be used with resume, since it would move the run in {history.path} out of the way. "
                "To start again, fork the run with --step 0."
            )
        _warn_if_launcher_is_missing(history, launch)
        return train.run(request, absolute_flags)


def _warn_if_launcher_is_missing(history: RunHistory, launch: LaunchRecord) -> None:
    """Warn if an unfinished run that had several processes is about to continue with only one."""
    process_count = launch["layout"].partition(" ")[0]  # "layout" is the parallel setup, such as "2 processes, DDP".
    is_single_process = os.environ.get("WORLD_SIZE", "1") == "1"
    if is_single_process and process_count != "1" and not history.record.get("finished"):
        log.warning(
            f"The run had {launch['layout']}, but is resuming with one process. To use several, run: accelerate launch "
            f"--num_processes {process_count} -m surestep resume {history.path}"
        )
