"""`--eval_only`: evaluates weights on the validation and test sets, without training."""

import json
from dataclasses import replace
from pathlib import Path

from ..engine import Trainer
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoints
from .build import build_trainer
from .flags import Request

log = WrappedLogger(__name__)


def evaluate(request: Request) -> None:
    """Evaluate the weights at the given path, or else the run's latest checkpoint, or else the model as built."""
    trainer = build_trainer(drop_mirror_unless_needed(request))
    if trainer.val_dataset is None and trainer.test_dataset is None:
        raise SurestepError("eval_only has nothing to evaluate. Give --val_data or --test_data.")
    description = load_weights(trainer, _choose_weights(trainer, request.command.eval_only))
    log.info(f"Evaluating {description}.")
    with trainer.evaluating():
        if trainer.val_dataset is not None:
            trainer.evaluate()
        trainer.log(trainer.runtime.score(trainer.test_dataset), "test")
    log.info(json.dumps(trainer.figures))  # `figures` holds the latest value of every metric.


def _choose_weights(trainer: Trainer, eval_only: bool | str) -> Path | str | None:
    if isinstance(eval_only, str):
        return Path(eval_only)
    runtime = trainer.runtime
    if is_run_specified(trainer) and runtime.on_rank0(lambda: bool(runtime.run_directory().checkpoints)):
        return "last"
    return None


# The functions below also serve `--predict`.


def drop_mirror_unless_needed(request: Request) -> Request:
    """Turn off the `mirror` option (the remote copy of the run directory), unless the weights must be downloaded.

    A download is needed if no path to the weights is given, and this machine has no checkpoint of the run. `resume` and
    `overwrite` are then reset, since values left over from a training command could prevent the download.
    """
    config = request.config
    has_path = bool(request.command.eval_only) and isinstance(request.command.eval_only, str)
    if config.mirror and not has_path and not checkpoints.list_checkpoints(Path(config.work_dir)):
        return replace(request, config=config.changed({"resume": True, "overwrite": False}))
    # A mirror also says that the run in `work_dir` is meant, even the default one. That has to hold without it.
    run = {"work_dir": config.work_dir} if config.mirror and not has_path else {}
    return replace(request, config=config.changed({"mirror": None, **run}))


def is_run_specified(trainer: Trainer) -> bool:
    """Return whether the user has given `work_dir` or `mirror`. A run in the default work_dir is not used otherwise."""
    return trainer.config.given("work_dir") or bool(trainer.config.mirror)


def load_weights(trainer: Trainer, weights: Path | str | None) -> str:
    """Load the weights at a path, or those with a name such as "best", and return a description of them for the log.

    With None, the model keeps the weights that it was built with.
    """
    if weights is None:
        return "the model as it was loaded"
    return str(Trainer.load(trainer, weights))  # A subclass may have an unrelated method that is also called `load`.
