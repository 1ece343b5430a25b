"""Where to cut a step's sorted examples into micro-batches, so that they need the least padding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Budget(NamedTuple):
    """What a micro-batch may hold under `batch_tokens`."""

    tokens: int  # With padding.
    examples: int | None

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens" + (f" and {self.examples} examples" if self.examples else "")


def cheapest_bounds(lengths: list[int], batch_size: int) -> list[int]:
    """Where to cut descending `lengths` into the fewest parts of at most `batch_size`, with the least padding."""
    count = math.ceil(len(lengths) / batch_size)
    slack = count * batch_size - len(lengths)
    if not slack or count == 1:
        return [*range(0, len(lengths), batch_size), len(lengths)]
    # Part j ends `short[i]` before j * batch_size, and that shortfall can only grow. At most 64 values are tried.
    short = np.unique(np.linspace(0, slack, min(slack + 1, 64)).round().astype(int))
    sizes, widths = batch_size - (short[None] - short[:, None]), np.array(lengths, float)
    cost, choices = np.where(short == 0, 0.0, np.inf), []
    for part in range(count):
        padded = widths[np.maximum(0, part * batch_size - short), None] * sizes
        total = np.where(sizes <= batch_size, cost[:, None] + padded, np.inf)
        cost = total.min(0)
        choices.append(total.argmin(0))
    bounds, index = [len(lengths)], len(short) - 1
    for part in reversed(range(count)):
        index = choices[part][index]
        bounds.append(part * batch_size - int(short[index]))
    return bounds[::-1]


def bounds_by_tokens(lengths: Sequence[float], tokens: int, most: int | None) -> list[int]:
    """Where to cut descending `lengths` into the fewest parts of at most `tokens` when padded, with the least padding.

    A part has at most `most` examples. One that is longer than `tokens` is a part of its own.
    """
    widths = np.maximum(np.asarray(lengths, float), 1)
    count = len(widths)
    rooms = np.clip(tokens // widths, 1, most or count).astype(int).tolist()
    per_part = count * widths[0] + 1  # More than all padding.
    # From the end: the cost of all from each place on, and where its first part then ends.
    cost, ends, places = np.zeros(count + 1), [count] * count, np.arange(1, count + 1)
    for start in reversed(range(count)):
        room = min(rooms[start], count - start)
        totals = cost[start + 1 : start + 1 + room] + widths[start] * places[:room]
        best = int(totals.argmin())
        cost[start], ends[start] = totals[best] + per_part, start + 1 + best
    bounds = [0]
    while bounds[-1] < count:
        bounds.append(ends[bounds[-1]])
    return bounds


def filled_bounds(lengths: Sequence[float], tokens: int, most: int | None) -> list[int]:
    """The same for a whole sorted set, where little padding is left to save: each part takes all that fits."""
    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        room = max(1, int(tokens // max(1, lengths[start])))
        bounds.append(min(start + min(room, most or room), len(lengths)))
    return bounds
