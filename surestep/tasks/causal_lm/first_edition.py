"""The tokens that the first release made of a record. A run that began with them keeps them, so this never changes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..readers.records import FOLLOWS, RUNNING, STARTS, DataWarnings, Record, as_text
from ..text.chats import tokens_and_marks
from ..text.token_cache import Encoded
from ..text.turns import Turn, read_turns
from .encoder import CHATS as COUNTED_CHATS
from .encoder import LanguageEncoder
from .formats import CHATS, INSTRUCTIONS

KEPT = (
    "The release that began this run made other tokens of its data, or trained on others of them, than this one does. "
    "The run goes on with those that it began with. To see the corrected ones, give another work_dir and --dry_run."
)


class FirstEncoder(LanguageEncoder):
    """It read only each turn's role and content, trained on every assistant turn, and tokenized each text alone."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.edition = None

    @property
    def settings(self) -> Any:
        columns = {key: value for key, value in vars(self.read).items() if key != "as_chat"}
        return "causal_lm", columns, self.max_length, self.truncation

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        return [self._one(record) for record in records]

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _one(self, record: Record) -> Encoded:
        place, values = record
        if RUNNING in values:
            start = (self.end + self.start if values[FOLLOWS] else self.start) if values[STARTS] else []
            return self.piece(start + self._ids(values[RUNNING]))
        columns = self.read.columns(record)
        if columns[0] in CHATS or any(isinstance(values[name], list) for name in columns):
            turns = [turn for name in columns for turn in self._turns(place, values[name])]
            if values.get("system") and turns[0].role != "system":
                turns.insert(0, Turn("system", as_text(place, "system", values["system"])))
            return self._answers(place, turns)
        texts = [as_text(place, name, values[name], name == columns[0]) for name in columns]
        if columns in INSTRUCTIONS and not self.read.prompt:
            texts[1:1] = [as_text(place, name, values[name], True) for name in ("input", "context") if values.get(name)]
            question = "\n\n".join(part for part in texts[:-1] if part.strip())
            return self._answers(place, [Turn("user", question), Turn("assistant", texts[-1], trained=True)])
        prompt = self._ids(texts[0] + self.read.between(texts[0], texts[1], columns[1])) if len(texts) == 2 else []
        answer = self._ids(texts[-1])
        ids = self.start + prompt + answer + (self.end if answer[-1:] != self.end else [])
        return self.cut(np.array(ids, np.int32), np.arange(len(ids)) >= len(self.start + prompt))

    def _turns(self, place: str, given: Any) -> list[Turn]:
        keys = ("role", "from", "content", "value")
        if isinstance(given, list):
            given = [{key: value for key, value in turn.items() if key.strip().lower() in keys} for turn in given]
        turns = read_turns(place, given, DataWarnings())
        return [Turn(turn.role, turn.content, trained=turn.role == "assistant") for turn in turns]

    def _answers(self, place: str, turns: list[Turn]) -> Encoded:
        self.counts[COUNTED_CHATS] += 1
        ids, marks = tokens_and_marks(place, turns, self.template)
        return self.cut(np.array(ids, np.int32), marks)
