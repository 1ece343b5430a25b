"""`--eval_only`: scores weights, and trains nothing."""

import json
from pathlib import Path

from ..engine import Trainer
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoint

log = WrappedLogger(__name__)


def eval_only(trainer: Trainer, source: bool | str) -> None:
    """Scores the weights at a path; or those of work_dir, if that was given; or else the model as the task built it."""
    if trainer.val_dataset is None and trainer.test_dataset is None:
        raise SurestepError("eval_only has nothing to evaluate. Give --val_data or --test_data.")
    path = Path(source).expanduser() if isinstance(source, str) else None
    if path is None and trainer.config.given("work_dir") and checkpoint.listed(trainer.work_dir):
        path = trainer.work_dir
    if path is not None:
        path = Trainer.load(trainer, path)  # A subclass may have a load() of its own.
    log.info(f"Evaluating {path or 'the model as it was loaded'}.")
    with trainer.evaluating():
        if trainer.val_dataset is not None:
            trainer.evaluate()
        trainer.log(trainer.eval_runner.score(trainer.test_dataset, "test"), "test")
    log.info(json.dumps(trainer.figures))
