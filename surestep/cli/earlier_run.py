"""What the command line takes from the run whose model it scores or uses. Nothing here imports torch."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..config.options import Config
from ..config.types import switch_or_text
from ..errors import SurestepError
from ..storage import checkpoint
from ..storage.files import read_json
from ..storage.holdings import Holdings, export_record

# The options that say how a trained model is to be fed and read. An export keeps them.
OF_USE = (
    "task", "max_length", "max_target_length", "truncation", "text_column", "label_column", "prompt_column",
    "completion_column", "source_column", "target_column", "chosen_column", "rejected_column", "separator", "as_chat",
    "max_new_tokens", "generation_kwargs", "loss_type", "beta", "simpo_gamma",
)  # fmt: skip
_OF_THE_LOSS = ("task", "loss_type", "beta", "simpo_gamma")
_OF_THE_ENGINE = (
    "init_from", "seed", "mixed_precision", "batch_size", "batch_tokens", "eval_batch_size", "drop_last", "max_steps",
    "chunked_loss",
)  # fmt: skip
_OF_DATA = ("train_data", "val_data", "train_weights", "class_weights", "answer_pattern", "sample_prompts")
_SWITCHES_OF_DATA = ("streaming", "eval_generate")


def use_at(place: Any) -> Mapping[str, Any]:
    """Of an export, a checkpoint or a run folder. From an older release's export, only the labels are known."""
    path = Path(str(place)).expanduser()
    if not place or not path.is_dir():
        return {}
    state = checkpoint.read_state(path) or Holdings(path).newest_state()
    if found := export_record(path).get(checkpoint.USE) or (state.get("task") or {}).get(checkpoint.USE):
        return found
    configs = (read_json(folder / "config.json") for folder in (path, path / "best", path / "final"))
    by_number: dict[str, str] = next((each["id2label"] for each in configs if "id2label" in each), {})
    return {"exported": [by_number[number] for number in sorted(by_number, key=int)]} if by_number else {}


def _of_the_run(work_dir: Path, stored: dict[str, Any], model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    is_another = model not in (None, stored["model"]) and export_record(Path(str(model)).expanduser())
    if is_another and Path(str(model)).expanduser().resolve() != Path(str(stored["model"])).resolve():
        raise SurestepError(f"work_dir {work_dir} and model {model} are both trained models. Give only one to predict.")
    if isinstance(stored.get("model_kwargs"), dict):  # A secret was not written down.
        stored["model_kwargs"] = {key: value for key, value in stored["model_kwargs"].items() if value != "***"}
    defaults = {name: value for name, value in stored.items() if name not in Config.model_fields}
    of_engine = {name: stored[name] for name in _OF_THE_ENGINE if name in stored}  # An older run lacks some.
    defaults |= {name: value for name, value in of_engine.items() if value != Config.model_fields[name].default}
    fixed: dict[str, Any] = {"test_data": None, "push_to_hub": None}
    if stored["model"] and "options" in use_at(work_dir):  # The small GPT's tokens come from its data.
        fixed |= dict.fromkeys(_OF_DATA) | dict.fromkeys(_SWITCHES_OF_DATA, False)
        defaults.pop("val_share", None)
    return defaults, fixed


def options_from_before(given: Mapping[str, Any], built_in: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """For a built-in task: the options that hold unless the user gives others, and those that hold in any case.

    `given` has the user's predict, eval_only, task, model and work_dir.
    """
    work_dir, task = Path(str(given.get("work_dir"))).expanduser(), given.get("task")
    eval_only = switch_or_text(given.get("eval_only"))
    stored = read_json(work_dir / "run.json").get("config", {}) if given.get("work_dir") else {}
    if given.get("predict") and stored.get("task") in built_in:
        if task not in (None, stored["task"]) and task in built_in:
            raise SurestepError(f"task is {task}, but {work_dir} holds a run of {stored['task']}. Leave it out.")
        return _of_the_run(work_dir, stored, given.get("model")) if task in (None, stored["task"]) else ({}, {})
    if stored or not (given.get("predict") or eval_only):
        return {}, {}
    scored = eval_only if isinstance(eval_only, str) else given.get("model")
    options = use_at(scored).get("options", {})
    if not options or task not in (None, options["task"]):
        return {}, {}
    if given.get("predict"):
        return dict(options), {}
    return {name: options[name] for name in _OF_THE_LOSS} if task == "preference" else {}, {}
