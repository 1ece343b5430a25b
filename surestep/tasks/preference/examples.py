"""From a pair's sides to examples and batches.

An example holds the prompt with the better answer, and then the prompt with the worse one. Marks tell the tokens that
are scored, and its label is the length of the first side.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...data.as_seen import with_brackets
from ...errors import SurestepError
from ..causal_lm import batches
from ..causal_lm.encoder import CALLS, CHATS, PAIRS, LanguageEncoder
from ..readers.findings import Findings
from ..readers.records import Record
from ..text.collator import Collator
from ..text.examples import Rows, held_out
from ..text.origins import At
from ..text.token_store import Encoded, Store
from ..text.turns import Chat
from .forms import Reader, TextPair, shared_start

REFERENCE = "reference"  # A batch's key for the log-probabilities of its rows under the starting weights.


class PairEncoder:
    """It gives the tokens that TRL gives, but for keep_end, where that would cut the two prompts differently."""

    def __init__(self, language: LanguageEncoder, read: Reader) -> None:
        self.language, self.read, self.tokenizer = language, read, language.tokenizer
        self.settings = "preference", vars(read), language.max_length, language.truncation
        self.counts: Counter[str] = Counter()
        self.findings = Findings()
        self.edition = 1, language.edition
        self._chats = language.uncut(lambda record, _: record[1]["chat"], self.findings)

    def _of_texts(self, place: str, pair: TextPair) -> list[Encoded]:
        """Each side is tokenized whole. It is scored from the first token that the prompt alone does not have."""
        language, end = self.language, self.tokenizer.eos_token
        texts = [pair.prompt, *(pair.prompt + answer.removesuffix(end) + end for answer in pair[1:])]
        tokens = language.tokens(texts)
        prompt, *sides = (language.started(tokens[text]) for text in texts)
        start = shared_start(prompt, *sides)
        self.counts[PAIRS] += 1
        if language.has_own_template and not language.template.special.search(pair.prompt):
            self.findings.note(
                place,
                "prompts and answers are trained as plain text, without the model's chat template. To train them as "
                "a user's turn and the assistant's, give --as_chat.",
            )
        return [Encoded(np.array(ids, np.int32), np.arange(len(ids)) >= start) for ids in sides]

    def _of_chat(self, place: str, chat: Chat) -> Encoded:
        self._chats.findings = self.findings
        side, *others = self._chats.encode([(place, {"chat": chat})])
        if others:
            raise SurestepError(
                f"{place}: the chat template writes earlier turns anew before each answer, so several answers cannot "
                "be scored in one row. Let the two sides differ only in their last turn."
            )
        self.counts[CALLS] += sum(len(turn.calls) for turn in chat.turns if turn.trained)
        marks = side.marks.copy()
        if chat.turns[-1].trained:
            marks[len(marks) - marks[::-1].argmax() :] = True  # What closes the turn after its end token.
        return Encoded(side.ids, marks)

    def pair(self, record: Record) -> Encoded | None:
        """None if no token of an answer is within max_length."""
        place, content, most = record[0], self.read(record, self.findings), self.language.max_length
        if isinstance(content, TextPair):
            whole = self._of_texts(place, content)
        else:
            self.counts[CHATS] += 1
            whole = [self._of_chat(place, chat) for chat in content]
        start = 0
        if self.language.truncation == "keep_end":  # Both lose the same start, and the prompt keeps half of the room.
            prompt = min(int(side.marks.argmax()) for side in whole)
            start = max(0, min(max(len(side.ids) for side in whole) - most, prompt - most // 2))
        kept = slice(start, start + most)
        one, other = sides = [Encoded(side.ids[kept], side.marks[kept]) for side in whole]
        if not all(side.marks[1:].any() for side in sides):
            self.findings.note(
                place,
                f"pairs that have no answer within max_length {most} are left out. Raise it, or set truncation to "
                "keep_end.",
            )
            return None
        if np.array_equal(one.ids, other.ids):
            self.findings.note(
                place, "both sides have the same tokens, so nothing is learned, and they count as wrong."
            )
        self.counts[f"cut to {most} tokens"] += any(len(side.ids) > most for side in whole)
        ids, marks = np.concatenate([one.ids, other.ids]), np.concatenate([one.marks, other.marks])
        return Encoded(ids, marks, len(one.ids), origin=At(place))

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        examples = [example for example in map(self.pair, records) if example]
        self.counts["examples"] += len(examples)
        self.counts["tokens"] += sum(len(example.ids) for example in examples)
        self.counts["labels"] += sum(int(side.marks[1:].sum()) for example in examples for side in sides_of(example))
        return examples


def sides_of(example: Encoded) -> list[Encoded]:
    return [
        Encoded(example.ids[part], example.marks[part]) for part in (slice(example.label), slice(example.label, None))
    ]


def length_of(example: Encoded) -> int:
    """Both sides are padded alike, and their last tokens are only predicted."""
    return 2 * (max(example.label, len(example.ids) - example.label) - 1)


@dataclass(slots=True)
class WithReference(Encoded):
    reference: Any = None


class Pairs(Rows):
    """Owns the reference's log-probabilities of each pair's two sides. NaN stands for one that is not computed."""

    def __init__(self, store: Store, indices: Any = None) -> None:
        super().__init__(store, indices)
        whole, first = store.rows[self.indices, 1:].T
        self.lengths = 2 * (np.maximum(first, whole - first) - 1)
        self.reference = np.full((len(self.indices), 2), np.nan, np.float32)

    @property
    def counts(self) -> dict[str, int]:
        labels = sum(int(side.marks[1:].sum()) for index in range(len(self)) for side in sides_of(self[index]))
        return super().counts | {"labels": labels}

    def __getitem__(self, index: int) -> WithReference:
        example = super().__getitem__(index)
        return WithReference(example.ids, example.marks, example.label, self.reference[index], origin=example.origin)


def split(store: Store, share: float, name: str) -> tuple[Pairs, Pairs]:
    """The last `share` is held out, so that pairs with one prompt, which files keep together, stay together."""
    size = len(store.rows)
    kept = size - held_out(size, share, name)
    return Pairs(store, np.arange(kept)), Pairs(store, np.arange(kept, size))


class PairCollator(Collator):
    """A batch has the better sides, and then the worse ones."""

    def __init__(self, task_in_words: str) -> None:
        self.task_in_words = task_in_words

    def __call__(self, examples: list[Encoded]) -> dict[str, Any]:
        chosen, rejected = zip(*map(sides_of, examples), strict=True)
        batch = batches.collate([*chosen, *rejected])
        if references := [example.reference for example in examples if isinstance(example, WithReference)]:
            batch[REFERENCE] = torch.from_numpy(np.stack(references, 1))
        return batch

    def describe(self, example: Encoded, tokenizer: Any) -> str:
        chosen, rejected = (
            with_brackets(tokenizer, side.ids.tolist(), [False, *side.marks[1:].tolist()]) for side in sides_of(example)
        )
        return f"chosen: {chosen}\nrejected: {rejected}"


def pairs_in(batch: dict[str, Any]) -> int:
    return len(batch["input_ids"]) // 2
