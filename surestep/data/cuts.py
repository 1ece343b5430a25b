"""Where to cut a step's sorted examples into micro-batches, so that they need the least padding."""

import math

import numpy as np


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
