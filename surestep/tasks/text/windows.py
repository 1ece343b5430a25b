"""Fits a language model's tokens into a limit on their length.

A window is a stretch of a longer example. If the example starts with the bos token, so does each of its windows, since
many models give poor predictions without that token.
"""

from collections.abc import Sequence

import numpy as np

from .examples import Cut, TokenizedExample


def count_bos(ids: Sequence[int] | np.ndarray, bos_id: int | None, length: int) -> int:
    """Return 1 if `ids` start with the bos token and a window of `length` has room for it, and else 0."""
    return int(length > 2 and ids[0] == bos_id)


def keep_end(ids: Sequence[int], length: int, bos_id: int | None) -> list[int]:
    """Return at most `length` tokens: any bos token, and the last of the others."""
    bos = count_bos(ids, bos_id, length)
    return [*ids[:bos], *ids[max(bos, len(ids) - length + bos) :]]


def take_window(whole: TokenizedExample, bos: int, start: int, stop: int, first_label: int = 0) -> TokenizedExample:
    """Return the first `bos` tokens and those from `start` to `stop`. None before `first_label` is in the loss."""
    positions = np.r_[:bos, max(bos, start) : stop]
    if start > bos:  # The token at `start` has lost its predecessor, so it cannot be predicted.
        first_label = max(first_label, start + 1)
    return TokenizedExample(whole.ids[positions], (whole.loss_mask[positions] > 0) & (positions >= first_label))


def needed_length(whole: TokenizedExample) -> int:
    """Return the length of the example up to its last label, or 0 if it has none. Nothing predicts a first token."""
    labels = np.flatnonzero(whole.loss_mask[1:])
    return int(labels[-1]) + 2 if len(labels) else 0


def find_cut(whole: TokenizedExample, length: int) -> Cut:
    """Return what an example with a prompt loses if only its first `length` tokens are kept."""
    is_label = whole.loss_mask[length - 1 :] > 0
    if (is_label[1:] & ~is_label[:-1]).any():
        return Cut.WHOLE_ANSWER
    return Cut.END_OF_ANSWER if is_label[1:].any() else Cut.NOTHING


def split_document(whole: TokenizedExample, length: int, bos_id: int | None, from_end: bool) -> list[TokenizedExample]:
    """Split a text without a prompt into windows in which each token is predicted exactly once.

    A window starts with the last token of the one before it. All are full but the last, or with `from_end` the first.
    """
    bos = count_bos(whole.ids, bos_id, length)
    end = needed_length(whole)
    stride = length - bos - 1
    stops = range(end, bos + 1, -stride)[::-1] if from_end else [*range(length, end, stride), end]
    stops = list(stops) or [end]
    starts = [0, *(stop - 1 for stop in stops[:-1])]
    return [take_window(whole, bos, start, stop) for start, stop in zip(starts, stops, strict=True)]


def windows_for_scoring(whole: TokenizedExample, length: int, bos_id: int | None) -> list[TokenizedExample]:
    """Return windows in which each label of the example is scored exactly once.

    The labels among the first `length` tokens have all their context. Each later window ends with a label and is filled
    with the tokens before it. Only its second half is scored, so every label has at least half a window of context.
    """
    bos = count_bos(whole.ids, bos_id, length)
    labels = np.flatnonzero(whole.loss_mask[1:]) + 1
    windows = []
    scored = 0
    while scored < len(labels):
        first = int(labels[scored])
        scored = int(np.searchsorted(labels, length if first < length else first + (length - bos) // 2))
        stop = int(labels[scored - 1]) + 1
        windows.append(take_window(whole, bos, stop - length + bos, stop, first))
    return windows
