"""Where an example comes from, as in "rows.jsonl line 12".

An example's `origin` is a function of the tokenizer. So it costs nothing until it is asked, and no digest sees it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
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
        self._last = 0

    def numbered(self, place: str) -> str:
        """Places come in the order of their files."""
        for number in range(self._last, len(self.names)):
            if place.startswith(name := self.names[number]) and re.match(_AFTER_NAME, place[len(name) :]):
                self._last = number
                return f"{number}{place[len(name) :]}"
        return f"{self._last}"

    def named(self, numbered: str) -> str:
        return re.sub(r"^\d+", lambda number: self.names[int(number[0])], numbered)


_AFTER_NAME = re.compile(r",? (line|row|record) ")
