"""`surestep explain RUN --step N`, which lists the examples of a training step, sorted by their loss.

This module builds the run's Trainer again, reruns ("replays") the steps since the last checkpoint before that step, and
prints the result. The analysis itself is in replay/explain.py.

A run's options may change at each resume. A "segment" is a range of steps that were trained with the same options, and
the Trainer gets the options of the segment that holds the step.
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
    require_task(history, f"Create the Trainer as that code did, and call trainer.explain({step}).")
    check_step(history, step, arguments.data_only)

    # The code that builds the model may print, and with --json the standard output must hold nothing but the result.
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
    """Return the explanation as strict JSON, in which NaN and infinity become the strings "NaN" and "Infinity"."""
    with_constants = json.dumps(asdict(explanation))
    return json.dumps(json.loads(with_constants, parse_constant=str))
