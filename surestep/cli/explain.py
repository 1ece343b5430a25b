"""`surestep explain RUN --step N`."""

import json
import sys
from argparse import Namespace
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict

from ..messages import WrappedLogger
from ..replay.explain import check_step, explain_step, list_examples
from ..replay.replay import start_of
from .rebuild import check_has_a_task, join_and_read, rebuilding, where_it_started

log = WrappedLogger(__name__)


def run(arguments: Namespace) -> None:
    (ranks, history), step = join_and_read(arguments.run), arguments.step
    check_has_a_task(history, f"Make its Trainer as it did, and call trainer.explain({step}).")
    check_step(history, step, arguments.data_only)
    with (
        redirect_stdout(sys.stderr) if arguments.json else nullcontext(),  # A task may print.
        where_it_started(history, history.launch_of(step), arguments.flags) as flags,
        rebuilding(history, flags, ranks, history.path) as rebuilder,
    ):
        leg = rebuilder.leg_of(step)
        if arguments.data_only:
            trainer = rebuilder.trainer_for(leg, None)
            source = rebuilder.borrow(step - 1) if trainer.data_pipeline.data.is_stream else None
            found = list_examples(trainer, history, step, source)
        else:
            source = rebuilder.borrow(step - 1)
            start = start_of(source)
            with rebuilder.replaying(source, step) as replay:
                found = explain_step(replay, history, step, start, leg.end, rebuilder.causes)
    if not arguments.json:
        log.info(str(found))
    elif ranks.rank == 0:  # JSON has no NaN, so that is written as a text.
        print(json.dumps(json.loads(json.dumps(asdict(found)), parse_constant=str)))
