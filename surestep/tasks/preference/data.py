"""From a pair's sides to examples and batches.

An example holds the prompt with the better answer, and then the prompt with the worse one. Marks tell the tokens that
are scored, and its label is the length of the first side.

A record's better and worse side, in the forms of TRL, LLaMA-Factory, Axolotl and OpenAI.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ...config.files import TooDeep
from ...data.batches import with_brackets
from ...errors import SurestepError
from ..causal_lm import formats
from ..causal_lm.encoder import CALLS, CHATS, PAIRS, LanguageEncoder
from ..readers.records import DataWarnings, Record, as_record, as_text, column_name, is_filled, named, only
from ..readers.source import Source
from ..text.datasets import Collator, TokenDataset, held_out
from ..text.packing import collate
from ..text.sources import DataSources
from ..text.token_cache import At, Encoded, TokenCache
from ..text.turns import Chat, Turn, read_turns

SIDES = (
    ("chosen_messages", "rejected_messages"),
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
# The first that a record has. Many sets have a copy of the better chat in "messages", beside their "prompt".
PROMPTS = (
    "prompt",
    "instruction",
    "question",
    "conversations",
    "conversation",
    "messages",
    "input",
    "problem",
    "query",
)
_OF_CHATS = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs", "history")
PREFERENCE_COLUMNS = {*PROMPTS, *(name for pair in SIDES for name in pair)}


class TextPair(NamedTuple):
    prompt: str
    chosen: str
    rejected: str


def shared_start(*rows: Sequence[Any]) -> int:
    """Its length."""
    differing = (at for at, items in enumerate(zip(*rows, strict=False)) if items.count(items[0]) < len(items))
    return next(differing, min(map(len, rows)))


def _implied(chosen: str, rejected: str) -> TextPair:
    """The prompt is the start that they share. As in TRL, a space at its end goes with the answers."""
    prompt = chosen[: shared_start(chosen, rejected)].removesuffix(" ")
    return TextPair(prompt, chosen[len(prompt) :], rejected[len(prompt) :])


def _said(turn: Turn) -> Turn:
    return replace(turn, trained=False)


def _from_where_they_differ(place: str, chats: list[Chat], findings: DataWarnings) -> tuple[Chat, Chat]:
    """The turns that both share are the prompt."""
    one, other = (list(map(_said, chat.turns)) for chat in chats)
    shared = min(shared_start(one, other), len(one) - 1, len(other) - 1)
    if one[shared].role != "assistant" or other[shared].role != "assistant":
        findings.note(place, "the two chats differ in a turn that is not the assistant's, so their prompts differ.")
    chosen, rejected = (replace(chat, turns=[*one[:shared], *chat.turns[shared:]]) for chat in chats)
    if not all(any(turn.trained for turn in chat.turns[1:]) for chat in (chosen, rejected)):
        raise SurestepError(f"{place}: a side has no prompt, or no assistant turn after it. Give both sides those.")
    return chosen, rejected


@dataclass(frozen=True)
class PreferenceReader:
    """Owns the user's choice of columns."""

    prompt: str | None
    chosen: str | None
    rejected: str | None
    separator: str | None
    as_chat: bool

    def __post_init__(self) -> None:
        if bool(self.chosen) != bool(self.rejected) or (self.chosen and self.chosen == self.rejected):
            raise SurestepError("Give both --chosen_column and --rejected_column, with two names, or neither.")
        self.of_prompts()

    @property
    def named(self) -> tuple[str | None, ...]:
        return self.prompt, self.chosen, self.rejected

    def of_prompts(self) -> formats.TextRecordReader:
        """For records that have only a prompt."""
        return formats.TextRecordReader(None, self.prompt, self.prompt and "completion", self.separator, self.as_chat)

    def fitted_to(self, source: Source, sources: DataSources) -> "PreferenceReader":
        fits = sources.columns_for(source, self.named)
        return self if fits else replace(self, prompt=None, chosen=None, rejected=None)

    def has_sides(self, record: Record) -> bool:
        sides = [(column_name(self.chosen),)] if self.chosen else SIDES
        return any(name in record[1] for pair in sides for name in pair)

    def _sides(self, record: Record) -> tuple[str, str]:
        if self.chosen and self.rejected:
            return named(record, "chosen_column", self.chosen), named(record, "rejected_column", self.rejected)
        found = [pair for pair in SIDES if all(name in record[1] for name in pair)]
        found = [pair for pair in found if is_filled(record[1][pair[0]])] or found
        return only(record, found[:1], "a better and a worse answer", "--chosen_column and --rejected_column")

    def __call__(self, record: Record, findings: DataWarnings) -> TextPair | tuple[Chat, Chat]:
        try:
            return self._content(record, findings)
        except TooDeep as error:
            raise SurestepError(f"{record[0]}: in a cell, {error}. Correct or remove the record.") from None

    def _content(self, record: Record, findings: DataWarnings) -> TextPair | tuple[Chat, Chat]:
        place, values = record
        if isinstance(inside := values.get("input"), dict) and "messages" in inside:  # OpenAI's.
            values = {name: value for name, value in values.items() if name != "input"} | dict(
                as_record(place, inside)[1]
            )
        sides = self._sides((place, values))
        usual = (name for name in PROMPTS if is_filled(values.get(name)) and name not in sides)
        prompt = named((place, values), "prompt_column", self.prompt) if self.prompt else next(usual, None)
        used = [*sides, *filter(None, [prompt])]
        has_turns = any(formats.holds_turns(values[name]) for name in used)
        has_system = prompt and any(is_filled(values.get(name)) for name in _OF_CHATS)
        content: TextPair | tuple[Chat, Chat]
        if has_turns or has_system or self.as_chat or (prompt == "instruction" and not self.prompt):
            chats = [self._chat((place, values), prompt, side, used, findings) for side in sides]
            content = _from_where_they_differ(place, chats, findings)
        else:
            content = self._texts((place, values), prompt, sides, findings)
        findings.unused(values, used)
        return content

    def _texts(self, record: Record, column: str | None, sides: tuple[str, str], findings: DataWarnings) -> TextPair:
        place, values = record
        chosen, rejected = (as_text(place, name, values[name], True) for name in sides)
        if not (chosen.strip() and rejected.strip()):
            findings.note(place, "an answer is empty, so it is the end token alone.")
        prompt = as_text(place, column, values[column], True) if column else ""
        if not prompt or (chosen.startswith(prompt) and rejected.startswith(prompt) and len(prompt) > 20):
            if prompt:
                findings.note(place, "both answers begin with the prompt, which is read only once.")
            elif not shared_start(chosen, rejected):
                findings.note(place, "the two sides share no start, so they have no prompt. Check --prompt_column.")
            return _implied(chosen, rejected)
        between = self.separator
        if between is None:
            has_space = prompt[-1].isspace() or chosen[:1].isspace() or rejected[:1].isspace()
            between = "" if column == "prompt" or has_space else "\n"
        return TextPair(prompt + between, chosen, rejected)

    def _chat(self, record: Record, prompt: str | None, side: str, used: list[str], findings: DataWarnings) -> Chat:
        place, values = record
        if formats.holds_turns(values[side]):
            turns = read_turns(place, values[side], findings)
            if not prompt or turns[0].role != "assistant":  # It is the whole chat, and any prompt only a copy.
                self._check_copy(record, prompt, turns, findings)
                return formats.read_chat(record, (side,), used, findings)
        if not prompt:
            raise SurestepError(
                f'{place}: "{side}" is a text, and there is no prompt to make a chat of. Give --prompt_column, or '
                "give both sides as whole chats or as plain texts."
            )
        return formats.read_chat(record, (prompt, side), used, findings)

    def _check_copy(self, record: Record, prompt: str | None, turns: list[Turn], findings: DataWarnings) -> None:
        if not prompt:
            return
        place, given = record[0], record[1][prompt]
        said = [turn.content.strip() for turn in turns]
        asked = read_turns(place, given, findings) if formats.holds_turns(given) else [Turn("user", str(given))]
        if not all(turn.content.strip() in said for turn in asked if turn.role != "assistant"):
            findings.note(place, f'the sides are whole chats, so "{prompt}" is not used, though it says other things.')


REFERENCE = "reference"  # A batch's key for the log-probabilities of its rows under the starting weights.


class PairEncoder:
    """It gives the tokens that TRL gives, but for keep_end, where that would cut the two prompts differently."""

    def __init__(self, language: LanguageEncoder, read: PreferenceReader) -> None:
        self.language, self.read, self.tokenizer = language, read, language.tokenizer
        self.settings = "preference", vars(read), language.max_length, language.truncation
        self.counts: Counter[str] = Counter()
        self.findings = DataWarnings()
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
        marks = side.loss_mask.copy()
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
            prompt = min(int(side.loss_mask.argmax()) for side in whole)
            start = max(0, min(max(len(side.ids) for side in whole) - most, prompt - most // 2))
        kept = slice(start, start + most)
        one, other = sides = [Encoded(side.ids[kept], side.loss_mask[kept]) for side in whole]
        if not all(side.loss_mask[1:].any() for side in sides):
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
        ids, marks = np.concatenate([one.ids, other.ids]), np.concatenate([one.loss_mask, other.loss_mask])
        return Encoded(ids, marks, len(one.ids), origin=At(place))

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        examples = [example for example in map(self.pair, records) if example]
        self.counts["examples"] += len(examples)
        self.counts["tokens"] += sum(len(example.ids) for example in examples)
        self.counts["labels"] += sum(
            int(side.loss_mask[1:].sum()) for example in examples for side in sides_of(example)
        )
        return examples


def sides_of(example: Encoded) -> list[Encoded]:
    return [
        Encoded(example.ids[part], example.loss_mask[part])
        for part in (slice(example.label), slice(example.label, None))
    ]


def length_of(example: Encoded) -> int:
    """Both sides are padded alike, and their last tokens are only predicted."""
    return 2 * (max(example.label, len(example.ids) - example.label) - 1)


@dataclass(slots=True)
class WithReference(Encoded):
    reference: Any = None


class Pairs(TokenDataset):
    """Owns the reference's log-probabilities of each pair's two sides. NaN stands for one that is not computed."""

    def __init__(self, store: TokenCache, indices: Any = None) -> None:
        super().__init__(store, indices)
        whole, first = store.rows[self.indices, 1:].T
        self.lengths = 2 * (np.maximum(first, whole - first) - 1)
        self.reference = np.full((len(self.indices), 2), np.nan, np.float32)

    @property
    def counts(self) -> dict[str, int]:
        labels = sum(int(side.loss_mask[1:].sum()) for index in range(len(self)) for side in sides_of(self[index]))
        return super().counts | {"labels": labels}

    def __getitem__(self, index: int) -> WithReference:
        example = super().__getitem__(index)
        return WithReference(
            example.ids, example.loss_mask, example.label, self.reference[index], origin=example.origin
        )


def split(store: TokenCache, share: float, name: str) -> tuple[Pairs, Pairs]:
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
        batch = collate([*chosen, *rejected])
        if references := [example.reference for example in examples if isinstance(example, WithReference)]:
            batch[REFERENCE] = torch.from_numpy(np.stack(references, 1))
        return batch

    def describe(self, example: Encoded, tokenizer: Any) -> str:
        chosen, rejected = (
            with_brackets(tokenizer, side.ids.tolist(), [False, *side.loss_mask[1:].tolist()])
            for side in sides_of(example)
        )
        return f"chosen: {chosen}\nrejected: {rejected}"


def pairs_in(batch: dict[str, Any]) -> int:
    return len(batch["input_ids"]) // 2
