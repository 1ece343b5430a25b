"""Tokenizes every answer of a chat that is far longer than `max_length`, in time that is linear in its length.

A template renders an answer together with all the turns before it, but a model that reads `max_length` tokens only sees
the last of those. So the answers are taken a few at a time, in an excerpt of the chat that has the opening system turns
and just enough earlier turns to fill `max_length`.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from ..text.examples import TokenizedExample
from ..text.turns import Chat
from ..text.windows import needed_length

_ANSWERS_PER_EXCERPT = 16


def tokenize_in_excerpts(
    chat: Chat, turn_lengths: Sequence[int], max_length: int, tokenize: Callable[[Chat], list[TokenizedExample]]
) -> Iterator[tuple[TokenizedExample, int]]:
    """Yield examples that have each answer once, and for each the number of earlier tokens that its excerpt lacks.

    Args:
        chat: The whole chat.
        turn_lengths: For each turn, how many tokens it adds at least to a later prompt.
        max_length: The number of tokens that an answer needs before it.
        tokenize: Returns the untruncated examples of a chat.
    """
    turns = chat.turns
    answers = [index for index, turn in enumerate(turns) if turn.trained and index > 0]
    user_turns = [index for index, turn in enumerate(turns) if turn.role == "user"]
    opening = next(index for index, turn in enumerate(turns) if turn.role not in ("system", "developer"))
    offsets = [0, *accumulate(turn_lengths)]

    def tokenize_excerpt(start: int, trained: list[int]) -> list[TokenizedExample]:
        indices = [*range(opening), *range(start, trained[-1] + 1)]
        return tokenize(replace(chat, turns=[replace(turns[index], trained=index in trained) for index in indices]))

    missing_tokens = 0
    examples: list[TokenizedExample] = []
    for first in range(0, len(answers), _ANSWERS_PER_EXCERPT):
        start = opening
        if first:
            previous = answers[first - 1]
            enough = bisect_right(user_turns, offsets[previous] - max_length, key=offsets.__getitem__)
            start = user_turns[enough - 1] if enough else opening
            # The previous answer is in both excerpts, so its two positions show how much more this one lacks.
            missing_tokens += needed_length(examples[-1]) - needed_length(tokenize_excerpt(start, [previous])[-1])
        examples = tokenize_excerpt(start, answers[first : first + _ANSWERS_PER_EXCERPT])
        yield from ((example, missing_tokens) for example in examples)
