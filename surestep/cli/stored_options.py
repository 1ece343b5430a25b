"""What the command line takes from the run whose model it scores or uses. Nothing here imports torch.

The allow-list for options that `--predict` and `--eval_only` take from a run's or an export's records.

Such a folder may come from anyone, so its records may choose a built-in task and plain settings, and nothing that runs
code or writes a file. Whatever is not listed here is refused, unless the user gives that option.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ..config import Config
from ..config.secrets import HIDDEN
from ..config.types import as_meant, switch_or_text
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoints
from ..storage.files import read_json
from ..storage.run_directory import RUN, RunDirectory, export_record

log = WrappedLogger(__name__)


Rule = Callable[[object], bool]

# The options that say how a trained model is to be fed and read. An export keeps them.
OF_USE = (
    "task", "max_length", "max_target_length", "truncation", "text_column", "label_column", "prompt_column",
    "completion_column", "source_column", "target_column", "chosen_column", "rejected_column", "separator", "as_chat",
    "max_new_tokens", "generation_kwargs", "loss_type", "beta", "simpo_gamma",
)  # fmt: skip
OF_THE_ENGINE = (
    "init_from", "seed", "mixed_precision", "batch_size", "batch_tokens", "eval_batch_size", "drop_last", "max_steps",
    "chunked_loss",
)  # fmt: skip
OF_DATA = ("train_data", "val_data", "train_weights", "class_weights", "answer_pattern", "sample_prompts")
SWITCHES_OF_DATA = ("streaming", "eval_generate")
# The values of these options are checked later, by their types, as a flag's value is.
_ALLOWED = {
    *OF_USE, *OF_THE_ENGINE, *OF_DATA, *SWITCHES_OF_DATA, "model", "model_kwargs", "val_share", "encoding", "packing",
    "shuffle_buffer", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "lora_export", "lora_args", "quantize",
    "layers", "heads", "width", "dropout", "sample_tokens", "chat_template", "add_tokens", "label_smoothing", "problem",
    "prefix", "source_lang", "target_lang",
}  # fmt: skip
# These are left out without an error, since they cannot change a prediction.
_IGNORED = ("test_data", "push_to_hub", "predict_to", "config")
_IGNORED_BY_LOADER = ("cache_dir", "offload_folder", "force_download", "token", "use_auth_token")

# A number is allowed under a name with one of these words. Under any other name it could turn a switch on.
_QUANTITIES = {
    "alpha", "beta", "bias", "capacity", "clip", "coef", "cutoff", "d", "dim", "distance", "drop", "dropout", "eps",
    "epsilon", "experts", "factor", "freq", "heads", "id", "ids", "index", "inner", "layer", "layerdrop", "layers",
    "len", "length", "max", "min", "multiplier", "n", "noise", "num", "p", "pct", "pdrop", "penalty", "prob",
    "probability", "r", "range", "rank", "rate", "ratio", "scalar", "scale", "scaling", "size", "softcapping", "std",
    "temperature", "theta", "threshold", "tokens", "top", "tp", "weight", "window",
}  # fmt: skip


def _is_switch(value: object) -> bool:
    return as_meant(value) in (True, False, None)


def _is_numeric(value: object) -> bool:
    value = as_meant(value)
    return all(map(_is_numeric, value)) if isinstance(value, list) else value is None or isinstance(value, int | float)


def _is_data(value: object) -> bool:
    """Accept any value, for a setting that the library only reads as names or numbers."""
    return True


def _one_of(*choices: object) -> Rule:
    return lambda value: as_meant(value) in choices


def _matches(pattern: str) -> Rule:
    return lambda value: not isinstance(value, list | dict) and bool(re.fullmatch(pattern, str(value)))


def _all(rule: Rule, *names: str) -> dict[str, Rule]:
    return dict.fromkeys(names, rule)


_NESTED: dict[str, dict[str, Rule]] = {
    "model_kwargs": {
        **_all(_one_of(False, None), "trust_remote_code", "use_kernels"),
        "weights_only": _one_of(True),
        "attn_implementation": _matches(r"None|eager|sdpa|flex_attention|flash_attention_\d"),
        "experts_implementation": _one_of(None, "eager", "batched_mm", "grouped_mm"),
        "device_map": _matches(r"None|auto|cpu|cuda(:\d+)?"),
        **_all(_matches(r"(torch\.)?\w+"), "dtype", "torch_dtype"),
        **_all(_matches(r"(?!/|.*\.\.)[\w./+-]*"), "revision", "subfolder", "variant"),
        **_all(
            _matches(r"\w+"), "problem_type", "hidden_act", "hidden_activation", "activation", "activation_function",
            "position_embedding_type", "classifier_pooling",
        ),
        **_all(_is_data, "id2label", "label2id", "rope_scaling", "rope_parameters", "layer_types"),
        **_all(
            _is_switch, "local_files_only", "use_safetensors", "low_cpu_mem_usage", "ignore_mismatched_sizes",
            "use_cache", "return_dict", "output_hidden_states", "output_attentions", "output_router_logits",
            "tie_word_embeddings", "is_decoder", "reference_compile",
        ),
    },
    "generation_kwargs": {
        **_all(_is_switch, "do_sample", "use_cache", "renormalize_logits", "remove_invalid_values", "token_healing"),
        "early_stopping": _one_of(True, False, None, "never"),
        "cache_implementation": _one_of(None, "dynamic", "static", "offloaded"),
        "stop_strings": _is_data,
    },
    "lora_args": {
        **_all(_is_switch, "use_dora", "use_rslora", "fan_in_fan_out", "ensure_weight_tying"),
        **_all(_matches(r"\w+"), "bias", "init_lora_weights", "task_type"),
        **_all(
            _is_data, "target_modules", "exclude_modules", "modules_to_save", "target_parameters", "layers_pattern",
            "rank_pattern", "alpha_pattern", "trainable_token_indices",
        ),
    },
}  # fmt: skip


def _plain_entries(option: str, entries: object, file: Path) -> dict[str, object]:
    """Check the entries of an option that is handed on to a library, and return those that are to be used."""
    if not isinstance(entries, dict):
        raise SurestepError(f"{file}: {option} should be a JSON object. Correct the file, or give --{option}.")
    plain: dict[str, object] = {}
    for name, value in entries.items():
        if option == "model_kwargs" and (value == HIDDEN or name in _IGNORED_BY_LOADER):
            log.info(f"{file}: {name} in {option} is not used. If it is needed, give --{option}.")
            continue
        rule = _NESTED[option].get(name)
        if rule is None and _QUANTITIES.intersection(name.split("_")):
            rule = _is_numeric
        if rule is None or not rule(value):
            raise SurestepError(
                f"{file} sets {name!r} in {option}, and a stored option may hold only plain settings. Give --{option} "
                f"yourself, with all the entries that you trust, or --{option} none."
            )
        plain[name] = value
    return plain


def plain_options(
    stored: Mapping[str, object], file: Path, given: Collection[str], built_in: Collection[str]
) -> dict[str, object]:
    """Return the options from `file` that are to be used, and refuse any that is not plain.

    Args:
        stored: The options as the file has them.
        file: The record that they were read from, for messages.
        given: The names of the options that the user gave. The stored values of these are not looked at.
        built_in: The names of the built-in tasks.
    """
    plain: dict[str, object] = {}
    for name, value in stored.items():
        if name in given or name in _IGNORED:
            continue
        if name not in _ALLOWED:
            raise SurestepError(
                f"{file} sets {name!r}, which is not taken from a stored record. Give --{name} yourself, or remove it "
                "from the file."
            )
        if name == "task" and not (isinstance(value, str) and value in built_in):
            raise SurestepError(
                f"{file} names the task {value!r}, which is not built in. If you trust its code, give --task yourself."
            )
        plain[name] = _plain_entries(name, value, file) if name in _NESTED and value is not None else value
    return plain


_OF_THE_LOSS = ("task", "loss_type", "beta", "simpo_gamma")

# The JSON types of what is read from each record. A key may be missing, and a tuple holds alternatives.
_USE = {
    "options": {"task": str}, "labels": (list, None), "exported": (list, None), "stops": [int], "texts": [int],
    "answers": dict, "problem": str,
}  # fmt: skip
_STAMP = {"step": int, "run": {"id": str, "rewinds": [int]}}
_SHAPES = {
    RUN: {"config": {"task": str}, "id": str, "rewinds": [int], "launches": [dict], "ending": (dict, None)},
    checkpoints.RECORD: {**_STAMP, checkpoints.USE: _USE},
    checkpoints.STATE: {**_STAMP, "task": ({checkpoints.USE: _USE}, None)},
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
    for file in (folder / RUN, folder / "best" / checkpoints.RECORD, folder / "final" / checkpoints.RECORD):
        _read_record(file)
    try:
        held = RunDirectory(folder)
        return next((path for path in reversed(held.checkpoints) if held.states[path]), folder)
    except (AttributeError, KeyError, TypeError):
        raise _malformed(folder, f"its {RUN} or a checkpoint's {checkpoints.STATE} does not identify the run") from None


def _stored_use(place: object) -> tuple[Mapping[str, Any], Path]:
    """Return what `use_at` does, and the file that it comes from."""
    path = Path(str(place)).expanduser()
    if not place or not path.is_dir():
        return {}, path
    if found := _read_record(path / checkpoints.RECORD).get(checkpoints.USE):
        return found, path / checkpoints.RECORD
    saved = path if checkpoints.read_state(path) else _newest_checkpoint(path)
    state = _read_record(saved / checkpoints.STATE) if checkpoints.read_state(saved) else {}
    if found := (state.get("task") or {}).get(checkpoints.USE):
        return found, saved / checkpoints.STATE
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
