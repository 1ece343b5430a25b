"""How option values are read and checked, wherever they come from: keywords, YAML or flags."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from .errors import SurestepError, did_you_mean

# transformers' TrainingArguments (and a few usual guesses), and what to write in their place.
THEIR_NAMES = {
    "adam_beta1": "optimizer_args",
    "adam_beta2": "optimizer_args",
    "adam_epsilon": "optimizer_args",
    "bf16": "mixed_precision",
    "dataloader_drop_last": "drop_last",
    "dataloader_num_workers": "num_workers",
    "epochs": "num_epoch",
    "eval_steps": "eval_step",
    "evaluation_strategy": "eval_strategy",
    "fp16": "mixed_precision",
    "greater_is_better": "monitor_mode",
    "learning_rate": "lr",
    "logging_dir": "tb_logdir",
    "logging_steps": "log_step",
    "lr_scheduler_kwargs": "lr_scheduler_args",
    "lr_scheduler_type": "lr_scheduler",
    "metric_for_best_model": "monitor",
    "model_name_or_path": "model",
    "num_train_epochs": "num_epoch",
    "optim": "optimizer",
    "optim_args": "optimizer_args",
    "output_dir": "work_dir",
    "per_device_eval_batch_size": "eval_batch_size",
    "per_device_train_batch_size": "batch_size",
    "report_to": "log_to",
    "resume_from_checkpoint": "resume",
    "save_steps": "save_step",
    "train_file": "train_data",
    "validation_file": "val_data",
}


def whole(value: Any) -> Any:
    """Read `1e4` as 10000, and keep `true` from passing as 1."""
    if isinstance(value, bool):
        raise ValueError("should be a whole number")
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value.strip()):
        return float(value)
    return value


def word(**aliases: str) -> BeforeValidator:
    """A choice, read in any case and under other usual spellings."""

    def read(value: Any) -> Any:
        if value is None:
            raise ValueError("should not be empty")
        text = str(value).strip().lower()
        return aliases.get(text, text)

    return BeforeValidator(read)


def switch_or_text(value: Any) -> Any:
    switches = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    return switches.get(str(value).lower(), value)


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [] if value is None else value if isinstance(value, Iterable) else [value]


def _seconds(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(r"\s*[\d.]+\s*", value):
        return value
    pattern = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"
    if not re.fullmatch(f"(?:{pattern})+", value.strip().lower()):
        raise ValueError("should be a time such as 90s, 45m, 3h50m or 2d")
    unit = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(float(number) * unit[letter] for number, letter in re.findall(pattern, value.lower()))


def _path(value: Any) -> Any:
    if isinstance(value, Path) or (isinstance(value, str) and value.startswith("~")):
        return str(Path(value).expanduser())
    return value


Item = TypeVar("Item")
Count = Annotated[int, Field(ge=1), BeforeValidator(whole)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(whole)]
Positive = Annotated[float, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds)]
Place = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
Several = Annotated[list[Item], BeforeValidator(_listed)]


class Options(BaseModel):
    """A set of options. A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )


def unknown_option(name: str, known: Iterable[str]) -> str:
    if name in THEIR_NAMES:
        return f'"{name}" is not a surestep option; ours is called "{THEIR_NAMES[name]}".'
    return f'"{name}" is not an option.{did_you_mean(name, known) or " `--help` lists them."}'


Checked = TypeVar("Checked")


def checked(
    build: Callable[..., Checked], values: Mapping[str, Any], known: Iterable[str], places: Mapping[str, str]
) -> Checked:
    """Build options from `values`, or raise one error that lists every fault with its place."""
    try:
        return build(**values)
    except ValidationError as failure:
        faults: dict[str, str] = {}
        for error in failure.errors():
            path = [str(part) for part in error["loc"]]
            name = path[0] if path else ""
            reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if error["type"] == "extra_forbidden":
                fault = unknown_option(name, known) if len(path) == 1 else f'{name} has no setting "{path[-1]}".'
            elif error["type"] == "missing" and len(path) == 1:
                fault = f"{name} is required: give --{name}, or set it in the config."
            else:
                fault = f"{name} is {values.get(name)!r}, but {reason}." if name else reason
            # A union reports once for each of its members: the first says enough.
            faults.setdefault(name, f"{places[name]}: {fault}" if name in places else fault)
        raise SurestepError("\n".join(faults.values())) from None
