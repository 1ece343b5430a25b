"""Tokenizes every answer of a chat that is far longer than `max_length`, in time that is linear in its length.

A template renders an answer together with all the turns before it, but a model that reads `max_length` tokens only sees
the last of those. So the answers are taken a few at a time, in an excerpt of the chat that has the opening system turns
and just enough earlier turns to fill `max_length`. An excerpt that starts within a series of tool calls also has the
user's turn that led to them.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate

from ..text.examples import TokenizedExample
from ..text.turns import Chat, Turn
from ..text.windows import needed_length

_ANSWERS_PER_EXCERPT = 16


def tokenize_in_excerpts(
    chat: Chat,
    max_length: int,
    tokenize_texts: Callable[[list[str]], dict[str, list[int]]],
    tokenize_chat: Callable[[Chat], list[TokenizedExample]],
) -> Iterator[tuple[TokenizedExample, int]]:
    """Yield examples that have each answer once, and for each the number of earlier tokens that its excerpt lacks.

    Args:
        chat: The whole chat.
        max_length: The number of tokens that an answer needs before it.
        tokenize_texts: Returns the token ids of each text.
        tokenize_chat: Returns the untruncated examples of a chat.
    """
    turns = chat.turns
    answers = [index for index, turn in enumerate(turns) if turn.trained and index > 0]
    user_turns = [index for index, turn in enumerate(turns) if turn.role == "user"]
    starts = [index for index, turn in enumerate(turns) if turn.role == "user" or (turn.calls and index > 0)]
    opening = next(index for index, turn in enumerate(turns) if turn.role not in ("system", "developer"))
    texts = list(map(_lasting_text, turns))
    ids_by_text = tokenize_texts(texts)
    # A template adds at least one token to each turn, so these offsets are never too far apart.
    offsets = [0, *accumulate(len(ids_by_text[text]) + 1 for text in texts)]

    def tokenize_excerpt(start: int, trained: list[int]) -> list[TokenizedExample]:
        latest_user_turn = user_turns[: bisect_right(user_turns, start)][-1:]
        indices = sorted({*range(opening), *latest_user_turn, *range(start, trained[-1] + 1)})
        excerpt = [replace(turns[index], trained=index in trained) for index in indices]
        return tokenize_chat(replace(chat, turns=excerpt))

    missing_tokens = 0
    examples: list[TokenizedExample] = []
    for first in range(0, len(answers), _ANSWERS_PER_EXCERPT):
        start = opening
        if first:
            previous = answers[first - 1]
            enough = bisect_right(starts, offsets[previous] - max_length, key=offsets.__getitem__)
            start = starts[enough - 1] if enough else opening
            # The previous answer is in both excerpts, so its two positions show how much more this one lacks.
            missing_tokens += needed_length(examples[-1]) - needed_length(tokenize_excerpt(start, [previous])[-1])
        examples = tokenize_excerpt(start, answers[first : first + _ANSWERS_PER_EXCERPT])
        yield from ((example, missing_tokens) for example in examples)


def _lasting_text(turn: Turn) -> str:
    """Return the text of a turn that is still there in later prompts. Its reasoning may not be."""
    arguments = [str(value) for call in turn.calls for value in (call.name, *call.arguments.values())]
    return " ".join([turn.extract_reasoning().content, *arguments]).strip()
