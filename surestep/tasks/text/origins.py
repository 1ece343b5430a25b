"""Where an example comes from, as in "rows.jsonl line 12".

An example's `origin` is a function of the tokenizer. So it costs nothing until it is asked, and no digest sees it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class At:
    place: str

    def __call__(self, tokenizer: Any) -> str:
        return self.place


NOWHERE = At("")


def within(start: Callable[[Any], str], before: Any, tokens: Any, tokenizer: Any) -> str:
    """For `tokens` of running text, in a piece that begins at `start` with those `before` them."""
    file, line = start(tokenizer).rsplit(" line ", 1)
    first = int(line) + tokenizer.decode(before.tolist()).count("\n")
    text = tokenizer.decode(tokens.tolist())
    breaks = text.partition(tokenizer.eos_token)[0].rstrip("\n").count("\n")  # That token stands between two files.
    return f"{file} lines {first} to {first + breaks}" if breaks else f"{file} line {first}"


class Names:
    """A cache is found by its files' content, so it knows them by number, and not by name."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._starts = [tuple(f"{name} {unit} " for unit in ("line", "row", "record")) for name in names]
        self._last = 0

    def lines(self, places: Sequence[str]) -> str:
        """Places come in the order of their files, and mostly all from one."""
        if not places[-1].startswith(self._starts[self._last]):
            return "".join(f"{self._numbered(place)}\n" for place in places)
        size = len(self.names[self._last])
        return "".join([f"{self._last}{place[size:]}\n" for place in places])

    def _numbered(self, place: str) -> str:
        while not place.startswith(self._starts[self._last]):
            if self._last + 1 == len(self.names):
                return f"{self._last}"
            self._last += 1
        return f"{self._last}{place[len(self.names[self._last]) :]}"

    def named(self, numbered: str) -> str:
        return re.sub(r"^\d+", lambda number: self.names[int(number[0])], numbered)
