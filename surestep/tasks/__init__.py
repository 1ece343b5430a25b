"""Tasks: the functions that the command line calls to get a model and its data.

A task function returns a `Task`. The five built-in ones each have a package here, and share the options and the
order of set-up in base.py.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

from ..user_types import Batch, Dataset, Example, ModelOutput

if TYPE_CHECKING:
    import torch

    from ..callbacks import Callback
    from ..engine import Trainer


@dataclass
class Task:
    """What a `--task` function returns: a model, its data, and the objects that say how to train it.

    Every field except the last three is passed to `Trainer` as the argument of the same name. docs/python.md describes
    those arguments.

    Attributes:
        trainer_class: A subclass of `Trainer` to use in its place, for example one with its own `train_step`.
        predict_fn: The function that `--predict` calls with the trainer and a list of rows. It returns a prediction
            for each row. See docs/predicting.md.
        defaults: The task's defaults for options of the Trainer, such as `{"lr": 1e-5}`. They apply to a new run,
            unless the user sets the option, or the task function has a parameter of that name.
    """

    model: "torch.nn.Module"
    train_dataset: Dataset
    val_dataset: Dataset = None
    _: KW_ONLY
    test_dataset: Dataset = None
    collate_fn: Callable[[list[Example]], Batch] | None = None
    loss_fn: Callable[[ModelOutput, Batch], ModelOutput] | None = None
    batch_fn: Callable[[Batch], Batch] | None = None
    train_batch_fn: Callable[[Batch], Batch] | None = None
    batch_weight: Callable[[Batch], object] | None = None
    lengths: object = None
    sampler: object = None
    optimizers: object = None
    companions: "Mapping[str, torch.nn.Module] | None" = None
    metrics: Mapping[str, object] | None = None
    sample_fn: "Callable[[Trainer], Mapping[str, object] | None] | None" = None
    tokenizer: object = None
    callbacks: "Sequence[Callback]" = ()
    loggers: Sequence[object] = ()
    trainer_class: "type[Trainer] | None" = None
    predict_fn: Callable[..., object] | None = None
    defaults: Mapping[str, object] = field(default_factory=dict)
