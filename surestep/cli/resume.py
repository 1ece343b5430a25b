"""`surestep resume RUN`."""

import os
from argparse import Namespace

from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage.history import RunHistory
from . import train
from .rebuild import check_has_a_task, last_launch, options_of, request_to_train_on, where_it_started, with_sizes

log = WrappedLogger(__name__)


def carry_on(history: RunHistory, flags: list[str]) -> int:
    check_has_a_task(history, "Start that again, and it carries on.")
    launch = last_launch(history)
    options = options_of(launch)
    if not history.checkpoints:  # It would have kept the size of a step.
        options = with_sizes(options, history.sizes_of(launch))
    with where_it_started(history, launch, flags) as flags:
        request = request_to_train_on(options, flags, history.path)
        if request.config.overwrite:
            raise SurestepError(f"overwrite would set {history.path} aside. To start again, fork it with --step 0.")
        had, has = launch["layout"].partition(" ")[0], os.environ.get("WORLD_SIZE", "1")
        if has == "1" != had and not history.record.get("finished"):
            log.warning(
                f"The run had {launch['layout']}, and goes on with one. For several, write: accelerate launch "
                f"--num_processes {had} -m surestep resume {history.path}"
            )
        return train.run(request, flags)


def run(arguments: Namespace) -> int:
    return carry_on(RunHistory(arguments.run), arguments.flags)
