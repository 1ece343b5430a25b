"""Implements `trainer.explain()`, which reports the loss and gradient norm of each example of one step.

It trains the steps up to that one again (a "replay") with the user's own Trainer, and then restores that Trainer's
state. The command `surestep explain` builds a new Trainer from the run's stored options instead.
"""

from pathlib import Path

from ..callbacks.initial_state import MAX_BYTES
from ..engine import Trainer
from ..errors import SurestepError
from ..extension import Replay
from ..messages import WrappedLogger, hide_info
from ..storage.history import RunHistory
from ..storage.run_directory import RUN_FILE
from .causes import find_option_changes
from .explain import check_step, explain_step, list_examples
from .explanation import Explanation
from .scratch import copy_latest_checkpoint, scratch_directory, step_of_checkpoint

log = WrappedLogger(__name__)


def explain_in_process(trainer: Trainer, step: int, data_only: bool) -> Explanation:
    """Print and return the explanation of `step`. All ranks must call this together.

    With `data_only`, the step's examples are only listed, and the model is not run.
    """
    runtime = trainer.runtime
    if runtime.is_training:
        raise SurestepError("explain() cannot be called while this Trainer trains. Call it from another process.")
    if trainer.train_dataset is None:
        raise SurestepError(
            "explain() needs the run's training set. Create the Trainer with the same arguments as for train()."
        )
    history = runtime.on_rank0(lambda: _read_history(trainer.work_dir, is_optional=data_only))
    check_step(history, step, data_only)
    if step > trainer.total_steps:
        raise SurestepError(
            f"step is {step}, but this Trainer has only {trainer.total_steps} steps. Create it with the same training "
            "length as the run."
        )

    with scratch_directory(trainer.work_dir, runtime) as scratch, hide_info(), runtime.data.preserving_epoch():
        checkpoint = None
        needs_checkpoint = not data_only or runtime.data.is_stream
        if history and needs_checkpoint:
            checkpoint = runtime.on_rank0(lambda: copy_latest_checkpoint(history, step - 1, scratch / "run"))
        if history and not data_only:
            explanation = _replay_and_explain(trainer, history, step, checkpoint, scratch)
        else:
            explanation = list_examples(trainer, history, step, checkpoint)
    log.info(str(explanation))
    return explanation


def _read_history(work_dir: Path, is_optional: bool) -> RunHistory | None:
    """Read the run in `work_dir`. With `is_optional`, return None if no run has been started there."""
    if is_optional and not (work_dir / RUN_FILE).exists():
        return None
    return RunHistory(work_dir)


def _replay_and_explain(
    trainer: Trainer, history: RunHistory, step: int, checkpoint: Path | None, scratch: Path
) -> Explanation:
    replay = Replay(trainer, scratch, metrics_by_step={})
    if checkpoint is None and not replay.can_begin_without_checkpoint:
        raise SurestepError(
            f"No checkpoint comes before step {step}, and this Trainer no longer has its starting state. It keeps that "
            f"only for a model of up to {MAX_BYTES >> 20} MiB that is not sharded. Create a new Trainer, and call "
            "explain() before train()."
        )
    start = step_of_checkpoint(checkpoint)
    with replay.entered(restore_trainer=True):
        replay.begin(checkpoint)
        changes = find_option_changes(trainer, history, history.segments_between(start, step))
        return explain_step(
            replay, history, step, start=start, same_options_until=trainer.total_steps, known_causes=changes
        )
