"""What a rule gets and returns, and the functions that make the common kinds of rule.

A rule translates one setting of another library. It returns our options as a dict, or a note, or a list of those.

A note's text puts our options' names in backticks. A sentence that names an option is shown only where that option
exists.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

AXOLOTL = "Axolotl"
LLAMA_FACTORY = "LLaMA-Factory"
TRL = "TRL"
TRANSFORMERS = "transformers"


@dataclass(frozen=True)
class Setting:
    """One setting of another library, with what is needed to understand it."""

    name: str
    value: Any
    config: Mapping[str, Any]  # All settings that are not empty, and the library's defaults for the others.
    library: str | None  # It is None for a single flag or keyword, which may come from any library.
    known: Collection[str]  # The options that exist where the setting was given.

    def get(self, *names: str, default: object = None) -> Any:
        """Return the value of the first of these settings that the config has."""
        return next((self.config[name] for name in names if name in self.config), default)


@dataclass(frozen=True)
class Note:
    """A remark on a setting, in whole sentences."""

    text: str


class Unneeded(Note):
    """The setting is left out, and the run learns the same without it."""


class Differs(Note):
    """The setting is translated, but does not act quite as it did."""


class Unmatched(Note):
    """The setting has no counterpart. The text says what that means for the run, and what the user can do."""


Outcome = dict[str, Any] | Note
Rule = Callable[[Setting], Outcome | Sequence[Outcome]]

OFF = Unneeded("These are empty, turned off, or at their defaults.")


def table(rules: Mapping[str, Rule | Note | str]) -> dict[str, Rule]:
    """Return the rules by name. A key lists names, which may be globs, with spaces between them.

    A note stands for the rule that always returns it, and a string for `rename` of it.
    """

    def as_rule(entry: Rule | Note | str) -> Rule:
        if isinstance(entry, str):
            return rename(entry)
        return (lambda setting: entry) if isinstance(entry, Note) else entry

    return {name: as_rule(entry) for names, entry in rules.items() for name in names.split()}


def rename(option: str) -> Rule:
    """Return the rule that gives the value to `option`. "lora_args.use_dora" is a key inside a mapping option."""
    outer, _, key = option.partition(".")
    return lambda setting: {outer: {key: setting.value} if key else setting.value}


def keep(setting: Setting) -> Outcome:
    """Keep a setting that has the same name and meaning here."""
    return {setting.name: setting.value}


def if_on(*outcomes: Outcome) -> Rule:
    """Return the rule for a switch, which has these outcomes unless it is false or 0."""
    return lambda setting: outcomes if setting.value else OFF


def unless(harmless: Collection[object], *outcomes: Outcome) -> Rule:
    """Return the rule for a setting that has these outcomes, unless its value is one that asks for what we do."""
    return lambda setting: OFF if setting.value in harmless else outcomes


def part_of(owner: str, advice: str) -> Rule:
    """Return the rule for a setting that the rule of `owner` reads. `advice` is for one that comes without it."""
    return lambda setting: [] if setting.get(owner) else Unmatched(advice)


def as_list(value: Any) -> list[Any]:
    """Return the items of a list, or of a text with commas between them."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return list(value) if isinstance(value, list | tuple) else [value]
