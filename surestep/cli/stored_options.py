"""Reads the options that `--predict` and `--eval_only` take from a run directory, a checkpoint or an exported model.

Such a folder may be untrusted. So its JSON files ("records") may choose a built-in task and plain settings, but nothing
that runs code or writes a file. Every stored option is checked against the allow-list in this module. One that is not
listed is an error, unless the user overrides it. The JSON types of the keys that are used here are checked as well, so
that a hand-edited file gets a clear error.

An "export" is a folder in which surestep has saved a model for inference, such as a run's best/ or final/.

Nothing here imports torch.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..config import Config
from ..config.secrets import HIDDEN
from ..config.types import parse_bool_or_text, parse_literal
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoints, relative_paths
from ..storage.files import read_json
from ..storage.records import CheckpointState, InferenceConfig
from ..storage.run_directory import RUN_FILE, RunDirectory, read_export_record

log = WrappedLogger(__name__)

# The options that say how a trained model's inputs are encoded and its outputs are read. An export keeps them.
INFERENCE_OPTIONS = (
    "task", "max_length", "max_target_length", "truncation", "text_column", "label_column", "prompt_column",
    "completion_column", "source_column", "target_column", "chosen_column", "rejected_column", "separator", "as_chat",
    "max_new_tokens", "generation_kwargs", "loss_type", "beta", "simpo_gamma", "allow_unused",
)  # fmt: skip
# The Trainer options that `--predict` takes from a run.
_ENGINE_OPTIONS = (
    "init_from", "seed", "mixed_precision", "batch_size", "batch_tokens", "eval_batch_size", "drop_last", "max_steps",
    "chunked_loss",
)  # fmt: skip
# The options that only concern the training and validation data. `--predict` unsets them, so that those files are not
# read, unless the model cannot be built without them.
_DATA_OPTIONS = ("train_data", "val_data", "train_weights", "class_weights", "answer_pattern", "sample_prompts")
_BOOLEAN_DATA_OPTIONS = ("streaming", "eval_generate")
# The options that define the preference task's loss. They are all that `--eval_only` takes from a record.
_PREFERENCE_LOSS_OPTIONS = ("task", "loss_type", "beta", "simpo_gamma")
# The options of a built-in task's run that may hold relative paths.
_PATH_OPTIONS = ("model", "init_from", "chat_template", "train_data", "val_data", "test_data")


@dataclass(frozen=True)
class ModelOptions:
    """The options that come with a trained model."""

    defaults: dict[str, object] = field(default_factory=dict)  # The user's own options take priority over these.
    overrides: dict[str, object] = field(default_factory=dict)  # These take priority over the user's options.
    file: Path | None = None  # The record that `defaults` come from.


def is_inference(user_options: Mapping[str, object]) -> bool:
    """Return whether the options ask for `--predict` or `--eval_only`."""
    return bool(user_options.get("predict") or parse_bool_or_text(user_options.get("eval_only")))


def load_model_options(user_options: Mapping[str, object], built_in_tasks: Collection[str]) -> ModelOptions:
    """Return the options that come with the model that `--predict` or `--eval_only` is to use.

    For any other command there are none. `user_options` holds every option of the user's flags and YAML file.
    """
    if not is_inference(user_options):
        return ModelOptions()
    unchecked = _read_run_options(user_options, built_in_tasks) or _read_export_options(user_options)
    assert unchecked.file is not None
    return replace(unchecked, defaults=filter_options(unchecked.defaults, unchecked.file, user_options, built_in_tasks))


def locate_paths(values: Mapping[str, object], user_options: Mapping[str, object]) -> dict[str, object]:
    """Return those of the option `values` that hold the run's own paths, as they are seen from the current directory.

    The user may have repeated such a path, as by giving the run's YAML file. It is then only looked up from the run's
    directory if it does not exist in the current one.
    """
    eval_only = parse_bool_or_text(user_options.get("eval_only"))
    folders = [eval_only if isinstance(eval_only, str) else None, user_options.get("work_dir")]
    paths = [Path(str(folder)).expanduser() for folder in folders if folder]
    runs = [relative_paths.find_enclosing_run(path) for path in paths if path.exists()]
    run = next(filter(None, runs), None)
    if run is None:
        return {}
    stored = _read_record(run / RUN_FILE).get("config", {})

    def locate(value: object, is_users: bool) -> object:
        if isinstance(value, list):
            return [locate(item, is_users) for item in value]
        if isinstance(value, dict):
            return {key: locate(item, is_users) for key, item in value.items()}
        if not isinstance(value, str) or (is_users and relative_paths.exists(value)):
            return value
        return relative_paths.locate(value, run)

    names = [name for name in _PATH_OPTIONS if values.get(name) and values[name] == stored.get(name)]
    located = {name: locate(values[name], name in user_options) for name in names}
    if "model" in located:
        relative_paths.check_not_lost(str(located["model"]), run)
    return located


def read_inference_config(location: object) -> InferenceConfig:
    """Return what is needed to use the model in an export, a checkpoint or a run directory.

    A folder with no such record gives at most the labels in its config.json. Anything that is not a folder, such as
    None or the name of a model on the Hub, gives nothing.
    """
    return _locate_inference_config(location)[0]


def read_newest_state(location: str) -> CheckpointState:
    """Return the state of the newest checkpoint of the run that `location` is or lies in, or else its own, if any."""
    path = Path(location).expanduser()
    if not path.is_dir():
        return {}
    checkpoint = _find_newest_checkpoint(relative_paths.find_enclosing_run(path) or path)
    _read_record(checkpoint / checkpoints.STATE_FILE)  # This checks its types.
    return checkpoints.read_state(checkpoint)


# Finding the stored options


def _read_run_options(user_options: Mapping[str, object], built_in_tasks: Collection[str]) -> ModelOptions | None:
    """Return the options from the run.json in `work_dir`, or None if the user has named no run."""
    work_dir = Path(str(user_options.get("work_dir"))).expanduser()
    file = work_dir / RUN_FILE
    stored = _read_record(file).get("config", {}) if user_options.get("work_dir") else {}
    if not stored:
        return None
    if user_options.get("predict") and "task" in stored:
        task = user_options.get("task")
        if stored["task"] not in built_in_tasks:  # The allow-list refuses this task, unless the user names one.
            return ModelOptions({"task": stored["task"]}, file=file)
        if task in (None, stored["task"]):
            _check_one_trained_model(work_dir, stored.get("model"), user_options.get("model"))
            return _select_for_predict(work_dir, stored)
        if str(task) in built_in_tasks:
            raise SurestepError(f"task is {task}, but {work_dir} holds a run of {stored['task']}. Leave it out.")
    return ModelOptions(file=file)


def _check_one_trained_model(work_dir: Path, base_model: object, user_model: object) -> None:
    """Raise an error if both `--work_dir` and `--model` name a trained model, since it is unclear which one to use.

    A `--model` that is an export is accepted only if it is `base_model`, the model that the run started from.
    """
    if user_model in (None, base_model):
        return
    path = Path(str(user_model)).expanduser()
    base_path = Path(relative_paths.locate(str(base_model), work_dir))
    if read_export_record(path) and path.resolve() != base_path.resolve():
        raise SurestepError(
            f"work_dir {work_dir} and model {user_model} are both trained models. Give only one to predict."
        )


def _select_for_predict(work_dir: Path, stored: Mapping[str, object]) -> ModelOptions:
    """Return the options with which a run's built-in task is built again for predicting."""
    defaults = {name: value for name, value in stored.items() if name not in Config.model_fields}
    for name in _ENGINE_OPTIONS:
        if name in stored and stored[name] != Config.model_fields[name].default:
            defaults[name] = stored[name]
    overrides: dict[str, object] = {"test_data": None, "push_to_hub": None}
    # The training data is still needed in two cases: if the run has stored no `InferenceConfig`, and if it has no
    # `model`, because it trains the built-in character-level GPT, which takes its vocabulary from the data.
    if "options" in read_inference_config(work_dir) and stored.get("model"):
        overrides |= dict.fromkeys(_DATA_OPTIONS, None) | dict.fromkeys(_BOOLEAN_DATA_OPTIONS, False)
        defaults.pop("val_share", None)
        defaults.pop("quotes", None)  # It describes the run's own files.
    return ModelOptions(defaults, overrides, work_dir / RUN_FILE)


def _read_export_options(user_options: Mapping[str, object]) -> ModelOptions:
    """Return the options that are stored with the weights at the path of `--eval_only`, or else of `--model`."""
    eval_only = parse_bool_or_text(user_options.get("eval_only"))
    location = eval_only if isinstance(eval_only, str) else user_options.get("model")
    inference_config, file = _locate_inference_config(location)
    options = inference_config.get("options", {})
    if options and "task" not in options:
        raise _malformed_error(file, "its options name no task")
    task = user_options.get("task")
    if not options or task not in (None, options["task"]):
        return ModelOptions(file=file)
    if user_options.get("predict"):
        return ModelOptions(options, file=file)
    if task == "preference":
        return ModelOptions({name: options[name] for name in _PREFERENCE_LOSS_OPTIONS if name in options}, file=file)
    return ModelOptions(file=file)


def _locate_inference_config(location: object) -> tuple[InferenceConfig, Path]:
    """Return the result of `read_inference_config`, and the file that it comes from."""
    path = Path(str(location)).expanduser()
    if not location or not path.is_dir():
        return {}, path

    # The records keep the `InferenceConfig` under the key "use". Each file is read twice: by `_read_record`, which
    # checks its types, and then by the usual reader, which converts an older format.
    if _read_record(path / checkpoints.EXPORT_RECORD_FILE).get("use"):
        return read_export_record(path)["use"], path / checkpoints.EXPORT_RECORD_FILE

    checkpoint = path if checkpoints.read_state(path) else _find_newest_checkpoint(path)
    state = _read_record(checkpoint / checkpoints.STATE_FILE) if checkpoints.read_state(checkpoint) else {}
    if (state.get("task") or {}).get("use"):
        return checkpoints.read_state(checkpoint)["task"]["use"], checkpoint / checkpoints.STATE_FILE

    for folder in (path, path / "best", path / "final"):
        file = folder / "config.json"
        id2label = read_json(file).get("id2label")
        if id2label:
            if not isinstance(id2label, dict) or not all(index.removeprefix("-").isdecimal() for index in id2label):
                raise _malformed_error(file, "id2label should map numbers to labels")
            # "exported" is the key for the labels as the model's id2label names them.
            return {"exported": [id2label[index] for index in sorted(id2label, key=int)]}, file
    return {}, path


def _find_newest_checkpoint(folder: Path) -> Path:
    """Return a run directory's newest checkpoint that has a readable state.json, or else `folder` itself."""
    for file in (
        folder / RUN_FILE,
        folder / "best" / checkpoints.EXPORT_RECORD_FILE,
        folder / "final" / checkpoints.EXPORT_RECORD_FILE,
    ):
        _read_record(file)  # RunDirectory trusts these files, so their types are checked first.
    try:
        directory = RunDirectory(folder)
        return next((path for path in reversed(directory.checkpoints) if directory.states[path]), folder)
    except (AttributeError, KeyError, TypeError):
        problem = f"its {RUN_FILE} or a checkpoint's {checkpoints.STATE_FILE} does not identify the run"
        raise _malformed_error(folder, problem) from None


# The allow-list

# The values of these options are validated later, by their types, just as a flag's value is.
_ALLOWED_OPTIONS = {
    *INFERENCE_OPTIONS, *_ENGINE_OPTIONS, *_DATA_OPTIONS, *_BOOLEAN_DATA_OPTIONS, "model", "model_kwargs", "val_share",
    "encoding", "packing", "shuffle_buffer", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "lora_export",
    "lora_args", "quantize", "layers", "heads", "width", "dropout", "sample_tokens", "chat_template", "add_tokens",
    "keep_overlap", "label_smoothing", "problem", "prefix", "source_lang", "target_lang",
    "exact_labels", "decimal_mark", "list_targets", "quotes",
}  # fmt: skip
# These are left out without an error, since they cannot change a prediction.
_IGNORED_OPTIONS = ("test_data", "push_to_hub", "predict_to", "config")
_IGNORED_MODEL_KWARGS = ("cache_dir", "offload_folder", "force_download", "token", "use_auth_token")

# A keyword argument that `_KWARGS_RULES` does not list may be a number if its name has one of these words. Under other
# names numbers are refused, because a library would take 1 for True, as in `trust_remote_code=1`.
_NUMERIC_WORDS = {
    "alpha", "beta", "bias", "capacity", "clip", "coef", "cutoff", "d", "dim", "distance", "drop", "dropout", "eps",
    "epsilon", "experts", "factor", "freq", "heads", "id", "ids", "index", "inner", "layer", "layerdrop", "layers",
    "len", "length", "max", "min", "multiplier", "n", "noise", "num", "p", "pct", "pdrop", "penalty", "prob",
    "probability", "r", "range", "rank", "rate", "ratio", "scalar", "scale", "scaling", "size", "softcapping", "std",
    "temperature", "theta", "threshold", "tokens", "top", "tp", "weight", "window",
}  # fmt: skip

Rule = Callable[[object], bool]  # It returns whether a stored value is allowed.


def _is_boolean(value: object) -> bool:
    return parse_literal(value) in (True, False, None)


def _is_numeric(value: object) -> bool:
    value = parse_literal(value)
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    return value is None or isinstance(value, int | float)


def _allow_any(value: object) -> bool:
    """Accept any value, for a setting that the library only reads as names or numbers."""
    return True


def _allow_one_of(*choices: object) -> Rule:
    return lambda value: parse_literal(value) in choices


def _allow_pattern(pattern: str) -> Rule:
    return lambda value: not isinstance(value, list | dict) and bool(re.fullmatch(pattern, str(value)))


def _same_rule_for(rule: Rule, *names: str) -> dict[str, Rule]:
    return dict.fromkeys(names, rule)


# For each option that is passed on to a library as keyword arguments, the rule for each argument.
_KWARGS_RULES: dict[str, dict[str, Rule]] = {
    "model_kwargs": {
        **_same_rule_for(_allow_one_of(False, None), "trust_remote_code", "use_kernels"),
        "weights_only": _allow_one_of(True),
        "attn_implementation": _allow_pattern(r"None|eager|sdpa|flex_attention|flash_attention_\d"),
        "experts_implementation": _allow_one_of(None, "eager", "batched_mm", "grouped_mm"),
        "device_map": _allow_pattern(r"None|auto|cpu|cuda(:\d+)?"),
        **_same_rule_for(_allow_pattern(r"(torch\.)?\w+"), "dtype", "torch_dtype"),
        **_same_rule_for(_allow_pattern(r"(?!/|.*\.\.)[\w./+-]*"), "revision", "subfolder", "variant"),
        **_same_rule_for(
            _allow_pattern(r"\w+"), "problem_type", "hidden_act", "hidden_activation", "activation",
            "activation_function", "position_embedding_type", "classifier_pooling",
        ),
        **_same_rule_for(_allow_any, "id2label", "label2id", "rope_scaling", "rope_parameters", "layer_types"),
        **_same_rule_for(
            _is_boolean, "local_files_only", "use_safetensors", "low_cpu_mem_usage", "ignore_mismatched_sizes",
            "use_cache", "return_dict", "output_hidden_states", "output_attentions", "output_router_logits",
            "tie_word_embeddings", "is_decoder", "reference_compile",
        ),
    },
    "generation_kwargs": {
        **_same_rule_for(
            _is_boolean, "do_sample", "use_cache", "renormalize_logits", "remove_invalid_values", "token_healing"
        ),
        "early_stopping": _allow_one_of(True, False, None, "never"),
        "cache_implementation": _allow_one_of(None, "dynamic", "static", "offloaded"),
        "stop_strings": _allow_any,
    },
    "lora_args": {
        **_same_rule_for(_is_boolean, "use_dora", "use_rslora", "fan_in_fan_out", "ensure_weight_tying"),
        **_same_rule_for(_allow_pattern(r"\w+"), "bias", "init_lora_weights", "task_type"),
        **_same_rule_for(
            _allow_any, "target_modules", "exclude_modules", "modules_to_save", "target_parameters", "layers_pattern",
            "rank_pattern", "alpha_pattern", "trainable_token_indices",
        ),
    },
}  # fmt: skip


def filter_options(
    stored: Mapping[str, object], file: Path, user_options: Collection[str], built_in_tasks: Collection[str]
) -> dict[str, object]:
    """Return the stored options that are to be used, and refuse any that is not on the allow-list.

    Args:
        stored: The options as the file has them.
        file: The record that they were read from, for messages.
        user_options: The names of the options that the user gave. The stored values of these are not looked at.
        built_in_tasks: The names of the built-in tasks.
    """
    allowed: dict[str, object] = {}
    for name, value in stored.items():
        if name in user_options or name in _IGNORED_OPTIONS:
            continue
        if name not in _ALLOWED_OPTIONS:
            raise SurestepError(
                f"{file} sets {name!r}, which is not taken from a stored record. Give --{name} yourself, or remove it "
                "from the file."
            )
        if name == "task" and not (isinstance(value, str) and value in built_in_tasks):
            raise SurestepError(
                f"{file} names the task {value!r}, which is not built in. If you trust its code, give --task yourself."
            )
        allowed[name] = _filter_kwargs(name, value, file) if name in _KWARGS_RULES and value is not None else value
    return allowed


def _filter_kwargs(option: str, kwargs: object, file: Path) -> dict[str, object]:
    """Check the entries of an option that is passed on to a library, and return those that are to be used."""
    if not isinstance(kwargs, dict):
        raise SurestepError(f"{file}: {option} should be a JSON object. Correct the file, or give --{option}.")
    allowed: dict[str, object] = {}
    for name, value in kwargs.items():
        if option == "model_kwargs" and (value == HIDDEN or name in _IGNORED_MODEL_KWARGS):
            log.info(f"{file}: {name} in {option} is not used. If it is needed, give --{option}.")
            continue
        rule = _KWARGS_RULES[option].get(name)
        if rule is None and _NUMERIC_WORDS.intersection(name.split("_")):
            rule = _is_numeric
        if rule is None or not rule(value):
            raise SurestepError(
                f"{file} sets {name!r} in {option}, and a stored option may hold only plain settings. Give --{option} "
                f"yourself, with all the entries that you trust, or --{option} none."
            )
        allowed[name] = value
    return allowed


# Checking the records' JSON types

# A schema is a type, None, a dict of schemas whose keys may be missing, a list with the schema of its items, or a tuple
# of alternatives. The schemas below cover only the parts of each record that are read here. storage/records.py explains
# their keys.
_INFERENCE_SCHEMA = {
    "options": {"task": str}, "labels": (list, None), "exported": (list, None), "stops": [int], "texts": [int],
    "answers": dict, "problem": str, "local_paths": dict,
}  # fmt: skip
# The keys by which a checkpoint or an export names its step and its run. "rewinds" lists the steps to which the run
# has been rolled back. See storage/lineage.py.
_STEP_AND_RUN_SCHEMA = {"step": int, "run": {"id": str, "rewinds": [int]}}
_SPLIT_SCHEMA = {"val_shares": [(int, float)], "separates_inputs": bool, "inputs_left_out": str}
_SCHEMAS = {
    RUN_FILE: {"config": {"task": str}, "id": str, "rewinds": [int], "launches": [dict], "ending": (dict, None)},
    checkpoints.EXPORT_RECORD_FILE: {**_STEP_AND_RUN_SCHEMA, "use": _INFERENCE_SCHEMA},
    checkpoints.STATE_FILE: {
        **_STEP_AND_RUN_SCHEMA,
        "task": ({"use": _INFERENCE_SCHEMA, "split": _SPLIT_SCHEMA}, None),
    },
}


def _read_record(file: Path) -> dict[str, Any]:
    """Read a JSON record and check its types. A missing or truncated file gives an empty dict."""
    try:
        record = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    wrong_entry = _find_wrong_type(record, _SCHEMAS[file.name])
    if wrong_entry:
        raise _malformed_error(file, f"{wrong_entry} has the wrong JSON type")
    return record


def _find_wrong_type(value: object, schema: object, name: str = "") -> str | None:
    """Return the dotted name of the first entry that does not match `schema`, or None if all do."""
    if isinstance(schema, tuple):
        results = [_find_wrong_type(value, alternative, name) for alternative in schema]
        return results[0] if all(results) else None
    if isinstance(schema, dict) and isinstance(value, dict):
        keys = [key for key in schema if key in value]
        results = [_find_wrong_type(value[key], schema[key], f"{name}.{key}".lstrip(".")) for key in keys]
        return next(filter(None, results), None)
    if isinstance(schema, list) and isinstance(value, list):
        results = [_find_wrong_type(item, schema[0], name) for item in value]
        return next(filter(None, results), None)
    matches = isinstance(value, schema) if isinstance(schema, type) else (schema is None and value is None)
    if matches:
        return None
    return name or "its content"


def _malformed_error(file: Path, problem: str) -> SurestepError:
    return SurestepError(f"{file} is malformed: {problem}. Correct it, or restore it from a copy.")
