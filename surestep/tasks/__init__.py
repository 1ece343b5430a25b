"""A task hands the engine a model and data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass
class Task:
    """What a `--task` function returns. Each field but the last two is the Trainer argument of the same name."""

    model: Any
    train_dataset: Any
    val_dataset: Any = None
    _: KW_ONLY
    test_dataset: Any = None
    collate_fn: Callable[..., Any] | None = None
    loss_fn: Callable[..., Any] | None = None
    batch_fn: Callable[..., Any] | None = None
    train_batch_fn: Callable[..., Any] | None = None
    batch_weight: Callable[..., Any] | None = None
    lengths: Any = None
    sampler: Any = None
    optimizers: Any = None
    companions: Mapping[str, Any] | None = None
    metrics: Mapping[str, Any] | None = None
    sample_fn: Callable[..., Any] | None = None
    tokenizer: Any = None
    callbacks: Sequence[Any] = ()
    loggers: Sequence[Any] = ()
    trainer_class: Any = None  # A subclass of Trainer, for a `train_step` of your own.
    predict_fn: Callable[..., Any] | None = None  # For `--predict`: see docs/predicting.md.
