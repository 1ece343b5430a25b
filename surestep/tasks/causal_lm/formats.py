"""Reads a language model's records, and tells from their columns which format they have.

A record holds a text, a prompt with its completion, a chat, or token ids. docs/tasks/causal_lm.md and
docs/guides/chats.md list the formats. Running text (a plain text file) has no columns to choose from, so it is not read
here. A `place` is the file and line of a record, for messages.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ...config.files import TooDeep
from ...errors import SurestepError
from ...extension import IGNORE_INDEX
from ..readers.records import (
    RUNNING_TEXT,
    DataWarnings,
    Record,
    is_nonempty,
    parse_numbers_in_dict,
    parse_text,
    pick_only_candidate,
    require_column,
)
from ..text.examples import TokenizedExample
from ..text.media import find_media_columns, refuse_mentioned_media
from ..text.turns import Chat, Turn, parse_boolean, parse_json_cell, read_tools, read_transcript, read_turns
from ..text.verdicts import refuse_unwanted_answer

# The column names that are recognized if the user names none. A pair of names is a prompt and its completion.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
INSTRUCTION_COLUMNS = (("instruction", "output"), ("instruction", "response"))
PAIR_COLUMNS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("problem", "solution"),
    ("input", "output"),
    ("source", "target"),
)
TEXT_COLUMNS = ("text", "content")
_INPUT_IDS = "input_ids"
_SEGMENTS = "segments"
CAUSAL_LM_COLUMNS = {RUNNING_TEXT, _INPUT_IDS, _SEGMENTS, *CHAT_COLUMNS, *TEXT_COLUMNS}.union(
    *PAIR_COLUMNS, *INSTRUCTION_COLUMNS
)

_MASK_COLUMNS = ("completion_mask", "assistant_masks")  # These may come with input_ids.
# The columns of preference data, which holds bad answers as well as good ones. The side columns have the better and the
# worse answer of a pair.
_SIDE_COLUMNS = ("chosen", "rejected", "chosen_messages", "rejected_messages")
_PREFERENCE_COLUMNS = {"preferred_output", *_SIDE_COLUMNS}
# Columns that add to a prompt. A chat reads the first kind, and only an Alpaca instruction reads the second.
CHAT_ONLY_COLUMNS = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs", "history")
CONTEXT_COLUMNS = ("input", "context")
_JSON_LIST_OF_OBJECTS = re.compile(r'\[\{\s*"')


@dataclass(frozen=True)
class TextSegments:
    """Texts that follow each other. A document has one part, and a prompt with its completion has two."""

    parts: list[tuple[str, bool]]  # Each text, and whether it is trained on.
    is_pair: bool = False  # Whether they are a prompt and its completion.
    append_eos: bool = True


RecordContent = TextSegments | Chat | TokenizedExample


@dataclass
class CausalLMReader:
    """Reads the content of a record, from the columns that the user has named or else from the usual ones.

    The fields are the task's options `text_column`, `prompt_column`, `completion_column`, `separator`, `as_chat` and
    `allow_unused`. The last only decides what is refused, and never changes the content.
    """

    text: str | None
    prompt: str | None
    completion: str | None
    separator: str | None
    as_chat: bool = False
    allow_unused: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if bool(self.prompt) != bool(self.completion) or (self.text and self.prompt):
            raise SurestepError("Give either --text_column, or both --prompt_column and --completion_column.")
        if self.as_chat and self.separator is not None:
            raise SurestepError(
                "separator cannot be used with as_chat, where the chat template joins a prompt and its completion. "
                "Remove one of the two options."
            )

    @property
    def settings(self) -> dict[str, object]:
        """The options that decide what is read. Checkpoints store a hash of them, to detect a change on resume."""
        columns = {"text": self.text, "prompt": self.prompt, "completion": self.completion}
        return {**columns, "separator": self.separator, "as_chat": self.as_chat}

    @property
    def _has_named_columns(self) -> bool:
        return bool(self.text or self.prompt)

    def columns(self, record: Record) -> tuple[str, ...]:
        """Return the one column that holds the record's content, or the two of its prompt and its completion."""
        if self.text:
            return (require_column(record, "text_column", self.text),)
        if self.prompt and self.completion:
            prompt_column = require_column(record, "prompt_column", self.prompt)
            return prompt_column, require_column(record, "completion_column", self.completion)
        _, values = record
        flags = "--text_column, or --prompt_column and --completion_column"
        return pick_only_candidate(record, match_usual_columns(tuple(values)), "the text", flags)

    def __call__(self, record: Record, warnings: DataWarnings) -> RecordContent:
        place, values = record
        self._refuse_preferences(record)
        columns = self.columns(record)
        used_columns = list(columns)
        try:
            content = self._read_content(record, columns, used_columns, warnings)
        except TooDeep as error:
            raise SurestepError(f"{place}: in a cell, {error}. Correct or remove the record.") from None
        if len(values) > len(columns):
            used_columns += self.allow_unused
            self._refuse_unused_columns(record, columns, content, used_columns)
            warnings.add_unused(values, used_columns)
        return content

    def _refuse_unused_columns(
        self, record: Record, columns: tuple[str, ...], content: RecordContent, used_columns: list[str]
    ) -> None:
        """Refuse a record that means something else without one of the columns that are not in `used_columns`."""
        if isinstance(content, TokenizedExample):
            return
        if find_media_columns(tuple(record.values)):
            if isinstance(content, Chat):
                refuse_media_of_chat(record, content, used_columns)
            else:
                prompts = [text for text, is_trained in content.parts if not is_trained]
                refuse_mentioned_media(record, used_columns, prompts, [text for text, _ in content.parts])
        # The label of a plain text is a class, and not a verdict on an answer.
        if isinstance(content, Chat) or content.is_pair:
            refuse_unwanted_answer(record, used_columns)
        if len(columns) == 2 and not self._has_named_columns:
            refuse_unused_prompt_columns(record, columns[0], used_columns, isinstance(content, Chat))

    def _read_content(
        self, record: Record, columns: tuple[str, ...], used_columns: list[str], warnings: DataWarnings
    ) -> RecordContent:
        place, values = record
        if columns == (_INPUT_IDS,):
            return _read_tokens(place, values, used_columns)
        if columns == (_SEGMENTS,):
            return _read_segments(place, values[_SEGMENTS])
        if self._is_chat(values, columns):
            return read_chat(record, columns, used_columns, warnings, self.allow_unused)
        text = parse_text(place, columns[0], values[columns[0]], may_be_empty=True)
        if len(columns) == 1:
            return TextSegments([(text, True)])
        completion = parse_text(place, columns[1], values[columns[1]], may_be_empty=columns[1] == columns[0])
        prompt = text + self.separator_for(text, completion, columns[1])
        return TextSegments([(prompt, False), (completion, True)], is_pair=True)

    def _is_chat(self, values: Mapping[str, object], columns: tuple[str, ...]) -> bool:
        if (
            columns[0] in CHAT_COLUMNS
            or holds_turns(values[columns[0]])
            or isinstance(values[columns[-1]], list | dict)
        ):
            return True
        is_alpaca_format = columns in INSTRUCTION_COLUMNS and not self.prompt
        return self.as_chat or is_alpaca_format

    def separator_for(self, prompt: str, completion: str, completion_column: str) -> str:
        """Return the text that goes between a prompt and its completion.

        By default that is a line break, unless there is white space already. A column called "completion" continues
        its prompt directly, as it does in TRL.
        """
        if self.separator is not None:
            return self.separator
        has_space = prompt[-1:].isspace() or completion[:1].isspace()
        return "" if completion_column == "completion" or has_space else "\n"

    def read_chat(self, place: str, values: Mapping[str, object]) -> Chat:
        """Read a chat that is not from a data file, such as one of `sample_prompts`."""
        for column in CHAT_COLUMNS:
            if column in values:
                return read_chat(Record(place, values), (column,), [], DataWarnings(), self.allow_unused)
        raise SurestepError(f'{place}: {str(values)[:60]} should be a text, or a record with "messages".')

    def _refuse_preferences(self, record: Record) -> None:
        """Refuse a record of preference data, whose bad answers would be trained on, unless the user names columns."""
        place, values = record
        if self._has_named_columns or _PREFERENCE_COLUMNS.isdisjoint(values):
            return
        if is_nonempty(values.get("preferred_output")):
            raise SurestepError(
                f'{place}: "preferred_output" marks this as preference data, which causal_lm does not train on. Give '
                '--task preference. Or add each better answer to its input\'s "messages", and save those alone.'
            )
        for name in _SIDE_COLUMNS:
            if is_nonempty(values.get(name)):
                raise SurestepError(
                    f'{place}: "{name}" marks this as preference data, which causal_lm does not train on. Give --task '
                    "preference. To train on the better answers alone, name them: --prompt_column prompt "
                    "--completion_column chosen, or --text_column chosen if that column holds the whole chat."
                )


@lru_cache(64)
def match_usual_columns(columns: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return the recognized columns, or pairs of them, that are among `columns`. More than one result is ambiguous.

    Only the first kind of format that matches counts, since chat and instruction datasets often repeat their content as
    plain text in another column.
    """
    formats_by_priority = (
        [(name,) for name in CHAT_COLUMNS],
        INSTRUCTION_COLUMNS,
        [*PAIR_COLUMNS, *((name,) for name in TEXT_COLUMNS)],
        [(_INPUT_IDS,), (_SEGMENTS,)],
    )
    for formats in formats_by_priority:
        matches: list[tuple[str, ...]] = [names for names in formats if set(names).issubset(columns)]
        if matches:
            return matches
    return []


# Chats


def holds_turns(value: object) -> bool:
    """Return whether a cell holds the turns of a chat: as a list or a dict, or as the JSON text of a list of turns."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not _JSON_LIST_OF_OBJECTS.match(value):
        return False
    items = parse_json_cell(value)
    return isinstance(items, list) and all(_is_turn(item) for item in items)


def _is_turn(item: object) -> bool:
    return isinstance(item, dict) and ({"role", "content"} <= item.keys() or {"from", "value"} <= item.keys())


def read_chat(
    record: Record,
    columns: tuple[str, ...],
    used_columns: list[str],
    warnings: DataWarnings,
    allow_unused: Collection[str],
) -> Chat:
    """Read a chat from one column that holds all of it, or from the two columns of a prompt and its answer.

    Other columns may add a system turn, tools and template arguments. Their names are appended to `used_columns`.
    """
    place, values = record
    if len(columns) == 1:
        turns = _read_whole_chat(record, columns[0], warnings)
    else:
        transcript = _read_open_transcript(record, columns[0], warnings)
        turns = transcript or _read_prompt_turns(record, columns, used_columns, warnings)
        answer = values[columns[1]]
        if holds_turns(answer):
            answer_turns = read_turns(place, answer, warnings)
        else:
            text = parse_text(place, columns[1], answer)
            answer_turns = [Turn("assistant", text.strip() if transcript else text, trained=True)]
        # Preference sets often repeat the prompt at the start of each answer.
        if _roles_and_contents(answer_turns[: len(turns)]) == _roles_and_contents(turns):
            answer_turns = answer_turns[len(turns) :]
        turns += answer_turns

    system_column = next((name for name in ("system", "system_prompt") if is_nonempty(values.get(name))), None)
    if system_column:
        system_text = parse_text(place, system_column, values[system_column], may_be_empty=True)
        if turns[0].role != "system":
            turns = [Turn("system", system_text), *turns]
        if turns[0].content == system_text:
            used_columns.append(system_column)

    tools_column = "tools" if is_nonempty(values.get("tools")) else "functions"
    used_columns += [tools_column, "chat_template_kwargs"]
    tools = read_tools(values.get(tools_column) or [])
    if tools is None:
        problem = f'"{tools_column}" should be a list of JSON schemas, each with a "name"'
        if any(turn.calls for turn in turns):
            raise SurestepError(f"{place}: {problem}, not {str(values[tools_column])[:60]}. Correct it.")
        if "tools" not in allow_unused:
            raise SurestepError(
                f"{place}: {problem}, not {str(values[tools_column])[:60]}. Correct it. To train without it, give "
                "--allow_unused tools."
            )

    template_kwargs = parse_json_cell(values.get("chat_template_kwargs") or {})
    if not isinstance(template_kwargs, dict):
        raise SurestepError(f'{place}: "chat_template_kwargs" should be like {{"enable_thinking": false}}.')
    return Chat(turns, tools or [], parse_numbers_in_dict(template_kwargs))


def _read_whole_chat(record: Record, column: str, warnings: DataWarnings) -> list[Turn]:
    """Return the turns of a column that holds a list of them, or a transcript."""
    place, values = record
    value = values[column]
    if column in CHAT_COLUMNS or holds_turns(value):
        transcript = read_transcript(value) if isinstance(value, str) else None
        return transcript or read_turns(place, value, warnings)
    transcript = read_transcript(parse_text(place, column, value, may_be_empty=True))
    if not transcript:
        raise SurestepError(
            f'{place}: as_chat needs a prompt and its answer, but "{column}" is a single text, not a transcript such '
            'as "Human: ... Assistant: ...". Remove as_chat, or name the columns of the prompt and the answer.'
        )
    return transcript


def _read_open_transcript(record: Record, column: str, warnings: DataWarnings) -> list[Turn] | None:
    """Return the turns of a prompt that is a transcript and ends in "Assistant:". For any other, return None."""
    value = record.values[column]
    if column == "instruction" or not isinstance(value, str) or not value.rstrip().endswith("Assistant:"):
        return None
    turns = read_transcript(parse_text(record.place, column, value))
    if not turns or turns[-1].content:
        return None
    warnings.differs_from_format_1 = True  # It made one user's turn of the whole transcript.
    return [replace(turn, trained=False) for turn in turns[:-1]]


def _read_prompt_turns(
    record: Record, columns: tuple[str, ...], used_columns: list[str], warnings: DataWarnings
) -> list[Turn]:
    """Return the turns before the answer. The prompt's column holds turns, or the text of the user's turn."""
    place, values = record
    prompt_column = columns[0]
    if prompt_column in CHAT_COLUMNS or holds_turns(values[prompt_column]):
        return [replace(turn, trained=False) for turn in read_turns(place, values[prompt_column], warnings)]

    text_columns = [prompt_column]
    if prompt_column == "instruction":  # In Alpaca's format, the instruction's input follows it.
        text_columns += [name for name in CONTEXT_COLUMNS if name not in columns and is_nonempty(values.get(name))]
    used_columns += [*text_columns, "history"]
    texts = [parse_text(place, name, values[name], may_be_empty=True) for name in text_columns]
    history = _read_history(place, values["history"]) if values.get("history") else []
    return [*history, Turn("user", "\n\n".join(text for text in texts if text.strip()))]


def _read_history(place: str, value: object) -> list[Turn]:
    """Read the earlier rounds of Alpaca's format. Their answers are trained on too, as in LLaMA-Factory."""
    rounds = parse_json_cell(value)
    if not isinstance(rounds, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise SurestepError(f'{place}: "history" should be a list of pairs, such as [["Hi", "Hello"]].')
    turns = []
    for question, answer in rounds:
        turns.append(Turn("user", parse_text(place, "history", question, may_be_empty=True)))
        turns.append(Turn("assistant", parse_text(place, "history", answer, may_be_empty=True), trained=True))
    return turns


def _roles_and_contents(turns: list[Turn]) -> list[tuple[str, str]]:
    return [(turn.role, turn.content) for turn in turns]


# Columns that must not go unused


def refuse_unused_prompt_columns(
    record: Record, prompt_column: str, used_columns: Collection[str], is_chat: bool
) -> None:
    """Refuse a record whose answer would be trained without a part of its prompt, such as its context."""
    place, values = record
    for name in CONTEXT_COLUMNS if is_chat else CHAT_ONLY_COLUMNS + CONTEXT_COLUMNS:
        value = values.get(name)
        if value is None or name in used_columns or not is_nonempty(value) or value in ("[]", "{}"):
            continue
        prompt = values[prompt_column]
        if holds_turns(prompt) or str(value).strip() in str(prompt):  # Such a prompt is complete.
            continue
        way_out = "Give --as_chat to read it" if name in CHAT_ONLY_COLUMNS else f'Add it to "{prompt_column}"'
        raise SurestepError(
            f'{place}: "{name}" looks like a part of the prompt, but only "{prompt_column}" would be read. {way_out}. '
            f"To train without it, give --allow_unused {name}."
        )


def refuse_media_of_chat(record: Record, chat: Chat, used_columns: Collection[str]) -> None:
    """Refuse a chat that refers to an image, a sound or a video in another column of its `record`."""
    prompts = [turn.content for turn in chat.turns if turn.role != "assistant"]
    refuse_mentioned_media(record, used_columns, prompts, [turn.content for turn in chat.turns])


# Records that bring their own loss mask


def _read_segments(place: str, value: object) -> TextSegments:
    """Read Axolotl's template-free format, whose texts already hold their end tokens."""
    segments = parse_json_cell(value)
    if not isinstance(segments, list) or not segments or not all(map(_is_segment, segments)):
        raise SurestepError(f'{place}: "segments" should be a list, such as [{{"label": true, "text": "Hi"}}].')
    parts = []
    for segment in segments:
        text = parse_text(place, "text", segment.get("text"), may_be_empty=True)
        parts.append((text, bool(parse_boolean(segment["label"]))))
    return TextSegments(parts, append_eos=False)


def _is_segment(item: object) -> bool:
    return isinstance(item, dict) and parse_boolean(item.get("label")) is not None


def _read_tokens(place: str, values: Mapping[str, object], used_columns: list[str]) -> TokenizedExample:
    """Read a record that is tokenized already, and remove its padding. Its labels and masks give the loss mask."""
    ids = _read_integers(place, _INPUT_IDS, values[_INPUT_IDS])
    arrays = {}
    for column in ("labels", "attention_mask", *_MASK_COLUMNS):
        if is_nonempty(values.get(column)):
            used_columns.append(column)
            arrays[column] = _read_integers(place, column, values[column])
            if len(arrays[column]) != len(ids):
                raise SurestepError(
                    f'{place}: "{column}" has {len(arrays[column])} numbers, but input_ids has {len(ids)}. Give one '
                    "number for each token."
                )

    labels = arrays.get("labels", ids)
    loss_mask = labels != IGNORE_INDEX
    for column in _MASK_COLUMNS:
        if column in arrays:
            loss_mask &= arrays[column] != 0
    is_real = arrays.get("attention_mask", np.ones(len(ids))) != 0
    mismatches = np.flatnonzero(loss_mask & is_real & (labels != ids))
    if mismatches.size:
        index = mismatches[0]
        raise SurestepError(
            f"{place}: label {index + 1} is {labels[index]}, but its token is {ids[index]}. Each label should be the "
            f"token's own id or {IGNORE_INDEX}. Do not shift the labels."
        )
    if not is_real.any():
        raise SurestepError(f'{place}: "attention_mask" masks every token. Remove the record.')
    return TokenizedExample(ids[is_real], loss_mask[is_real])


def _read_integers(place: str, column: str, value: object) -> np.ndarray:
    items = parse_json_cell(value)
    try:
        numbers = np.array(items, np.float64)
    except (ValueError, TypeError, OverflowError):
        numbers = np.zeros(0)
    is_flat_list = numbers.ndim == 1 and len(numbers) > 0
    if not is_flat_list or not (np.abs(numbers) < 2**31).all() or (numbers % 1).any():
        raise SurestepError(f'{place}: "{column}" should be a list of integers, not {str(value)[:60]}.')
    return numbers.astype(np.int32)
