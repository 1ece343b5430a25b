"""Finds the secrets in a text: by their format, by their place in a URL, and by the name that stands before them."""

import re
from collections.abc import Iterator

from .gitleaks import Span, find_known_formats
from .names import is_placeholder, is_secret, looks_random

# A password may hold "/" and "@", so it ends at the first "@" that a host name follows, or else at the last one. A
# number after the colon is a port, as in https://host:8443/repo@main.
_URL_LOGIN = re.compile(
    r"""(?x) :// (?P<user> [^\s/:@'"\[?\#]*+ (?: @[\w.-]++ (?=:[^\s/@]++@) )? )
    (?: : (?!\d{2,5}[/?\#,]) (?P<password> [^\s'"]{0,500}? (?=@[\w-]++[.:]\w[\w.:-]*+(?!@)) | [^\s'"]{0,500} ) )? @"""
)
_URL_PARAMETER = re.compile(r"""[?&](?P<name>[\w-]++)=(?P<value>[^&\s'"#]+)""")
_URL_SIGNATURE_NAME = re.compile(r"(?i)key|sig|.*signature")
_AUTHORIZATION = re.compile(
    r"""(?ix) (?P<header> \bauthorization \\?['"]? [ ]*[:=][ ]* f?\\?['"]? )?
    \b (?: bearer | (?(header) (?:basic|token|api-?key) | (?!) ) ) [ ]+ (?P<value> [\w.~+/=-]+ )"""
)
# This matches `name = value`, `name: str = value`, `"name": value`, `["name"] = value`, `--name value`, and the
# arguments of `getenv("name", value)` and `add_argument("--name", default=value)`. Only the name is consumed, since a
# value may hold further names.
_NAMED_VALUE = re.compile(
    r"""(?x) (?<![\w-]) (?P<name> --[\w-]++ | [\w-]++ (?! [ ]++[^=:] ) )
    (?= (?P<separator>
          (?: \\?['"]\]? | :[ ]*[\w\[\]| ]{1,30}? (?=[ ]=) )? [ \t]* (?: :?=(?!=) | : ) [ \t]* (?: \(\s*+ )?
        | \\?['"], [ ]* (?: (?:type=\w+,[ ]*)? default= )?
        | [ ]+ )
        (?: [rbf]? (?P<quote> \\?(?:'{3}|"{3}|['"]) ) (?P<quoted> .{0,2000}? ) (?<!\\)(?P=quote)
          | (?!\#\s) (?P<bare> [^\s'"`,;&()\[\]{}\\]{1,2000} ) ) )"""
)
_SETTING = re.compile(
    r"""(?mx) ^ [-+ \t\#]*+ (?:(?:export|ENV)[ ]+)? (?P<name>[\w.-]++) [ \t]*[:=][ \t]*+
    (?P<value> [^\s'"\[{|>] .*? ) (?: [ ]++\#.* | \r )? $"""
)
# This matches `user, password = "name", "value"`, and requests' `auth=("name", "value")`.
_SECOND_OF_PAIR = re.compile(
    r"""(?x) (?: \bauth | \w[ ]*,[ ]*(?!auth\b)(?P<name>\w++) ) [ ]*=[ ]* (?:\w{0,20}\()?
    (?: "[^"\n]*+" | '[^'\n]*+' | \w++ ) ,[ ]* (?P<quote>['"]) (?P<value>[^\n]{1,2000}?) (?P=quote)"""
)
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z_.]*")


def find_secrets(text: str, is_settings: bool = False) -> list[Span]:
    """Return the start and end of each secret in `text`. They may overlap.

    `is_settings` says that the text is no source code or prose, so that in `password: word` the word is a value.
    """
    spans = [*find_known_formats(text), *_find_in_urls(text), *_find_in_headers(text), *_find_named_values(text)]
    for match in _SECOND_OF_PAIR.finditer(text):
        if is_secret(match["name"] or "password", match["value"]):
            spans.append(match.span("value"))
    if is_settings:
        spans += [match.span("value") for match in _SETTING.finditer(text) if is_secret(match["name"], match["value"])]
    return spans


def _find_in_urls(text: str) -> Iterator[Span]:
    for match in _URL_LOGIN.finditer(text):
        user, password = match["user"], match["password"]
        if password and not is_placeholder(password):
            yield match.span("password")
        # Over HTTP, a user without a password is a token. With other schemes it is a user or a container.
        is_token = not password and user != "git" and text.endswith(("http", "https"), 0, match.start())
        if not is_placeholder(user) and (is_token or looks_random(user)):
            yield match.span("user")
    for match in _URL_PARAMETER.finditer(text):
        name, value = match.groups()
        if is_secret(name, value) or (_URL_SIGNATURE_NAME.fullmatch(name) and not is_placeholder(value)):
            yield match.span("value")


def _find_in_headers(text: str) -> Iterator[Span]:
    lowercase = text.lower()
    if "bearer" not in lowercase and "authorization" not in lowercase:
        return  # This is much faster than the search.
    for match in _AUTHORIZATION.finditer(text):
        if match["header"] or is_secret("bearer_credential", match["value"]):
            yield match.span("value")


def _find_named_values(text: str) -> Iterator[Span]:
    for match in _NAMED_VALUE.finditer(text):
        group = "bare" if match["quoted"] is None else "quoted"
        if is_secret(match["name"], match[group]) and _is_literal_value(match):
            yield match.span(group)


def _is_literal_value(match: re.Match[str]) -> bool:
    """Return whether what follows a name is its value, and not a variable or just the next word or item."""
    name, separator, bare = match["name"], match["separator"], match["bare"]
    if separator.isspace():
        return name.startswith("--") and not (bare or "").startswith("-")
    if "," in separator:
        is_variable_or_flag = name.isupper() or name.startswith("--")
        return bare is None and (
            looks_random(match["quoted"]) or (is_variable_or_flag and not match["quoted"].isupper())
        )
    if bare is None:
        return True
    following = match.string[match.end("bare") : match.end("bare") + 1]
    if following in ("(", "[") or bare.startswith("//"):
        return False
    if looks_random(bare) or not _IDENTIFIER.fullmatch(bare):
        return True
    # A word after a tight "=" is a value in "user=me password=word", but a variable in `login(password=word)`.
    return separator == "=" and following not in (",", ")", "\n")
