"""Finds the first token of each word, and covers a sentence that is longer than `max_length` with overlapping windows.

Each word is trained on and scored in exactly one window. The other tokens of a window are context, so that a word near
its edge still sees what stands on both sides of it.
"""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tokenizers import Encoding

# A window has this many tokens of context on each side. In a short window, each side has a quarter of the tokens.
_MAX_CONTEXT = 64

FirstTokens = dict[int, int]  # Maps the index of each word that has a token to the index of its first token.


class Window(NamedTuple):
    """One input of the model, with the words that it is responsible for."""

    token_ids: list[int]  # These include the special tokens.
    words: range  # The indices of its words in the sentence.
    first_tokens: FirstTokens  # It counts the words from the start of the sentence, and the tokens within the window.


def find_first_tokens(words: Sequence[str], encoding: "Encoding") -> FirstTokens:
    """Give each token to the word in which it starts. `encoding` is that of the words with a space between them."""
    # These are the positions of the spaces between the words. A token that starts at one belongs to the word after it.
    spaces = [end - 1 for end in accumulate(len(word) + 1 for word in words[:-1])]
    first_tokens: FirstTokens = {}
    for token, (sequence_id, (start, _)) in enumerate(zip(encoding.sequence_ids, encoding.offsets, strict=True)):
        if sequence_id is not None:  # It is None for a special token.
            first_tokens.setdefault(bisect_right(spaces, start), token)
    return first_tokens


def has_blanks(words: Sequence[str]) -> bool:
    """Return whether a word is empty, or may hold white space or an invisible character."""
    characters = "".join(words)
    return not all(words) or " " in characters or not characters.isprintable()


def find_first_tokens_among_blanks(words: Sequence[str], encoding: "Encoding") -> FirstTokens:
    """Do what `find_first_tokens` does, for a sentence that `has_blanks`.

    Tokenizers merge and split a run of blanks as they like, so where a token starts says little. A word's first token
    is therefore the one with its first visible character, or a token for the single space before it, as usual. A word
    that is all blank gets the first token that starts in it and is not another word's.
    """
    starts = [0, *accumulate(len(word) + 1 for word in words)]
    spans = [
        (token, *offsets)
        for token, (sequence_id, offsets) in enumerate(zip(encoding.sequence_ids, encoding.offsets, strict=True))
        if sequence_id is not None
    ]
    ends = [end for _, _, end in spans]
    word_by_token: dict[int, int] = {}
    blank_words = set()
    for index, word in enumerate(words):
        blanks = next((count for count, character in enumerate(word) if _is_visible(character)), None)
        if blanks is None:
            blank_words.add(index)
            continue
        visible = starts[index] + blanks
        position = bisect_right(ends, visible)  # This is the first token that reaches the visible character.
        if position == len(spans) or spans[position][1] >= starts[index] + len(word):
            continue  # The tokenizer has dropped the word.
        if not blanks and position and spans[position - 1][1] >= visible - 1 and ends[position - 1] == visible:
            position -= 1
        word_by_token.setdefault(spans[position][0], index)

    for index, token in find_first_tokens(words, encoding).items():
        if index in blank_words:
            word_by_token.setdefault(token, index)
    return {index: token for token, index in sorted(word_by_token.items())}


def _is_visible(character: str) -> bool:
    return not character.isspace() and unicodedata.category(character) not in ("Cc", "Cf")


def split_into_windows(
    encoding: "Encoding", first_tokens: FirstTokens, word_count: int, max_length: int
) -> Iterator[Window]:
    """Yield windows of `max_length` tokens for a longer sentence, whose `words` are all of its words in order.

    A word without a token goes with the word before it. `max_length` must exceed the number of special tokens.
    """
    ids = encoding.ids
    text_positions = [token for token, sequence_id in enumerate(encoding.sequence_ids) if sequence_id is not None]
    text_start, text_end = text_positions[0], text_positions[-1] + 1
    prefix, suffix = ids[:text_start], ids[text_end:]
    size = max_length - len(prefix) - len(suffix)
    context = min(size // 4, _MAX_CONTEXT)

    # `words` and `tokens` list the words that have a token. The first `done` of them have their window.
    words, tokens = list(first_tokens), list(first_tokens.values())
    done = 0
    first_word = 0
    while first_word < word_count:
        first_token = tokens[done] if tokens else text_start
        start = max(text_start, min(first_token - context, text_end - size))
        end = start + size
        stop = len(tokens) if end == text_end else bisect_left(tokens, end - context)
        stop_word = words[stop] if stop < len(words) else word_count
        shifted = {words[index]: tokens[index] - start + len(prefix) for index in range(done, stop)}
        yield Window(prefix + ids[start:end] + suffix, range(first_word, stop_word), shifted)
        done = stop
        first_word = stop_word
