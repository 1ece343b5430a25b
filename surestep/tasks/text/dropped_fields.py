"""Refuses a chat of which the chat template would silently leave a part out, such as its tools or its reasoning.

The check renders a copy of the chat that has a unique marker in each field, and sees which markers are written. A
trained turn must be in its own answer, and the turns since the previous answer must be in its prompt. What a template
does with older turns is its own design, since it does the same when the model is used.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from ...errors import SurestepError
from .alignment import RenderedTurn, UnalignedTurnError, render_turn
from .template import ChatTemplate, ChatTemplateError
from .turns import Chat, ToolCall, Turn


class _Field(NamedTuple):
    """A part of a chat that a template may leave out."""

    description: str
    name: str = ""  # Its name in the option `allow_unused`. Without one, the chat makes no sense without the field.


_TOOLS = _Field("the tools", "tools")
_REASONING = _Field("the reasoning", "reasoning")
_CALL_TEXT = _Field("the text beside a tool call", "call_text")
_NAME = _Field("a turn's name", "name")
_CALL = _Field("a tool call")
_SYSTEM = _Field("a system turn", "system")
OPTIONAL_FIELDS = tuple(field.name for field in (_TOOLS, _REASONING, _CALL_TEXT, _NAME, _SYSTEM))


class DroppedFieldCheck:
    """Finds the fields that `template` leaves out. It renders one copy for all turns that have the same structure."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._dropped_by_structure: dict[object, list[_Field]] = {}

    def check(
        self, place: str, chat: Chat, index: int, rendered: RenderedTurn, allow_unused: Collection[str]
    ) -> list[str]:
        """Raise an error if the trained turn at `index` or its prompt lacks a field. Return any warnings."""
        for call in chat.turns[index].calls:
            if call.name not in rendered.text:
                raise _dropped_error(place, _Field(f"the call of {call.name}"))
        warnings = []
        for field in self._find_dropped(chat, index):
            if field.name in allow_unused:
                continue
            if field is not _NAME or _names_tell_speakers_apart(chat):
                raise _dropped_error(place, field)
            warnings.append(f"the chat template leaves out {field.description}.")
        return warnings

    def _find_dropped(self, chat: Chat, index: int) -> list[_Field]:
        start = index  # This becomes the first turn after the previous answer. A chat's first turn is no answer.
        while start > 0 and not (start > 1 and chat.turns[start - 1].trained):
            start -= 1
        turn_structures = tuple(map(_describe_structure, chat.turns[start : index + 1]))
        structure = (turn_structures, start == 0, bool(chat.tools), repr(chat.template_kwargs))
        if structure not in self._dropped_by_structure:
            self._dropped_by_structure[structure] = self._probe(chat, start, index)
        return self._dropped_by_structure[structure]

    def _probe(self, chat: Chat, start: int, index: int) -> list[_Field]:
        """Render turn `index` with markers in the turns from `start` on, and return the fields that are not written."""
        in_prompt = _Markers("p")
        in_answer = _Markers("a")
        tools = chat.tools
        if tools and start == 0:
            tools = [{**tools[0], "function": {**tools[0]["function"], "name": in_prompt.add(_TOOLS)}}]
        filled = [in_prompt.fill_turn(turn, is_answer=False) for turn in chat.turns[start:index]]
        filled.append(in_answer.fill_turn(chat.turns[index], is_answer=True))
        turns = chat.turns[:start]
        for turn in filled:  # An answer's name may be in its prompt. A tool's name is that of its call.
            turns.append(replace(turn, name=in_prompt.add(_NAME)) if turn.name and turn.role != "tool" else turn)
        try:
            rendered = render_turn(self._template, Chat(turns, tools, chat.template_kwargs), index)
        except (ChatTemplateError, UnalignedTurnError):
            return []  # The real chat has rendered without an error, so a failure of the copy says nothing about it.
        missing = in_answer.find_missing(rendered.text) + in_prompt.find_missing(rendered.prompt + rendered.text)
        return sorted(missing, key=lambda field: bool(field.name))  # What no option allows is reported first.


class _Markers:
    """Makes unique marker strings, and remembers which field each stands for."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._fields: dict[str, _Field] = {}

    def add(self, field: _Field) -> str:
        marker = f"zq{self._prefix}{len(self._fields)}x"
        self._fields[marker] = field
        return marker

    def fill_turn(self, turn: Turn, is_answer: bool) -> Turn:
        """Return `turn` with a marker in each field that must be written.

        Templates rightly drop the reasoning of a turn that is only context, and some count the text beside a call as
        reasoning.
        """
        separated = turn.extract_reasoning() if turn.role == "assistant" else turn
        content = separated.content
        if content and not turn.calls:
            is_system = turn.role in ("system", "developer")
            content = self.add(_SYSTEM if is_system else _Field(f"the content of {turn.role} turns"))
        elif content and is_answer:
            content = self.add(_CALL_TEXT)
        reasoning = self.add(_REASONING) if separated.reasoning and is_answer else separated.reasoning
        if reasoning and not turn.reasoning:  # The real turn has its reasoning inside its content.
            content = f"<think>\n{reasoning}\n</think>\n\n{content}"
            reasoning = ""
        calls = tuple(ToolCall(call.name, {"value": self.add(_CALL)}, call.id) for call in turn.calls)
        return replace(turn, content=content, reasoning=reasoning, calls=calls)

    def find_missing(self, text: str) -> list[_Field]:
        text = text.lower()
        return [field for marker, field in self._fields.items() if marker not in text]


def _describe_structure(turn: Turn) -> tuple[object, ...]:
    separated = turn.extract_reasoning()
    filled_fields = map(bool, (turn.reasoning, turn.name, separated.reasoning, separated.content))
    return turn.role, len(turn.calls), *filled_fields


def _names_tell_speakers_apart(chat: Chat) -> bool:
    """Return whether several named speakers share a role. Otherwise the names say nothing that the roles do not."""
    speakers = {(turn.role, turn.name) for turn in chat.turns if turn.name and turn.role != "tool"}
    return len(speakers) > len({role for role, _ in speakers})


def _dropped_error(place: str, field: _Field) -> SurestepError:
    way_out = f" To train without it, give --allow_unused {field.name}." if field.name else ""
    return SurestepError(
        f"{place}: the chat template leaves out {field.description}. Give a --chat_template that writes it.{way_out}"
    )
