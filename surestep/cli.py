"""The command line: read the options, start the back end, build the task, train."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .config import Config
from .errors import SurestepError
from .flags import Request, parse
from .loggers.messages import printable
from .record import redacted
from .startup import importing
from .tasks import Task

if TYPE_CHECKING:
    from .engine import Trainer


def _build_task(request: Request, config: Config) -> Task:
    from_engine = {"config": config, **dict(config)}
    wanted = inspect.signature(request.function).parameters
    task = request.function(
        **request.task_options, **{name: from_engine[name] for name in wanted if name in from_engine}
    )
    if not isinstance(task, Task):
        raise SurestepError(
            f"{request.command.task} returned {type(task).__name__}. "
            "Return surestep.Task(model, train_dataset, val_dataset)."
        )
    return task


def build_trainer(request: Request, callbacks: Callable[[Sequence[Any]], Sequence[Any]] = list) -> "Trainer":
    """`callbacks` may change the task's list of them."""
    with importing():
        from . import seeding
        from .backend import start
        from .engine import Trainer

    # The back end comes first, so that ZeRO-3 can shard a model while the task builds it.
    backend = start(request.config)
    seeding.reseed(backend.config.seed, seeding.START, cuda=backend.generator)
    task = _build_task(request, backend.config)
    task.callbacks = callbacks(task.callbacks)
    arguments = dict(vars(task))
    trainer = (arguments.pop("trainer_class") or Trainer)(**arguments, config=backend)
    trainer.run.task = {"task": request.command.task, **request.task_options}
    trainer.run.task_file = inspect.getsourcefile(request.function)
    return trainer


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except SurestepError as error:
        print(f"surestep: error: {printable(redacted(str(error)))}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
    except BrokenPipeError:  # As in `--help | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    with reporting_errors():
        with importing():  # Of the task's file.
            request = parse(words)
        if request.command.check_resume:
            from .check_resume import check_resume

            raise SystemExit(0 if check_resume(words, Path(request.config.work_dir)) else 1)
        command = request.command
        if command.dry_run or command.eval_only:
            from .commands import dry_run, eval_only

            request.config = request.config.changed({"mirror": None})
        trainer = build_trainer(request)
        if command.dry_run:
            dry_run(trainer)
        elif command.eval_only:
            eval_only(trainer, command.eval_only)
        else:
            trainer.train()
        if argv is None:  # The process is about to end.
            trainer.backend.close()
