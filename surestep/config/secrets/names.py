"""Decides from its name whether the value of an option, a variable or a header is a secret.

Scanners cannot do this for a trainer, where a "token" is usually a tokenizer's, a "key" a dict's, and a "pass" one
through the model. So the words of a name give a level of suspicion, and the lower that is, the more the value itself
has to look like a secret.
"""

import os
import re
from enum import IntEnum
from functools import lru_cache

from .gitleaks import list_services

HIDDEN = "***"
MIN_LENGTH = 8  # A shorter value is a secret only if its name leaves no doubt.


class _Suspicion(IntEnum):
    NONE = 0
    POSSIBLE = 1  # As for `project_key`. The value is a secret if it looks random.
    LIKELY = 2  # As for `upload_token`. The value is a secret unless it is a word or looks like a tokenizer's token.
    CERTAIN = 3  # As for `db_pass` and `openai_key`. Any value is a secret.


# What each word says as the last one of a name. Some programs join it to the word before it, as in PGPASSWORD.
_SECRET_WORDS = {
    r"\w*(password|passwd|passphrase|secret|apikey)s?|pass|pwd|authorization": _Suspicion.CERTAIN,
    r"\w*token|\w*credentials?|creds|auth|cookies?": _Suspicion.LIKELY,
    r"\w*keys?|tokens|pat|pw": _Suspicion.POSSIBLE,
}
# Before "key" or "token", these words leave no doubt. Nor does the name of a service that gitleaks knows.
_SECRET_QUALIFIERS = {
    "access", "api", "auth", "bearer", "encryption", "hf", "hub", "private", "refresh", "secret", "security", "signing",
    "wandb",
}  # fmt: skip
# Before "key", "token" or "pass", these words say that it is no secret.
_HARMLESS_QUALIFIERS = {
    "bos", "eos", "eot", "pad", "unk", "sep", "cls", "mask", "start", "end", "stop", "special", "image", "video",
    "audio", "cache", "sort", "label", "public", "forward", "backward", "first", "second", "last", "single", "multi",
    "per", "num", "low", "high", "band", "train", "eval",
}  # fmt: skip
# A name that ends in one of these words says where a secret is, or what kind it is.
_HARMLESS_ENDINGS = {
    "path", "file", "dir", "folder", "sock", "url", "env", "var", "name", "column", "field", "type", "method", "mode",
    "revision", "commit", "hash",
}  # fmt: skip
# `token: true` only says to use the saved Hugging Face login. "$TOKEN", "{token}" and "<token>" are stand-ins.
_NO_VALUE = re.compile(r"(?i)|true|false|yes|no|on|off|0|1|none|null|\*\*\*|(?-i:\$[A-Z_]+)|\$?\{[\w.]*\}|\$\(.*|<.*>")


def is_secret(name: str, value: str) -> bool:
    """Return whether `value` is a secret, given that it goes by `name`."""
    suspicion = _judge_name(name[-100:])
    if not suspicion or is_placeholder(value) or _is_path(value):
        return False
    if suspicion == _Suspicion.CERTAIN or looks_random(value):
        return True
    if suspicion == _Suspicion.POSSIBLE or len(value) < MIN_LENGTH or is_word(value):
        return False
    return value.isascii() and value[0].isalnum() and value[-1] not in ": \n"  # Neither "<|user|>" nor "Assistant:".


def is_placeholder(value: str) -> bool:
    """Return whether `value` is empty, a switch, already hidden, or a reference to a variable."""
    return bool(_NO_VALUE.fullmatch(value))


def is_word(value: str) -> bool:
    """Return whether `value` could be a word of a language, such as "sentiment"."""
    return bool(re.fullmatch(r"[A-Za-z][a-z]{0,13}", value))


def looks_random(value: str) -> bool:
    """Return whether `value` looks generated, as keys in hex or base64 do, and not like a name or a file's name."""
    if not re.fullmatch(r"[\w.:+/=~-]{16,}", value, re.ASCII) or re.search(r"\.[a-z]{2,8}$", value):
        return False
    changes_of_kind = re.findall(r"[a-z](?=[A-Z])|[A-Za-z](?=\d)|\d(?=[A-Za-z])", value)
    return len(changes_of_kind) >= 4 or bool(
        re.search(r"[a-z\d]{20}|[A-Z\d]{20}|\d{10}|(?=[A-Za-z]*\d)[A-Za-z\d]{20}", value)
    )


def _is_path(value: str) -> bool:
    """Return whether `value` is the path of a file, such as the one that holds a private key."""
    return value.startswith(("~/", "./", "../")) or ("/" in value and os.path.exists(value))


@lru_cache(maxsize=4096)
def _judge_name(name: str) -> _Suspicion:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if not words or words[-1] in _HARMLESS_ENDINGS:
        return _Suspicion.NONE
    if words in (["token"], ["pass"]):  # The Hugging Face libraries call a login's token just that.
        return _Suspicion.CERTAIN
    *others, last = map(_judge_word, words, ["", *words])
    # A word that is not the last counts one level less, as in API_KEY_PROD and `token_pooling`.
    return _Suspicion(max([last, *(suspicion - 1 for suspicion in others)]))


def _judge_word(word: str, qualifier: str) -> _Suspicion:
    suspicion = next((level for pattern, level in _SECRET_WORDS.items() if re.fullmatch(pattern, word)), None)
    if suspicion is None or (word in ("key", "keys", "token", "tokens", "pass") and qualifier in _HARMLESS_QUALIFIERS):
        return _Suspicion.NONE
    if word in ("key", "keys", "token") and (qualifier in _SECRET_QUALIFIERS or qualifier in list_services()):
        return _Suspicion.CERTAIN
    if word == "pass" and not qualifier:  # As in `pass_at_k`.
        return _Suspicion.POSSIBLE
    return suspicion
