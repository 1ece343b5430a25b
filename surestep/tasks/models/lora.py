"""LoRA through peft: from the options, and from the settings that an adapter brings.

An adapter that was trained before: where it is, and what it brings besides its weights.
"""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from ...config.types import arguments_as_meant
from ...errors import SurestepError, did_you_mean, require
from ...messages import WrappedLogger
from ...storage import checkpoints
from ...storage.tensors import bare_name, full_shape
from ...storage.weights import ADAPTER_CONFIG, adapter_settings, read_weights
from . import hub

log = WrappedLogger(__name__)


BASE = "base_model_name_or_path"


@dataclass(frozen=True)
class SavedAdapter:
    """`folder` has peft's files, or is a checkpoint."""

    folder: Path

    @staticmethod
    def named(name: str, model_kwargs: dict[str, Any] | None) -> "SavedAdapter | None":
        """If `name` is an adapter's. One on the Hub is fetched."""
        where = hub.where_from(model_kwargs)
        folder, inside = Path(name).expanduser(), where.pop("subfolder", "")
        if not folder.exists():
            from huggingface_hub import snapshot_download
            from transformers.utils import find_adapter_config_file

            where.pop("trust_remote_code", None)
            try:
                if not find_adapter_config_file(name, subfolder=inside, **where):
                    return None
                folder = Path(snapshot_download(name, **where))
            except (OSError, ValueError):
                return None  # Loading it as a model says why.
        return SavedAdapter(folder / inside) if (folder / inside / ADAPTER_CONFIG).exists() else None

    @staticmethod
    def at(source: str | None, wants_lora: bool) -> "SavedAdapter | None":
        """A run folder stands for its newest checkpoint. A merged export serves a model without LoRA as it is."""
        if not source or "://" in source or not (path := Path(source)).is_dir():
            return None
        if (path / "adapter" / ADAPTER_CONFIG).exists():
            return SavedAdapter(path / "adapter") if wants_lora else None
        found = SavedAdapter([path, *checkpoints.listed(path)][-1])
        return found if found.settings else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        return adapter_settings(self.folder)

    @property
    def is_checkpoint(self) -> bool:
        return not (self.folder / ADAPTER_CONFIG).exists()

    @property
    def holds_base(self) -> bool:
        return (self.folder / "config.json").exists()

    def place_of(self, file: str) -> Path | None:
        """The folder that has it: this one, or the merged export around it."""
        places = [self.folder, self.folder.parent] if self.folder.name == "adapter" else [self.folder]
        return next((place for place in places if (place / file).exists()), None)

    @property
    def trained_tokens(self) -> set[int]:
        found = self.settings.get("trainable_token_indices") or []
        return set().union(*found.values()) if isinstance(found, dict) else set(found)

    def embedding_rows(self, name: str) -> int:
        """Of its own copy of the base's embedding, which has that name. 0 if it has none."""
        weights = read_weights(self.folder)
        return next((len(weights[key]) for key in weights if bare_name(key) == f"{name}.weight"), 0)

    def load_into(self, model: Any) -> None:
        import peft

        try:
            weights = peft.load_peft_weights(str(self.folder), "cpu")
            # Token rows that only start to train now keep the base's values.
            own = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
            rows = {name: value for name, value in own.items() if "trainable_tokens_delta" in name}
            peft.set_peft_model_state_dict(model, rows | weights)
        except (RuntimeError, ValueError, KeyError, OSError) as error:
            raise SurestepError(
                f"The adapter {self.folder} does not fit its base: {' '.join(str(error).split())[:300]} "
                "Give the task and labels that it was trained with."
            ) from None


# peft's settings that have an option of their own.
OPTIONS = {
    "r": "lora_rank",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_targets",
}
# Those that say where an adapter came from, and not what it computes.
_ORIGIN = (
    "base_model_name_or_path",
    "revision",
    "peft_type",
    "peft_version",
    "task_type",
    "inference_mode",
    "auto_mapping",
)
_NAMES = ("modules_to_save", "target_parameters", "exclude_modules", "layers_pattern", "bias")
# Others change the base weights, which checkpoints and adapters leave out, or need a pass over the data.
_STARTS = (True, False, "gaussian", "orthogonal")


def _known() -> set[str]:
    return {each.name for each in fields(require("peft", "lora").LoraConfig)}.difference(_ORIGIN)


def given_settings(options: Sequence[Any], more: Mapping[str, Any] | None) -> dict[str, Any]:
    """What the user has set, by peft's names. `options` are the values of OPTIONS."""
    settings = {name: value for name, value in zip(OPTIONS, options, strict=True) if value}
    for name, value in arguments_as_meant(more, _NAMES).items():
        if name in OPTIONS:
            raise SurestepError(f'lora_args has "{name}", which has an option of its own: give --{OPTIONS[name]}.')
        if name not in _known():
            raise SurestepError(
                f'lora_args has "{name}", which peft\'s LoraConfig lacks.{did_you_mean(name, _known())}'
            )
        is_names = name in ("modules_to_save", "target_parameters") and isinstance(value, str)
        settings[name] = [part.strip() for part in value.split(",")] if is_names else value
    if settings.get("target_modules") == ["all-linear"]:
        del settings["target_modules"]
    return settings


def _is_same(one: Any, other: Any) -> bool:
    return sorted(one) == sorted(other) if isinstance(one, list) and isinstance(other, list) else one == other


def with_adapters_own(given: dict[str, Any], own: Mapping[str, Any], source: str, insists: bool) -> dict[str, Any]:
    """The adapter's settings fill in what the user has not given. If it `insists`, they beat that too."""
    if own.get("peft_type", "LORA") != "LORA":
        raise SurestepError(
            f"{source} is a {own['peft_type']} adapter, but only LoRA is read. Merge it with peft first."
        )
    if own.get("init_lora_weights", True) not in _STARTS:
        raise SurestepError(
            f"{source} was made with init_lora_weights {own['init_lora_weights']}, and so for a base with other "
            "weights. Merge it with peft first."
        )
    own = {name: value for name, value in own.items() if name in _known() and name != "runtime_config"}
    kept = {name: value for name, value in given.items() if name == "lora_dropout"}
    differing = [name for name in given if name not in kept and not _is_same(given[name], own.get(name, given[name]))]
    if differing and insists:
        said = ", ".join(f"{OPTIONS.get(name, name)} {own[name]} and not {given[name]}" for name in differing)
        log.warning(f"{source} was trained with {said}. Its own settings are used.")
    return {**given, **own, **kept} if insists else {**own, **given}


def _check_targets(model: Any, targets: Any, option: str) -> None:
    for target in targets if isinstance(targets, list) else ():
        if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            layers = (name.split(".")[-2] for name, weight in model.named_parameters() if len(full_shape(weight)) == 2)
            names = ", ".join(dict.fromkeys(layers))
            raise SurestepError(f'{option} names "{target}", but the model has no such module. It has {names}.')


def token_layers(model: Any) -> dict[str, Any]:
    """The embedding, and any output layer."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    return {name: layer for layer in layers for name, module in model.named_modules() if module is layer}


def taken_token_layers(model: Any, settings: Mapping[str, Any]) -> list[str]:
    """Those that train whole, or have an adapter."""
    targets = settings.get("target_modules")
    taken = [*(settings.get("modules_to_save") or ()), *(targets if isinstance(targets, list) else ())]
    return [name for name in token_layers(model) if any(f".{name}".endswith(f".{each}") for each in taken)]


def _token_rows(model: Any, tokens: Sequence[int], settings: Mapping[str, Any]) -> dict[str, list[int]]:
    """Those rows of each token layer that does not train in another way. peft follows a tie itself."""
    first, *_ = layers = token_layers(model)
    names = [name for name in layers if name == first or layers[name].weight is not layers[first].weight]
    return {name: list(tokens) for name in names if name not in taken_token_layers(model, settings)}


def with_lora(
    model: Any,
    kind: str,
    settings: Mapping[str, Any],
    given: Mapping[str, Any],
    whole: Sequence[str],
    tokens: Sequence[int],
    revision: str | None,
) -> Any:
    """The modules in `whole`, such as a new head, train beside the adapter. So do the rows of `tokens`."""
    peft = require("peft", "lora")
    _check_targets(model, given.get("target_modules"), "lora_targets")
    _check_targets(model, given.get("modules_to_save"), "modules_to_save")
    if settings.get("init_lora_weights", True) not in _STARTS:
        raise SurestepError(
            f"lora_args has init_lora_weights {settings['init_lora_weights']}, which changes the base weights or needs "
            "data. Give true, gaussian or orthogonal."
        )
    whole = sorted({*(settings.get("modules_to_save") or ()), *whole})
    settings = {"lora_alpha": 2 * settings["r"], **settings, "modules_to_save": whole or None}
    if not (settings.get("target_modules") or settings.get("target_parameters")):
        settings["target_modules"] = "all-linear"
    settings.setdefault("target_modules", [])
    if tokens and not settings.get("trainable_token_indices"):
        settings["trainable_token_indices"] = _token_rows(model, tokens, settings) or None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects this itself for GPT-2's layers.
            return peft.get_peft_model(model, peft.LoraConfig(task_type=kind, **settings), revision=revision)
    except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
        raise SurestepError(f"peft cannot make this adapter. Change lora_targets or lora_args: {error}") from None


def settings_of(model: Any) -> dict[str, Any]:
    """As adapter_config.json has them."""
    return json.loads(json.dumps(model.peft_config["default"].to_dict(), default=sorted))
