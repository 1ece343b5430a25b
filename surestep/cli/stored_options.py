"""The allow-list for options that `--predict` and `--eval_only` take from a run's or an export's records.

Such a folder may come from anyone, so its records may choose a built-in task and plain settings, and nothing that runs
code or writes a file. Whatever is not listed here is refused, unless the user gives that option.
"""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from ..config.arguments import as_meant
from ..config.secrets import HIDDEN
from ..errors import SurestepError
from ..messages import WrappedLogger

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
