"""What was noticed while one source was read. Each kind of thing is said once, however many records have it."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from ...messages import some


def is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | list | dict) and not value)


class Findings:
    def __init__(self) -> None:
        self._unused: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def unused(self, values: Mapping[str, Any], used: Collection[str], where: str = "") -> None:
        """Whatever else `values` holds. `where` words a part of a record, as in " of a turn"."""
        for name, value in values.items():
            if name not in used and is_filled(value):
                self._unused[f'"{name}"{where}'] = None

    def forget_unused(self) -> None:
        self._unused = {}

    def note(self, place: str, text: str) -> None:
        self._counts[text] += 1
        # Findings are cached by the file's content, so its name may be another one by the time they are shown.
        found = re.search(r"(line|record|row) \d+", place)
        self._first.setdefault(text, found[0] if found else "the start")

    def warnings(self) -> list[str]:
        """Each follows the source's name."""
        return list(self.by_kind().values())

    def by_kind(self) -> dict[str, str]:
        """The warnings, by their words without a count."""
        unused = [f"these are not used: {some(list(self._unused), 20)}."] if self._unused else []
        return {text: text for text in unused} | {
            text: f"{text} (Records: {self._counts[text]:,}, first at {place}.)" for text, place in self._first.items()
        }
