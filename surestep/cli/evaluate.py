"""`--eval_only`: evaluates weights on the validation and test sets, without training."""

import json

from ..errors import SurestepError
from ..messages import WrappedLogger
from .build import build_trainer
from .flags import Request
from .trained_weights import choose_weights, load_weights, prepare_request

log = WrappedLogger(__name__)

_PREFERRED_WEIGHTS = ("last", "final", "best")


def evaluate(request: Request) -> None:
    """Evaluate the weights at the given path, or else the run's latest, or without a run the model as built."""
    request = prepare_request(request, _PREFERRED_WEIGHTS)
    trainer = build_trainer(request)
    if trainer.val_dataset is None and trainer.test_dataset is None:
        raise SurestepError("eval_only has nothing to evaluate. Give --val_data or --test_data.")
    description = load_weights(trainer, choose_weights(trainer, request, _PREFERRED_WEIGHTS))
    log.info(f"Evaluating {description}.")
    with trainer.evaluating():
        if trainer.val_dataset is not None:
            trainer.evaluate()
        trainer.log(trainer.runtime.score(trainer.test_dataset), "test")
    log.info(json.dumps(trainer.figures))  # `figures` holds the latest value of every metric.
