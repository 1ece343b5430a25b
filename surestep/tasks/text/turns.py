"""Reads the turns and tools of a chat, in the formats of OpenAI, TRL, LLaMA-Factory, ShareGPT and Axolotl.

All of them become the same `Turn` and `Chat` objects. template.py converts those to what a chat template expects.

A cell is the value of one column in one row of the data. A `place` is that row's file and line, for messages.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ...config.files import TooDeep, decode_json
from ...errors import SurestepError
from ..readers.records import DataWarnings, is_nonempty, parse_numbers, parse_numbers_in_dict, parse_text
from .media import refuse_attached_media

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "train", "training")  # A message sets one of these to 0 or false to be left out of the loss.
# Other programs' ways to keep an answer out of the loss: a verdict or a mask that is false, or ranges of characters.
_VERDICT_KEYS = ("label", "loss", "loss_mask")
_RANGE_KEYS = ("train_detail", "training_detail")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_ROLE_BY_SPEAKER = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_BOOLEANS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_INLINE_REASONING = re.compile(r"(?s)\s*(?:<think>)?(.*?)</think>(.*)")
_TRANSCRIPT_START = re.compile(r"\s*(### )?(Human|User):")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class ToolCall:
    """An assistant's call of a tool."""

    name: str
    arguments: dict[str, object]
    id: str = ""


@dataclass(frozen=True)
class Turn:
    """One message of a chat."""

    role: str  # "system", "developer", "user", "assistant" or "tool".
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    name: str = ""
    call_id: str = ""  # In a tool's turn, the id of the call that it answers.
    trained: bool = False  # Whether the loss covers this turn. Only an assistant's turn can be trained on.

    def extract_reasoning(self) -> "Turn":
        """Return the turn with any text before `</think>` moved from its content to its reasoning."""
        if self.reasoning or "</think>" not in self.content:
            return self
        match = _INLINE_REASONING.match(self.content)
        return replace(self, reasoning=match[1].strip(), content=match[2].lstrip()) if match else self


@dataclass(frozen=True)
class Chat:
    """A conversation, with the tools and the other arguments that are passed to the chat template."""

    turns: list[Turn]
    tools: list[dict] = field(default_factory=list)  # JSON schemas, each as {"type": "function", "function": {...}}.
    template_kwargs: dict[str, object] = field(default_factory=dict)  # For example, enable_thinking.


def parse_json_cell(value: object) -> object:
    """Decode a list or an object that is given as JSON text, as it must be in a CSV cell.

    A value that is not text is returned as it is. For a text that is not JSON, the result is None.
    """
    if not isinstance(value, str):
        return value
    try:
        return decode_json(value, _DECODER)
    except TooDeep:
        raise
    except ValueError:
        return None


def parse_boolean(value: object) -> bool | None:
    """Read true, false, 1 or 0, as a value or as text. For anything else, return None."""
    return _BOOLEANS.get(str(value).strip().lower())


def read_turns(place: str, value: object, warnings: DataWarnings) -> list[Turn]:
    """Read a cell that holds a list of turns, or a single turn."""
    messages = parse_json_cell(value)
    if isinstance(messages, dict):
        messages = [messages]
    elif isinstance(messages, list):
        messages = [parse_json_cell(message) for message in messages]
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise SurestepError(f'{place}: a chat should be a list of turns, such as {{"role": "user", "content": "Hi"}}.')

    turns: list[Turn] = []
    for number, message in enumerate(messages, 1):
        turn = _TurnReader(f"{place}, turn {number}", message, warnings).read()
        # ShareGPT has a turn for each tool call, but templates expect the text and all calls in one assistant turn.
        has_only_calls = turn.calls and not (turn.content or turn.reasoning)
        if has_only_calls and turns and turns[-1].role == turn.role and turns[-1].trained == turn.trained:
            turns[-1] = replace(turns[-1], calls=turns[-1].calls + turn.calls)
        else:
            turns.append(turn)
    return turns


def read_transcript(text: str) -> list[Turn] | None:
    """Read a chat that is written as "Human: ... Assistant: ...", as in hh-rlhf. For any other text, return None.

    The two speakers take turns, so a label that repeats the current speaker is part of the content.
    """
    start = _TRANSCRIPT_START.match(text)
    if not start:
        return None
    # A label follows "### ", or else a blank line. Only where the transcript has neither does a line break suffice.
    before_label = start[1] or ("\n\n" if "\n\nAssistant:" in text else "\n")
    next_label = {"user": f"{before_label}Assistant:", "assistant": f"{before_label}{start[2]}:"}
    turns = []
    role = "user"
    position = start.end()
    while (end := text.find(next_label[role], position)) >= 0:
        turns.append(Turn(role, text[position:end].strip(), trained=role == "assistant"))
        position = end + len(next_label[role])
        role = "assistant" if role == "user" else "user"
    if not turns:
        return None
    return [*turns, Turn(role, text[position:].strip(), trained=role == "assistant")]


def read_tools(value: object) -> list[dict] | None:
    """Return the tool schemas in a cell, in the form that templates expect, or None if it holds something else."""
    schemas = parse_json_cell(value)
    tools = []
    for item in schemas if isinstance(schemas, list) else [schemas]:
        schema = parse_json_cell(item)
        if not isinstance(schema, dict) or not ("name" in schema or isinstance(schema.get("function"), dict)):
            return None
        tool = parse_numbers_in_dict(schema)
        if "function" not in tool:
            tool.pop("type", None)
            tool = {"type": "function", "function": tool}
        tools.append(tool)
    return tools


def sort_tool_results(turns: list[Turn]) -> list[Turn]:
    """Sort the results of parallel tool calls into the order of the calls. Chat logs list them as they arrived."""
    turns = list(turns)
    for index, turn in enumerate(turns):
        call_ids = [call.id for call in turn.calls]
        following = slice(index + 1, index + 1 + len(call_ids))
        results = {result.call_id: result for result in turns[following] if result.role == "tool"}
        if len(call_ids) > 1 and len(results) == len(call_ids) and results.keys() == set(call_ids):
            turns[following] = [results[call_id] for call_id in call_ids]
    return turns


class _TurnReader:
    """Reads one message as a `Turn`. It tracks which keys it has used, so that it can warn of the others."""

    def __init__(self, place: str, message: Mapping[str, object], warnings: DataWarnings) -> None:
        self._place = place
        self._message = {key.strip().lower(): value for key, value in message.items()}
        self._warnings = warnings
        self._used_keys: list[str] = []

    def read(self) -> Turn:
        role_key = self._find_key("role", "from")
        speaker = parse_text(self._place, "role", self._message[role_key] if role_key else None).strip().lower()
        role = _ROLE_BY_SPEAKER.get(speaker)
        if role is None:
            raise SurestepError(
                f'{self._place}: the role is "{speaker}", but should be system, user, assistant or tool.'
            )
        is_call = speaker == "function_call"  # The content of such a turn is the call, as JSON.
        content, reasoning = self._read_content(may_be_json=is_call or role == "tool")

        if role == "assistant":
            turn = self._read_assistant_turn(content, reasoning, is_call)
        else:
            text = parse_text(self._place, "content", content, may_be_empty=True)
            turn = Turn(role, text, name=self._read_text("name"), call_id=self._read_text("tool_call_id"))
            # Only an assistant's turns are trained on, so a weight of 0 on this turn needs no "not used" warning.
            self._used_keys += [key for key in _WEIGHT_KEYS if parse_boolean(self._message.get(key)) is False]
        if len(self._message) > 2:  # Most messages have only a role and a content.
            self._refuse_unread_keys(turn)
        article = "an" if role == "assistant" else "a"
        self._warnings.add_unused(self._message, self._used_keys, f" of {article} {role} turn")
        return turn

    def _refuse_unread_keys(self, turn: Turn) -> None:
        """Refuse a message whose other keys ask for something else than what would be trained."""
        message = self._message
        refuse_attached_media(self._place, message)
        if turn.trained:
            keys = [key for key in _VERDICT_KEYS if parse_boolean(message.get(key)) is False]
            keys += [key for key in _RANGE_KEYS if is_nonempty(message.get(key))]
            if keys:
                raise SurestepError(
                    f'{self._place}: "{keys[0]}" is {str(message[keys[0]])[:60]}, but the whole answer would be '
                    'trained on. Give the turn "weight": 0 to keep it out of the loss, or remove that field.'
                )
        elif turn.role != "assistant":
            for key in ("train", "training"):
                if parse_boolean(message.get(key)):
                    raise SurestepError(
                        f'{self._place}: "{key}" is true, but only the turns of the assistant are trained on. Remove '
                        'that field, or give the text as "segments".'
                    )

    def _find_key(self, *synonyms: str) -> str | None:
        """Return the first of `synonyms` that has a value. Mark it, and any with an equal value, as used."""
        filled = [key for key in synonyms if is_nonempty(self._message.get(key))]
        if not filled:
            return None
        self._used_keys += [key for key in filled if self._message[key] == self._message[filled[0]]]
        return filled[0]

    def _read_text(self, *synonyms: str) -> str:
        key = self._find_key(*synonyms)
        return parse_text(self._place, key, self._message[key], may_be_empty=True) if key else ""

    def _read_content(self, may_be_json: bool) -> tuple[object, str]:
        """Return the content, or None if it is missing, and the reasoning if the content is a list of typed parts.

        With `may_be_json`, a content that is any other list, or a dict, is returned as JSON text.
        """
        key = self._find_key("content", "value") or ("content" if "content" in self._message else "value")
        content = self._message.get(key)
        if may_be_json and isinstance(content, dict | list) and not _is_list_of_parts(content):
            return json.dumps(parse_numbers(content), ensure_ascii=False), ""
        if isinstance(content, list):
            return self._join_parts(content)
        return content, ""

    def _join_parts(self, parts: list[object]) -> tuple[str, str]:
        """Return the text and the reasoning of a content such as [{"type": "text", "text": "Hi"}]."""
        texts = []
        reasoning = []
        for item in parts:
            part = item if isinstance(item, dict) else {"text": item}
            part_type = part.get("type", "text")
            if part_type not in (*_TEXT_PART_TYPES, *REASONING_KEYS):
                raise SurestepError(
                    f'{self._place}: a part of the content has the type "{part_type}", but only text is supported. '
                    "Remove the record."
                )
            refuse_attached_media(self._place, part)
            key = next((key for key in (part_type, "text", "value", "content") if part.get(key) is not None), "text")
            text = parse_text(self._place, key, part.get(key), may_be_empty=True)
            if part_type in _TEXT_PART_TYPES:
                texts.append(text)
            else:
                reasoning.append(text)
            self._warnings.add_unused(part, ("type", key), " of a content part")
        return "".join(texts), "".join(reasoning)

    def _read_assistant_turn(self, content: object, reasoning_in_parts: str, is_call: bool) -> Turn:
        if content is None and is_nonempty(self._message.get("refusal")):
            content = self._read_text("refusal")
        calls_key = self._find_key("tool_calls", "function_call")
        calls = _read_calls(self._place, self._message[calls_key]) if calls_key else ()
        reasoning = self._read_text(*REASONING_KEYS) or reasoning_in_parts
        if content is None and (calls or reasoning):
            content = ""
        text = parse_text(self._place, "content", content, may_be_empty=True)
        turn = Turn("assistant", text, reasoning, calls, self._read_text("name"))
        if is_call:
            turn = turn.extract_reasoning()
            turn = replace(turn, content="", calls=_read_calls(self._place, turn.content))
        return replace(turn, trained=self._is_trained())

    def _is_trained(self) -> bool:
        key = self._find_key(*_WEIGHT_KEYS)
        if key is None:
            return True
        is_trained = parse_boolean(self._message[key])
        if is_trained is None:
            raise SurestepError(
                f"{self._place}: {key} is {self._message[key]}, but a turn is either trained on or not. Write 0 or 1."
            )
        return is_trained


def _is_list_of_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _read_calls(place: str, value: object) -> tuple[ToolCall, ...]:
    """Read a list of tool calls, or a single one."""
    calls = parse_json_cell(value)
    if not isinstance(calls, list):
        calls = [calls or value]  # If it is not JSON, the error shows the text.
    return tuple(_read_call(place, call) for call in calls)


def _read_call(place: str, call: object) -> ToolCall:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not function.get("name"):
        raise SurestepError(
            f'{place}: a tool call should be like {{"name": "add", "arguments": {{"a": 1}}}}, not {str(call)[:80]}.'
        )
    written = function.get("arguments", function.get("parameters"))
    arguments = parse_json_cell(written) if is_nonempty(written) else {}
    if not isinstance(arguments, dict):
        raise SurestepError(
            f"{place}: the arguments of {function['name']} should be a JSON object, not {str(written)[:80]}. "
            "Correct them, or remove the record."
        )
    name = parse_text(place, "name", function["name"])
    return ToolCall(name, parse_numbers_in_dict(arguments), str(call.get("id") or ""))
