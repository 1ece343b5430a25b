"""Arguments that are handed on to a library, which would take the text "false" for true.

The types of options: how a value is read, whether it comes from a keyword, YAML or a flag.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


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


def _stretch(value: Any) -> Any:
    found = re.fullmatch(r"\s*(\d{1,18})\s*(?:(?:[-\u2013]|\.\.|to)\s*(\d{1,18})\s*)?", str(value))
    if not found or not 1 <= (first := int(found[1])) <= (last := int(found[2] or first)):
        raise ValueError("should be steps from 1 on, or stretches of them, as in [800, 1200-1210]")
    return f"{first}-{last}" if first < last else str(first)


def stretches_in(steps: Iterable[str]) -> list[range]:
    """Of an option whose type is Steps. Both ends belong to a stretch."""
    return [range(int(each.partition("-")[0]), int(each.rpartition("-")[2]) + 1) for each in steps]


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
Steps = Several[Annotated[str, BeforeValidator(_stretch)]]
# A list of the user's own texts, whose commas and brackets mean nothing. VERBATIM tells the flags so.
Texts = Annotated[list[Item], BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)]
VERBATIM = object()
FILES = object()  # Tells the flags that each word is a path, whatever is in it.


class Options(BaseModel):
    """A set of options. A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )


_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "null": None}
_NUMBER = r"[-+]?(?:\d++\.?\d*+|\.\d+)(?:[eE][-+]?\d+)?"


def as_meant(value: Any) -> Any:
    """A switch, a number or several numbers that were written as text. "none" is a word that libraries know."""
    if isinstance(value, list | tuple):
        return type(value)(map(as_meant, value))
    if not isinstance(value, str) or len(text := value.strip()) > 1000:
        return value
    if re.fullmatch(_NUMBER, text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    if re.fullmatch(rf"[\[(]?\s*+{_NUMBER}(?:\s*+,\s*+{_NUMBER})*+[\s,]*+[\])]?", text):
        return [as_meant(part) for part in re.findall(_NUMBER, text)]
    return None if text == "None" else _WORDS.get(text.lower(), value)


def arguments_as_meant(arguments: Mapping[str, Any] | None, texts: Collection[str] = ()) -> dict[str, Any]:
    """Those that are named in `texts` stay as they are."""
    return {name: value if name in texts else as_meant(value) for name, value in (arguments or {}).items()}
