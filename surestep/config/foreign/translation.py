"""Applies the rules to other libraries' settings, and keeps only what exists where the settings were given."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from ..secrets import redact
from ..types import parse_literal
from .rule import OFF, Note, Outcome, Rule, Setting, Unmatched, keep
from .task_rules import TOPICS, Topic
from .training_rules import TRAINING_RULES

# The options that exist in some place, by name. An argument of the Trainer that is not an option has None.
Known = Mapping[str, FieldInfo | None]

RULES = TRAINING_RULES | {name: rule for topic in TOPICS for name, rule in topic.rules.items()}

# These names are ours too, so their rules apply only inside another library's config.
SHARED_NAMES = frozenset({
    "add_tokens", "batch_size", "beta", "chat_template", "deepspeed", "eval_batch_size", "eval_on_start",
    "eval_strategy", "fsdp", "gradient_accumulation_steps", "gradient_checkpointing", "group_by_length",
    "label_smoothing", "lora_alpha", "lora_dropout", "lora_rank", "loss_type", "loss_weights", "lr_scheduler",
    "max_grad_norm", "max_length", "max_new_tokens", "max_steps", "optimizer", "packing", "pure_bf16", "push_to_hub",
    "save_strategy", "save_total_limit", "seed", "simpo_gamma", "streaming", "tf32", "wandb_entity", "wandb_log_model",
    "wandb_name", "wandb_project", "warmup_ratio", "warmup_steps", "weight_decay",
})  # fmt: skip

_UNKNOWN = Unmatched("This is unknown to surestep, so the run goes without whatever it did. Check whether you need it.")
_TEXT_SETTING = re.compile(r"(?!overwrite_).*_(dir|name|path|file|id|revision|project|prefix|field)|revision_of_model")


def find_rule(name: str) -> Rule | None:
    """Return the rule for another library's setting, or None if the name is not known."""
    return RULES.get(name) or next((rule for pattern, rule in RULES.items() if fnmatchcase(name, pattern)), None)


def find_topic(name: str) -> Topic | None:
    """Return the topic of a setting or option that only a built-in task can act on, and None for any other."""
    if name in TRAINING_RULES:
        return None
    for topic in TOPICS:
        if any(fnmatchcase(name, pattern) for pattern in [*topic.rules, *topic.options.split()]):
            return topic
    return None


def read_values(values: Mapping[str, object]) -> dict[str, Any]:
    """Return the settings that are not empty. Numbers and switches that are still text are converted."""
    config = {}
    for name, value in values.items():
        if isinstance(value, str) and not _TEXT_SETTING.fullmatch(name):
            value = parse_literal(value)
        if value is not None and not (isinstance(value, str | list | dict) and not value):
            config[name] = value
    return config


def apply_rule(setting: Setting) -> list[Outcome]:
    """Return what becomes of a setting. Neither the options nor the notes name anything that does not exist."""
    topic = find_topic(setting.name)
    rule = find_rule(setting.name)
    has_built_in_task = "lora_rank" in setting.known and "train_data" in setting.known
    if setting.name in setting.known and (setting.name not in SHARED_NAMES or (topic and not has_built_in_task)):
        rule = keep  # It is ours, or a parameter of the user's own task.
    elif setting.name == "eval_dataset" and "val_dataset" in setting.known:
        return [{"val_dataset": setting.value}]
    elif topic and not has_built_in_task:
        return [_keep_available(Unmatched(topic.advice), setting)]
    elif topic and not rule:
        rule = keep
    if rule is None:
        return [_UNKNOWN]

    try:
        result = rule(setting)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, OSError):
        return [Unmatched("Its value does not have the usual form, so it could not be translated.")]
    outcomes = [result] if isinstance(result, dict | Note) else list(result)
    if any(isinstance(outcome, dict) and not outcome.keys() <= set(setting.known) for outcome in outcomes):
        if setting.value in (False, 0):
            return [OFF]
        return [Unmatched("This task has no option for it." if "task" in setting.known else "It cannot be set here.")]
    return [_keep_available(outcome, setting) if isinstance(outcome, Note) else outcome for outcome in outcomes]


def _keep_available(note: Note, setting: Setting) -> Note:
    """Return a note without the sentences that name an option which does not exist here."""
    sentences = re.split(r"(?<=\.) (?=[A-Z`])", note.text)
    kept = [text for text in sentences if all(name in setting.known for name in re.findall(r"`(\w+)`", text))]
    return type(note)(" ".join(kept) or "It does not apply here.")


@dataclass
class Translation:
    """A whole config in our options.

    Attributes:
        options: Our options, each with a value that its type accepts and that holds no secret.
        notes: The names of the settings that each note is about.
        defaulted: The options that only write out a default of the other library.
    """

    known: Known
    options: dict[str, Any] = field(default_factory=dict)
    notes: dict[Note, list[str]] = field(default_factory=dict)
    defaulted: list[str] = field(default_factory=list)

    def add_note(self, name: str, note: Note) -> None:
        """Record a note about the setting `name`."""
        names = self.notes.setdefault(note, [])
        if name not in names:
            names.append(name)

    def add_option(self, name: str, option: str, value: Any) -> None:
        """Set an option for the setting `name`, or note why that cannot be done. Mappings and lists add up."""
        if isinstance(value, dict):
            public = {key: item for key, item in value.items() if not _holds_secret(key, item)}
            if len(public) < len(value):
                self.add_note(name, Unmatched("A secret in it is left out. Give that in the environment."))
            value = public
        earlier = self.options.get(option, value)
        if isinstance(earlier, dict) and isinstance(value, dict):
            value = earlier | value
        elif isinstance(earlier, list) and isinstance(value, list):
            value = earlier + [item for item in value if item not in earlier]
        elif earlier != value:
            self.add_note(name, Unmatched(f"Another setting has already set `{option}`, to a different value."))
            return
        if _holds_secret(option, value):
            self.add_note(name, Unmatched(f"It holds a secret, and is not shown. Copy it to `{option}` yourself."))
        elif not _accepts(self.known[option], value):
            self.add_note(name, Unmatched(f"`{option}` does not take this value, and keeps its default."))
        elif value != {}:
            self.options[option] = value


def translate(values: Mapping[str, object], library: str, defaults: Mapping[str, object], known: Known) -> Translation:
    """Translate a whole config of `library`. Its `defaults` apply to the settings that `values` leaves empty."""
    given = read_values(values)
    config = {**defaults, **given}
    translation = Translation(known)
    for name in values:
        outcomes = apply_rule(Setting(name, given[name], config, library, known)) if name in given else [OFF]
        for outcome in outcomes:
            if isinstance(outcome, Note):
                translation.add_note(name, outcome)
                continue
            for option, value in outcome.items():
                translation.add_option(name, option, value)

    for name in [name for name in defaults if name not in given]:
        for outcome in apply_rule(Setting(name, defaults[name], config, library, known)):
            if isinstance(outcome, dict):
                new_options = {option: value for option, value in outcome.items() if option not in translation.options}
                translation.options |= new_options
                translation.defaulted += new_options
    return translation


def _holds_secret(name: str, value: object) -> bool:
    return repr(redact({name: value})).count("***") > repr(value).count("***")


def _accepts(option: FieldInfo | None, value: object) -> bool:
    """Return whether an option's type accepts `value`."""
    if option is None:
        return True
    if isinstance(value, bool):  # It is text when it is read from the file, and then does not pass for a number.
        value = str(value).lower()
    annotation: Any = Annotated[(option.annotation, *option.metadata, None)]  # Annotated needs at least one item.
    try:
        TypeAdapter(annotation).validate_python(value)
    except ValidationError:
        return False
    return True
