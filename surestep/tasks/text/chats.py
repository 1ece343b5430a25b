"""Decides which text of a rendered chat is trained on.

The rule is that each assistant turn is trained exactly as the model must generate it: the text that follows the
turn's prompt, up to and including the end token. A turn's prompt is the earlier turns, rendered with
`add_generation_prompt=True`. Several turns share one example as long as each one's prompt starts with the previous
prompt and answer. A template that rewrites earlier turns, for example to drop old reasoning, gives separate examples.

A "trained" turn is an assistant turn that the loss covers. A `place` is a chat's file and line, for messages.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from ...errors import SurestepError
from ..readers.records import DataWarnings
from .alignment import RenderedTurn, render_turn
from .dropped_fields import DroppedFieldCheck
from .template import ChatTemplate, TurnEnding
from .turns import Chat


class Exchange(NamedTuple):
    """One trained turn of an example, as text."""

    context: str  # The text since the previous answer of the example. The loss does not cover it.
    answer: str  # The text that is trained on. It ends with `ending.token`.
    ending: TurnEnding


class ChatSplitter:
    """Splits chats into examples, each of which is a list of exchanges.

    Args:
        template: The chat template.
        is_too_long: Takes a prompt, and returns whether truncation would cut off everything after it. Of several such
            turns in a row, only the first and the last are rendered. The last shows how long the whole chat is.
    """

    def __init__(self, template: ChatTemplate, is_too_long: Callable[[str], bool] | None = None) -> None:
        self._template = template
        self._is_too_long = is_too_long
        self._dropped_fields = DroppedFieldCheck(template)

    def split(
        self, place: str, chat: Chat, warnings: DataWarnings, allow_unused: Collection[str] = ()
    ) -> list[list[Exchange]]:
        """Return the examples of `chat`. A field that the template drops is an error, unless `allow_unused` has it."""
        trained_indices = [index for index, turn in enumerate(chat.turns) if turn.trained]
        if trained_indices == [0]:
            raise SurestepError(
                f"{place}: the assistant's only turn has no turn before it, and so no prompt. Add the turn that it "
                'answers, or give it as a plain "text".'
            )
        messages = set()
        if trained_indices[:1] == [0]:
            messages.add(
                "an assistant turn that opens a chat has no prompt, so it is used as context and not trained on."
            )
            del trained_indices[0]

        examples: list[list[Exchange]] = []
        example_text = ""  # All the text of the latest example.
        for index, rendered in self._render_turns(chat, trained_indices):
            messages.update(self._dropped_fields.check(place, chat, index, rendered, allow_unused))
            if rendered.warning:
                messages.add(rendered.warning)
            if rendered.differs_from_format_1:
                warnings.differs_from_format_1 = True
            answer, ending = self._template.trim_to_end_token(rendered.text, chat.turns[index])
            if not examples or not rendered.prompt.startswith(example_text):
                examples.append([])
                example_text = ""
            examples[-1].append(Exchange(rendered.prompt[len(example_text) :], answer, ending))
            example_text = rendered.prompt + answer
        for message in sorted(messages):
            warnings.note(place, message)
        return examples

    def _render_turns(self, chat: Chat, indices: list[int]) -> Iterator[tuple[int, RenderedTurn]]:
        """Render the turns at `indices`, but skip most of those that truncation cuts off.

        Each turn is rendered with all turns before it, so rendering every one would take quadratic time.
        """
        resume_at = 0
        for index in indices:
            if index < resume_at:
                continue
            rendered = render_turn(self._template, chat, index)
            yield index, rendered
            if index < indices[-1] and self._is_too_long and self._is_too_long(rendered.prompt):
                stop = self._find_short_prompt(chat, index, indices[-1], self._is_too_long)
                resume_at = indices[bisect_left(indices, stop) - 1]

    def _find_short_prompt(self, chat: Chat, index: int, last_index: int, is_too_long: Callable[[str], bool]) -> int:
        """Return the turn at which prompts fit again after the long one of turn `index`, or else the number of turns.

        Many templates drop earlier reasoning at each user turn, so that is where a prompt can get shorter. If it is too
        long even there, so are all later ones.
        """
        for later in range(index + 1, last_index):
            if chat.turns[later].role == "user":
                prompt = self._template.text(chat.turns[: later + 1], chat, add_generation_prompt=True)
                return len(chat.turns) if is_too_long(prompt) else later
        return len(chat.turns)


def common_prefix_length(*sequences: Sequence[object]) -> int:
    """Return the number of items at their start that all `sequences` share."""
    for index, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return index
    return min(map(len, sequences))
