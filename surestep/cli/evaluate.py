"""`--eval_only`: scores weights, and trains nothing."""

import json
from pathlib import Path

from ..config import Config
from ..engine import Trainer
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoints

log = WrappedLogger(__name__)


def options_for_eval(config: Config, source: bool | str) -> Config:
    """A mirror is read only for a run that this machine does not have."""
    if config.mirror and source is True and not checkpoints.listed(Path(config.work_dir)):
        return config.changed({"resume": True, "overwrite": False})
    return config.changed({"mirror": None})


def eval_only(trainer: Trainer, source: bool | str) -> None:
    """Scores the weights at a path; or those of work_dir, if that was given; or else the model as the task built it."""
    if trainer.val_dataset is None and trainer.test_dataset is None:
        raise SurestepError("eval_only has nothing to evaluate. Give --val_data or --test_data.")
    folder, is_named = trainer.run, trainer.config.given("work_dir") or bool(trainer.config.mirror)
    weights: Path | str | None = Path(source) if isinstance(source, str) else None
    if weights is None and is_named and folder.ranks.on_rank0(lambda: bool(folder.fetched().checkpoints)):
        weights = "last"
    path = weights and Trainer.load(trainer, weights)  # A subclass may have a load() of its own.
    log.info(f"Evaluating {path or 'the model as it was loaded'}.")
    with trainer.evaluating():
        if trainer.val_dataset is not None:
            trainer.evaluate()
        trainer.log(trainer.eval_runner.score(trainer.test_dataset, "test"), "test")
    log.info(json.dumps(trainer.figures))
