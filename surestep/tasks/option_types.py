"""The types of the options that only built-in tasks have, and how their values are read from flags and YAML.

Each type has a validator that accepts the common spellings of a value. The options themselves, with their defaults
and their help, are in base.py.
"""

import codecs
import re
from typing import Annotated, Literal

from pydantic import BeforeValidator

from ..config.types import FILES, NonNegativeFloat, PathOrUrl, TypeName, parse_bool_or_text

VAL_SHARE = 0.1  # The default share of the training data that is held out for validation.


def _parse_data_paths(value: object) -> object:
    """Accept one path, a list of paths, or a mapping from names to paths. A list of one path is unwrapped."""
    if isinstance(value, list | tuple | dict) and not value:
        raise ValueError("should name a file")
    if isinstance(value, dict):
        if any(isinstance(path, list | dict) for path in value.values()):
            raise ValueError("should have one file, folder or glob for each name")
        if any(isinstance(name, bool) for name in value):
            raise ValueError("should have quotes around a name such as no, which YAML reads as false")
        return {str(name): path for name, path in value.items()}
    if isinstance(value, list | tuple) and len(value) == 1:
        return value[0]
    return value


def _parse_mix_weights(value: object) -> object:
    """Accept a mapping or a list of weights, and also texts such as "3:1", "3, 1" and "75% 25%"."""
    if isinstance(value, dict):
        return {str(name): weight for name, weight in value.items()}
    words = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(word, str | int | float) for word in words):
        return value
    text = " ".join(map(str, words)).replace("%", "")
    return [weight for weight in re.split(r"[\s,:]+", text) if weight]


def _parse_encoding(value: object) -> str | None:
    """Return Python's canonical name for a text encoding."""
    if value is None:
        return None
    try:
        name = codecs.lookup(str(value).strip()).name
        b"\n".decode(name, "replace")  # This fails for codecs that are not for text, such as base64.
    except (LookupError, ValueError):
        raise ValueError("should be the name of an encoding, such as cp1251, iso-8859-2, gbk or utf-8") from None
    return name


def _parse_quantization(value: object) -> str | None:
    text = str(value).lower()
    return {"4": "4bit", "4-bit": "4bit", "nf4": "4bit", "none": None}.get(text, text)


def _parse_repository(value: object) -> object:
    """Parse a Hub repository's name. "false" means none. "true" is refused, since it does not say where to upload."""
    repository = parse_bool_or_text(value)
    if repository is True:
        raise ValueError("should be the repository's name, as in owner/name")
    return repository or None


DataPaths = Annotated[
    PathOrUrl | list[PathOrUrl] | dict[str, PathOrUrl] | None,
    BeforeValidator(_parse_data_paths),
    FILES,
    TypeName("paths"),
]
MixWeights = Annotated[list[NonNegativeFloat] | dict[str, NonNegativeFloat] | None, BeforeValidator(_parse_mix_weights)]
Encoding = Annotated[str | None, BeforeValidator(_parse_encoding)]
Quantization = Annotated[Literal["4bit"] | None, BeforeValidator(_parse_quantization)]
Repository = Annotated[str | None, BeforeValidator(_parse_repository)]
