"""A record's prompt and its last answer, for generated eval and predictions. They are tokenized as in training."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import SurestepError
from ..inference.generated_eval import Question
from ..inference.writer import Prompt
from ..readers.findings import Findings, is_filled
from ..readers.records import Record, column_name
from ..readers.source import Source
from ..text.examples import Rows, records_at
from ..text.token_store import Encoded
from ..text.turns import Chat, Turn
from .encoder import SAME_RECORD, LanguageEncoder
from .formats import INSTRUCTIONS, PAIRS, Content, Reader, Texts, usual_forms

_SOME_ANSWER = "x"


def _last_answer(example: Encoded) -> tuple[list[int], list[int]]:
    """The tokens before the last stretch that is trained on, and those of it."""
    marked = np.flatnonzero(example.marks)
    if not len(marked):
        return example.ids.tolist(), []
    start = np.flatnonzero(example.marks[: marked[-1]] == 0).max(initial=-1) + 1
    return example.ids[:start].tolist(), example.ids[start : marked[-1] + 1].tolist()


class Prompter:
    def __init__(self, encoder: LanguageEncoder, room: int, max_new_tokens: int | None) -> None:
        """The model reads at most `room` tokens."""
        self.encoder, self.most = encoder, max_new_tokens or min(256, room // 2)
        self.longest = room - self.most
        if self.longest < 1:
            raise SurestepError(f"max_new_tokens is {self.most}, but the model reads at most {room} tokens. Lower it.")
        self.like: dict[str, Any] = {}  # By their columns, answers that start as the trained ones did.

    def _parts(self, place: str, content: Content, findings: Findings) -> tuple[list[int], list[int]]:
        if isinstance(content, Texts) and len(content.parts) == 1:
            return self.encoder.started(self.encoder.tokens([text := content.parts[0][0]])[text]), []
        return _last_answer(self.encoder.uncut(lambda *_: content, findings).encode([(place, {})])[-1])

    def _fitting(self, place: str, prompt: list[int], findings: Findings) -> Prompt:
        if len(prompt) > self.longest:
            findings.note(
                place,
                f"prompts are cut to their last {self.longest} tokens, so that the model has room for an answer of "
                f"{self.most}. Lower max_new_tokens to keep more.",
            )
        return tuple(prompt[-self.longest :])

    def questions(self, source: Source, rows: Any, read: Reader, findings: Findings) -> Iterator[Question | None]:
        """One for each row. Of a chat that is several examples, the last has it."""
        if not isinstance(rows, Rows):  # Running text.
            return
        of_rows = np.cumsum(rows.store.rows[:, 2] != SAME_RECORD)[rows.indices] - 1
        numbers, sizes = np.unique(of_rows, return_counts=True)
        for record, size in zip(records_at(source, numbers.tolist()), sizes.tolist(), strict=True):
            yield from [None] * (size - 1)
            yield self._question(record, read(record, Findings()), findings)

    def _question(self, record: Record, content: Content, findings: Findings) -> Question | None:
        place, tokenizer = record[0], self.encoder.tokenizer
        prompt, answer = self._parts(place, content, Findings())
        if not (prompt and answer):
            findings.note(place, "records without a prompt and an answer are left out of the generated figures.")
            return None
        if isinstance(content, Texts) and content.is_pair:
            reference = content.parts[-1][0].removesuffix(tokenizer.eos_token)
        else:
            reference = tokenizer.decode(answer[:-1] if isinstance(content, Chat) else answer, skip_special_tokens=True)
        return Question(place, tuple(prompt), self._fitting(place, prompt, findings), reference.strip(), len(answer))

    def _completed(self, record: Record, read: Reader) -> Record:
        """With some answer, where it has only a prompt."""
        place, values = record
        if read.completion:
            columns = [column_name(read.completion)]
        elif read.text:
            columns = []
        elif forms := usual_forms(tuple(values)):
            columns = list(forms[0][1:])
        else:
            columns = [answer for prompt, answer in INSTRUCTIONS + PAIRS if prompt in values]
            columns = [name for name in columns if name in self.like] or columns
        if not columns or is_filled(values.get(columns[0])):
            return record
        return place, {**values, columns[0]: self.like.get(columns[0], _SOME_ANSWER)}

    def prompts(self, records: Sequence[Record], findings: Findings, read: Reader) -> list[Prompt]:
        """A chat that ends with the assistant's turn gets that one written again. A single text is continued."""
        prompts = []
        for record in records:
            content = read(self._completed(record, read), Findings())
            if isinstance(content, Chat):
                *before, last = content.turns
                answer = [last] if last.role == "assistant" else [last, Turn("assistant", _SOME_ANSWER)]
                content = replace(content, turns=[*before, *answer[:-1], replace(answer[-1], trained=True)])
            prompt, answer_tokens = self._parts(record[0], content, findings)
            if not (prompt := prompt or answer_tokens):
                raise SurestepError(f"{record[0]}: the prompt is empty. Fill it in, or remove the row.")
            prompts.append(self._fitting(record[0], prompt, findings))
        return prompts
