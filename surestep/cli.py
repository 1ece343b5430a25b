"""The command line: read the options, start the back end, build the task, train."""

import inspect
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .errors import SurestepError
from .flags import Request, parse
from .tasks import Task

if TYPE_CHECKING:
    from .backend import Backend
    from .config import Config


def build_task(request: Request, config: "Config") -> Task:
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


def run(request: Request) -> "Backend":
    from . import seeding
    from .backend import start
    from .engine import Trainer

    # The back end comes first, so that ZeRO-3 can shard a model while the task builds it.
    backend = start(request.config)
    seeding.reseed(backend.config.seed, seeding.START, cuda=backend.generator)
    trainer = Trainer(**vars(build_task(request, backend.config)), config=backend)
    trainer.run.task = {"task": request.command.task, **request.task_options}
    trainer.run.task_file = inspect.getsourcefile(request.function)
    trainer.train()
    return backend


def main(argv: Sequence[str] | None = None) -> None:
    try:
        backend = run(parse(sys.argv[1:] if argv is None else argv))
        if argv is None:  # The process is about to end.
            backend.close()
    except SurestepError as error:
        print(f"surestep: error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
    except BrokenPipeError:  # As in `--help | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
