"""From the command line's request to a Trainer."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .. import seeding
from ..callbacks import Callback
from ..config import Config
from ..engine import Trainer
from ..errors import SurestepError
from ..run.launch import Launch
from ..tasks import Task
from .flags import BUILT_IN, FILLED_BY_ENGINE, Request
from .stored_options import OF_USE
from .surroundings import surroundings_of


def _build_task(request: Request, config: Config) -> Task:
    from_engine = {"config": config, **dict(config)}
    wanted = inspect.signature(request.function).parameters
    task = request.function(
        **request.task_options, **{name: from_engine[name] for name in wanted if name in FILLED_BY_ENGINE}
    )
    if not isinstance(task, Task):
        raise SurestepError(
            f"{request.command.task} returned {type(task).__name__}. "
            "Return surestep.Task(model, train_dataset, val_dataset)."
        )
    return task


def build_trainer(request: Request, callbacks: Callable[[Sequence[Callback]], Sequence[Callback]] = list) -> Trainer:
    """`callbacks` may change the task's list of them."""
    launch = replace(
        Launch.start(request.config),
        task={"task": request.command.task, **request.task_options},
        task_file=inspect.getsourcefile(request.function),
        asked=request.asked,
    )
    config = launch.options.config
    seeding.reseed(config.seed, seeding.START)
    tasks_config = config.model_copy(deep=True)
    around = surroundings_of(launch, request.command.eval_only, bool(request.command.predict))
    around.decided = request.decided
    if request.command.task in BUILT_IN:
        around.note("options", {name: launch.task[name] for name in OF_USE if name in launch.task})
    with around.around_the_task():
        task = _build_task(request, tasks_config)
    set_by_task = {name: value for name, value in tasks_config if value != getattr(config, name)}
    arguments: dict[str, Any] = {**vars(task), "callbacks": callbacks(task.callbacks)}
    request.predict_fn = arguments.pop("predict_fn")
    trainer_class = arguments.pop("trainer_class") or Trainer
    return trainer_class(**arguments, config=request.config.changed(set_by_task), launch=launch)
