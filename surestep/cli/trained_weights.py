"""Chooses and loads the weights that `--eval_only` and `--predict` use.

A path after `--eval_only` comes first. Otherwise a `work_dir` or a `mirror` names the run whose weights are meant, and
it is an error if there are none: the name may be mistyped, and the untrained model would pass for the result. Only if
neither is given does the model keep the weights that it was built with.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..engine import Trainer
from ..errors import SurestepError, did_you_mean
from ..storage import checkpoints
from ..storage.run_directory import RUN_FILE, RunDirectory, read_export_record
from .flags import Request
from .task_function import is_built_in


def prepare_request(request: Request, preferred: Sequence[str]) -> Request:
    """Return the request to build the Trainer with. A missing run is refused here, if possible, before a model loads.

    The `mirror` option (the remote copy of the run directory) is turned off, unless the weights must be downloaded.

    Args:
        request: The command line.
        preferred: "best", "final" and "last", in the order in which the command takes them.
    """
    config = request.config
    if isinstance(request.command.eval_only, str) or not (config.given("work_dir") or config.mirror):
        return replace(request, config=config.changed({"mirror": None}))

    # Values that are left over from a training command would hide the run from the task.
    config = config.changed({"resume": True, "overwrite": False})
    work_dir = Path(config.work_dir)
    has_checkpoints = bool(checkpoints.list_checkpoints(work_dir))
    if config.mirror and not has_checkpoints:
        return replace(request, config=config)
    # A mirror also says that the run in `work_dir` is meant, even the default one. That has to hold without it.
    request = replace(request, config=config.changed({"mirror": None, "work_dir": config.work_dir}))
    if has_checkpoints or not is_built_in(request.task_function):  # A user's task may have a Mirror callback.
        return request

    # The checkpoints have been deleted, if there were any. The task then takes its labels and settings from an export.
    directory = RunDirectory(work_dir)
    name = _find_in_run(directory, request, preferred)
    if name is None:
        return request
    return replace(request, command=request.command.model_copy(update={"eval_only": str(directory.export(name))}))


def choose_weights(trainer: Trainer, request: Request, preferred: Sequence[str]) -> Path | str | None:
    """Return a path, or the first of the `preferred` names that the run has, or None for the model as it was built."""
    if isinstance(request.command.eval_only, str):
        return Path(request.command.eval_only)
    if not (trainer.config.given("work_dir") or trainer.config.mirror):
        return None
    runtime = trainer.runtime
    return runtime.on_rank0(lambda: _find_in_run(runtime.run_directory(), request, preferred))


def load_weights(trainer: Trainer, weights: Path | str | None) -> str:
    """Load the weights at a path, or those with a name such as "best", and return a description of them for the log.

    With None, the model keeps the weights that it was built with.
    """
    if weights is None:
        return "the model as it was loaded"
    return str(Trainer.load(trainer, weights))  # A subclass may have an unrelated method that is also called `load`.


def _find_in_run(directory: RunDirectory, request: Request, preferred: Sequence[str]) -> str | None:
    """Return the first of the `preferred` weights that the run has, or None if `--model` is meant instead."""
    for name in preferred:
        if directory.checkpoints if name == "last" else directory.export(name):
            return name
    if not directory.record and _only_uses_an_export(request):
        return None
    raise SurestepError(
        f"{_explain_missing_weights(directory, request)} To use the model as it is loaded, without the weights of a "
        "run, give --work_dir none."
    )


def _only_uses_an_export(request: Request) -> bool:
    """Return whether `--model` is a run's export, in a command that no run can have been trained with.

    `work_dir` then only says where the output goes. Training data, or a YAML file that may lack only that, shows that
    the export may instead be where a second run has started from.
    """
    options = request.task_options
    if not options.get("model") or options.get("train_data") or request.command.config or request.config.mirror:
        return False
    model = Path(str(options["model"])).expanduser()
    return bool(read_export_record(model.parent if model.name == "adapter" else model))


def _explain_missing_weights(directory: RunDirectory, request: Request) -> str:
    work_dir = directory.path
    if request.config.mirror:
        return f"Neither work_dir {work_dir} nor the mirror holds any weights of a run. Check both names."
    if directory.record:
        return f"The run in {work_dir} has saved no weights yet. Let it train to its first checkpoint."
    if read_export_record(work_dir) or checkpoints.read_state(work_dir):
        return f"work_dir {work_dir} is a saved model, and not a run. Give it as --eval_only {work_dir} instead."
    suggestion = did_you_mean(work_dir.name, [file.parent.name for file in work_dir.parent.glob(f"*/{RUN_FILE}")])
    return f"work_dir {work_dir.absolute()} holds no run. Check its name.{suggestion}"
