"""Reads a DeepSpeed config file, and catches the mistakes that DeepSpeed would not report.

The file is JSON, with the comments and trailing commas that DeepSpeed allows. A key that is set twice or misspelled is
refused, because DeepSpeed would silently train without that setting.
"""

import json
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from ..config.files import decode_json
from ..errors import SurestepError, did_you_mean
from ..text_files import read_settings

AUTO = "auto"  # In the file, this stands for a value that surestep or DeepSpeed fills in.

DeepSpeedSection = dict[str, Any]  # The whole file or a section of it, with whatever JSON the user has written.

# Maps each numeric top-level key of the file to the surestep option that it sets.
NUMBER_OPTIONS = {
    "train_micro_batch_size_per_gpu": "batch_size",
    "train_batch_size": "global_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}
_SECTIONS = ("zero_optimization", "fp16", "bf16", "bfloat16", "amp", "optimizer", "scheduler", "tensor_parallel")
_KNOWN_KEYS = (*_SECTIONS, *NUMBER_OPTIONS)

# ds_configs/ is inside the package in a wheel, and beside it in a checkout.
_PACKAGE = Path(__file__).parents[1]
_SHIPPED_CONFIGS = _PACKAGE / "ds_configs" if (_PACKAGE / "ds_configs").is_dir() else _PACKAGE.parent / "ds_configs"

# A string or a comment that is never closed matches to the end of the text. Otherwise the search would start again
# from each of its characters, and take quadratic time.
_STRING = r'"(?:\\.|[^"\\])*+"?'
_COMMENT = r"//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)"
_TRAILING_COMMA = r",(?=\s*+[}\]])"
_NUMBER = r"-?\d+(\.\d*)?([eE][-+]?\d+)?"


def read_deepspeed_file(name: str) -> DeepSpeedSection:
    """Return the settings in the file `name`, a path or the name of a config bundled with surestep, like "zero2".

    Keys that are null, and sections that are just "auto", are left out.
    """
    text = read_settings(_find_file(name))
    text = _remove_outside_strings(_COMMENT, text)
    text = _remove_outside_strings(_TRAILING_COMMA, text)
    try:
        settings = decode_json(text, json.JSONDecoder(object_pairs_hook=partial(_build_section, name)))
    except SurestepError:
        raise
    except json.JSONDecodeError as error:
        raise SurestepError(f"{name} line {error.lineno}: {error.msg}. Correct the JSON.") from None
    except ValueError as error:
        raise SurestepError(f"{name}: {error}. Correct the JSON.") from None
    if not isinstance(settings, dict):
        raise SurestepError(f'{name} should hold one JSON object, such as {{"zero_optimization": {{"stage": 2}}}}.')
    _check_settings(name, settings)
    return {key: value for key, value in settings.items() if key not in _SECTIONS or isinstance(value, dict)}


def without_auto(section: DeepSpeedSection) -> DeepSpeedSection:
    """Return a copy of `section` without the keys that are "auto"."""
    return {key: value for key, value in section.items() if value != AUTO}


def is_enabled(section: DeepSpeedSection | None) -> bool | None:
    """Return the section's "enabled" switch, or None if that is missing or "auto"."""
    value = str((section or {}).get("enabled", AUTO)).lower()
    return None if value == AUTO else value in ("true", "1")


def _find_file(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    shipped = {path.stem: path for path in _SHIPPED_CONFIGS.glob("*.json")}
    stem = name.removeprefix("ds_configs/").removesuffix(".json")
    if stem not in shipped:
        raise SurestepError(
            f'deepspeed is "{name}", but there is no such file. Give a path, or one of {", ".join(sorted(shipped))}.'
        )
    return shipped[stem]


def _remove_outside_strings(pattern: str, text: str) -> str:
    """Remove what matches `pattern` outside of JSON strings. Line breaks stay, so that errors name the right line."""

    def replace(match: re.Match[str]) -> str:
        return match["string"] or "\n" * match[0].count("\n")

    return re.sub(f"(?P<string>{_STRING})|{pattern}", replace, text, flags=re.DOTALL)


def _build_section(name: str, pairs: list[tuple[str, object]]) -> DeepSpeedSection:
    """Turn the keys and values of one JSON object in the file `name` into a dict."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise SurestepError(f'{name}: "{key}" is set twice in one section. Keep one.')
    return {key: _normalize(value) for key, value in pairs if value is not None}


def _normalize(value: object) -> object:
    """Turn "16" and 16.0 into 16, "True" into True, and "Auto" into "auto".

    DeepSpeed could fail in the middle of a run on the original spellings.
    """
    if isinstance(value, str):
        value = value.strip()
        keywords = {"true": True, "false": False, AUTO: AUTO}
        if value.lower() in keywords:
            return keywords[value.lower()]
        if re.fullmatch(_NUMBER, value):
            value = float(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _check_settings(name: str, settings: DeepSpeedSection) -> None:
    for key, value in settings.items():
        if key in _SECTIONS and not isinstance(value, dict) and value != AUTO:
            raise SurestepError(f'{name}: "{key}" is {value!r}, but should be a JSON object, in braces.')
        if key in _KNOWN_KEYS:
            continue
        for known_key in _KNOWN_KEYS:
            if _is_misspelling(key, known_key):
                raise SurestepError(f'{name}: DeepSpeed has no setting "{key}". Did you mean "{known_key}"?')
    fp16 = settings.get("fp16")
    if isinstance(fp16, dict):
        for key, value in fp16.items():
            if isinstance(value, str) and value != AUTO:
                raise SurestepError(f'{name}: fp16.{key} is "{value}", but should be a number, true, false or "auto".')


def _is_misspelling(key: str, known_key: str) -> bool:
    """Return whether `key` is clearly a typo for `known_key`. The test is strict, as DeepSpeed has many other keys."""
    if key.strip().lower() == known_key:
        return True
    # A short key, such as "fp16", is too easily confused with another real one.
    is_similar = len(known_key) > 8 and abs(len(key) - len(known_key)) < 2 and key[:4] == known_key[:4]
    return is_similar and bool(did_you_mean(key, [known_key]))
