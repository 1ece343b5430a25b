"""A Trainer whose folder is thrown away.

From the command line's request to a Trainer.

Looks into the run folder for a task, before there is a Trainer. Nothing is read until the task asks.
"""

import inspect
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from .. import seeding
from ..backend import Ranks
from ..callbacks import Callback
from ..callbacks.base import Observer
from ..config import Config
from ..engine import Trainer
from ..errors import SurestepError
from ..replay.replay import scratch_beside
from ..run.folder import RunFolder
from ..run.launch import Launch
from ..run.mirror import MirroredRun
from ..state import Progress
from ..storage.checkpoints import USE
from ..storage.remote import Remote
from ..storage.run_directory import RunDirectory
from ..tasks import Task
from ..tasks.context import TaskContext
from .flags import BUILT_IN, FILLED_BY_ENGINE, Request
from .stored_options import OF_USE, use_at


def build_task_context(launch: Launch, eval_only: bool | str, predicts: bool = False) -> TaskContext:
    eval_only = eval_only or predicts
    config, ranks = launch.options.config, launch.ranks
    records: list[Mapping[str, Any]] = []  # run.json, from the mirror and from here. Rank 0 has them.

    def read_state() -> Mapping[str, Any]:
        if eval_only and not (config.given("work_dir") or config.mirror):
            return {}
        folder = RunFolder(launch, Progress())

        def look() -> None:
            held = RunDirectory(Path(config.work_dir))
            if config.mirror:
                folder.mirrors.append(copy := MirroredRun(Remote(config.mirror), config))
                copy.check(held, config.resume, folder.overwrites, trains=not eval_only)
            records.extend(filter(None, [*(each.record for each in folder.mirrors), held.record]))

        ranks.on_rank0(look)
        return folder.stored_state(config.resume)

    def began() -> datetime:
        def first_launch() -> datetime:
            launches = records[0].get("launches") if found.checkpoint_state and records else None
            time = datetime.fromisoformat(launches[0]["time"]).astimezone() if launches else datetime.now()
            return time.replace(tzinfo=None, microsecond=0)

        _ = found.checkpoint_state  # All ranks read it together.
        return ranks.on_rank0(first_launch)

    scored = eval_only if isinstance(eval_only, str) else None
    found = TaskContext(
        config, scored, bool(eval_only), launch.options.stage, ranks.device, read_state, began, launch.settled
    )
    # A user's task may do more with the model than to hand it over, such as to copy it for a teacher.
    found.fsdp_ranks = ranks if config.fsdp and not launch.is_users else None
    found.is_predict = predicts
    if eval_only and not launch.is_users:
        of_the_run = (found.checkpoint_state.get("task") or {}).get(USE) or use_at(config.work_dir)
        found.usage = (
            use_at(scored) if scored else of_the_run if found.checkpoint_state else use_at(launch.task.get("model"))
        )
    return found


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
    context = build_task_context(launch, request.command.eval_only, bool(request.command.predict))
    context.replayed_state = request.decided
    if request.command.task in BUILT_IN:
        context.record_usage("options", {name: launch.task[name] for name in OF_USE if name in launch.task})
    with context.activate():
        task = _build_task(request, tasks_config)
    set_by_task = {name: value for name, value in tasks_config if value != getattr(config, name)}
    arguments: dict[str, Any] = {**vars(task), "callbacks": callbacks(task.callbacks)}
    request.predict_fn = arguments.pop("predict_fn")
    trainer_class = arguments.pop("trainer_class") or Trainer
    return trainer_class(**arguments, config=request.config.changed(set_by_task), launch=launch)


def in_scratch(request: Request, folder: Path, **options: Any) -> Trainer:
    """A Trainer that sends nothing anywhere."""
    quiet = {"work_dir": folder, "resume": True, "overwrite": False, "mirror": None, "log_to": "none"}
    request = replace(request, config=request.config.changed(quiet | options))
    return build_trainer(request, lambda given: [each for each in given if not isinstance(each, Observer)])


@contextmanager
def scratch_for_a_command(beside: Path, ranks: Ranks) -> Iterator[Path]:
    """It is removed after a SIGTERM too."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)))
        yield stack.enter_context(scratch_beside(beside, ranks))
