"""Imports the function that `--task` names, and decides what each of its parameters gets.

A task function builds the model and the data of a run. "The engine" is the Trainer, whose options are the fields of
`Config`. A task function's parameters are of three kinds:

- A parameter named `config` gets the engine's whole `Config`.
- A parameter that has the name of a field of `Config` or `CommandOptions` is *shared*. The name stands for one option
  with one value, which both the engine and the task get. The parameter's default replaces the engine's.
- Any other parameter is an option of the task's own, with a flag and a YAML key of that name.

Nothing here imports torch, though a user's task file may.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, ValidationError, create_model

from ..config import Config
from ..config.types import Options, PathOrUrl, TypeName, parse_bool_or_text
from ..errors import SurestepError, did_you_mean

TaskFunction = Callable[..., object]

DEFAULT_TASK = "causal_lm"
BUILT_IN_TASKS = {
    "causal_lm": "surestep.tasks.causal_lm:causal_lm",
    "classification": "surestep.tasks.classification:classification",
    "token_classification": "surestep.tasks.token_classification:token_classification",
    "seq2seq": "surestep.tasks.seq2seq:seq2seq",
    "preference": "surestep.tasks.preference:preference",
}


class CommandOptions(Options, title="Commands"):
    """The options that only the command line has. They choose the task, and what is done with it."""

    config: Annotated[str | None, TypeName("path")] = None
    """A YAML file of options. Flags override its values."""
    task: str = DEFAULT_TASK
    """What to train: causal_lm, classification, token_classification, seq2seq, preference, or your own function as
    file.py:function or module:function."""
    check_resume: bool = False
    """Instead of training, check in a temporary directory that this task resumes with bit-identical results."""
    dry_run: bool = False
    """Instead of training, show the options, the sizes of the datasets, the padding, and the first examples as the
    model will see them."""
    eval_only: Annotated[bool | Annotated[str, TypeName("path")], BeforeValidator(parse_bool_or_text)] = False
    """Instead of training, evaluate a checkpoint, exported model or run directory. Without a path, evaluate the latest
    checkpoint in work_dir, or the model as it was loaded if work_dir is not given or is none. With a work_dir or a path
    inside a run, the task, model and data options come from that run."""
    predict: PathOrUrl | None = None
    """Instead of training, write this file's rows with a prediction for each. It uses the best weights in work_dir, or
    the model as it was loaded if work_dir is not given or is none."""
    predict_to: PathOrUrl | None = None
    """The .csv or .jsonl file that predict writes. Default: a file in work_dir/predictions."""
    find_lr: Annotated[bool | PathOrUrl, BeforeValidator(parse_bool_or_text)] = False
    """Instead of training, sweep the learning rate over a short temporary run, and suggest one. With a file name, also
    plot the loss."""


ENGINE_FIELDS = {**CommandOptions.model_fields, **Config.model_fields}  # Every option that is not a task's own.
_DECIDED_BY_USER = ("resume", "overwrite")  # A task's default must not decide what becomes of an existing run.


# Importing the function


def find_task(name: str, config_dir: Path = Path()) -> TaskFunction:
    """Import the function of a built-in task, or that of "file.py:function" or "module:function".

    A file is looked for in the current directory, and then in `config_dir`, where the YAML file is.
    """
    source, _, function_name = BUILT_IN_TASKS.get(name, name).rpartition(":")
    if not source:
        raise SurestepError(
            f'task is "{name}", but should be {", ".join(BUILT_IN_TASKS)}, path/to/file.py:function or '
            f"package.module:function.{did_you_mean(name, BUILT_IN_TASKS)}"
        )
    module = _import_file(name, source, config_dir) if source.endswith(".py") else _import_by_name(name, source)
    function = getattr(module, function_name, None)
    if not callable(function):
        raise SurestepError(f'{source} has no function "{function_name}".{did_you_mean(function_name, vars(module))}')
    return function


def _import_file(task: str, source: str, config_dir: Path) -> ModuleType:
    candidates = (Path(source).expanduser(), config_dir / source)
    file = next((path.resolve() for path in candidates if path.is_file()), None)
    if file is None:
        raise SurestepError(f'task is "{task}", but there is no file {source}. Check the path.')
    # The file's directory goes first on sys.path, as a script's does. The file can then import modules next to it, and
    # spawned data loader workers can import its classes.
    sys.path[:] = dict.fromkeys([str(file.parent), *sys.path])
    if "." not in file.stem:
        module = import_module(file.stem)
        if Path(getattr(module, "__file__", "")).resolve() == file:
            return module
    raise SurestepError(
        f'{source} cannot be imported as "{file.stem}", because another module has that name, or because it contains a '
        "dot. Rename the file."
    )


def _import_by_name(task: str, source: str) -> ModuleType:
    sys.path[:] = dict.fromkeys([*sys.path, str(Path.cwd())])
    try:
        return import_module(source)
    except ModuleNotFoundError as error:
        raise SurestepError(
            f'task is "{task}", but importing it failed: {error}. Install it, or give path/to/file.py:function.'
        ) from None


def is_built_in(function: TaskFunction) -> bool:
    """Return whether the function is one of surestep's own tasks."""
    return getattr(function, "__module__", "").startswith("surestep.")


def _list_parameters(function: TaskFunction) -> list[inspect.Parameter]:
    """Return the function's parameters, other than *args and **kwargs."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [parameter for parameter in parameters if parameter.kind not in variadic]


# The task's own options


class _TaskOptions(Options):
    """Base class of the models that `build_options_model` generates."""

    # A generated class has no source to read docstrings from, and pydantic would search every imported module for it.
    model_config = ConfigDict(use_attribute_docstrings=False)


def build_options_model(function: TaskFunction) -> type[Options]:
    """Return a pydantic model of the task's own options. A parameter with no annotation has its default's type."""
    fields: dict[str, Any] = {}
    for parameter in _list_parameters(function):
        if parameter.name in ENGINE_FIELDS:
            continue
        default = ... if parameter.default is parameter.empty else parameter.default  # `...` means required.
        annotation = parameter.annotation
        if annotation is parameter.empty:
            annotation = str if default in (..., None) else type(default)
        fields[parameter.name] = (annotation, default)
    return create_model("Task", __base__=_TaskOptions, **fields)


# Parameters that are shared with the engine


def list_shared_parameters(function: TaskFunction) -> list[inspect.Parameter]:
    """Return the parameters that are named like an option of the engine or of the command."""
    parameters = _list_parameters(function)
    return [parameter for parameter in parameters if parameter.name in ENGINE_FIELDS and parameter.name != "config"]


def convert_shared_value(parameter: inspect.Parameter, value: object) -> object:
    """Return an engine option's value in the type of the task's parameter, such as a Path for `work_dir: Path`.

    A value that does not fit that type is refused, since the task then means something else by the name. None, the
    value of an option that is not set, fits every type.
    """
    annotation = _infer_type(parameter)
    if value is None or annotation is object:
        return value
    fields: dict[str, Any] = {"value": (annotation, ...)}
    model = create_model("Parameter", __config__=ConfigDict(arbitrary_types_allowed=True), **fields)
    try:
        converted = dict(model(value=value))["value"]
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Input ")
        raise SurestepError(
            f"The task's parameter {parameter.name} is named like an engine option, so it gets that option's value. "
            f"That is {value!r}, but for the task it {reason}. Change the parameter's type, or rename it."
        ) from None
    # The original object is passed if possible, so that a task can change a mapping option by editing it in place.
    return value if type(converted) is type(value) and converted == value else converted


def _infer_type(parameter: inspect.Parameter) -> object:
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    if parameter.default is parameter.empty or parameter.default is None:
        return object
    default_type = type(parameter.default)
    return int | float if default_type in (int, float) else default_type


def find_parameter_defaults(function: TaskFunction) -> dict[str, object]:
    """Return the defaults of the function's shared parameters, which are its defaults for those engine options."""
    if is_built_in(function):  # The defaults of its parameters are only for those who call it from Python.
        return {}
    defaults = {}
    for parameter in list_shared_parameters(function):
        name, default = parameter.name, parameter.default
        engine_default = _get_engine_default(name)
        are_both_empty = not default and not engine_default  # For example, () and [], or False and None.
        if default is parameter.empty or default is None or are_both_empty:
            continue
        if name in Config.model_fields and name not in _DECIDED_BY_USER:
            defaults[name] = default
        elif default != engine_default:
            raise SurestepError(
                f"The task's parameter {name} is named like an engine option that only the user may set, but has the "
                f"default {default!r}. Remove that default, or rename the parameter if it means something else."
            )
    return defaults


def _get_engine_default(name: str) -> object:
    return ENGINE_FIELDS[name].get_default(call_default_factory=True)


def find_task_only_options(stored_config: Mapping[str, object]) -> list[str]:
    """Return the task's own options in a stored run whose names have since become engine options.

    That happens if a later version of surestep adds an option of the same name. The stored value was then meant for the
    task alone. A stored config lists the task's own options before the engine's, which is how they are told apart.
    """
    names = list(stored_config)
    first_engine_option = next(iter(Config.model_fields))
    if first_engine_option not in names:
        return []
    own_options = names[: names.index(first_engine_option)]
    return [name for name in own_options if name in ENGINE_FIELDS and name != "task"]


def check_stored_value_is_shared(parameter: inspect.Parameter, stored_config: Mapping[str, object]) -> None:
    """Raise an error if a stored run had one value for the task's `parameter`, and another for the engine's option.

    The two now share one value, so either the task or the engine would change its behaviour in the middle of the run.
    """
    name = parameter.name
    if name not in find_task_only_options(stored_config):
        return
    engine_value = _get_engine_default(name)
    if stored_config[name] != engine_value:
        raise SurestepError(
            f"The run was trained with {name}={stored_config[name]!r} for the task and {name}={engine_value!r} for the "
            "engine, but a parameter that is named like an engine option now shares its value. To resume this run, "
            f"rename the task's parameter, for example to task_{name}, and give the task's value as --task_{name}."
        )
