"""Describes every option in users' words, and sorts the options into topics, for `--help` and the options page.

The descriptions come from the options' declarations. Each option is in exactly one topic. If several built-in tasks
have an option of the same name, it is described once, with what differs between the tasks. Nothing here imports torch.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import takewhile
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from ..config.options import SECTIONS
from ..config.types import Options, TypeName
from ..tasks.base import GeneratedEvalOptions, LoraOptions, ModelOptions
from .task_function import (
    BUILT_IN_TASKS,
    CommandOptions,
    TaskFunction,
    build_options_model,
    find_parameter_defaults,
    find_task,
    is_built_in,
)

BOOLEAN = "true/false"

_TYPE_NAMES: dict[object, str] = {bool: BOOLEAN, int: "integer", float: "number", str: "text", Path: "path"}
_PLURALS = {"integer": "integers", "number": "numbers", "text": "texts", "path": "paths", "mapping": "mappings"}

# The topics of the options that the built-in tasks share, with their titles. `_choose_topic` fills them.
_SHARED_TOPICS = {"model": "Model", "data": "Data", "columns": "Columns", "lora": "LoRA", "generation": "Generation"}
_INTRODUCTIONS = {"columns": "Columns with usual names, such as text, label or messages, are detected."}

# What each built-in task trains. Each text completes the sentence "This task trains ...".
TASK_SUMMARIES = {
    "causal_lm": "a language model on chats, prompts with completions, or plain text",
    "classification": "a model to predict a class, several labels or a score for a text",
    "token_classification": "a model to tag each word, as for named entities",
    "seq2seq": "an encoder-decoder model, such as T5, to turn one text into another",
    "preference": "a language model on chosen and rejected answers, as in DPO",
}


@dataclass(frozen=True)
class Option:
    """An option as the help shows it.

    Attributes:
        types: The kinds of value that it takes, such as "integer". A literal choice is in backticks.
        default: Its default, or "required", or "" if it is unset by default.
        text: Its meaning. That includes which tasks have it, and where their defaults differ.
    """

    name: str
    types: tuple[str, ...]
    default: str
    text: str


@dataclass
class Topic:
    """A group of options, which `--help NAME` shows."""

    name: str
    title: str
    introduction: str = ""
    options: list[Option] = field(default_factory=list)


def list_topics(task: TaskFunction | None = None) -> list[Topic]:
    """Return the topics with the options and defaults of `task`, or without one, with those of all built-in tasks."""
    built_in = {name: find_task(name) for name in BUILT_IN_TASKS}
    tasks = {task.__name__: task} if task else built_in
    task_defaults = {name: _describe_task_defaults(function) for name, function in tasks.items()}

    topics = [Topic("commands", str(CommandOptions.model_config["title"]))]
    topics += [Topic(name, title, _INTRODUCTIONS.get(name, "")) for name, title in _SHARED_TOPICS.items()]
    topics += [Topic(name, str(section.model_config["title"])) for name, section in SECTIONS.items()]
    by_name = {topic.name: topic for topic in topics}
    sections: dict[str, type[Options]] = {"commands": CommandOptions, **SECTIONS}
    for topic_name, section in sections.items():
        for name, declaration in section.model_fields.items():
            option = describe_option(name, declaration)
            defaults = {task_name: own[name] for task_name, own in task_defaults.items() if name in own}
            if task and defaults:
                option = dataclasses.replace(option, default=defaults[task.__name__])
            by_name[topic_name].options.append(_note_other_defaults(option, defaults))

    if task and not is_built_in(task):
        own_topic = Topic(task.__name__, f"Task {task.__name__}", options=list_own_options(task))
        return [topic for topic in [own_topic, *topics] if topic.options]

    variants_by_option = _collect_variants(built_in)
    for name in tasks:
        by_name[name] = Topic(name, f"Task {name}", _introduce_task(name, variants_by_option))
    for name, all_variants in variants_by_option.items():
        topic = by_name.get(_choose_topic(name, list(all_variants)))
        variants = {task_name: option for task_name, option in all_variants.items() if task_name in tasks}
        if topic and variants:
            topic.options.append(_merge_variants(variants, names_tasks=not task and topic.name not in tasks))
    by_name["columns"].options.sort(key=lambda option: not option.name.endswith("_column"))
    return [topic for topic in by_name.values() if topic.options or topic.introduction]


def list_own_options(task: TaskFunction) -> list[Option]:
    """Return the options that the task has beyond the engine's."""
    return [describe_option(*item) for item in build_options_model(task).model_fields.items()]


def describe_option(name: str, declaration: FieldInfo) -> Option:
    """Return the description of one option. A task option has its help text as a string in its `Annotated` type."""
    text = declaration.description or next((item for item in declaration.metadata if isinstance(item, str)), "")
    default = "required" if declaration.is_required() else declaration.get_default(call_default_factory=True)
    types = _describe_type(declaration.annotation, declaration.metadata)
    return Option(name, tuple(types), _format_value(default), " ".join(text.split()))


# Options that several tasks have


def _collect_variants(tasks: Mapping[str, TaskFunction]) -> dict[str, dict[str, Option]]:
    """Return each option's description in every task that has it, by the option's name and then by the task's."""
    variants: dict[str, dict[str, Option]] = {}
    for task_name, function in tasks.items():
        for option in list_own_options(function):
            variants.setdefault(option.name, {})[task_name] = option
    return variants


def _choose_topic(name: str, task_names: Sequence[str]) -> str:
    """Return the topic of an option that these built-in tasks have."""
    if name.endswith("_column") or name in ("separator", "as_chat", "allow_unused", "exact_labels"):
        return "columns"
    if len(task_names) == 1:
        return task_names[0]
    for topic, group in {"model": ModelOptions, "lora": LoraOptions, "generation": GeneratedEvalOptions}.items():
        if name in [declaration.name for declaration in dataclasses.fields(group)]:
            return topic
    return {"chat_template": "model", "add_tokens": "model", "label_smoothing": "losses"}.get(name, "data")


def _introduce_task(task_name: str, variants_by_option: Mapping[str, Mapping[str, Option]]) -> str:
    """Say what a built-in task trains, and which options it has in other topics that not every task has."""
    elsewhere = [
        f"`{name}`"
        for name, variants in sorted(variants_by_option.items())
        if task_name in variants
        and len(variants) < len(BUILT_IN_TASKS)
        and _choose_topic(name, list(variants)) != task_name
    ]
    return f"This task trains {TASK_SUMMARIES[task_name]}. Its options include {join_words(elsewhere, 'and')}."


def _merge_variants(variants: Mapping[str, Option], names_tasks: bool) -> Option:
    """Return one description of an option, from its description in each task.

    The sentences with which all tasks' texts begin come once, and the rest follows with the names of its tasks.
    `names_tasks` says whether to name the tasks also if their texts agree, unless every built-in task has the option.
    """
    sentences = {task: re.split(r"(?<=\.) ", option.text) for task, option in variants.items()}
    side_by_side = zip(*sentences.values(), strict=False)
    shared = [versions[0] for versions in takewhile(lambda versions: len(set(versions)) == 1, side_by_side)]
    rests = {task: " ".join(own[len(shared) :]) for task, own in sentences.items()}
    parts = shared + [f"For {tasks}: {rest[0].lower()}{rest[1:]}" for rest, tasks in _group(rests).items() if rest]
    if names_tasks and len(variants) < len(BUILT_IN_TASKS) and not all(rests.values()):
        parts.append(f"Only for {_name_tasks(list(variants))}.")

    defaults = {task: option.default for task, option in variants.items()}
    usual_default = max(defaults.values(), key=list(defaults.values()).count)
    types = dict.fromkeys(kind for option in variants.values() for kind in option.types)
    name = next(iter(variants.values())).name
    return _note_other_defaults(Option(name, tuple(types), usual_default, " ".join(parts)), defaults)


def _note_other_defaults(option: Option, defaults: Mapping[str, str]) -> Option:
    """Return the option with a sentence for each of the tasks' `defaults` that is not its own default."""
    notes = [f"Default for {tasks}: {value}." for value, tasks in _group(defaults).items() if value != option.default]
    return dataclasses.replace(option, text=" ".join([option.text, *notes]))


def _group(by_task: Mapping[str, str]) -> dict[str, str]:
    """Return, for each distinct value, the names of the tasks that have it."""
    return {value: _name_tasks([task for task in by_task if by_task[task] == value]) for value in by_task.values()}


def _name_tasks(names: Sequence[str]) -> str:
    return "the built-in tasks" if len(names) == len(BUILT_IN_TASKS) else join_words(names, "and")


def join_words(words: Sequence[str], conjunction: str) -> str:
    """Join words as in "a, b or c"."""
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


# Types and defaults


def _describe_type(annotation: object, metadata: Iterable[object] = ()) -> list[str]:
    """Return the kinds of value that a type allows, in users' words. None is left out."""
    type_names = [item for item in metadata if isinstance(item, TypeName)]
    if type_names:
        return [type_names[-1].name]
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return _describe_type(arguments[0], arguments[1:])
    if origin in (Union, UnionType):
        members = [member for member in arguments if member is not NoneType]
        return list(dict.fromkeys(kind for member in members for kind in _describe_type(member)))
    if origin is Literal:
        return [f"`{choice}`" for choice in arguments]
    if not isinstance(origin, type):
        return ["value"]
    if issubclass(origin, Enum):
        return [f"`{member.value}`" for member in origin]
    if issubclass(origin, Mapping):
        return ["mapping"]
    if origin in (list, tuple, set, Sequence):
        items = [_PLURALS.get(kind, kind) for kind in _describe_type(arguments[0])] if arguments else []
        return [f"list of {join_words(items, 'or')}" if items else "list"]
    return [_TYPE_NAMES.get(origin, "value")]


def _describe_task_defaults(task: TaskFunction) -> dict[str, str]:
    """Return a task's defaults for the engine's options.

    A built-in task chooses its defaults once it has loaded the model, so its function carries a description of them.
    """
    defaults = getattr(task, "described_defaults", {}) | find_parameter_defaults(task)
    return {name: _format_value(default) for name, default in defaults.items()}


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Enum):
        return str(value.value)
    return "" if value in (None, {}) else str(value)
