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

    Every field except the last three is passed to `Trainer` as the argument of the same name, and is described in full
    there. The fields after `val_dataset` are keyword-only.

    Attributes:
        model: The module to train.
        train_dataset: The training set.
        val_dataset: The validation set, or a mapping of names to several.
        test_dataset: A dataset that is evaluated with the best weights when the run finishes.
        collate_fn: Makes a batch from a list of examples.
        loss_fn: Computes the loss as `loss_fn(output, batch)`, for a model that returns none.
        batch_fn: Transforms each batch once it is on the device.
        train_batch_fn: Transforms each training batch after `batch_fn`.
        batch_weight: Returns the number of items that a batch's loss is the mean of.
        lengths: One length for each training example, or a function that returns an example's length.
        sampler: Chooses the order of the training examples.
        optimizers: Your own optimizers and schedulers.
        companions: Frozen modules by name, such as a teacher.
        metrics: The metrics to compute in each evaluation, by name.
        sample_fn: Called with the Trainer after each evaluation. What it returns is logged.
        tokenizer: A tokenizer to save with every exported model.
        callbacks: Your `Callback` objects.
        loggers: Your own loggers.
        trainer_class: A subclass of `Trainer` to use in its place, for example one with its own `train_step`.
        predict_fn: The function that `--predict` calls as `predict_fn(trainer, rows)`, with up to 4,096 rows at a time.
            A row is a mapping with the file's column names. It returns a value, or a mapping of new columns, for each
            row. Every rank calls it with the same rows, inside `trainer.evaluating()`.
        defaults: The task's defaults for options, such as `{"lr": 1e-5}`. They apply to a new run, unless the user
            sets the option, or the task function has a parameter of that name. The options for the hardware and for
            the run's location, `seed` and `init_from` are not allowed here.

    Examples:
        With this in `my_task.py`, run `surestep --task my_task.py:build --hidden 128 --lr 1e-3`.

        ```python
        from surestep import Task


        def build(hidden: int = 64, train_data: str = "data.pt") -> Task:
            return Task(make_model(hidden), load(train_data), collate_fn=pad)
        ```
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
