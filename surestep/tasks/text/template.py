"""Renders chats with a tokenizer's chat template, and finds out how that template behaves.

Templates differ in the message format that they expect and in how they end a turn, and they declare neither.
`ChatTemplate` finds out by rendering a few small probe chats that hold a sentinel (a marker text), and looking at what
the template writes after the sentinel.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING

from .turns import REASONING_KEYS, Chat, ToolCall, Turn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The template for a tokenizer that has none.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
SENTINEL = "Zq7Mark"  # It is alphanumeric, so templates and JSON escaping leave it unchanged.

# The turns and the tool of the probe chats.
_QUESTION = Turn("user", "Question")
_ANSWER = Turn("assistant", SENTINEL)
_CALL = Turn("assistant", calls=(ToolCall("tool", {"value": SENTINEL}, "a1b2c3d4e"),))
_RESULT = Turn("tool", "Result", name="tool", call_id="a1b2c3d4e")
_TOOL = {
    "type": "function",
    "function": {
        "name": "tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {"value": {"type": "string", "description": "A value."}}},
    },
}


class ChatTemplateError(Exception):
    """The template has raised an error, either on purpose or by failing."""


@dataclass(frozen=True)
class MessageFormat:
    """The form in which a template expects its messages. The defaults are the form that transformers documents."""

    content_as_parts: bool = False  # The content is a list of parts, and not a text.
    arguments_as_text: bool = False  # A call's arguments are JSON text, and not a dict.
    empty_content_as_none: bool = False  # A turn with only calls has None as its content, and not "".

    def format_turn(self, turn: Turn) -> dict[str, object]:
        """Return `turn` as a message for `apply_chat_template`."""
        content: object = turn.content
        if self.empty_content_as_none and turn.calls and not turn.content:
            content = None
        elif self.content_as_parts:
            content = [{"type": "text", "text": turn.content}]
        optional = {
            "name": turn.name,
            "tool_call_id": turn.call_id,
            "tool_calls": [self._format_call(call) for call in turn.calls],
            **dict.fromkeys(REASONING_KEYS, turn.reasoning),  # Each template reads one of these.
        }
        return {"role": turn.role, "content": content} | {key: value for key, value in optional.items() if value}

    def _format_call(self, call: ToolCall) -> dict[str, object]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else call.arguments
        formatted: dict[str, object] = {"id": call.id} if call.id else {}
        return formatted | {"type": "function", "function": {"name": call.name, "arguments": arguments}}


@dataclass(frozen=True)
class TurnEnding:
    """How a template closes an assistant's turn at the end of a chat."""

    token: str  # The token at which generation must stop.
    text_after_token: str = ""  # What the template writes after that token, such as a line break.
    # Whether the template itself writes `token` after the last turn. If it does not, `token` is the token that would
    # open the next turn, or else the eos token.
    is_written: bool = True
    closing_text: str = ""  # If the template closes a turn with ordinary text instead of a special token, that text.


class ChatTemplate:
    """A tokenizer's chat template, with what probing has shown about it.

    Args:
        tokenizer: A tokenizer that has a template, or several by name.
        stop_tokens: The tokens at which the model stops generating, besides the eos token.
        now: A fixed time for templates that write the current date, or None to use the real time.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", stop_tokens: Collection[str], now: datetime | None
    ) -> None:
        self.tokenizer = tokenizer
        self.stop_tokens = {tokenizer.eos_token, *stop_tokens}
        # Maps the Jinja source of each of the tokenizer's templates to the source to render, whose date is fixed.
        self.sources = {source: _freeze_clock(source, now) for source in template_sources(tokenizer)}
        special_tokens = {tokenizer.eos_token, *map(str, tokenizer.added_tokens_decoder.values())}
        longest_first = sorted(filter(str.strip, special_tokens), key=len, reverse=True)
        self.special_token_pattern = re.compile("|".join(map(re.escape, longest_first)))

    def text(
        self,
        turns: Sequence[Turn],
        chat: Chat | None = None,
        add_generation_prompt: bool = False,
        message_format: MessageFormat | None = None,
    ) -> str:
        """Render `turns`, with the tools and the template arguments of `chat`. The turns of `chat` are not used."""
        message_format = message_format or self.message_format
        messages = [message_format.format_turn(turn) for turn in turns]
        tools = chat.tools if chat and chat.tools else None
        template_kwargs = chat.template_kwargs if chat else {}
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools,
                chat_template=self.sources[self.tokenizer.get_chat_template(tools=tools)],
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **template_kwargs,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ChatTemplateError(str(error)) from None

    def trim_to_end_token(self, rendered: str, turn: Turn) -> tuple[str, TurnEnding]:
        """Cut what the template has `rendered` for a chat's last `turn` down to what the model must generate.

        Returns the text and its `TurnEnding`. The text ends with that ending's token, which is added if it is missing.
        """
        endings = [self.call_ending, self.ending] if turn.calls else [self.ending]
        for ending in endings:
            if ending.is_written and rendered.endswith(ending.token + ending.text_after_token):
                return rendered.removesuffix(ending.text_after_token), ending
        token = endings[0].token
        answer = rendered.removesuffix(endings[0].text_after_token).removesuffix(token)
        return answer + token, TurnEnding(token)

    # Properties that are read from the template's Jinja source

    def mentions(self, name: str) -> bool:
        """Return whether the template's source has the word `name`, and so may read that variable or key."""
        return any(re.search(rf"\b{re.escape(name)}\b", source) for source in self.sources)

    @cached_property
    def has_own_reasoning_markup(self) -> bool:
        """Whether the template writes a turn's reasoning, but not between <think> and </think>."""
        reads_reasoning = re.compile(rf"""(\.|\[['"]|get\(['"])({"|".join(REASONING_KEYS)})\b""")
        return any(reads_reasoning.search(source) and "</think>" not in source for source in self.sources)

    # Properties that are found by rendering probe chats

    def _text_after_sentinel(self, *turns: Turn, message_format: MessageFormat | None = None) -> str | None:
        """Render a question and then `turns`, and return the text that follows the sentinel.

        The result is None if the template raises an error, or does not write the sentinel.
        """
        chat = Chat([], [_TOOL] if turns[0].calls else [])
        try:
            text = self.text([_QUESTION, *turns], chat, message_format=message_format)
        except ChatTemplateError:
            return None
        _, sentinel, tail = text.partition(SENTINEL)
        return tail if sentinel else None

    @cached_property
    def message_format(self) -> MessageFormat:
        """The first format in which the template renders an answer, and if possible also a tool call."""
        for_answers = self._first_working_format(_ANSWER, [MessageFormat(), MessageFormat(content_as_parts=True)])
        for_calls = [
            replace(for_answers, arguments_as_text=as_text, empty_content_as_none=as_none)
            for as_text, as_none in product((False, True), repeat=2)
        ]
        return self._first_working_format(_CALL, for_calls)

    def _first_working_format(self, turn: Turn, candidates: list[MessageFormat]) -> MessageFormat:
        for candidate in candidates:
            if self._text_after_sentinel(turn, message_format=candidate) is not None:
                return candidate
        return candidates[0]

    @cached_property
    def prefill(self) -> str:
        """The text at the end of the generation prompt that a finished turn does not start with, such as <think>."""
        try:
            prompt = self.text([_QUESTION], add_generation_prompt=True)
            before_answer = self.text([_QUESTION, _ANSWER]).partition(SENTINEL)[0]
        except ChatTemplateError:
            return ""
        return prompt[len(before_answer) :] if prompt.startswith(before_answer) else ""

    @cached_property
    def ending(self) -> TurnEnding:
        """How the template closes an answer that calls no tool."""
        tail = self._text_after_sentinel(_ANSWER) or ""
        continued_tail = self._text_after_sentinel(_ANSWER, _QUESTION) or ""
        tokens = list(self.special_token_pattern.finditer(tail))
        if not tokens:
            return self._ending_without_token(tail, continued_tail)
        # A token that closes the turn is also written when another turn follows. Any other token closes the whole chat.
        closing_tokens = [token for token in tokens if continued_tail.startswith(tail[: token.end()])] or tokens
        stop_tokens = [token for token in closing_tokens if token[0] in self.stop_tokens]
        if stop_tokens:
            end = stop_tokens[0]
        elif self._ignores_add_generation_prompt() and not continued_tail.startswith(tail):
            end = closing_tokens[0]  # Later tokens belong to a generation prompt that the template always writes.
        else:
            end = closing_tokens[-1]
        return TurnEnding(end[0], tail[end.end() :])

    def _ignores_add_generation_prompt(self) -> bool:
        turns = [_QUESTION, _ANSWER]
        try:
            return self.text(turns) == self.text(turns, add_generation_prompt=True)
        except ChatTemplateError:
            return False

    @cached_property
    def call_ending(self) -> TurnEnding:
        """How the template closes a turn that calls tools."""
        tail = self._text_after_sentinel(_CALL)
        if tail is None:
            return self.ending
        if not self.ending.is_written:
            return self._ending_without_token(tail, self._text_after_sentinel(_CALL, _RESULT) or "")
        tokens = list(self.special_token_pattern.finditer(tail))
        if not tokens or any(token[0] == self.ending.token for token in tokens):
            return self.ending
        last_token = tokens[-1][0]
        text_after_token = tail[tokens[-1].end() :]
        if text_after_token.strip():
            return self.ending
        # If a turn with two calls has the token twice, then the token closes a call, and not the turn.
        tail_of_two_calls = self._text_after_sentinel(replace(_CALL, calls=_CALL.calls * 2)) or ""
        return self.ending if tail_of_two_calls.count(last_token) > 1 else TurnEnding(last_token, text_after_token)

    def _ending_without_token(self, tail: str, continued_tail: str) -> TurnEnding:
        """Return the ending of a template that closes a turn without a special token.

        `tail` is the text that the template writes after an answer that ends the chat. `continued_tail` is the text
        after the same answer when another turn follows it.
        """
        if continued_tail.startswith(tail):
            next_turn_opener = self.special_token_pattern.match(continued_tail, len(tail))
            if next_turn_opener:
                return TurnEnding(next_turn_opener[0], is_written=False)
        trailing_space = tail[len(tail.rstrip()) :]
        return TurnEnding(self.tokenizer.eos_token, trailing_space, is_written=False, closing_text=tail.strip())


def template_sources(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """Return the Jinja source of each of the tokenizer's templates. If it has none, the result is [""]."""
    template = tokenizer.chat_template
    return list(template.values()) if isinstance(template, dict) else [template or ""]


def template_writes_date(tokenizer: "PreTrainedTokenizerBase") -> bool:
    return any("strftime_now" in source for source in template_sources(tokenizer))


def _freeze_clock(source: str, now: datetime | None) -> str:
    """Return a template in which `strftime_now` always gives the time `now`.

    A Jinja macro of that name is put in front of the source. It replaces each format code that the template uses, such
    as %Y, by its value at `now`. The source is part of the cache key of the tokenized data, so a new date gives a new
    key.
    """
    if now is None or "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"(?<!\{)%-?[aAbBcdDeFHIjmMpSTUwWxXyYzZ]", source)))
    filters = "".join(f" | replace('{code}', {json.dumps(now.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
