"""Decides which text of a rendered chat is trained on.

The rule is that each assistant turn is trained exactly as the model must generate it: the text that follows the
turn's prompt, up to and including the end token. A turn's prompt is the earlier turns, rendered with
`add_generation_prompt=True`. Several turns share one example as long as each one's prompt starts with the previous
prompt and answer. A template that rewrites earlier turns, for example to drop old reasoning, gives separate examples.

`ChatSplitter` applies that rule. `tokenize_finished_chat` is the fallback for a template that renders an assistant turn
in a way that does not start with its own generation prompt.

A "trained" turn is an assistant turn that the loss covers. A `place` is a chat's file and line, for messages.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...errors import SurestepError
from ..readers.records import DataWarnings
from .examples import TokenizedExample
from .template import SENTINEL, ChatTemplate, ChatTemplateError, MessageFormat, TurnEnding
from .turns import Chat, ToolCall, Turn

_ENABLE_THINKING = "enable_thinking"
_TEMPLATE_ADVICE = "To train with that, give a chat_template that writes it."
# The description of a tool call in a trained turn, in the list of the fields that a template leaves out. Leaving out
# such a call is an error, whereas the other fields only cause a warning.
_TRAINED_CALL = "a call"
_ANSWER_PLACEHOLDER = "\ue000answer\ue001"  # It has private-use characters, which no template writes itself.


class Exchange(NamedTuple):
    """One trained turn of an example, as text."""

    context: str  # The text since the previous answer of the example. The loss does not cover it.
    answer: str  # The text that is trained on. It ends with `ending.token`.
    ending: TurnEnding


class UnalignedTurnError(Exception):
    """A turn has no prompt, or the template renders it in a way that does not continue its own generation prompt."""


@dataclass(frozen=True)
class _RenderedTurn:
    """An assistant turn as the template renders it."""

    prompt: str  # The earlier turns, with the generation prompt.
    text: str  # What the template writes after that prompt.
    warning: str = ""


class ChatSplitter:
    """Splits chats into examples, each of which is a list of exchanges.

    `is_too_long` takes a prompt, and returns whether truncation would cut off everything after it. The turns after such
    a prompt are not rendered.
    """

    def __init__(self, template: ChatTemplate, is_too_long: Callable[[str], bool] | None = None) -> None:
        self._template = template
        self._is_too_long = is_too_long
        self._dropped_by_structure: dict[str, list[str]] = {}

    def split(self, place: str, chat: Chat, warnings: DataWarnings) -> list[list[Exchange]]:
        """Return the examples of `chat`, and warn of any of its fields that the template leaves out."""
        examples, messages = self._split(place, chat)
        # Looking for dropped fields takes time quadratic in the number of turns, so it stops at the last turn that is
        # in an example. To find that turn: each trained turn gives one exchange, unless it is the chat's first turn.
        trained_indices = [index for index, turn in enumerate(chat.turns) if turn.trained and index > 0]
        exchange_count = sum(map(len, examples))
        reached_turns = trained_indices[exchange_count - 1] + 1 if examples else 0
        dropped = self._find_dropped_fields(place, replace(chat, turns=chat.turns[:reached_turns]))
        if _TRAINED_CALL in dropped:
            raise SurestepError(
                f"{place}: the chat template does not write every tool call of a turn. {_TEMPLATE_ADVICE}"
            )
        for message in sorted(messages):
            warnings.note(place, message)
        for description in dropped:
            warnings.note(place, f"the chat template leaves out {description}. {_TEMPLATE_ADVICE}")
        return examples

    def _split(self, place: str, chat: Chat) -> tuple[list[list[Exchange]], set[str]]:
        """Return the examples of `chat`, and the warnings about them."""
        examples: list[list[Exchange]] = []
        messages = set()
        example_text = ""  # All the text of the latest example.
        for index, turn in enumerate(chat.turns):
            if not turn.trained:
                continue
            if index == 0:
                if not any(later.trained for later in chat.turns[1:]):
                    raise UnalignedTurnError("the assistant's only turn has no turn before it")
                messages.add("an assistant turn that opens a chat has no prompt, so it is read and not trained on.")
                continue

            rendered = self._render_turn(chat, index)
            for call in turn.calls:
                if call.name not in rendered.text:
                    raise SurestepError(
                        f"{place}: the chat template does not write the call of {call.name}. {_TEMPLATE_ADVICE}"
                    )
            if rendered.warning:
                messages.add(rendered.warning)
            answer, ending = self._template.trim_to_end_token(rendered.text, turn)
            if not examples or not rendered.prompt.startswith(example_text):
                examples.append([])
                example_text = ""
            examples[-1].append(Exchange(rendered.prompt[len(example_text) :], answer, ending))
            example_text = rendered.prompt + answer

            # Many templates drop earlier reasoning at each user turn, so a later prompt can be shorter than this one.
            # Only if a prompt that ends in a user turn is too long are all later prompts too long as well.
            follows_user = chat.turns[index - 1].role == "user"
            if follows_user and self._is_too_long and self._is_too_long(rendered.prompt):
                break
        return examples, messages

    def _render_turn(self, chat: Chat, index: int) -> _RenderedTurn:
        """Return the generation prompt for turn number `index`, and what the template writes after it."""
        history = chat.turns[:index]
        turn = chat.turns[index]
        prompt = self._template.text(history, chat, add_generation_prompt=True)
        whole = self._template.text([*history, turn], chat)
        if whole.startswith(prompt):
            return _RenderedTurn(prompt, whole[len(prompt) :])

        # The template may write the earlier turns differently once this one follows them.
        turn = turn.extract_reasoning()
        text = self._text_after_prompt(history, turn, chat)
        if text is not None:
            return _RenderedTurn(prompt, text)

        # The prompt may open a block of reasoning. A turn that has none must then close the block at once.
        if not turn.reasoning:
            text = self._text_after_prompt(history, replace(turn, reasoning=SENTINEL), chat)
            if text is not None:
                return _RenderedTurn(prompt, text.replace(SENTINEL, "", 1))

        # The prompt may close the block of reasoning, unless thinking is enabled.
        without_reasoning = replace(turn, reasoning="")
        if turn.reasoning and _ENABLE_THINKING not in chat.template_kwargs:
            thinking_chat = replace(chat, template_kwargs=chat.template_kwargs | {_ENABLE_THINKING: True})
            text = self._text_after_prompt(history, turn, thinking_chat) or ""
            if turn.reasoning.strip() in text:
                return _RenderedTurn(
                    self._template.text(history, thinking_chat, add_generation_prompt=True),
                    text,
                    f"turns with reasoning are trained after the prompt of {_ENABLE_THINKING}=True. Give that in use "
                    "too.",
                )
        is_thinking_disabled = chat.template_kwargs.get(_ENABLE_THINKING) is False
        if turn.reasoning and is_thinking_disabled and self._text_after_prompt(history, without_reasoning, chat):
            raise UnalignedTurnError(
                f"turn {index + 1} has reasoning, but chat_template_kwargs switches {_ENABLE_THINKING} off"
            )

        # The prompt may end with a prefill, such as <think>, that the template omits when it renders a finished turn.
        prefill = self._template.prefill
        text = self._text_after_prompt(history, without_reasoning, chat, prefill) if prefill else None
        if text is None:
            raise UnalignedTurnError(f"turn {index + 1} does not follow from the template's generation prompt")
        if opening_tag := re.search(r"<(\w+)>(\s*)$", prefill):
            tag, space = opening_tag.groups()
            text = f"{turn.reasoning.strip()}{space}</{tag}>{space * 2}{text}"
        return _RenderedTurn(prompt, text)

    def _text_after_prompt(self, history: list[Turn], turn: Turn, chat: Chat, prefill: str = "") -> str | None:
        """Return what the template writes for `turn` after its generation prompt, or None if the two do not match.

        The prompt and the finished chat are only compared from the end of the previous turn's content, so it does not
        matter if the template rewrites earlier turns. `prefill` is taken off the end of the prompt first.
        """
        boundary = f"{SENTINEL}Stop"
        marked_history = [*history[:-1], replace(history[-1], content=history[-1].content + boundary)]
        try:
            prompt = self._template.text(marked_history, chat, add_generation_prompt=True)
            whole = self._template.text([*marked_history, turn], chat)
        except ChatTemplateError:
            return None
        opening = prompt.rpartition(boundary)[2].removesuffix(prefill)
        text = whole.rpartition(boundary)[2]
        return text[len(opening) :] if text.startswith(opening) else None

    def _find_dropped_fields(self, place: str, chat: Chat) -> list[str]:
        """Describe the fields of `chat` that the template leaves out. The result is cached by the chat's structure."""
        turn_structures = []
        for turn in chat.turns:
            separated = turn.extract_reasoning() if turn.trained else turn
            filled_fields = [bool(text) for text in (turn.reasoning, turn.name, separated.reasoning, separated.content)]
            turn_structures.append((turn.role, turn.trained, len(turn.calls), filled_fields))
        structure = repr((turn_structures, bool(chat.tools), chat.template_kwargs))
        if structure not in self._dropped_by_structure:
            self._dropped_by_structure[structure] = self._probe_for_dropped_fields(place, chat)
        return self._dropped_by_structure[structure]

    def _probe_for_dropped_fields(self, place: str, chat: Chat) -> list[str]:
        """Split a copy of `chat` that has a unique marker in every field, and see which markers are written."""
        sentinels = _Sentinels()
        probe_chat = sentinels.fill_chat(chat)
        try:
            examples, _ = ChatSplitter(self._template)._split(place, probe_chat)
        except (ChatTemplateError, UnalignedTurnError, SurestepError):
            return []  # The real chat has rendered without an error, so a failure of the copy says nothing about it.
        exchanges = [exchange for example in examples for exchange in example]
        return sentinels.find_missing(exchanges) if exchanges else []


class _Sentinels:
    """Replaces the fields of a chat by unique marker strings (sentinels), and remembers which field each stands for."""

    def __init__(self) -> None:
        self._fields: dict[str, tuple[str, bool]] = {}  # The field's description, and whether it must be trained on.

    def _add(self, description: str, trained: bool = False) -> str:
        sentinel = f"zq{len(self._fields)}x"
        self._fields[sentinel] = description, trained
        return sentinel

    def fill_chat(self, chat: Chat) -> Chat:
        """Return a chat of the same structure, with a sentinel in each field that is not empty."""
        turns = [self._fill_turn(turn) for turn in chat.turns]
        tools = []
        if chat.tools:
            tool = chat.tools[0]
            tools.append({**tool, "function": {**tool["function"], "name": self._add("the tools")}})
        return Chat(turns, tools, chat.template_kwargs)

    def _fill_turn(self, turn: Turn) -> Turn:
        separated = turn.extract_reasoning() if turn.trained else turn
        content = ""
        if separated.content:
            description = "the text beside a tool call" if turn.calls else f"the content of {turn.role} turns"
            content = self._add(description, turn.trained)
        reasoning = ""
        if separated.reasoning:  # Templates rightly drop the reasoning of turns that are only context.
            reasoning = self._add("the reasoning", trained=True) if turn.trained else "thought"
        if reasoning and not turn.reasoning:  # The real turn has its reasoning inside its content.
            content = f"<think>\n{reasoning}\n</think>\n\n{content}"
            reasoning = ""
        calls = []
        for call in turn.calls:
            sentinel = self._add(_TRAINED_CALL if turn.trained else "an earlier call", turn.trained)
            calls.append(ToolCall(call.name, {"value": sentinel}, call.id))
        name = self._add("a turn's name") if turn.name and turn.role != "tool" else turn.name
        return replace(turn, content=content, reasoning=reasoning, calls=tuple(calls), name=name)

    def find_missing(self, exchanges: list[Exchange]) -> list[str]:
        """Describe the fields that `exchanges` lack. A field of a trained turn must be in an answer."""
        answers = "".join(exchange.answer for exchange in exchanges).lower()
        everything = answers + "".join(exchange.context for exchange in exchanges).lower()
        missing = []
        for sentinel, (description, trained) in self._fields.items():
            if sentinel not in (answers if trained else everything) and description not in missing:
                missing.append(description)
        return missing


# The fallback for plain chats, which have only roles and content: no tools, tool calls or reasoning


def tokenize_finished_chat(place: str, turns: Sequence[Turn], template: ChatTemplate) -> TokenizedExample:
    """Render all of a plain chat at once, and train on the tokens that overlap its answers."""
    text, spans = _find_answer_spans(place, [Turn(turn.role, turn.content) for turn in turns], template)
    tokenized = template.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    token_starts, token_ends = np.array(tokenized["offset_mapping"]).reshape(-1, 2).T
    loss_mask = np.zeros(len(token_starts), bool)
    assistant_turns = [turn for turn in turns if turn.role == "assistant"]
    for turn, (start, end) in zip(assistant_turns, spans, strict=True):
        if turn.trained:  # A token may have an empty span, so one that begins with the answer always counts.
            loss_mask |= (token_starts < end) & ((token_ends > start) | (token_starts == start))
    return TokenizedExample(np.array(tokenized["input_ids"], np.int32), loss_mask)


def _find_answer_spans(place: str, turns: list[Turn], template: ChatTemplate) -> tuple[str, list[tuple[int, int]]]:
    """Return the rendered chat, and the span of characters of each answer with its end token.

    The chat is rendered a second time with a placeholder for each answer, which shows the text between the answers. So
    the template needs no `{% generation %}` tags, and an answer is found even if a user turn contains the same text.
    """
    with_placeholders = [Turn(turn.role, _ANSWER_PLACEHOLDER) if turn.role == "assistant" else turn for turn in turns]
    try:
        text = template.text(turns, message_format=MessageFormat())
        between_answers = template.text(with_placeholders, message_format=MessageFormat()).split(_ANSWER_PLACEHOLDER)
    except ChatTemplateError as error:
        raise SurestepError(f"{place}: the model's chat template refuses this chat: {error}") from None
    answers = [turn.content for turn in turns if turn.role == "assistant"]
    if len(between_answers) != len(answers) + 1:
        raise SurestepError(f"{place}: the model's chat template does not write each assistant turn once.")

    spans = []
    end = 0
    for answer, before, after in zip(answers, between_answers, between_answers[1:], strict=False):
        start = end + common_prefix_length(before, text[end : end + len(before)])
        end = _find_answer_end(text, start, answer, after)
        after_white_space = len(text) - len(text[end:].lstrip())
        end_token = template.special_token_pattern.match(text, after_white_space)
        spans.append((start, end_token.end() if end_token else end))
    if turns[-1].role == "assistant" and spans[-1][1] == end:  # The template ends the last turn with no token.
        text = text[:end] + template.tokenizer.eos_token
        spans[-1] = spans[-1][0], len(text)
    return text, spans


def _find_answer_end(text: str, start: int, answer: str, following: str) -> int:
    """Return where the `answer` that begins at `start` ends. The template writes `following` after it."""
    for written in (answer, answer.strip()):
        if text.startswith(written + following[:8], start):  # A few characters are enough to recognize `following`.
            return start + len(written)
    # The template has rewritten the answer, for example to drop its reasoning. So look for where `following` begins.
    if not following:
        return len(text)
    return max(start, text.find(following[:16], start))


def common_prefix_length(*sequences: Sequence[object]) -> int:
    """Return the number of items at their start that all `sequences` share."""
    for index, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return index
    return min(map(len, sequences))
