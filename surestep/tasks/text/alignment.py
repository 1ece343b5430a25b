"""Finds the text that a model must generate for an assistant turn, after that turn's generation prompt.

Usually the chat with the turn starts with the generation prompt, and the rest is that text. But many templates write a
finished turn differently from their own prompt, above all where it has reasoning. The prompt is what the model will
see, so it is always kept as it is, and the turn is fitted to it.
"""

import re
from dataclasses import dataclass, replace

from .template import SENTINEL, ChatTemplate, ChatTemplateError
from .turns import Chat, Turn

_ENABLE_THINKING = "enable_thinking"
_BOUNDARY = f"{SENTINEL}Stop"


class UnalignedTurnError(Exception):
    """The template renders a turn in a way that cannot continue its own generation prompt."""


@dataclass(frozen=True)
class RenderedTurn:
    """An assistant turn as the model must generate it."""

    prompt: str  # The earlier turns, with the generation prompt.
    text: str  # What follows that prompt.
    warning: str = ""
    differs_from_format_1: bool = False


def render_turn(template: ChatTemplate, chat: Chat, index: int) -> RenderedTurn:
    """Return the generation prompt for turn number `index` of `chat`, and the text that must follow it."""
    prompt = template.text(chat.turns[:index], chat, add_generation_prompt=True)
    whole = template.text(chat.turns[: index + 1], chat)
    if whole.startswith(prompt):
        return RenderedTurn(prompt, whole[len(prompt) :])
    aligner = _Aligner(template, chat, index, prompt)
    return aligner.align(exact=True) or aligner.align(exact=False) or aligner.append_to_prompt()


class _Aligner:
    """Fits one turn to a generation prompt that the finished chat does not start with.

    The two are only compared from the end of the previous turn's content, so it does not matter if the template
    rewrites earlier turns. The part of the prompt after that point is called its opening.
    """

    def __init__(self, template: ChatTemplate, chat: Chat, index: int, prompt: str) -> None:
        self._template = template
        self._chat = chat
        self._index = index
        self._prompt = prompt
        self._history = chat.turns[:index]
        self._turn = chat.turns[index].extract_reasoning()
        self._tails: dict[str, str | None] = {}

    def align(self, exact: bool) -> RenderedTurn | None:
        """Return the turn in the template's own words, or None if it has none that follow the prompt.

        Unless `exact` is set, the prompt and the finished turn may differ in their white space.
        """
        turn = self._turn
        reasoning = turn.reasoning.strip()
        text = self._text_after_prompt(turn, exact)

        # Reasoning that the data has inside the content may only be written if it stays there.
        as_written = self._chat.turns[self._index]
        if as_written is not turn and reasoning not in (text or "") and (text is not None or not exact):
            inline_text = self._text_after_prompt(as_written, exact) or ""
            if reasoning in inline_text:
                return RenderedTurn(self._prompt, inline_text, differs_from_format_1=True)

        # The prompt may open a block of reasoning. A turn that has none must then close the block at once.
        if text is None and not turn.reasoning:
            text = self._text_after_prompt(replace(turn, reasoning=SENTINEL), exact)
            text = text and text.replace(SENTINEL, "", 1)
        if text is not None:
            return RenderedTurn(self._prompt, text, differs_from_format_1=not exact)
        if not turn.reasoning:
            return None

        # The prompt may close the block of reasoning, unless thinking is enabled.
        template_kwargs = self._chat.template_kwargs
        if _ENABLE_THINKING not in template_kwargs:
            thinking_chat = replace(self._chat, template_kwargs=template_kwargs | {_ENABLE_THINKING: True})
            text = self._text_after_prompt(turn, exact, thinking_chat) or ""
            if reasoning in text:
                return RenderedTurn(
                    self._template.text(self._history, thinking_chat, add_generation_prompt=True),
                    text,
                    "turns with reasoning are trained after the prompt that the chat template writes with "
                    f"{_ENABLE_THINKING}=True. Pass that argument at inference too.",
                    differs_from_format_1=not exact,
                )
        elif template_kwargs[_ENABLE_THINKING] is False and self._text_after_prompt(replace(turn, reasoning=""), exact):
            raise UnalignedTurnError(
                f"turn {self._index + 1} has reasoning, but chat_template_kwargs switches {_ENABLE_THINKING} off"
            )
        return None

    def append_to_prompt(self) -> RenderedTurn:
        """Return the turn's answer directly after the prompt, whatever the template writes before a finished one."""
        answer = replace(self._turn, reasoning="")
        # The prompt may end with a prefill, such as <think>, that the template omits when it renders a finished turn.
        prefill = self._template.prefill
        text = self._text_after_prompt(answer, exact=True, prefill=prefill) if prefill else None
        opening_tag = re.search(r"<(\w+)>(\s*)$", prefill)
        has_other_header = text is None
        if text is None:
            tail = self._tail(replace(answer, content=SENTINEL + answer.content), self._chat) or ""
            if answer.calls or SENTINEL not in tail:
                raise UnalignedTurnError(
                    f"turn {self._index + 1} does not follow from the template's generation prompt"
                )
            text = tail.partition(SENTINEL)[2]
            opening_tag = re.search(r"<(think)>(\s*)$", self._prompt)
        if not opening_tag:
            return RenderedTurn(self._prompt, text, differs_from_format_1=has_other_header)
        tag, spaces = opening_tag.groups()
        text = f"{self._turn.reasoning.strip()}{spaces[:1]}</{tag}>{spaces[:1] * 2}{text}"
        return RenderedTurn(self._prompt, text, differs_from_format_1=has_other_header or len(spaces) > 1)

    def _text_after_prompt(self, turn: Turn, exact: bool, chat: Chat | None = None, prefill: str = "") -> str | None:
        """Return what the template writes for `turn` after the prompt's opening, or None if it does not write that.

        `chat` has other template arguments. `prefill` is taken off the end of the opening first.
        """
        opening = self._tail(None, chat or self._chat)
        text = self._tail(turn, chat or self._chat)
        if opening is None or text is None:
            return None
        opening = opening.removesuffix(prefill)
        if exact:
            return text[len(opening) :] if text.startswith(opening) else None
        pattern = r"\s*" + r"\s*".join(map(re.escape, opening.split()))
        match = re.match(pattern + r"\s*" if opening[-1:].isspace() else pattern, text)
        return text[match.end() :] if match else None

    def _tail(self, turn: Turn | None, chat: Chat) -> str | None:
        """Render the history with `turn`, or with the generation prompt, and return what follows the history's content.

        The result is None if the template raises an error.
        """
        key = repr((turn, chat.template_kwargs))
        if key not in self._tails:
            *earlier, previous = self._history
            turns = [*earlier, replace(previous, content=previous.content + _BOUNDARY)]
            try:
                text = self._template.text([*turns, turn] if turn else turns, chat, add_generation_prompt=not turn)
                self._tails[key] = text.rpartition(_BOUNDARY)[2]
            except ChatTemplateError:
                self._tails[key] = None
        return self._tails[key]
