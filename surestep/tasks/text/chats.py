"""Chats: reading their turns, and finding the assistant's part in what any chat template makes of them."""

import json
import re
from typing import Any

from jinja2 import TemplateError

from ...errors import SurestepError
from ..readers.columns import as_text

ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "chatgpt": "assistant"}
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_MARK = "\ue000answer\ue001"  # Private-use characters, which no template writes itself.


def read_turns(place: str, turns: Any) -> list[dict[str, str]]:
    if isinstance(turns, str):  # A CSV cell.
        try:
            turns = json.loads(turns)
        except ValueError:
            turns = None
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise SurestepError(f'{place}: a chat should be a list of turns, such as {{"role": "user", "content": "Hi"}}.')
    messages = []
    for number, turn in enumerate(turns, 1):
        turn, where = {key.strip().lower(): value for key, value in turn.items()}, f"{place}, turn {number}"
        role = as_text(where, "role", turn.get("role") or turn.get("from")).strip().lower()
        content = turn.get("content", turn.get("value"))
        if turn.get("tool_calls"):
            raise SurestepError(f"{where}: tool_calls are not read. Write the call into the turn's content.")
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            content = "".join(as_text(where, "text", part.get("text"), True) for part in content)
        if (role := ROLES.get(role, role)) not in ("system", "developer", "user", "assistant", "tool"):
            raise SurestepError(f'{where}: the role is "{role}", but should be system, user, assistant or tool.')
        messages.append({"role": role, "content": as_text(where, "content", content, True)})
    return messages


def render(
    place: str, messages: list[dict[str, str]], tokenizer: Any, ends: re.Pattern[str]
) -> tuple[str, list[tuple[int, int]]]:
    """The chat's text, and the span of each answer with its end token, which `ends` matches.

    The template is run a second time with a mark for each answer. What lies between the marks is not an answer, so
    the template need not label anything, and a question that quotes its answer misleads nothing.
    """
    marked = [{**turn, "content": _MARK} if turn["role"] == "assistant" else turn for turn in messages]
    try:
        text, frame = (tokenizer.apply_chat_template(turns, tokenize=False) for turns in (messages, marked))
    except TemplateError as error:
        raise SurestepError(f"{place}: the model's chat template refuses this chat: {error}") from None
    answers, between = [turn["content"] for turn in messages if turn["role"] == "assistant"], frame.split(_MARK)
    if len(between) != len(answers) + 1:
        raise SurestepError(f"{place}: the model's chat template does not write each assistant turn once.")
    spans, end = [], 0
    for answer, before, after in zip(answers, between, between[1:], strict=False):
        start = end + next(
            (at for at, letter in enumerate(before) if not text.startswith(letter, end + at)), len(before)
        )
        # Templates may trim an answer, or rewrite it, as those that drop earlier reasoning do.
        written = next((form for form in (answer, answer.strip()) if text.startswith(form + after[:8], start)), None)
        end = (
            start + len(written)
            if written is not None
            else max(start, text.find(after[:16], start))
            if after
            else len(text)
        )
        closing = ends.match(text, end)
        spans.append((start, closing.end() if closing else end))
    if answers and messages[-1]["role"] == "assistant" and spans[-1][1] == end:  # The template ends no turn.
        text = text[:end] + tokenizer.eos_token
        spans[-1] = spans[-1][0], len(text)
    return text, spans
