"""`surestep explain RUN --step N`, which shows a step's examples from the highest loss down.

This module builds the run's Trainer again and prints the result. replay/explain.py does the explaining. A run's options
may change at each resume, so the Trainer gets those of the step's "segment": the steps that were trained with them.
"""

import json
import sys
from argparse import Namespace
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict

from ..messages import WrappedLogger
from ..replay.explain import check_step, explain_step, list_examples
from ..replay.explanation import Explanation
from ..replay.scratch import step_of_checkpoint
from .rebuild import Rebuilder, join_ranks_and_read_run, open_rebuilder
from .relaunch import enter_launch_directory, require_task

log = WrappedLogger(__name__)


def run(arguments: Namespace) -> None:
    step = arguments.step
    ranks, history = join_ranks_and_read_run(arguments.run)
    require_task(history, f"Make its Trainer as it did, and call trainer.explain({step}).")
    check_step(history, step, arguments.data_only)

    # A task may print, and with --json the standard output must hold nothing but the result.
    protect_stdout = redirect_stdout(sys.stderr) if arguments.json else nullcontext()
    with (
        protect_stdout,
        enter_launch_directory(history, history.launch_of(step), arguments.flags) as flags,
        open_rebuilder(history, flags, ranks, history.path) as rebuilder,
    ):
        explanation = _list_examples(rebuilder, step) if arguments.data_only else _replay_and_explain(rebuilder, step)

    if not arguments.json:
        log.info(str(explanation))
    elif ranks.rank == 0:
        print(_to_json(explanation))


def _list_examples(rebuilder: Rebuilder, step: int) -> Explanation:
    trainer = rebuilder.trainer_for(rebuilder.segment_of(step), None)
    checkpoint = rebuilder.copy_checkpoint(step - 1) if trainer.runtime.data.is_stream else None
    return list_examples(trainer, rebuilder.history, step, checkpoint)


def _replay_and_explain(rebuilder: Rebuilder, step: int) -> Explanation:
    checkpoint = rebuilder.copy_checkpoint(step - 1)
    start = step_of_checkpoint(checkpoint)
    with rebuilder.replaying(checkpoint, step) as replay:
        return explain_step(
            replay,
            rebuilder.history,
            step,
            start=start,
            same_options_until=rebuilder.segment_of(step).end,
            known_causes=rebuilder.causes,
        )


def _to_json(explanation: Explanation) -> str:
    """Return strict JSON. That has no NaN or infinity, so those become the strings "NaN" and "Infinity"."""
    with_constants = json.dumps(asdict(explanation))
    return json.dumps(json.loads(with_constants, parse_constant=str))
