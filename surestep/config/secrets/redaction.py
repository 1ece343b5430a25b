"""Hides the secrets in options, command lines, messages and diffs, and compares values that have hidden parts."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any

from .gitleaks import Span
from .names import HIDDEN, MIN_LENGTH, is_secret, is_word, looks_random
from .text import find_secrets

# In these files, a bare word after a name is a variable or prose. In any other file it is taken for a value.
_SOURCE_FILE_HEADER = r'diff --git .*\.(pyi?|ipynb|md|rst|tex|c|cc|cpp|cuh?|h|hpp|go|java|jsx?|tsx?|rs|jinja)"?\n'
_FLAG = re.compile(r"--[\w-]+")
_SINGLE_SETTING = re.compile(r"(?s)[\w.-]+(=.*|: ?\S+)|(?i:cookie):.*")  # Such as "token=..." or a header.

_registered: set[str] = set()


def register_secrets(value: object) -> None:
    """Remember the secrets in a text or in nested options, so that they are also hidden where they have no name."""
    redactor = _Redactor([])
    redactor.redact(value)
    _registered.update(redactor.found)


def redact(value: object, secrets: list[str] | None = None) -> Any:
    """Return a copy of a text, a command line, or nested dicts and lists, with every secret hidden.

    Tuples become lists, and paths become text. `secrets` are hidden wherever they appear. They default to those in the
    environment and those that have been registered.
    """
    return _Redactor(_list_known_secrets() if secrets is None else secrets).redact(value)


def redact_diff(diff: str) -> str:
    """Redact a git diff, in which each file is read as source code or as settings, according to its name."""
    redactor = _Redactor(_list_known_secrets())
    sections = re.split(r"(?m)^(?=diff --git )", diff)
    return "".join(redactor.redact_text(section, not re.match(_SOURCE_FILE_HEADER, section)) for section in sections)


def matches_redacted(stored: object, current: object) -> bool:
    """Return whether an option's stored value could be its current one, if "***" stands for any text.

    An entry of a dict that is hidden whole may be absent on the other side, since a token may be given in one launch
    and come from the environment in the next.
    """
    if isinstance(stored, dict) and isinstance(current, dict):
        only_on_one_side = [(stored | current)[key] for key in stored.keys() ^ current.keys()]
        shared_match = all(matches_redacted(stored[key], current[key]) for key in stored.keys() & current.keys())
        return shared_match and all(value == HIDDEN for value in only_on_one_side)
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(matches_redacted, stored, current))
    if isinstance(stored, str) and isinstance(current, str) and HIDDEN in stored:
        return fnmatchcase(current, "*".join(map(glob.escape, stored.split(HIDDEN))))
    return stored == current


def _list_known_secrets() -> list[str]:
    variables = [value for name, value in os.environ.items() if is_secret(name, value)]
    return [secret for secret in {*variables, *_registered} if len(secret) >= MIN_LENGTH]


class _Redactor:
    """Hides the `known` secrets and those that it finds. It collects the latter in `found`."""

    def __init__(self, known: Sequence[str]) -> None:
        self.known = known
        self.found: set[str] = set()

    def redact(self, value: object, names: Sequence[str] = ()) -> Any:
        """Redact any value. `names` are the names that it goes by."""
        if isinstance(value, Mapping):
            return dict(self._redact_entry(key, item, names) for key, item in value.items())
        if isinstance(value, list | tuple):
            return self._redact_items(value, names)
        if isinstance(value, int) and any(name.lower().endswith(("password", "_pass")) for name in names):
            # YAML reads a password of digits as a number. A small number is a count.
            return HIDDEN if value >= 1000 and self.redact(str(value), names) == HIDDEN else value
        if not isinstance(value, str | Path):
            return value
        text = str(value)
        redacted = self.redact_text(text, is_settings=bool(_SINGLE_SETTING.fullmatch(text)))
        if any(is_secret(name, text) for name in names):
            self.found.add(text)
            return HIDDEN
        return redacted

    def redact_text(self, text: str, is_settings: bool = False) -> str:
        spans = list(_find_secrets_cached(text, is_settings) if len(text) < 1000 else find_secrets(text, is_settings))
        self.found.update(text[start:end] for start, end in spans)
        for secret in self.known:
            if secret in text:
                spans += [match.span() for match in re.finditer(_as_pattern(secret), text)]
        return _hide(text, spans)

    def _redact_entry(self, key: object, item: object, names: Sequence[str]) -> tuple[object, object]:
        # An entry also goes by the name of its dict, as in `api_keys: {judge: ...}`. A key may be a URL.
        item_names = [str(key), *(f"{name}_{key}" for name in names[:1])]
        is_url = isinstance(key, str) and "://" in key
        return self.redact_text(str(key)) if is_url else key, self.redact(item, item_names)

    def _redact_items(self, items: Sequence[object], names: Sequence[str]) -> list[object]:
        """Redact a list. An item also goes by the flag before it, or by the first item of a (name, value) pair."""
        redacted: list[object] = []
        flags: list[str] = []
        for index, item in enumerate(items):
            if isinstance(item, str) and _FLAG.fullmatch(item):
                flags = [item]
                redacted.append(item)
                continue
            if isinstance(item, str) and item.startswith("--"):
                flags = []
            is_pair = index == 1 and len(items) == 2 and isinstance(item, str) and looks_random(item)
            redacted.append(self.redact(item, [*names, *flags, *([str(items[0])] if is_pair else [])]))
        return redacted


# Each launch redacts the options of all earlier launches, which are mostly the same.
_find_secrets_cached = lru_cache(maxsize=4096)(find_secrets)


def _as_pattern(secret: str) -> str:
    """Return the pattern that finds a known secret in a text.

    A password that is an ordinary word, such as "postgres", is not looked for inside a name, a path or a URL's scheme.
    It is there by chance, and to hide it there would only tell what it is.
    """
    return rf"(?<![\w/.-]){secret}(?![\w/-]|\.\w|://)" if is_word(secret) else re.escape(secret)


def _hide(text: str, spans: Sequence[Span]) -> str:
    parts: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not parts:
            parts += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join(parts) + text[position:]
