"""The one rule for chats: each assistant turn is trained as it must be generated.

That is what follows the generation prompt for the turns before it, through the end token. Turns share an example as
long as each one's prompt starts with the whole of the one before.

Plain chats in a template that has no usable generation prompt: the answers are found in the finished text.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ...errors import SurestepError
from ..readers.records import DataWarnings
from .template import MARK, Dialect, Ending, Template, TemplateRefuses
from .turns import Call, Chat, Turn

_MARK = "\ue000answer\ue001"  # Private-use characters, which no template writes itself.


def _spans(place: str, turns: list[Turn], template: Template) -> tuple[str, list[tuple[int, int]]]:
    """The chat's text, and the span of each answer with its end token.

    The template is run a second time with a mark for each answer. What lies between the marks is not an answer, so
    the template need not label anything, and a question that quotes its answer misleads nothing.
    """
    marked = [Turn(turn.role, _MARK) if turn.role == "assistant" else turn for turn in turns]
    try:
        text, frame = (template.text(each, Chat([]), False, Dialect()) for each in (turns, marked))
    except TemplateRefuses as error:
        raise SurestepError(f"{place}: the model's chat template refuses this chat: {error}") from None
    answers, between = [turn.content for turn in turns if turn.role == "assistant"], frame.split(_MARK)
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
        closing = template.special.match(text, len(text) - len(text[end:].lstrip()))
        spans.append((start, closing.end() if closing else end))
    if answers and turns[-1].role == "assistant" and spans[-1][1] == end:  # The template ends no turn.
        text = text[:end] + template.tokenizer.eos_token
        spans[-1] = spans[-1][0], len(text)
    return text, spans


def tokens_and_marks(place: str, turns: Sequence[Turn], template: Template) -> tuple[list[int], np.ndarray]:
    text, spans = _spans(place, [Turn(turn.role, turn.content) for turn in turns], template)
    found = template.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, stops = np.array(found["offset_mapping"]).reshape(-1, 2).T
    marks = np.zeros(len(starts), bool)
    for (first, last), turn in zip(spans, [turn for turn in turns if turn.role == "assistant"], strict=True):
        marks |= (starts < last) & ((stops > first) | (starts == first)) & turn.trained
    return found["input_ids"], marks


_KEEPS = "To train with that, give a chat_template that writes it."
_CALL = "a call"
THINKING = "enable_thinking"


class Exchange(NamedTuple):
    context: str  # What is read since the answer before.
    answer: str
    ending: Ending


class Unaligned(Exception):
    """The template writes a turn in a way that does not follow from its own generation prompt."""


@dataclass(frozen=True)
class _Written:
    prompt: str
    text: str
    note: str = ""


class Chats:
    """Turns chats into examples, as text."""

    def __init__(self, template: Template, is_beyond: Callable[[str], bool]) -> None:
        """`is_beyond` tells a prompt after which nothing will be kept."""
        self.template = template
        self.is_beyond = is_beyond
        self._dropped: dict[Any, list[str]] = {}  # By the shape of a chat.

    def examples(self, place: str, chat: Chat, findings: DataWarnings) -> list[list[Exchange]]:
        notes: set[str] = set()
        examples = self._examples(place, chat, notes)
        # Only as far as the examples reach: the work grows with the square of a chat's length.
        trained = [index for index, turn in enumerate(chat.turns) if turn.trained and index]
        reached = trained[sum(map(len, examples)) - 1] + 1 if examples else 0
        missing = self._left_out(place, replace(chat, turns=chat.turns[:reached]))
        if _CALL in missing:
            raise SurestepError(f"{place}: the chat template does not write every tool call of a turn. {_KEEPS}")
        for text in (*sorted(notes), *(f"the chat template leaves out {what}. {_KEEPS}" for what in missing)):
            findings.note(place, text)
        return examples

    def _examples(self, place: str, chat: Chat, notes: set[str]) -> list[list[Exchange]]:
        examples: list[list[Exchange]] = []
        so_far = ""
        for index, turn in enumerate(chat.turns):
            if not turn.trained:
                continue
            if index == 0:
                if not any(later.trained for later in chat.turns[1:]):
                    raise Unaligned("the assistant's only turn has no turn before it")
                notes.add("an assistant turn that opens a chat has no prompt, so it is read and not trained on.")
                continue
            written = self._written(chat, index)
            if lost := [call.name for call in turn.calls if call.name not in written.text]:
                raise SurestepError(f"{place}: the chat template does not write the call of {lost[0]}. {_KEEPS}")
            notes.update([written.note] if written.note else [])
            answer, ending = self.template.ended(written.text, turn)
            if not examples or not written.prompt.startswith(so_far):
                examples.append([])
                so_far = ""
            examples[-1].append(Exchange(written.prompt[len(so_far) :], answer, ending))
            so_far = written.prompt + answer
            if chat.turns[index - 1].role == "user" and self.is_beyond(written.prompt):
                break  # Between two questions a prompt may shrink, as reasoning is dropped. At a question it has.
        return examples

    def _written(self, chat: Chat, index: int) -> _Written:
        """The turn's generation prompt, and what the template writes after it."""
        before, turn = chat.turns[:index], chat.turns[index]
        prompt, whole = self.template.text(before, chat, True), self.template.text([*before, turn], chat)
        if whole.startswith(prompt):
            return _Written(prompt, whole[len(prompt) :])

        # The prompt may open a thought. A turn that has none then closes it at once.
        turn = turn.with_thought_apart()
        for tried in [turn] if turn.reasoning else [turn, replace(turn, reasoning=MARK)]:
            if (text := self._after_prompt(before, tried, chat)) is not None:
                return _Written(prompt, text.replace(MARK, "", 1) if tried.reasoning == MARK else text)
        # Or it may close the thought, unless thinking is switched on.
        if turn.reasoning and THINKING not in chat.settings:
            thinking = replace(chat, settings=chat.settings | {THINKING: True})
            if turn.reasoning.strip() in (text := self._after_prompt(before, turn, thinking) or ""):
                note = f"turns with reasoning are trained after the prompt of {THINKING}=True. Give that in use too."
                return _Written(self.template.text(before, thinking, True), text, note)
        if (
            turn.reasoning
            and chat.settings.get(THINKING) is False
            and self._after_prompt(before, replace(turn, reasoning=""), chat)
        ):
            raise Unaligned(f"turn {index + 1} has reasoning, but chat_template_kwargs switches {THINKING} off")
        # Or it may begin the turn with something that finished turns never show.
        prefill = self.template.prefill
        if not prefill or (text := self._after_prompt(before, replace(turn, reasoning=""), chat, prefill)) is None:
            raise Unaligned(f"turn {index + 1} does not follow from the template's generation prompt")
        if opened := re.search(r"<(\w+)>(\s*)$", prefill):
            tag, space = opened.groups()
            text = f"{turn.reasoning.strip()}{space}</{tag}>{space * 2}{text}"
        return _Written(prompt, text)

    def _after_prompt(self, before: list[Turn], turn: Turn, chat: Chat, prefill: str = "") -> str | None:
        """Only from the end of the turn before it, since earlier ones may be written otherwise once it is there."""
        stop = f"{MARK}Stop"
        marked = [*before[:-1], replace(before[-1], content=before[-1].content + stop)]
        with suppress(TemplateRefuses):
            opening = self.template.text(marked, chat, True).rpartition(stop)[2].removesuffix(prefill)
            text = self.template.text([*marked, turn], chat).rpartition(stop)[2]
            return text[len(opening) :] if text.startswith(opening) else None
        return None

    def _left_out(self, place: str, chat: Chat) -> list[str]:
        """The fields that the template drops. A chat of each shape is tried once, with a mark in every field."""
        turns = [(turn, turn.with_thought_apart() if turn.trained else turn) for turn in chat.turns]
        shape = [
            (
                turn.role,
                turn.trained,
                len(turn.calls),
                *map(bool, (turn.reasoning, turn.name, own.reasoning, own.content)),
            )
            for turn, own in turns
        ]
        if (key := repr((shape, bool(chat.tools), chat.settings))) not in self._dropped:
            self._dropped[key] = []
            with suppress(TemplateRefuses, Unaligned, SurestepError):
                self._dropped[key] = self._missing_marks(place, chat)
        return self._dropped[key]

    def _missing_marks(self, place: str, chat: Chat) -> list[str]:
        numbers = count()
        wanted: dict[str, tuple[str, bool]] = {}  # What each mark stands for, and whether it must be trained on.

        def mark(what: str, trained: bool = False) -> str:
            wanted[text := f"zq{next(numbers)}x"] = what, trained
            return text

        def marked(turn: Turn) -> Turn:
            own = turn.with_thought_apart() if turn.trained else turn
            content = own.content and mark(_content_of(turn), turn.trained)
            reasoning = own.reasoning and (mark("the reasoning", True) if turn.trained else "thought")
            if reasoning and not turn.reasoning:
                content, reasoning = f"<think>\n{reasoning}\n</think>\n\n{content}", ""
            calls = [
                Call(each.name, {"value": mark(_CALL if turn.trained else "an earlier call", turn.trained)}, each.id)
                for each in turn.calls
            ]
            name = mark("a turn's name") if turn.name and turn.role != "tool" else turn.name
            return replace(turn, content=content, reasoning=reasoning, calls=tuple(calls), name=name)

        turns = list(map(marked, chat.turns))
        tools = [{**tool, "function": {**tool["function"], "name": mark("the tools")}} for tool in chat.tools[:1]]
        examples = Chats(self.template, lambda _: False)._examples(place, Chat(turns, tools, chat.settings), set())
        exchanges = [each for example in examples for each in example]
        answers = "".join(each.answer for each in exchanges).lower()
        whole = answers + "".join(each.context for each in exchanges).lower()
        missing = [what for text, (what, trained) in wanted.items() if text not in (answers if trained else whole)]
        return list(dict.fromkeys(missing)) if exchanges else []


def _content_of(turn: Turn) -> str:
    return "the text beside a tool call" if turn.calls else f"the content of {turn.role} turns"
