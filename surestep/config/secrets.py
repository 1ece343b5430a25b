"""Replaces secrets with "***" in everything that surestep writes to a file or prints.

A secret is recognized in three ways:

- By its name: an option such as `token`, or an environment variable such as WANDB_API_KEY. Its value is then also
  replaced wherever else it appears.
- By its form: a Hugging Face token.
- By its position: the password or the signature in a URL.
"""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .types import parse_bool_or_text

HIDDEN = "***"

_MIN_LENGTH = 8  # A shorter value is not searched for, since it would turn up inside too many harmless texts.
# Only whole words of a variable's name count, so TOKENIZER_PATH, MAX_TOKENS and GIT_AUTHOR_NAME do not match.
_SECRET_VARIABLE = re.compile(
    r"(?i)(KEYS?|TOKEN|SECRETS?|PASSW(OR)?D|PASSPHRASE|CREDENTIALS?|AUTH|AUTHORIZATION)(?![A-Z])"
)
_HARMLESS_VARIABLE = re.compile(
    r"(?i)_(PATH|FILE|DIR|FOLDER|SOCK|NAME|COLUMN|TYPE)$|(^|_)([BE]OS|PAD|UNK|SEP|CLS|MASK)_TOKEN"
)
# The pattern for option names is narrower. In those, "token" usually means a tokenizer's token, and "key" a dict key.
_SECRET_OPTION = (
    r"(?:(?:[a-z]++[_-])*?(?:password|passwd|secret|authorization|(?:api|access|secret|private)[_-]?key)"
    r"|(?:[a-z]++[_-])*?(?:hf|hub|huggingface|auth|access|api|bearer|session|wandb|github)[_-]?token|token)"
)
# The next three patterns work on a command's words, joined by NUL characters. They match `--token VALUE`,
# `token=VALUE` and `"token": "VALUE"`, and group 1 is all that comes before the value.
_SECRET_FLAG = rf"--{_SECRET_OPTION}[=\0](?!-)"
_SECRET_KEY = rf"[\"']?{_SECRET_OPTION}[\"']?[=:][\s\0]*+[\"']?"
_NAMED_SECRET = rf"(?i)((?<![^\0\s{{,])(?:{_SECRET_FLAG}|{_SECRET_KEY}))(?!(?:true|false)\b)[^\0\s,}}\"']+"

_HUB_TOKEN = r"\bhf_[A-Za-z]{34}\b"
_URL_PASSWORD = r"(://[^/\s:@]*:)[^/\s@]+@"
_URL_SIGNATURE = r"(?i)([?&](?=[\w-]*?(?:sig|token|key|credential))[\w-]*+=)[^&\s]+"
_SETTINGS_FILE_HEADER = r'diff --git .*\.(ya?ml|json|toml|ini|cfg|env|sh)"?\n'

_secrets_in_options: set[str] = set()


def register_secrets(options: object) -> None:
    """Remember the secrets in these nested options, so that they are also hidden in logs, errors and diffs."""
    if not isinstance(options, Mapping):
        return
    for name, value in options.items():
        if _is_secret_option(name, value) and len(value) >= _MIN_LENGTH:
            _secrets_in_options.add(value)
        register_secrets(value)


def list_secrets() -> list[str]:
    """Return the secrets in the environment and in registered options, longest first, since one may contain another."""
    secrets = set(_secrets_in_options)
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and not _HARMLESS_VARIABLE.search(name) and len(value) >= _MIN_LENGTH:
            secrets.add(value)
    return sorted(secrets, key=len, reverse=True)


def redact(value: object, secrets: list[str] | None = None) -> Any:
    """Return a copy of a text, or of nested dicts and lists, with every secret hidden.

    Tuples become lists, and paths become text. A caller that redacts many values may pass `list_secrets()` as
    `secrets`, so that the environment is searched only once.
    """
    if secrets is None:
        secrets = list_secrets()
    if isinstance(value, dict):
        return {key: HIDDEN if _is_secret_option(key, item) else redact(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, secrets) for item in value]
    if not isinstance(value, str | Path):
        return value
    text = str(value)
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    text = re.sub(_HUB_TOKEN, HIDDEN, text)
    text = re.sub(_URL_PASSWORD, rf"\1{HIDDEN}@", text)
    return re.sub(_URL_SIGNATURE, rf"\1{HIDDEN}", text)


def redact_command(words: Sequence[str]) -> list[str]:
    """Redact a command line. Whatever follows a secret's name is hidden too, even if it is short or not registered."""
    return _hide_named_values(redact(words))


def redact_diff(diff: str) -> str:
    """Redact a git diff.

    In configuration files and shell scripts, the value after a secret's name is hidden too. In source code that value
    is kept, since it is usually the name of a variable.
    """
    sections = []
    for section in re.split(r"(?m)^(?=diff --git )", redact(diff)):
        if re.match(_SETTINGS_FILE_HEADER, section):
            section = re.sub(r"(?m)^([-+ ])(.*)", _redact_diff_line, section)
        sections.append(section)
    return "".join(sections)


def matches_redacted(stored: object, current: object) -> bool:
    """Return whether an option's stored value could be its current one, if "***" stands for any text."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return stored.keys() == current.keys() and all(matches_redacted(stored[key], current[key]) for key in current)
    if isinstance(stored, str) and isinstance(current, str) and HIDDEN in stored:
        return fnmatchcase(current, "*".join(map(glob.escape, stored.split(HIDDEN))))
    return stored == current


def _is_secret_option(name: object, value: object) -> bool:
    # A boolean is not a secret: `token: true` only says to use the saved Hugging Face login.
    if not isinstance(value, str) or value in ("", HIDDEN) or isinstance(parse_bool_or_text(value), bool):
        return False
    return bool(re.fullmatch(_SECRET_OPTION, str(name)[:100].lower()))


def _hide_named_values(words: Sequence[str]) -> list[str]:
    return re.sub(_NAMED_SECRET, rf"\1{HIDDEN}", "\0".join(words)).split("\0")


def _redact_diff_line(line: re.Match[str]) -> str:
    marker, content = line.groups()
    return marker + " ".join(_hide_named_values(content.split(" ")))
