"""Flags and YAML, turned into a task and checked options. Nothing here imports torch."""

import argparse
import glob
import inspect
import os
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import BeforeValidator, ConfigDict, create_model
from pydantic.fields import FieldInfo

from ..config import Config
from ..config.files import normalize_option_name as option_name
from ..config.files import parse_value, read_options
from ..config.options import SECTIONS
from ..config.secrets import note_secrets
from ..config.types import FILES, VERBATIM, Options, Place, switch_or_text
from ..config.validation import checked, explain_unknown_option
from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger
from ..version import __version__
from .main import COMMANDS, usage
from .stored_options import options_from_before

log = WrappedLogger(__name__)

BUILT_IN = {
    "causal_lm": "surestep.tasks.causal_lm:causal_lm",
    "classification": "surestep.tasks.classification:classification",
    "token_classification": "surestep.tasks.token_classification:token_classification",
    "seq2seq": "surestep.tasks.seq2seq:seq2seq",
    "preference": "surestep.tasks.preference:preference",
}

# The options that the first release lacked. A task that has a parameter of such a name keeps it for itself.
NEWER = (
    "overwrite", "shuffle", "stream_sharding", "unfreeze", "freeze_statistics", "eval_grad", "sync_batchnorm",
    "pure_bf16", "bitwise", "fsdp", "fsdp_wrap", "fsdp_offload", "predict", "predict_to", "batch_tokens",
    "chunked_loss", "skip_steps", "skip_spikes", "find_lr",
)  # fmt: skip
FILLED_BY_ENGINE = {"config", *Config.model_fields}.difference(NEWER)
_TWO_WAYS = (
    ("global_batch_size", "gradient_accumulation_steps"),
    ("warmup_steps", "warmup_ratio"),
    ("max_steps", "num_epoch"),
)


class Command(Options):
    """Command"""

    config: str | None = None
    """A YAML file of options. Flags beat it, and it beats the defaults."""
    task: str = "causal_lm"
    """causal_lm, classification, token_classification, seq2seq, preference, file.py:function or module:function."""
    check_resume: bool = False
    """Train nothing: check in a scratch folder that this task resumes to the same bits."""
    dry_run: bool = False
    """Train nothing: show the options, the counts, the padding and the first examples as the model will see them."""
    eval_only: Annotated[bool | str, BeforeValidator(switch_or_text)] = False
    """Train nothing: evaluate this checkpoint, export or run folder. Bare: work_dir's newest, or else the model."""
    predict: Place | None = None
    """Train nothing: write this file's rows with their predictions, by work_dir's best weights or else the model."""
    predict_to: Place | None = None
    """The .csv or .jsonl file for that. Default: one in work_dir/predictions."""
    find_lr: Annotated[bool | Place, BeforeValidator(switch_or_text)] = False
    """Train nothing: sweep the rate over a short scratch run, and suggest one. With a file, also draw a picture."""


@dataclass
class Request:
    """What the command line asks for."""

    command: Command
    config: Config
    function: Callable[..., Any]
    task_options: dict[str, Any]
    asked: dict[str, Any]  # As the flags and the YAML file have them, for the run's record.
    decided: Mapping[str, Any] | None = None  # For a replay: what the task had settled for its run.
    predict_fn: Callable[..., Any] | None = None  # The task's, once that is built.


class _OfATask(Options):
    # It has no source to read docstrings from, and the search for that would go through every imported module.
    model_config = ConfigDict(use_attribute_docstrings=False)


def find_task(name: str, near: Path = Path()) -> Callable[..., Any]:
    """Import a task's function. A file is looked for in the current folder, then `near` the config."""
    source, _, function = BUILT_IN.get(name, name).rpartition(":")
    if not source:
        raise SurestepError(
            f'task is "{name}", but should be {", ".join(BUILT_IN)}, path/to/file.py:function or '
            f"package.module:function.{did_you_mean(name, BUILT_IN)}"
        )
    if source.endswith(".py"):
        file = next((path.resolve() for path in (Path(source).expanduser(), near / source) if path.is_file()), None)
        if file is None:
            raise SurestepError(f'task is "{name}", but there is no file {source}. Check the path.')
        # As for a script: its neighbours can be imported, and spawned loader workers find its classes.
        sys.path[:] = dict.fromkeys([str(file.parent), *sys.path])
        module = import_module(file.stem) if "." not in file.stem else None
        if module is None or Path(getattr(module, "__file__", "")).resolve() != file:
            raise SurestepError(f'{source} cannot be imported as "{file.stem}": the name is taken. Rename the file.')
    else:
        sys.path[:] = dict.fromkeys([*sys.path, str(Path.cwd())])
        try:
            module = import_module(source)
        except ModuleNotFoundError as error:
            raise SurestepError(f'task is "{name}", but: {error}. Install it, or give a file\'s path.') from None
    if not callable(found := getattr(module, function, None)):
        raise SurestepError(f'{source} has no function "{function}".{did_you_mean(function, vars(module))}')
    return found


def task_options(function: Callable[..., Any]) -> type[Options]:
    """The function's parameters as options. One named `config`, or like an engine option, is filled by the engine."""
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if name in FILLED_BY_ENGINE or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        guess = str if default in (..., None) else type(default)
        fields[name] = (guess if parameter.annotation is parameter.empty else parameter.annotation, default)
    return create_model("Task", __base__=_OfATask, __doc__=f"Task {function.__name__}", **fields)


def describe(field: FieldInfo) -> tuple[str, str]:
    """An option's default and help. A task's parameter gives its help as a string in `Annotated`."""
    text = field.description or next((note for note in field.metadata if isinstance(note, str)), "")
    default = "required" if field.is_required() else field.get_default(call_default_factory=True)
    if isinstance(default, list):
        default = ", ".join(map(str, default))
    return "" if default in (None, {}) else str(default).lower() if isinstance(default, bool) else str(default), text


def _print_help(sections: Sequence[type[Options]]) -> None:
    print("usage: accelerate launch train.py [--config run.yaml] [--option value ...]")
    print(f"\nOr, for a run that exists:\n{usage()}")
    for section in sections:
        print(f"\n{section.model_config.get('title') or section.__doc__}:")
        for name, field in section.model_fields.items():
            default, text = describe(field)
            print(f"  --{name} {f'[{default}]' if default else ''}".rstrip())
            print(textwrap.fill(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 6), end="\n" if text else "")


def _holds(annotation: Any, kind: type) -> bool:
    if annotation is kind or get_origin(annotation) is kind:
        return True
    return get_origin(annotation) not in (list, dict) and any(_holds(part, kind) for part in get_args(annotation))


def _split(argv: Sequence[str]) -> dict[str, list[str]]:
    """The words after each flag. Every flag is declared as it is met, since the task's are not known yet."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False, prefix_chars="-")
    for flag in {word.partition("=")[0] for word in argv if word.startswith("--") and word.strip("-=")}:
        parser.add_argument(flag, dest=option_name(flag), nargs="*", default=argparse.SUPPRESS)
    flags, strays = parser.parse_known_args(argv)
    if strays:
        raise SurestepError(
            f'"{strays[0]}" is not a flag. Write --name value, or --config {strays[0]} for a YAML file.'
            + (did_you_mean(strays[0], COMMANDS) if strays[0] not in COMMANDS else " A command is the first word.")
        )
    vars(flags).pop("local_rank", None)  # The deepspeed launcher adds it.
    return vars(flags)


def _are_files(words: list[str]) -> bool:
    """And neither name=file nor YAML. A path or a glob may look like those, as year=2026/*.parquet does."""
    path = words[0].partition(":")[0]
    looks_otherwise = words[0].startswith(("{", "[")) or all("=" in word for word in words)
    return not looks_otherwise or os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _flag_value(name: str, words: list[str], field: FieldInfo) -> Any:
    is_list, is_dict = _holds(field.annotation, list), _holds(field.annotation, dict)
    if not words:
        if not _holds(field.annotation, bool):
            raise SurestepError(f"--{name} needs a value. {describe(field)[1]}")
        return True
    if VERBATIM in field.metadata:
        return words
    if FILES in field.metadata and _are_files(words):
        return words if len(words) > 1 else None if words[0].lower() in ("none", "null") else words[0]
    if (is_list or is_dict) and words[0].startswith(("{", "[")):
        return parse_value(" ".join(words), f"--{name}")
    if is_dict and all("=" in word for word in words) and not Path(words[0]).exists():
        pairs = [word.split("=", 1) for word in words]
        if FILES in field.metadata and len(dict(pairs)) < len(pairs):
            raise SurestepError(f"--{name} has a name twice: {' '.join(words)}. Give each set a name of its own.")
        # A value that could also be one path, as val_data's, maps names to paths, and those stay text.
        return {
            key: value if _holds(field.annotation, str) else parse_value(value, f"--{name}") for key, value in pairs
        }
    if len(words) > 1 and not is_list:
        raise SurestepError(f"--{name} takes one value, but got {len(words)}: {' '.join(words)}. Put it in quotes.")
    if len(words) == 1 and words[0].lower() in ("none", "null") and _holds(field.annotation, type(None)):
        return None
    if is_list and not (len(words) == 1 and _holds(field.annotation, str)):
        return [part.strip() for word in words for part in word.split(",") if part.strip()]
    return words[0]


def _over(values: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """Where there are two ways to say one thing, either of them beats the weaker value for the other."""
    beaten = {name for pair in _TWO_WAYS if any(name in stronger for name in pair) for name in pair}
    return {name: value for name, value in values.items() if name not in beaten} | dict(stronger)


def _asked(values: Mapping[str, Any], own: type[Options], near: Path) -> dict[str, Any]:
    """It holds without the YAML file."""
    asked = {name: values[name] for name in values if name in own.model_fields or name not in Command.model_fields}
    task = str(values.get("task") or "causal_lm")
    source = task.rpartition(":")[0]
    is_near = source.endswith(".py") and not Path(source).expanduser().is_file()
    return asked | {"task": f"{near / source}{task[len(source) :]}" if is_near else task}


def parse(argv: Sequence[str], stored: dict[str, Any] | None = None) -> Request:
    """The flags beat the YAML file, and that beats the options that a run has `stored`."""
    flags = _split(["--help" if word == "-h" else word for word in argv])
    if "version" in flags:
        print(f"surestep {__version__}")
        raise SystemExit(0)
    early = {
        name: _flag_value(name, flags[name], Command.model_fields[name]) for name in ("config", "task") if name in flags
    }
    file = Path(early["config"]).expanduser() if early.get("config") else None
    values, places = read_options(file) if file else ({}, {})
    if "config" in values:
        raise SurestepError(f"{places['config']}: one config cannot include another. Put all options in one file.")
    first_words = {name: words[0] if words else True for name, words in flags.items()}
    defaults, fixed, record = options_from_before(values | first_words, BUILT_IN)
    stored, near = stored or {}, file.parent if file else Path()
    function = find_task(str(early.get("task") or (stored | defaults | values).get("task") or "causal_lm"), near)
    own = task_options(function)
    unset = {name for name, field in own.model_fields.items() if field.default is None}
    stored = {name: value for name, value in stored.items() if not (value is None and name in unset)}
    values = _over(stored | defaults, values)
    if "help" in flags:
        _print_help([Command, own, *SECTIONS])
        raise SystemExit(0)

    fields = {**Command.model_fields, **Config.model_fields, **own.model_fields}
    places = dict.fromkeys(values, "the run's record") | dict.fromkeys(defaults, str(record)) | places
    places |= {name: f"--{name}" for name in flags}
    if unknown := [name for name in places if name not in fields]:
        raise SurestepError("\n".join(f"{places[name]}: {explain_unknown_option(name, fields)}" for name in unknown))
    given = Counter(option_name(word.partition("=")[0]) for word in argv if word.startswith("--"))
    for name in flags:
        if given[name] > 1 and FILES in fields[name].metadata:
            log.warning(f"--{name} is given twice, and only the last counts. For several sets, write --{name} a b.")
    values = _over(values, {name: _flag_value(name, words, fields[name]) for name, words in flags.items()})
    values |= {name: value for name, value in fixed.items() if name in own.model_fields}
    note_secrets(values)

    def build(kind: Any) -> Any:
        names = kind.model_fields.keys() - (set() if kind is own else own.model_fields.keys() & NEWER)
        return checked(kind, {name: values[name] for name in values if name in names}, fields, places)

    return Request(build(Command), build(Config), function, dict(build(own)), _asked(values, own, near))
