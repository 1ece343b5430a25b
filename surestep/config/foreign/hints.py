"""Writes the errors for unknown options: a hint for a single one, and a translation for another library's config."""

import json
import shlex
import textwrap
from collections.abc import Callable, Mapping
from difflib import SequenceMatcher, get_close_matches
from typing import Any, Literal

import yaml

from ...errors import did_you_mean
from ..secrets import redact
from .libraries import detect_library, detect_task, find_unsupported_method, list_defaults
from .rule import AXOLOTL, TRL, Differs, Note, Setting, Unmatched, Unneeded
from .translation import (
    RULES,
    SHARED_NAMES,
    Known,
    Translation,
    apply_rule,
    find_rule,
    find_topic,
    read_values,
    translate,
)

Syntax = Literal["flag", "yaml", "python"]

_WIDTH = 116
_HEADINGS = {
    Unneeded: "Left out, because they are not needed:",
    Differs: "Translated, with a difference:",
    Unmatched: "No counterpart. Read these before you train:",
}
_VALIDATION_SIZES = ("val_set_size", "val_size", "test_split_size")


# A single option


def explain_unknown_option(name: str, values: Mapping[str, object], known: Known, syntax: Syntax = "python") -> str:
    """Return the message for an option that does not exist, with what to write instead.

    Args:
        name: The unknown option.
        values: All options that were given along with it, and its own value.
        known: The options that exist in this place.
        syntax: How options are written in this place.
    """
    if find_rule(name) or find_topic(name):
        is_ours = name in SHARED_NAMES or not find_rule(name)
        problem = "is not an option here" if is_ours else "is not a surestep option"
        return f'"{name}" {problem}{_advise(name, values, known, syntax)}'

    # A misspelling of another library's name must not be steered to one of ours that only looks like it.
    similar = [other for other in [*known, *RULES] if "*" not in other and _may_be_misspelling(name, other)]
    closest = next(iter(get_close_matches(name, similar, n=1, cutoff=0)), None)
    if closest and closest not in known:
        meant = explain_unknown_option(closest, {**values, closest: values[name]}, known, syntax)
        return f'"{name}" is not an option, and looks like "{closest}". {meant}'
    suggestion = did_you_mean(name, [closest] if closest else [other for other in known if other.startswith(name)])
    where_to_look = "" if syntax == "python" else " `--help all` lists the options."
    return f'"{name}" is not an option.{suggestion or where_to_look}'


def explain_unknown_name(name: str, known: Known) -> str:
    """Like `explain_unknown_option`, for a flag whose value is not known, as in `--help NAME`."""
    if not find_rule(name):
        return explain_unknown_option(name, {name: "VALUE"}, known, "flag")
    outcomes = apply_rule(Setting(name, "VALUE", {}, None, known))
    ours = [f'"{option}"' for outcome in outcomes if isinstance(outcome, dict) for option in outcome]
    advice = f"See {' and '.join(ours)}." if ours else f"Give --{name} with its value to see what replaces it."
    return f'"{name}" is another library\'s name. {advice}'


def _may_be_misspelling(name: str, other: str) -> bool:
    """Return whether two names differ only in spelling. With another word, as in galore_rank, it is another setting."""
    words, other_words = name.lower().split("_"), other.split("_")
    if len(words) != len(other_words):
        return "".join(words) == "".join(other_words)
    return all(map(_is_same_word, words, other_words))


def _is_same_word(word: str, other: str) -> bool:
    """Return whether two words are the same but for a typo or an abbreviation."""
    short, long = sorted((word, other), key=len)
    if not word.isalpha() or len(short) < 2:
        return word == other
    has_typo = len(long) - len(short) < 2 and SequenceMatcher(None, word, other).ratio() >= 0.66
    return has_typo or (len(short) > 2 and long.startswith(short))


def _advise(name: str, values: Mapping[str, object], known: Known, syntax: Syntax) -> str:
    """Return the rest of the sentence that says that `name` is not an option, and what follows it."""
    config = read_values(values)
    value = config.get(name, values[name])
    outcomes = apply_rule(Setting(name, value, config, None, known))
    options = {key: item for outcome in outcomes if isinstance(outcome, dict) for key, item in outcome.items()}
    notes = [outcome for outcome in outcomes if isinstance(outcome, Note)]
    if len(options) == 1 and next(iter(options.values())) is value:
        advice = f'; ours is called "{next(iter(options))}".'
    elif options:
        advice = f". Write {' '.join(format_option(key, item, syntax) for key, item in options.items())} instead."
    else:
        advice = ". Leave it out." if all(isinstance(note, Unneeded) for note in notes) else "."
    return " ".join([advice, *(redact(note.text) for note in notes)])


def format_option(name: str, value: object, syntax: Syntax) -> str:
    """Return an option as it is written in `syntax`. A value that is not plain data is shown as three dots."""
    try:
        value = json.loads(json.dumps(redact({name: value})))[name]
    except TypeError:
        return f"{name}=..." if syntax == "python" else f"{name}: ..."
    if syntax == "python":
        return f"{name}={value!r}"
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**30)
    text = text.strip()[1:-1]  # The value is dumped inside a list, since a bare one would get an end marker.
    if syntax == "yaml":
        return f"{name}: {text}"
    return f"--{name} {shlex.quote(value if isinstance(value, str) else text)}"


# A whole config


def is_foreign_config(values: Mapping[str, object], known: Known) -> bool:
    """Return whether a config was written for another library, and is not one of ours with a few wrong names."""
    theirs = [name for name in values if name not in known and name not in SHARED_NAMES and find_rule(name)]
    ours = [name for name in values if name in known and name not in SHARED_NAMES]
    return len(theirs) > max(1, len(ours))


def explain_foreign_config(
    path: str, values: Mapping[str, object], task: str | None, find_options: Callable[[str], Known]
) -> str:
    """Return the error for another library's config, which holds the same config in our options.

    Args:
        path: The config's file.
        values: Its settings.
        task: The task that the user has named, if any.
        find_options: Returns all options that a task has, including the engine's.
    """
    given = read_values(values)
    library = detect_library({**values, **given})
    method = find_unsupported_method(given)
    if method and not task:
        return (
            f'{path} is a config for {library} with "{method}: {given[method]}", which no built-in task does. They do '
            "supervised fine-tuning, pretraining, DPO, IPO, SimPO and ORPO. Anything else needs a task of your own."
        )

    stated_task = task or detect_task(given)
    task = stated_task or "causal_lm"
    defaults = list_defaults(library, {**values, **given}, task)
    known = find_options(task)
    if "val_share" in known:  # The built-in tasks keep an epoch's last batch, as the other libraries do.
        defaults.pop("dataloader_drop_last", None)
    translation = translate({"task": None, **values} | {"task": task}, library, defaults, known)
    if "val_share" in known:
        _complete_for_built_in_task(translation, values, given, library)

    lines = [f"{path} is a config for {library}. Save this translation of it, and give that file to --config:", ""]
    lines += [format_option(name, value, "yaml") for name, value in translation.options.items()]
    remarks = []
    if not stated_task:
        remarks.append(
            "The file does not say what is trained, so causal_lm is assumed. For DPO or another task, run this command "
            "again with --task preference or that task's name."
        )
    missing = [name for name in ("model", "train_data") if name in known and name not in translation.options]
    if missing:
        remarks.append(f"Add {' and '.join(missing)}, which could not be taken from the file.")
    if translation.defaulted:
        remarks.append(f"These write out defaults of {library}: {', '.join(translation.defaulted)}.")
    if remarks:
        lines += ["", *(textwrap.fill(remark, _WIDTH) for remark in remarks)]
    return "\n".join([*lines, *format_notes(translation)]).rstrip()


def _complete_for_built_in_task(
    translation: Translation, values: Mapping[str, object], given: Mapping[str, Any], library: str
) -> None:
    """Add what follows from settings that the config does not have, and that no default of theirs can express."""
    options = translation.options
    if not options.keys() & {"val_data", "val_share"} and not given.keys() & _VALIDATION_SIZES:
        options["val_share"] = 0  # No other library holds out data unless it is told to.
        translation.defaulted.append("val_share")
    if library == AXOLOTL and "warmup_ratio" in translation.defaulted:
        translation.add_note("warmup_ratio", Differs("Axolotl's default warm-up also ends after 100 steps at most."))
    if library == TRL and options["task"] == "causal_lm" and "assistant_only_loss" not in given:
        note = Differs("Of a chat, only the assistant's turns are trained on. TRL's default is to train on all turns.")
        translation.add_note("assistant_only_loss", note)
    if library == TRL and "max_length" in values and "max_length" not in given:
        translation.add_note("max_length", Unmatched("There is always a limit. Raise `max_length` to fit your data."))


def format_notes(translation: Translation) -> list[str]:
    """Return the lines that list a translation's notes, under a heading for each kind."""
    lines = []
    for kind, heading in _HEADINGS.items():
        notes = [
            f"- {', '.join(names)}. {redact(note.text)}"
            for note, names in translation.notes.items()
            if type(note) is kind
        ]
        if notes:
            lines += ["", heading, *(textwrap.fill(note, _WIDTH, subsequent_indent="  ") for note in notes)]
    return lines
