"""A record's better and worse side, in the forms of TRL, LLaMA-Factory, Axolotl and OpenAI."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...config.nesting import TooDeep
from ...errors import SurestepError
from ..causal_lm import formats
from ..readers.columns import as_text, named, only
from ..readers.findings import Findings, is_filled
from ..readers.records import Record, as_record, column_name
from ..readers.source import Source
from ..text.sets import Sources
from ..text.turns import Chat, Turn, read_turns

SIDES = (
    ("chosen_messages", "rejected_messages"),
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
# The first that a record has. Many sets have a copy of the better chat in "messages", beside their "prompt".
PROMPTS = (
    "prompt",
    "instruction",
    "question",
    "conversations",
    "conversation",
    "messages",
    "input",
    "problem",
    "query",
)
_OF_CHATS = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs", "history")
KNOWN = {*PROMPTS, *(name for pair in SIDES for name in pair)}


class TextPair(NamedTuple):
    prompt: str
    chosen: str
    rejected: str


def shared_start(*rows: Sequence[Any]) -> int:
    """Its length."""
    differing = (at for at, items in enumerate(zip(*rows, strict=False)) if items.count(items[0]) < len(items))
    return next(differing, min(map(len, rows)))


def _implied(chosen: str, rejected: str) -> TextPair:
    """The prompt is the start that they share. As in TRL, a space at its end goes with the answers."""
    prompt = chosen[: shared_start(chosen, rejected)].removesuffix(" ")
    return TextPair(prompt, chosen[len(prompt) :], rejected[len(prompt) :])


def _said(turn: Turn) -> Turn:
    return replace(turn, trained=False)


def _from_where_they_differ(place: str, chats: list[Chat], findings: Findings) -> tuple[Chat, Chat]:
    """The turns that both share are the prompt."""
    one, other = (list(map(_said, chat.turns)) for chat in chats)
    shared = min(shared_start(one, other), len(one) - 1, len(other) - 1)
    if one[shared].role != "assistant" or other[shared].role != "assistant":
        findings.note(place, "the two chats differ in a turn that is not the assistant's, so their prompts differ.")
    chosen, rejected = (replace(chat, turns=[*one[:shared], *chat.turns[shared:]]) for chat in chats)
    if not all(any(turn.trained for turn in chat.turns[1:]) for chat in (chosen, rejected)):
        raise SurestepError(f"{place}: a side has no prompt, or no assistant turn after it. Give both sides those.")
    return chosen, rejected


@dataclass(frozen=True)
class Reader:
    """Owns the user's choice of columns."""

    prompt: str | None
    chosen: str | None
    rejected: str | None
    separator: str | None
    as_chat: bool

    def __post_init__(self) -> None:
        if bool(self.chosen) != bool(self.rejected) or (self.chosen and self.chosen == self.rejected):
            raise SurestepError("Give both --chosen_column and --rejected_column, with two names, or neither.")
        self.of_prompts()

    @property
    def named(self) -> tuple[str | None, ...]:
        return self.prompt, self.chosen, self.rejected

    def of_prompts(self) -> formats.Reader:
        """For records that have only a prompt."""
        return formats.Reader(None, self.prompt, self.prompt and "completion", self.separator, self.as_chat)

    def fitted_to(self, source: Source, sources: Sources) -> "Reader":
        fits = sources.columns_for(source, self.named)
        return self if fits else replace(self, prompt=None, chosen=None, rejected=None)

    def has_sides(self, record: Record) -> bool:
        sides = [(column_name(self.chosen),)] if self.chosen else SIDES
        return any(name in record[1] for pair in sides for name in pair)

    def _sides(self, record: Record) -> tuple[str, str]:
        if self.chosen and self.rejected:
            return named(record, "chosen_column", self.chosen), named(record, "rejected_column", self.rejected)
        found = [pair for pair in SIDES if all(name in record[1] for name in pair)]
        found = [pair for pair in found if is_filled(record[1][pair[0]])] or found
        return only(record, found[:1], "a better and a worse answer", "--chosen_column and --rejected_column")

    def __call__(self, record: Record, findings: Findings) -> TextPair | tuple[Chat, Chat]:
        try:
            return self._content(record, findings)
        except TooDeep as error:
            raise SurestepError(f"{record[0]}: in a cell, {error}. Correct or remove the record.") from None

    def _content(self, record: Record, findings: Findings) -> TextPair | tuple[Chat, Chat]:
        place, values = record
        if isinstance(inside := values.get("input"), dict) and "messages" in inside:  # OpenAI's.
            values = {name: value for name, value in values.items() if name != "input"} | dict(
                as_record(place, inside)[1]
            )
        sides = self._sides((place, values))
        usual = (name for name in PROMPTS if is_filled(values.get(name)) and name not in sides)
        prompt = named((place, values), "prompt_column", self.prompt) if self.prompt else next(usual, None)
        used = [*sides, *filter(None, [prompt])]
        has_turns = any(formats.holds_turns(values[name]) for name in used)
        has_system = prompt and any(is_filled(values.get(name)) for name in _OF_CHATS)
        content: TextPair | tuple[Chat, Chat]
        if has_turns or has_system or self.as_chat or (prompt == "instruction" and not self.prompt):
            chats = [self._chat((place, values), prompt, side, used, findings) for side in sides]
            content = _from_where_they_differ(place, chats, findings)
        else:
            content = self._texts((place, values), prompt, sides, findings)
        findings.unused(values, used)
        return content

    def _texts(self, record: Record, column: str | None, sides: tuple[str, str], findings: Findings) -> TextPair:
        place, values = record
        chosen, rejected = (as_text(place, name, values[name], True) for name in sides)
        if not (chosen.strip() and rejected.strip()):
            findings.note(place, "an answer is empty, so it is the end token alone.")
        prompt = as_text(place, column, values[column], True) if column else ""
        if not prompt or (chosen.startswith(prompt) and rejected.startswith(prompt) and len(prompt) > 20):
            if prompt:
                findings.note(place, "both answers begin with the prompt, which is read only once.")
            elif not shared_start(chosen, rejected):
                findings.note(place, "the two sides share no start, so they have no prompt. Check --prompt_column.")
            return _implied(chosen, rejected)
        between = self.separator
        if between is None:
            has_space = prompt[-1].isspace() or chosen[:1].isspace() or rejected[:1].isspace()
            between = "" if column == "prompt" or has_space else "\n"
        return TextPair(prompt + between, chosen, rejected)

    def _chat(self, record: Record, prompt: str | None, side: str, used: list[str], findings: Findings) -> Chat:
        place, values = record
        if formats.holds_turns(values[side]):
            turns = read_turns(place, values[side], findings)
            if not prompt or turns[0].role != "assistant":  # It is the whole chat, and any prompt only a copy.
                self._check_copy(record, prompt, turns, findings)
                return formats.read_chat(record, (side,), used, findings)
        if not prompt:
            raise SurestepError(
                f'{place}: "{side}" is a text, and there is no prompt to make a chat of. Give --prompt_column, or '
                "give both sides as whole chats or as plain texts."
            )
        return formats.read_chat(record, (prompt, side), used, findings)

    def _check_copy(self, record: Record, prompt: str | None, turns: list[Turn], findings: Findings) -> None:
        if not prompt:
            return
        place, given = record[0], record[1][prompt]
        said = [turn.content.strip() for turn in turns]
        asked = read_turns(place, given, findings) if formats.holds_turns(given) else [Turn("user", str(given))]
        if not all(turn.content.strip() in said for turn in asked if turn.role != "assistant"):
            findings.note(place, f'the sides are whole chats, so "{prompt}" is not used, though it says other things.')
