"""The types that options are declared with.

A value may come from a Python keyword, a YAML file or a flag, so it often arrives as text. Each type here reads the
usual spellings of its values and checks their range, which makes an option behave alike wherever it is given.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

_BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SECONDS_IN_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"[-+]?(?:\d++\.?\d*+|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER_LIST = rf"[\[(]?\s*+{_NUMBER}(?:\s*+,\s*+{_NUMBER})*+[\s,]*+[\])]?"
_MAX_LITERAL_LENGTH = 1000


class Options(BaseModel):
    """Base class of a group of options. A field's docstring is its help text, and `title` is the group's heading."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )


@dataclass(frozen=True)
class TypeName:
    """Goes into an option's `Annotated`, and names its type for the help where the Python type would say too little."""

    name: str


def normalize_choice(**aliases: str) -> BeforeValidator:
    """Return a validator for a `Literal` option, which ignores case and maps each alias to its choice."""

    def normalize(value: object) -> str:
        if value is None:
            raise ValueError("should not be empty")
        text = str(value).strip().lower()
        return aliases.get(text, text)

    return BeforeValidator(normalize)


def parse_bool_or_text(value: object) -> object:
    """Return True or False for any usual spelling of them, including 1 and 0. Other values are returned unchanged."""
    return (_BOOLEAN_WORDS | {"1": True, "0": False}).get(str(value).lower(), value)


def _parse_integer(value: object) -> object:
    """Let the text "1e4" pass as an integer, and keep True from passing as 1."""
    if isinstance(value, bool):
        raise ValueError("should be a whole number")
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value.strip()):
        return float(value)
    return value


def _parse_duration(value: object) -> object:
    """Convert a text such as "3h50m" to seconds."""
    if not isinstance(value, str) or re.fullmatch(r"\s*[\d.]+\s*", value):
        return value
    term = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"
    if not re.fullmatch(f"(?:{term})+", value.strip().lower()):
        raise ValueError("should be a time such as 90s, 45m, 3h50m or 2d")
    return sum(float(number) * _SECONDS_IN_UNIT[unit] for number, unit in re.findall(term, value.lower()))


def _expand_home(value: object) -> object:
    if isinstance(value, Path) or (isinstance(value, str) and value.startswith("~")):
        return str(Path(value).expanduser())
    return value


def _split_into_list(value: object) -> object:
    if value is None:
        return []
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value if isinstance(value, Iterable) else [value]


def _wrap_in_list(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def _normalize_step_range(value: object) -> str:
    """Return a step as "800", and a range of steps as "1200-1210"."""
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:(?:[-\u2013]|\.\.|to)\s*(\d{1,18})\s*)?", str(value))
    if match:
        first = int(match[1])
        last = int(match[2] or first)
        if 1 <= first <= last:
            return f"{first}-{last}" if first < last else str(first)
    raise ValueError("should be steps from 1 on, or ranges of them, as in [800, 1200-1210]")


def parse_step_ranges(steps: Iterable[str]) -> list[range]:
    """Return the ranges that an option of the type `StepRanges` holds. "1200-1210" includes both of its ends."""
    return [range(int(text.partition("-")[0]), int(text.rpartition("-")[2]) + 1) for text in steps]


Item = TypeVar("Item")

PositiveInt = Annotated[int, Field(ge=1), BeforeValidator(_parse_integer)]
NonNegativeInt = Annotated[int, Field(ge=0), BeforeValidator(_parse_integer)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(_parse_duration), TypeName("duration")]  # In seconds.
PathOrUrl = Annotated[str, Field(min_length=1), BeforeValidator(_expand_home), TypeName("path")]
ListOf = Annotated[list[Item], BeforeValidator(_split_into_list)]  # It also takes one item, or the text "a,b".
TextList = Annotated[list[Item], BeforeValidator(_wrap_in_list)]  # It also takes one item, and never splits a text.
StepRanges = ListOf[Annotated[str, BeforeValidator(_normalize_step_range), TypeName("steps")]]

# These markers go into an option's `Annotated`, and tell the command line how to read the words after its flag.
VERBATIM = object()  # Every word is free text, in which commas and brackets have no meaning.
FILES = object()  # Every word is a path, whatever characters it holds.


def parse_literal(value: object) -> object:
    """Convert a boolean, None, a number or a list of numbers that was written as text. Other values are unchanged.

    This is for arguments that have no declared type and are passed on to a library, which would treat the string
    "false" as true. The string "none" is kept, since libraries use it as the name of a choice.
    """
    if isinstance(value, list | tuple):
        return type(value)(map(parse_literal, value))
    if not isinstance(value, str):
        return value
    text = value.strip()
    if len(text) > _MAX_LITERAL_LENGTH:
        return value
    if re.fullmatch(_NUMBER, text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    if re.fullmatch(_NUMBER_LIST, text):
        return [parse_literal(number) for number in re.findall(_NUMBER, text)]
    if text == "None" or text.lower() == "null":
        return None
    return _BOOLEAN_WORDS.get(text.lower(), value)


def parse_arguments(arguments: Mapping[str, object] | None, texts: Collection[str] = ()) -> dict[str, Any]:
    """Apply `parse_literal` to a library's keyword arguments. Those named in `texts` are left as they are."""
    return {name: value if name in texts else parse_literal(value) for name, value in (arguments or {}).items()}
