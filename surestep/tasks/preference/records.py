"""Reads preference records, in the formats of TRL, LLaMA-Factory, Axolotl and OpenAI.

A record has two sides: the chosen answer and the rejected one. Their prompt is in a column of its own, or else it is
the start that both sides share. The sides are either plain texts or chats. A `place` is the file and line of a record,
for messages.
"""

import re
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from ...config.files import TooDeep
from ...errors import SurestepError
from ..causal_lm.formats import (
    CHAT_ONLY_COLUMNS,
    CausalLMReader,
    holds_turns,
    read_chat,
    refuse_media_of_chat,
    refuse_unused_prompt_columns,
)
from ..readers.records import (
    DataWarnings,
    Record,
    is_nonempty,
    make_record,
    normalize_column,
    parse_text,
    pick_only_candidate,
    require_column,
)
from ..readers.source import DataSource
from ..text.chats import common_prefix_length
from ..text.media import find_media_columns, refuse_mentioned_media
from ..text.sources import DataSources
from ..text.turns import Chat, Turn, read_transcript, read_turns

# The column names that are recognized if the user names none. The first that a record has is taken.
_SIDE_COLUMNS = (
    ("chosen_messages", "rejected_messages"),
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
# "prompt" comes before "messages", in which many datasets have a copy of the chosen chat.
_PROMPT_COLUMNS = (
    "prompt", "instruction", "question", "conversations", "conversation", "messages", "input", "problem", "query",
)  # fmt: skip
PREFERENCE_COLUMNS = set(_PROMPT_COLUMNS).union(*_SIDE_COLUMNS)
_WHOLE_SENTENCES = re.compile(r"(?s).*\S(?:[.?!:](?!\S)|[\u3002\uff1f\uff01\n])")


class TextPair(NamedTuple):
    """A prompt and its two answers, as plain text."""

    prompt: str
    chosen: str
    rejected: str
    can_be_chat: bool = True  # Whether `as_chat` could read the record.
    # If `prompt` is the start that the two sides share, the part of it that is not the opening of both answers.
    question: str = ""


class ChatPair(NamedTuple):
    """Two chats. The turns that they share at their start are the prompt, and are not trained on."""

    chosen: Chat
    rejected: Chat


@dataclass(frozen=True)
class PreferenceReader:
    """Reads the two sides of a record, from the columns that the user has named or else from the usual ones.

    The fields are the task's options of the same names.
    """

    prompt_column: str | None
    chosen_column: str | None
    rejected_column: str | None
    separator: str | None
    as_chat: bool
    allow_unused: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        names_only_one = bool(self.chosen_column) != bool(self.rejected_column)
        if names_only_one or (self.chosen_column and self.chosen_column == self.rejected_column):
            raise SurestepError(
                "Give both --chosen_column and --rejected_column, with two different names, or neither."
            )
        self.for_prompts()  # Creating a CausalLMReader checks the other options.

    @property
    def settings(self) -> dict[str, object]:
        """The options that decide what is read. Checkpoints store a hash of them, to detect a change on resume."""
        columns = {"prompt": self.prompt_column, "chosen": self.chosen_column, "rejected": self.rejected_column}
        return {**columns, "separator": self.separator, "as_chat": self.as_chat}

    @property
    def named_columns(self) -> tuple[str | None, ...]:
        """The column names that the user has given, with None for each of the others."""
        return self.prompt_column, self.chosen_column, self.rejected_column

    def for_prompts(self) -> CausalLMReader:
        """Return a reader for records that have only a prompt, which `--predict` answers."""
        # CausalLMReader wants both column names or neither. `--predict` fills this column with a stand-in answer.
        completion_column = "completion" if self.prompt_column else self.prompt_column
        return CausalLMReader(
            None, self.prompt_column, completion_column, self.separator, self.as_chat, self.allow_unused
        )

    def for_source(self, source: DataSource, sources: DataSources) -> "PreferenceReader":
        """Return the reader for one source. With mixed training sets, named columns only apply where they exist."""
        if sources.columns_apply_to(source, self.named_columns):
            return self
        return replace(self, prompt_column=None, chosen_column=None, rejected_column=None)

    def has_answers(self, record: Record) -> bool:
        """Return whether `record` has a column for an answer, and not just a prompt."""
        if self.chosen_column:
            return normalize_column(self.chosen_column) in record.values
        return any(name in record.values for pair in _SIDE_COLUMNS for name in pair)

    def __call__(self, record: Record, warnings: DataWarnings) -> TextPair | ChatPair:
        try:
            return self._read_pair(_flatten_openai_input(record), warnings)
        except TooDeep as error:
            raise SurestepError(f"{record.place}: in a cell, {error}. Correct or remove the record.") from None

    def _read_pair(self, record: Record, warnings: DataWarnings) -> TextPair | ChatPair:
        place, values = record
        side_columns = self._find_side_columns(record)
        prompt_column = self._find_prompt_column(record, side_columns)
        used_columns = list(side_columns)
        if prompt_column:
            used_columns.append(prompt_column)

        has_turns = any(holds_turns(values[name]) for name in used_columns)
        has_chat_columns = prompt_column and any(is_nonempty(values.get(name)) for name in CHAT_ONLY_COLUMNS)
        is_alpaca_format = prompt_column == "instruction" and not self.prompt_column
        used_columns += self.allow_unused
        has_media = find_media_columns(tuple(values))
        pair: TextPair | ChatPair
        if self.as_chat or has_turns or has_chat_columns or is_alpaca_format:
            chosen, rejected = (
                self._read_side_as_chat(record, prompt_column, name, used_columns, warnings) for name in side_columns
            )
            pair = _mask_shared_turns(place, chosen, rejected)
            if has_media:
                refuse_media_of_chat(record, chosen, used_columns)
        else:
            pair = self._read_texts(record, prompt_column, side_columns, warnings)
            if not (prompt_column or pair.prompt):
                _refuse_unnamed_prompt(record, used_columns)
            if has_media:
                refuse_mentioned_media(record, used_columns, [pair.prompt], [pair.prompt, pair.chosen, pair.rejected])
        if prompt_column and not self.prompt_column and not holds_turns(values[side_columns[0]]):
            refuse_unused_prompt_columns(record, prompt_column, used_columns, isinstance(pair, ChatPair))
        warnings.add_unused(values, used_columns)
        return pair

    def _read_side_as_chat(
        self, record: Record, prompt_column: str | None, column: str, used_columns: list[str], warnings: DataWarnings
    ) -> Chat:
        """Return the whole chat of one side. Its `column` holds either just the answer, or the prompt as well."""
        place, values = record
        value = values[column]
        turns = read_turns(place, value, warnings) if holds_turns(value) else read_transcript(str(value))
        if not prompt_column and not turns:
            raise SurestepError(
                f'{place}: "{column}" is a text, with no prompt beside it and no "Human:" and "Assistant:" in it, so '
                "it cannot be read as a chat. Give --prompt_column, or train on plain texts, without as_chat."
            )
        if prompt_column and (not turns or turns[0].role == "assistant"):
            return read_chat(record, (prompt_column, column), used_columns, warnings, self.allow_unused)
        chat = read_chat(record, (column,), used_columns, warnings, self.allow_unused)
        if prompt_column and not holds_turns(value):
            warnings.differs_from_format_1 = True  # It made one answer of the whole transcript.
        if prompt_column and prompt_column not in self.allow_unused:
            _refuse_unless_prompt_is_copy(record, prompt_column, chat, warnings)
        return chat

    def _find_side_columns(self, record: Record) -> tuple[str, str]:
        if self.chosen_column and self.rejected_column:
            chosen_column = require_column(record, "chosen_column", self.chosen_column)
            return chosen_column, require_column(record, "rejected_column", self.rejected_column)
        present = [pair for pair in _SIDE_COLUMNS if all(name in record.values for name in pair)]
        filled = [pair for pair in present if is_nonempty(record.values[pair[0]])]
        flags = "--chosen_column and --rejected_column"
        return pick_only_candidate(record, (filled or present)[:1], "a better and a worse answer", flags)

    def _find_prompt_column(self, record: Record, side_columns: tuple[str, str]) -> str | None:
        if self.prompt_column:
            return require_column(record, "prompt_column", self.prompt_column)
        for name in _PROMPT_COLUMNS:
            if is_nonempty(record.values.get(name)) and name not in side_columns:
                return name
        return None

    def _read_texts(
        self, record: Record, prompt_column: str | None, side_columns: tuple[str, str], warnings: DataWarnings
    ) -> TextPair:
        place, values = record
        chosen_column, rejected_column = side_columns
        chosen = parse_text(place, chosen_column, values[chosen_column])
        rejected = parse_text(place, rejected_column, values[rejected_column], may_be_empty=True)
        if not rejected.strip():
            warnings.note(place, "a rejected answer is empty, so it consists of only the end token.")
        prompt = parse_text(place, prompt_column, values[prompt_column], may_be_empty=True) if prompt_column else ""
        if not prompt:
            if not common_prefix_length(chosen, rejected):
                warnings.note(place, "chosen and rejected have no common prefix, so they are trained without a prompt.")
            pair = _split_off_prompt(chosen, rejected)
            is_transcript = bool(read_transcript(chosen) and read_transcript(rejected))
            return pair._replace(can_be_chat=is_transcript, question=_find_question(pair.prompt))
        # Some datasets repeat the prompt in both answers. A short prompt may recur by chance, so it does not count.
        if len(prompt) > 20 and chosen.startswith(prompt) and rejected.startswith(prompt):
            warnings.note(place, "both answers begin with the prompt, which is read only once.")
            return _split_off_prompt(chosen, rejected)._replace(question=prompt)

        separator = self.separator
        if separator is None:  # The answers continue a column called "prompt" directly, as they do in TRL.
            has_space = prompt[-1].isspace() or chosen[:1].isspace() or rejected[:1].isspace()
            separator = "" if prompt_column == "prompt" or has_space else "\n"
        return TextPair(prompt + separator, chosen, rejected)


def _flatten_openai_input(record: Record) -> Record:
    """OpenAI's format has the messages and the tools inside "input". Return a record that has them as columns."""
    place, values = record
    nested = values.get("input")
    if not isinstance(nested, dict) or "messages" not in nested:
        return record
    others = {name: value for name, value in values.items() if name != "input"}
    return Record(place, {**others, **make_record(place, nested).values})


def _split_off_prompt(chosen: str, rejected: str) -> TextPair:
    """Take the start that both texts share as their prompt. As in TRL, a space at its end goes with the answers."""
    prompt = chosen[: common_prefix_length(chosen, rejected)].removesuffix(" ")
    return TextPair(prompt, chosen[len(prompt) :], rejected[len(prompt) :])


def _find_question(shared_start: str) -> str:
    """Return the start of two texts without its last answer, if it is a transcript, or else its unfinished sentence."""
    turns = read_transcript(shared_start)
    if turns and turns[-1].role == "assistant":
        return " ".join(turn.content for turn in turns[:-1])
    whole_sentences = _WHOLE_SENTENCES.match(shared_start)
    return whole_sentences[0] if whole_sentences else shared_start


def _refuse_unless_prompt_is_copy(record: Record, prompt_column: str, chat: Chat, warnings: DataWarnings) -> None:
    """Refuse a record whose prompt's column has text that the whole `chat` of a side lacks, and that would be lost."""
    place, values = record
    prompt = values[prompt_column]
    if holds_turns(prompt):
        prompt_turns = read_turns(place, prompt, warnings)
    else:
        prompt_turns = read_transcript(str(prompt)) or [Turn("user", str(prompt))]
    chat_text = "\n".join(turn.content for turn in chat.turns)
    if not all(turn.content.strip() in chat_text for turn in prompt_turns if turn.role != "assistant"):
        raise SurestepError(
            f'{place}: chosen and rejected are complete chats, so "{prompt_column}" would not be read, although it has '
            f"text that they lack. Add it to both chats. To train without it, give --allow_unused {prompt_column}."
        )


def _refuse_unnamed_prompt(record: Record, used_columns: list[str]) -> None:
    """Refuse a record of two answers without a prompt, if one of its other columns may be that prompt."""
    place, values = record
    if not values.keys().isdisjoint(_PROMPT_COLUMNS):  # The record's prompt is empty.
        return
    others = [name for name, value in values.items() if name not in used_columns and type(value) is str and value]
    if others:
        raise SurestepError(
            f"{place}: chosen and rejected have no common prefix, so they have no prompt. Choose the prompt from "
            f"{', '.join(others)} with --prompt_column. If there is none, give --allow_unused {' '.join(others)}."
        )


def _mask_shared_turns(place: str, chosen: Chat, rejected: Chat) -> ChatPair:
    """Mark the turns that both chats start with as the prompt, which is not trained on. A last turn is never marked."""
    chosen_turns = [replace(turn, trained=False) for turn in chosen.turns]
    rejected_turns = [replace(turn, trained=False) for turn in rejected.turns]
    shared = min(common_prefix_length(chosen_turns, rejected_turns), len(chosen_turns) - 1, len(rejected_turns) - 1)
    prompt_turns = chosen_turns[:shared]
    pair = ChatPair(
        replace(chosen, turns=prompt_turns + chosen.turns[shared:]),
        replace(rejected, turns=prompt_turns + rejected.turns[shared:]),
    )
    for chat in pair:
        if not any(turn.trained for turn in chat.turns[1:]):
            raise SurestepError(
                f"{place}: the chosen or rejected chat has no prompt, or no assistant turn after it. Give each chat a "
                "prompt and an answer."
            )
    if _read_up_to_answer(pair.chosen, shared) != _read_up_to_answer(pair.rejected, shared):
        raise SurestepError(
            f"{place}: the two chats differ in turn {shared + 1}, before their answers, so they answer different "
            "prompts. Give both the same prompt, or remove the record."
        )
    return pair


def _read_up_to_answer(chat: Chat, start: int) -> list[tuple[str, str]]:
    """Return the role and the stripped content of each turn from `start` up to the next turn of the assistant."""
    turns = takewhile(lambda turn: turn.role != "assistant", chat.turns[start:])
    return [(turn.role, turn.content.strip()) for turn in turns]
