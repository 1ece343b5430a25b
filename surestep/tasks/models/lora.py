"""Works out the settings of a LoRA adapter, and has peft add it to a model.

Settings are kept in a dict under the names of peft's `LoraConfig`. They come from the user's options, and from a
saved adapter if the run starts from one or evaluates one.
"""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING

import torch
from torch import nn

from ...config.types import parse_arguments
from ...errors import SurestepError, did_you_mean, require
from ...library_output import hiding_kernel_advice
from ...messages import WrappedLogger
from ...storage.tensors import full_shape
from ...user_types import StateDict
from .saved_adapter import SavedAdapter

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

log = WrappedLogger(__name__)

# peft's settings that have an option of their own, with the name of that option.
OPTION_NAMES = {
    "r": "lora_rank",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_targets",
}
# The settings that say where an adapter came from, and not what it computes.
_METADATA_SETTINGS = (
    "base_model_name_or_path",
    "revision",
    "peft_type",
    "peft_version",
    "task_type",
    "inference_mode",
    "auto_mapping",
)
# The settings that hold names, which stay texts even where they look like numbers or switches.
_TEXT_SETTINGS = ("modules_to_save", "target_parameters", "exclude_modules", "layers_pattern", "bias")
# The other initializations need a pass over the data, or change the base weights, which checkpoints do not save.
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "orthogonal")


# The settings


def settings_from_options(
    rank: int | None,
    alpha: float | None,
    dropout: float,
    targets: list[str] | None,
    lora_args: Mapping[str, object] | None,
) -> StateDict:
    """Return the settings that the user has given. Those that were left at their defaults are not among them."""
    options = {"r": rank, "lora_alpha": alpha, "lora_dropout": dropout, "target_modules": targets}
    settings: StateDict = {name: value for name, value in options.items() if value}
    for name, value in parse_arguments(lora_args, _TEXT_SETTINGS).items():
        if name in OPTION_NAMES:
            raise SurestepError(f'lora_args has "{name}", which has an option of its own: give --{OPTION_NAMES[name]}.')
        if name not in _known_settings():
            suggestion = did_you_mean(name, _known_settings())
            raise SurestepError(f'lora_args has "{name}", which is not a setting of peft\'s LoraConfig.{suggestion}')
        if name in ("modules_to_save", "target_parameters") and isinstance(value, str):
            value = [part.strip() for part in value.split(",")]
        settings[name] = value
    if settings.get("target_modules") == ["all-linear"]:  # This is the default, and peft does not take it as a list.
        del settings["target_modules"]
    elif targets and not all(map(_is_plain_name, targets)):
        settings["target_modules"] = _join_as_pattern(targets)
    return settings


def _is_plain_name(target: str) -> bool:
    return bool(re.fullmatch(r"[\w.-]+", target))


def _join_as_pattern(targets: Sequence[str]) -> str:
    """Return one regular expression for these names and expressions. peft takes an expression only on its own."""
    # The list has been split at its commas, also at those inside an expression such as \d{1,2}.
    targets = re.split(r",(?![^{]*})", ",".join(targets))
    pattern = "|".join(_pattern_for_name(target) if _is_plain_name(target) else target for target in targets)
    try:
        re.compile(pattern)
    except re.error as error:
        raise SurestepError(
            f'lora_targets has "{pattern}", which is neither a name nor a regular expression: {error}. Write q_proj, '
            "or .*q_proj."
        ) from None
    return pattern


def _pattern_for_name(name: str) -> str:
    """Return the regular expression for the modules that peft matches with a name from a list."""
    return rf"(.*\.)?{re.escape(name)}"


def merge_settings(user_settings: StateDict, adapter: SavedAdapter, adapter_wins: bool) -> StateDict:
    """Return the user's settings, completed by those of a saved adapter.

    Where the two disagree, the user's setting is used, unless `adapter_wins`. The user's dropout is always used, since
    it changes neither the adapter's shape nor its outputs in an evaluation.
    """
    _check_is_supported(adapter)
    usable = _known_settings() - {"runtime_config"}
    saved = {name: value for name, value in adapter.settings.items() if name in usable}
    if not adapter_wins:
        return saved | user_settings

    conflicts = _describe_conflicts(user_settings, adapter)
    if conflicts:
        log.warning(f"{adapter.folder} was trained with {conflicts}. Its own settings are used.")
    merged = user_settings | saved
    if "lora_dropout" in user_settings:
        merged["lora_dropout"] = user_settings["lora_dropout"]
    return merged


def check_settings_agree(user_settings: StateDict, adapter: SavedAdapter) -> None:
    """Refuse settings for a new run that would not apply, since the adapter that it trains further has others."""
    conflicts = _describe_conflicts(user_settings, adapter)
    if conflicts:
        raise SurestepError(
            f"{adapter.folder} was trained with {conflicts}. Leave that out to train this adapter further. For a new "
            "adapter on top of it, give the merged model as --model, which `surestep export` writes."
        )


def _describe_conflicts(user_settings: StateDict, adapter: SavedAdapter) -> str:
    saved = adapter.settings
    return ", ".join(
        f"{OPTION_NAMES.get(name, name)} {saved[name]} and not {value}"
        for name, value in user_settings.items()
        if name != "lora_dropout" and name in saved and not _is_satisfied(name, value, saved)
    )


def _known_settings() -> set[str]:
    lora_config = require("peft", "lora").LoraConfig
    return {field.name for field in fields(lora_config)}.difference(_METADATA_SETTINGS)


def _check_is_supported(adapter: SavedAdapter) -> None:
    peft_type = adapter.settings.get("peft_type", "LORA")
    if peft_type != "LORA":
        raise SurestepError(
            f"{adapter.folder} is a {peft_type} adapter, but only LoRA is supported. Merge it with peft first."
        )
    initialization = adapter.settings.get("init_lora_weights", True)
    if initialization not in _SUPPORTED_INITIALIZATIONS:
        raise SurestepError(
            f"{adapter.folder} was made with init_lora_weights {initialization}, and so for a base with other "
            "weights. Merge it with peft first."
        )


def _is_satisfied(name: str, value: object, saved: StateDict) -> bool:
    """Return whether an adapter with the `saved` settings may have been made with this value of the setting `name`."""
    if name == "target_modules" and saved.get("target_parameters"):
        return True  # peft turns the targets in a mixture of experts into names of parameters.
    if name == "exclude_modules" and isinstance(saved[name], str):
        return True  # `add_lora` joins the names with its own into one pattern.
    if isinstance(value, list) and isinstance(saved[name], list):
        # The other lists grow when the adapter is made, as `modules_to_save` does by a new head.
        return set(value) == set(saved[name]) if name == "target_modules" else set(value) <= set(saved[name])
    return bool(value == saved[name])


# The token layers: the input embedding, and the output layer if the model has one


def find_token_layers(model: "PreTrainedModel") -> dict[str, nn.Module]:
    """Return the token layers by their module names, with the input embedding first."""
    layers: dict[str, nn.Module] = {}
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layers |= {name: module for name, module in model.named_modules() if module is layer}
    return layers


def find_trained_token_layers(model: "PreTrainedModel", settings: StateDict) -> list[str]:
    """Return the names of the token layers that `settings` already train, in full or through an adapter."""
    targets = list(settings.get("modules_to_save") or ())
    target_modules = settings.get("target_modules") or []
    if isinstance(target_modules, str):  # It is a regular expression.
        target_modules = [name for name in find_token_layers(model) if re.fullmatch(target_modules, name)]
    targets += target_modules
    return [name for name in find_token_layers(model) if any(_is_match(name, target) for target in targets)]


def _trainable_token_indices(
    model: "PreTrainedModel", tokens: Sequence[int], settings: StateDict
) -> dict[str, list[int]]:
    """Return the peft setting that trains the rows of `tokens`, in each token layer that nothing else trains."""
    layers = find_token_layers(model)
    embedding_name = next(iter(layers))
    already_trained = find_trained_token_layers(model, settings)
    indices = {}
    for name, layer in layers.items():
        # peft finds an output layer that is tied to the embedding by itself.
        is_tied_copy = name != embedding_name and layer.weight is layers[embedding_name].weight
        if not is_tied_copy and name not in already_trained:
            indices[name] = list(tokens)
    return indices


# Adding the adapter


def find_modules_to_exclude(model: "PreTrainedModel", towers: Sequence[str]) -> list[str]:
    """Return regular expressions for the modules that must get no adapter, even if they are linear layers.

    These are the `towers`, which text does not pass through, a classifier's head, which trains in full, and the layers
    that are not called as linear ones: a router that also picks the experts, a layer with groups, and those parts
    of a Mamba block whose weights the block uses directly.
    """
    heads = [name for name in ("classifier", "score") if hasattr(model, name)]
    patterns = [rf"{re.escape(name)}(\..*)?" for name in (*towers, *heads)]
    if towers:  # peft shortens "all-linear" to last names, and a tower's "mlp.0" would then match "layers.0".
        patterns.append(r".*layers\.\d+")
    for name, module in model.named_modules():
        class_name = type(module).__name__
        in_any_layer = re.sub(r"\d+", r"\\d+", re.escape(name))
        if isinstance(module, nn.Linear) and re.search("Router|Grouped", class_name):
            patterns.append(in_any_layer)
        elif hasattr(module, "conv1d") and re.search("Mamba|Mixer", class_name):
            patterns.append(rf"{in_any_layer}\.(out_proj|dt_proj|conv1d)")
    return list(dict.fromkeys(patterns))


def check_module_names(model: "PreTrainedModel", user_settings: StateDict) -> None:
    """Refuse a module name that matches nothing. peft ignores such a name as long as another one matches."""
    names = [name for name, _ in model.named_modules()]
    for setting, option in (("target_modules", "lora_targets"), ("modules_to_save", "modules_to_save")):
        targets = user_settings.get(setting)
        if not isinstance(targets, list):
            continue
        if setting == "target_modules":
            targets = _drop_expert_targets(model, targets)
        for target in targets:
            if not any(_is_match(name, target) for name in names):
                matrices = [name for name, weight in model.named_parameters() if len(full_shape(weight)) == 2]
                # A matrix called "layers.0.q_proj.weight" belongs to the module "q_proj".
                choices = ", ".join(dict.fromkeys(name.split(".")[-2] for name in matrices))
                raise SurestepError(f'{option} names "{target}", but the model has no such module. It has {choices}.')


def _drop_expert_targets(model: "PreTrainedModel", targets: list[str]) -> list[str]:
    """Return `targets` without those that peft applies to this model's fused experts, such as gate_proj and up_proj."""
    from peft import LoraConfig
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    config = LoraConfig(target_modules=targets)
    try:
        convert_peft_config_for_transformers(config, model, None)
    except ValueError:  # Only one half of a fused weight is named. `add_lora` reports that in peft's words.
        return []
    return [target for target in targets if target in config.target_modules]


def _is_match(module_name: str, target: str) -> bool:
    """Return whether `target` is the module's whole name, or its last parts."""
    return f".{module_name}".endswith(f".{target}")


def add_lora(
    model: "PreTrainedModel",
    task_type: str,
    settings: StateDict,
    full_modules: Sequence[str],
    tokens: Sequence[int],
    excluded: Sequence[str],
    revision: object,
) -> "PeftModel":
    """Return `model` wrapped in a new LoRA adapter.

    Args:
        model: The base model, which peft changes in place.
        task_type: What peft calls this kind of model, such as "CAUSAL_LM".
        settings: The adapter's settings. They must have the rank.
        full_modules: The names of modules that train in full beside the adapter, such as a new head.
        tokens: The ids of the tokens whose rows train beside the adapter.
        excluded: Regular expressions for the modules that get no adapter, besides those that `settings` exclude.
        revision: The revision of the base model, which peft records in the adapter's config.
    """
    peft = require("peft", "lora")
    if settings.get("init_lora_weights", True) not in _SUPPORTED_INITIALIZATIONS:
        raise SurestepError(
            f"lora_args has init_lora_weights {settings['init_lora_weights']}, which changes the base weights or needs "
            "data. Give true, gaussian or orthogonal."
        )

    modules_to_save = sorted({*(settings.get("modules_to_save") or ()), *full_modules})
    settings = {"lora_alpha": 2 * settings["r"], **settings, "modules_to_save": modules_to_save or None}
    if not (settings.get("target_modules") or settings.get("target_parameters")):
        settings["target_modules"] = "all-linear"
    settings.setdefault("target_modules", [])
    if excluded:
        own = settings.get("exclude_modules") or []
        own_patterns = [own] if isinstance(own, str) else map(_pattern_for_name, own)
        settings["exclude_modules"] = "|".join([*own_patterns, *excluded])
    if tokens and not settings.get("trainable_token_indices"):
        settings["trainable_token_indices"] = _trainable_token_indices(model, tokens, settings) or None

    try:
        with warnings.catch_warnings(), hiding_kernel_advice():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects this itself for GPT-2's layers.
            return peft.get_peft_model(model, peft.LoraConfig(task_type=task_type, **settings), revision=revision)
    except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
        raise SurestepError(f"peft cannot make this adapter. Change lora_targets or lora_args: {error}") from None


def can_peft_reload(model: "PeftModel") -> bool:
    """Return whether peft would load a saved adapter of this model under the names that it has saved.

    As it loads an adapter, peft applies transformers' renamings for older checkpoints. For a few architectures these
    also change names that were right, and peft then skips those weights with only a warning.
    """
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers as convert

    saved = {
        name.replace(".default", ""): torch.empty(full_shape(weight), device="meta")
        for name, weight in model.named_parameters()
        if ".lora_A." in name or ".lora_B." in name
    }
    return convert(model, model.peft_config["default"], dict(saved)).keys() == saved.keys()


def read_settings(model: "PeftModel") -> StateDict:
    """Return the settings of the model's adapter as JSON values, as adapter_config.json would have them."""
    return json.loads(json.dumps(model.peft_config["default"].to_dict(), default=sorted))
