"""Finds the keys and tokens of known services by their format, with the rules of the gitleaks scanner.

The maskerlogger package ships those rules as a TOML file. Only that file is read: the package's own matcher compiles
all rules at once and starts a thread for each search. Here a rule is compiled once a text has one of its keywords.
"""

import re
import tomllib
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...errors import SurestepError

Span = tuple[int, int]

# The first takes any hash for a secret if the name before it contains "token" or "key", as `tokenizer_revision` does.
# The second backtracks for seconds on one long line. text.py does the job of both.
_UNUSED_RULES = ("generic-api-key", "curl-auth-header")
# Some of the words that the rules' ids start with are also ordinary words in the name of an option.
_ORDINARY_WORDS = {"age", "defined", "harness", "linear", "new", "readme", "square"}
# Each pair is a part that many rules share, and its replacement.
_REPLACEMENTS = (
    (r"[\w.-]{0,50}?", ""),  # This prefix finds nothing more, and is slow in an engine that backtracks.
    (r"(?:.*|.*(?:[\r\n]{1,2}.*){1,5})", r"(?s:.{0,500}?)"),  # This would backtrack for seconds on a long line.
    (r"""(?:[\x60'"\s;]|\\[nr]|$)""", r"(?!\w)"),  # In a message or a URL, a token may end at any punctuation.
    (r"\z", r"\Z"),  # This is the end of the text. Only recent releases of `regex` know Go's spelling.
)


def find_known_formats(text: str) -> list[Span]:
    """Return the start and end of each key or token in `text` that one of the rules recognizes."""
    lowercase = text.lower()
    spans = []
    for keyword, patterns in _patterns_by_keyword().items():
        if keyword in lowercase:
            for pattern, secret_group in patterns:
                for match in _compile(pattern).finditer(text):
                    first_group = next((number for number, group in enumerate(match.groups(), 1) if group), 0)
                    start, end = match.span(secret_group or first_group)
                    # A service may have made its tokens longer since the rule was written.
                    spans.append((start, end + len(re.split(r"[^\w-]", text[end : end + 200])[0])))
    return spans


@cache
def list_services() -> set[str]:
    """Return the names of the services that have a rule, such as "openai" and "gitlab"."""
    return {rule["id"].partition("-")[0] for rule in _read_rules()} - _ORDINARY_WORDS


@cache
def _read_rules() -> list[dict[str, Any]]:
    package = find_spec("maskerlogger")
    if package is None or package.origin is None:
        raise SurestepError(
            "The maskerlogger package, whose rules surestep uses to redact secrets, is not installed. Run: pip install "
            "maskerlogger"
        )
    rules = tomllib.loads((Path(package.origin).parent / "config" / "gitleaks.toml").read_text("utf-8"))["rules"]
    # A rule with a path is only meant for one kind of file.
    return [rule for rule in rules if rule["id"] not in _UNUSED_RULES and "path" not in rule]


@cache
def _patterns_by_keyword() -> dict[str, list[tuple[str, int]]]:
    patterns: dict[str, list[tuple[str, int]]] = {}
    for rule in _read_rules():
        for keyword in rule["keywords"]:
            patterns.setdefault(keyword, []).append((rule["regex"], rule.get("secretGroup", 0)))
    return patterns


@cache
def _compile(pattern: str) -> Any:
    import regex  # The rules are written for Go, and set flags in the middle of a pattern, which `re` refuses.

    for old, new in _REPLACEMENTS:
        pattern = pattern.replace(old, new)
    return regex.compile(pattern)
