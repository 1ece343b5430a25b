"""What the command line takes from the run whose model it scores or uses. Nothing here imports torch."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..config.options import Config
from ..config.types import switch_or_text
from ..errors import SurestepError
from ..storage import checkpoint
from ..storage.files import read_json
from ..storage.holdings import RUN, Holdings, export_record
from .stored_options import OF_DATA, OF_THE_ENGINE, SWITCHES_OF_DATA, plain_options

_OF_THE_LOSS = ("task", "loss_type", "beta", "simpo_gamma")

# The JSON types of what is read from each record. A key may be missing, and a tuple holds alternatives.
_USE = {
    "options": {"task": str}, "labels": (list, None), "exported": (list, None), "stops": [int], "texts": [int],
    "answers": dict, "problem": str,
}  # fmt: skip
_STAMP = {"step": int, "run": {"id": str, "rewinds": [int]}}
_SHAPES = {
    RUN: {"config": {"task": str}, "id": str, "rewinds": [int], "launches": [dict], "ending": (dict, None)},
    checkpoint.RECORD: {**_STAMP, checkpoint.USE: _USE},
    checkpoint.STATE: {**_STAMP, "task": ({checkpoint.USE: _USE}, None)},
}


def _wrong_type(value: object, shape: object, name: str = "") -> str | None:
    """Return the name of the first entry whose type differs from `shape`, or None if there is none."""
    if isinstance(shape, tuple):
        faults = [_wrong_type(value, choice, name) for choice in shape]
        return faults[0] if all(faults) else None
    if isinstance(shape, dict) and isinstance(value, dict):
        faults = [_wrong_type(value[key], shape[key], f"{name}.{key}".lstrip(".")) for key in shape if key in value]
    elif isinstance(shape, list) and isinstance(value, list):
        faults = [_wrong_type(item, shape[0], name) for item in value]
    else:
        fits = isinstance(value, shape) if isinstance(shape, type) else value is None and shape is None
        return None if fits else name or "its content"
    return next(filter(None, faults), None)


def _malformed(file: Path, fault: str) -> SurestepError:
    return SurestepError(f"{file} is malformed: {fault}. Correct it, or restore it from a copy.")


def _read_record(file: Path) -> dict[str, Any]:
    """Read a record and check its types. One that is missing or cut off counts as empty, as it does elsewhere."""
    try:
        record = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    if name := _wrong_type(record, _SHAPES[file.name]):
        raise _malformed(file, f"{name} has the wrong JSON type")
    return record


def _newest_checkpoint(folder: Path) -> Path:
    """Return a run folder's newest whole checkpoint, or else the folder itself."""
    for file in (folder / RUN, folder / "best" / checkpoint.RECORD, folder / "final" / checkpoint.RECORD):
        _read_record(file)
    try:
        held = Holdings(folder)
        return next((path for path in reversed(held.checkpoints) if held.states[path]), folder)
    except (AttributeError, KeyError, TypeError):
        raise _malformed(folder, f"its {RUN} or a checkpoint's {checkpoint.STATE} does not identify the run") from None


def _stored_use(place: object) -> tuple[Mapping[str, Any], Path]:
    """Return what `use_at` does, and the file that it comes from."""
    path = Path(str(place)).expanduser()
    if not place or not path.is_dir():
        return {}, path
    if found := _read_record(path / checkpoint.RECORD).get(checkpoint.USE):
        return found, path / checkpoint.RECORD
    saved = path if checkpoint.read_state(path) else _newest_checkpoint(path)
    state = _read_record(saved / checkpoint.STATE) if checkpoint.read_state(saved) else {}
    if found := (state.get("task") or {}).get(checkpoint.USE):
        return found, saved / checkpoint.STATE
    for file in (folder / "config.json" for folder in (path, path / "best", path / "final")):
        if by_number := read_json(file).get("id2label"):
            if not isinstance(by_number, dict) or not all(number.lstrip("-").isdecimal() for number in by_number):
                raise _malformed(file, "id2label should map numbers to labels")
            return {"exported": [by_number[number] for number in sorted(by_number, key=int)]}, file
    return {}, path


def use_at(place: object) -> Mapping[str, Any]:
    """Return how to use the model of an export, a checkpoint or a run folder. An older export has only its labels."""
    return _stored_use(place)[0]


def _of_the_run(work_dir: Path, stored: dict[str, Any], model: object) -> tuple[dict[str, Any], dict[str, Any]]:
    own_model = stored.get("model")
    is_another = model not in (None, own_model) and export_record(Path(str(model)).expanduser())
    if is_another and Path(str(model)).expanduser().resolve() != Path(str(own_model)).resolve():
        raise SurestepError(f"work_dir {work_dir} and model {model} are both trained models. Give only one to predict.")
    defaults = {name: value for name, value in stored.items() if name not in Config.model_fields}
    of_engine = {name: stored[name] for name in OF_THE_ENGINE if name in stored}  # An older run lacks some.
    defaults |= {name: value for name, value in of_engine.items() if value != Config.model_fields[name].default}
    fixed: dict[str, Any] = {"test_data": None, "push_to_hub": None}
    if "options" in use_at(work_dir) and own_model:  # The small GPT's tokens come from its data.
        fixed |= dict.fromkeys(OF_DATA) | dict.fromkeys(SWITCHES_OF_DATA, False)
        defaults.pop("val_share", None)
    return defaults, fixed


def _stored_options(given: Mapping[str, Any], built_in: Collection[str]) -> tuple[dict[str, Any], dict[str, Any], Path]:
    """Return the stored options that apply, not yet checked, then the fixed options, then the former's file."""
    work_dir, task = Path(str(given.get("work_dir"))).expanduser(), given.get("task")
    file = work_dir / RUN
    stored = _read_record(file).get("config", {}) if given.get("work_dir") else {}
    if given.get("predict") and "task" in stored:
        if stored["task"] not in built_in:
            return {"task": stored["task"]}, {}, file
        if task in (None, stored["task"]):
            return *_of_the_run(work_dir, stored, given.get("model")), file
        if str(task) in built_in:
            raise SurestepError(f"task is {task}, but {work_dir} holds a run of {stored['task']}. Leave it out.")
    if stored:
        return {}, {}, file
    eval_only = switch_or_text(given.get("eval_only"))
    use, file = _stored_use(eval_only if isinstance(eval_only, str) else given.get("model"))
    options = use.get("options", {})
    if options and "task" not in options:
        raise _malformed(file, "its options name no task")
    if not options or task not in (None, options["task"]):
        return {}, {}, file
    if given.get("predict"):
        return options, {}, file
    return {name: options[name] for name in _OF_THE_LOSS if name in options and task == "preference"}, {}, file


def options_from_before(
    given: Mapping[str, Any], built_in: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any], Path | None]:
    """Return the stored options that the user did not give, the options that hold in any case, and the record's file.

    `given` has every option of the user's flags and YAML file. All stored options pass through `plain_options`.
    """
    if not (given.get("predict") or switch_or_text(given.get("eval_only"))):
        return {}, {}, None
    stored, fixed, file = _stored_options(given, built_in)
    return plain_options(stored, file, given, built_in), fixed, file
