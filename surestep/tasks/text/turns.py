"""Reading a chat as OpenAI, TRL, LLaMA-Factory and Axolotl write it."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from ...config.files import TooDeep, shallow_json
from ...errors import SurestepError
from ..readers.records import DataWarnings, as_text, is_filled, with_numbers

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
REASONING = ("reasoning_content", "thinking", "reasoning")
WEIGHTS = ("weight", "train", "training")
_TEXT_PARTS = ("text", "input_text", "output_text")
_SWITCHES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_DECODER = json.JSONDecoder()
_THOUGHT = re.compile(r"(?s)\s*(?:<think>)?(.*?)</think>(.*)")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Turn:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str = ""
    call_id: str = ""  # Of the call that a tool's turn answers.
    trained: bool = False

    def with_thought_apart(self) -> "Turn":
        """Reasoning that is written into the content, before </think>, moves to its own field."""
        found = None if self.reasoning or "</think>" not in self.content else _THOUGHT.match(self.content)
        return replace(self, reasoning=found[1].strip(), content=found[2].lstrip()) if found else self


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # The template's own, such as enable_thinking.

    @property
    def is_plain(self) -> bool:
        return not (self.tools or self.settings or any(turn.calls or turn.reasoning for turn in self.turns))


def structured(value: Any) -> Any:
    """A list or a mapping may come as JSON text, as it must in a CSV cell. None if that is no JSON."""
    if not isinstance(value, str):
        return value
    try:
        return shallow_json(value, _DECODER)
    except TooDeep:
        raise
    except ValueError:
        return None


def as_switch(value: Any) -> bool | None:
    return _SWITCHES.get(str(value).strip().lower())


def _call(where: str, given: Any) -> Call:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise SurestepError(
            f'{where}: a tool call should be like {{"name": "add", "arguments": {{"a": 1}}}}, not {str(given)[:80]}.'
        )
    written = function.get("arguments", function.get("parameters"))
    arguments = structured(written) if is_filled(written) else {}
    if not isinstance(arguments, dict):
        raise SurestepError(
            f"{where}: the arguments of {function['name']} should be a JSON object, not {str(written)[:80]}. "
            "Correct them, or remove the record."
        )
    return Call(as_text(where, "name", function["name"]), with_numbers(arguments), str(given.get("id") or ""))


def _calls(where: str, given: Any) -> tuple[Call, ...]:
    found = structured(given)
    return tuple(_call(where, each) for each in (found if isinstance(found, list) else [found or given]))


def _joined_parts(where: str, parts: list[Any], findings: DataWarnings) -> tuple[str, str]:
    """The text, and the reasoning."""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type", "text")
        if kind not in (*_TEXT_PARTS, *REASONING):
            raise SurestepError(f'{where}: a part has the type "{kind}", but only text is read. Remove that part.')
        key = next((key for key in (kind, "text", "value", "content") if part.get(key) is not None), "text")
        (texts if kind in _TEXT_PARTS else thoughts).append(as_text(where, key, part.get(key), True))
        findings.unused(part, ("type", key), " of a part")
    return "".join(texts), "".join(thoughts)


def _is_trained(where: str, given: dict[str, Any], key: str) -> bool:
    if (switch := as_switch(given[key])) is None:
        raise SurestepError(f"{where}: {key} is {given[key]}, but a turn is trained on or not. Write 0 or 1.")
    return switch


def _turn(where: str, given: dict[str, Any], findings: DataWarnings) -> Turn:
    used: list[str] = []

    def first(*keys: str) -> str | None:
        found = [key for key in keys if is_filled(given.get(key))]
        used.extend(key for key in found if given[key] == given[found[0]])
        return found[0] if found else None

    def text(*keys: str) -> str:
        return as_text(where, key, given[key], True) if (key := first(*keys)) else ""

    speaker = as_text(where, "role", given.get(first("role", "from") or "")).strip().lower()
    if (role := ROLES.get(speaker)) is None:
        raise SurestepError(f'{where}: the role is "{speaker}", but should be system, user, assistant or tool.')
    content, thought = given.get(first("content", "value") or "", given.get("content", given.get("value"))), ""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if (role == "tool" or speaker == "function_call") and isinstance(content, dict | list) and not is_parts:
        content = json.dumps(with_numbers(content), ensure_ascii=False)
    elif isinstance(content, list):
        content, thought = _joined_parts(where, content, findings)

    if role == "assistant":
        content = text("refusal") if content is None and is_filled(given.get("refusal")) else content
        calls = _calls(where, given[key]) if (key := first("tool_calls", "function_call")) else ()
        reasoning = text(*REASONING) or thought
        content = "" if content is None and (calls or reasoning) else content
        turn = Turn(role, as_text(where, "content", content, True), reasoning, calls, text("name"))
        if speaker == "function_call":
            turn = turn.with_thought_apart()
            turn = replace(turn, content="", calls=_calls(where, turn.content))
        turn = replace(turn, trained=_is_trained(where, given, key) if (key := first(*WEIGHTS)) else True)
    else:
        turn = Turn(role, as_text(where, "content", content, True), name=text("name"), call_id=text("tool_call_id"))
        used.extend(key for key in WEIGHTS if as_switch(given.get(key)) is False)
    findings.unused(given, used, f" of {'an' if role == 'assistant' else 'a'} {role} turn")
    return turn


def read_turns(place: str, given: Any, findings: DataWarnings) -> list[Turn]:
    given = structured(given)
    given = [given] if isinstance(given, dict) else list(map(structured, given)) if isinstance(given, list) else given
    if not isinstance(given, list) or not given or not all(isinstance(turn, dict) for turn in given):
        raise SurestepError(f'{place}: a chat should be a list of turns, such as {{"role": "user", "content": "Hi"}}.')
    turns: list[Turn] = []
    for number, each in enumerate(given, 1):
        each = {key.strip().lower(): value for key, value in each.items()}
        turn, last = _turn(f"{place}, turn {number}", each, findings), turns[-1] if turns else None
        # ShareGPT has a turn for each call, where templates expect one turn for all that is said before the results.
        is_call_alone = turn.calls and not (turn.content or turn.reasoning)
        if last and is_call_alone and (last.role, last.trained) == (turn.role, turn.trained):
            turns[-1] = replace(last, calls=last.calls + turn.calls)
        else:
            turns.append(turn)
    return turns


def with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """The results of parallel calls, in the order of those calls. They are logged as they arrive."""
    turns = list(turns)
    for index, turn in enumerate(turns):
        ids, stretch = [call.id for call in turn.calls], slice(index + 1, index + 1 + len(turn.calls))
        results = {result.call_id: result for result in turns[stretch] if result.role == "tool"}
        if len(results) == len(ids) > 1 and results.keys() == set(ids):
            turns[stretch] = [results[each] for each in ids]
    return turns


def read_tools(given: Any) -> list[dict[str, Any]] | None:
    """In the form that templates expect. None if they are no JSON schemas."""
    tools = structured(given)
    tools = [structured(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) and ("name" in tool or isinstance(tool.get("function"), dict)) for tool in tools):
        return None
    return [
        tool if "function" in tool else {"type": "function", "function": {k: tool[k] for k in tool if k != "type"}}
        for tool in with_numbers(tools)
    ]
