"""Turns preference pairs into examples and batches.

One example holds both sides of a pair: the prompt with the chosen answer, and then the prompt with the rejected answer.
Its `loss_mask` covers the two answers, and its `task_value` is the length of the chosen side. A `place` is the file and
line of a record, for messages.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ...errors import SurestepError
from ...extension import decode_with_brackets
from ...user_types import Batch
from ..causal_lm.encoder import CHAT_COUNT_KEY, PAIR_COUNT_KEY, TOOL_CALL_COUNT_KEY, CausalLMEncoder
from ..causal_lm.inputs import find_input_and_answer
from ..models.hub import UNLIMITED
from ..readers.records import Record
from ..text import windows
from ..text.chats import common_prefix_length
from ..text.collation import Collator
from ..text.datasets import TokenDataset
from ..text.examples import Cut, EncodedRecord, Encoder, TokenizedExample
from ..text.packing import collate
from ..text.token_cache import TokenCache
from ..text.turns import Chat
from .records import PreferenceReader, TextPair

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REFERENCE = "reference"  # A batch's key for the log-probabilities of its answers under the reference model.


class Sides(NamedTuple):
    """The two halves of an example. Each is the prompt with one answer."""

    chosen: TokenizedExample
    rejected: TokenizedExample


@dataclass(slots=True)
class ExampleWithReference(TokenizedExample):
    """A pair, with the log-probabilities of its chosen and its rejected answer under the reference model."""

    reference: np.ndarray = field(default_factory=lambda: np.full(2, np.nan, np.float32))


def split_sides(example: TokenizedExample) -> Sides:
    boundary = example.task_value
    return Sides(
        TokenizedExample(example.ids[:boundary], example.loss_mask[:boundary]),
        TokenizedExample(example.ids[boundary:], example.loss_mask[boundary:]),
    )


def pair_length(example: TokenizedExample) -> int:
    """Return how many input tokens a pair takes in a batch.

    Both sides are padded to the longer one's length. A side's last token is only predicted, and so is not counted.
    """
    longer_side = max(example.task_value, len(example.ids) - example.task_value)
    return 2 * (longer_side - 1)


def _count_answer_tokens(example: TokenizedExample) -> int:
    return sum(int(side.loss_mask[1:].sum()) for side in split_sides(example))  # Nothing predicts a first token.


class PreferenceEncoder(Encoder):
    """Turns each record into one example, with the tokenizer, the template and the truncation of `lm_encoder`.

    The tokens are those that TRL makes. The exception is `truncation="keep_end"`, where TRL would cut the prompts of
    the two sides at different positions.

    A pair that loses answer tokens to `max_length` is scored with its whole answers all the same. It may then be as
    long as `context_length`, which is the largest number of tokens that the model reads.
    """

    def __init__(self, lm_encoder: CausalLMEncoder, read: PreferenceReader, context_length: int = UNLIMITED) -> None:
        super().__init__(lm_encoder.tokenizer)
        self.read = read
        self.cache_version = (2, lm_encoder.cache_version, context_length)
        self._lm_encoder = lm_encoder
        self._context_length = context_length

    @property
    def settings(self) -> tuple[object, ...]:
        return "preference", self.read.settings, self._lm_encoder.max_length, self._lm_encoder.truncation

    def encode(self, records: Sequence[Record]) -> list[EncodedRecord]:
        encoded = [self._encode_pair(record) for record in records]
        examples = [example for record in encoded for example in record.examples]
        self.counts["examples"] += len(examples)
        self.counts["tokens"] += sum(len(example.ids) for example in examples)
        self.counts["labels"] += sum(map(_count_answer_tokens, examples))
        return encoded

    def example_to_score(self, record: Record) -> TokenizedExample:
        """Return the pair of any record as an evaluation would score it."""
        sides, _, _ = self._tokenize(record)
        return _join_sides(self._fit_for_scoring(record.place, sides))

    def _encode_pair(self, record: Record) -> EncodedRecord:
        """Encode one record. It is not trained on if truncation takes a whole answer, or all that the two differ in."""
        whole, prompt, answers = self._tokenize(record)
        if np.array_equal(whole.chosen.ids, whole.rejected.ids):
            return EncodedRecord((), prompt, answers, left_out="since their two answers are the same")
        max_length = self._lm_encoder.max_length
        full_length = max(len(side.ids) for side in whole)
        if full_length <= max_length:
            return EncodedRecord([_join_sides(whole)], prompt, answers)

        if self._lm_encoder.truncation == "keep_end":
            kept = self._cut_prompts(whole, max_length)
            self.warnings.differs_from_format_1 = True
        else:
            kept = Sides(*(TokenizedExample(side.ids[:max_length], side.loss_mask[:max_length]) for side in whole))
        example = _join_sides(kept)
        if _count_answer_tokens(example) == _count_answer_tokens(_join_sides(whole)):
            cut = Cut.INPUT
        elif np.array_equal(kept.chosen.ids, kept.rejected.ids) or not all(side.loss_mask[1:].any() for side in kept):
            cut = Cut.WHOLE_ANSWER
        else:
            cut = Cut.END_OF_ANSWER
        eval_examples = [] if cut == Cut.INPUT else [_join_sides(self._fit_for_scoring(record.place, whole))]
        examples = [] if cut == Cut.WHOLE_ANSWER else [example]
        return EncodedRecord(examples, prompt, answers, eval_examples, cut, full_length)

    def _tokenize(self, record: Record) -> tuple[Sides, str, str]:
        """Return the untruncated sides, and the texts of the prompt and of both answers."""
        content = self.read(record, self.warnings)
        if isinstance(content, TextPair):
            return (
                self._tokenize_texts(record.place, content),
                content.question or content.prompt,
                f"{content.chosen} {content.rejected}",
            )
        self.counts[CHAT_COUNT_KEY] += 1
        sides = Sides(*(self._tokenize_chat(record.place, chat) for chat in content))
        (prompt, chosen_text), (_, rejected_text) = map(find_input_and_answer, content)
        return sides, prompt, f"{chosen_text} {rejected_text}"

    def _tokenize_texts(self, place: str, pair: TextPair) -> Sides:
        """Tokenize each side as one text. Its answer starts at the first token that the bare prompt does not have."""
        eos_token = self.tokenizer.eos_token
        texts = [pair.prompt]
        texts += [pair.prompt + answer.removesuffix(eos_token) + eos_token for answer in (pair.chosen, pair.rejected)]
        ids_by_text = self._lm_encoder.tokenize(texts)
        prompt_ids, *side_ids = (self._lm_encoder.add_bos(ids_by_text[text]) for text in texts)
        answer_start = common_prefix_length(prompt_ids, *side_ids)
        self.counts[PAIR_COUNT_KEY] += 1
        if min(map(len, side_ids)) < 2:  # Nothing predicts a first token.
            raise SurestepError(
                f"{place}: the chosen or rejected side has neither a prompt nor an answer. Fill it in, or remove the "
                "row."
            )
        if self._lm_encoder.bypasses_template(pair.prompt):
            advice = (
                "give --as_chat" if pair.can_be_chat else "put the prompts in a column of their own, and give --as_chat"
            )
            self.warnings.note(
                place,
                "prompts and answers are trained as plain text, without the model's chat template. To train them as a "
                f"user turn and an assistant turn, {advice}.",
            )
        sides = [TokenizedExample(np.array(ids, np.int32), np.arange(len(ids)) >= answer_start) for ids in side_ids]
        return Sides(*sides)

    def _tokenize_chat(self, place: str, chat: Chat) -> TokenizedExample:
        side, *further_examples = self._lm_encoder.tokenize_whole(place, chat, self.warnings)
        if further_examples:
            raise SurestepError(
                f"{place}: the chat template rewrites earlier turns before each answer, so several answers cannot be "
                "scored in one row. Make the chosen and rejected chats differ only in their last turn."
            )
        self.counts[TOOL_CALL_COUNT_KEY] += sum(len(turn.calls) for turn in chat.turns if turn.trained)
        loss_mask = side.loss_mask.copy()
        if chat.turns[-1].trained:  # As in TRL, what the template writes after the last end token is scored too.
            trailer_length = loss_mask[::-1].argmax()  # The number of tokens after the last trained one.
            loss_mask[len(loss_mask) - trailer_length :] = True
        return TokenizedExample(side.ids, loss_mask)

    def _fit_for_scoring(self, place: str, sides: Sides) -> Sides:
        """Cut the start of the prompts to fit `max_length`, but exceed that length rather than cut an answer."""
        max_length = self._lm_encoder.max_length
        prompt_length = _prompt_length(sides)
        answer_length = max(len(side.ids) for side in sides) - prompt_length
        length = max(max_length, answer_length + min(prompt_length, max_length // 2))
        if length > self._context_length:
            length = self._context_length
            self.warnings.note(
                place,
                f"answers do not fit with their prompt into the {length} tokens that the model reads. When such a "
                "pair is evaluated, its rewards cover only the beginning of each answer.",
            )
        return self._cut_prompts(sides, length)

    def _cut_prompts(self, sides: Sides, length: int) -> Sides:
        """Cut the same start off both prompts, down to half of `max_length`, and then the ends of the answers."""
        excess = max(len(side.ids) for side in sides) - length
        dropped = max(0, min(excess, _prompt_length(sides) - self._lm_encoder.max_length // 2))
        bos = windows.count_bos(sides.chosen.ids, self.tokenizer.bos_token_id, self._lm_encoder.max_length // 2)
        return Sides(
            *(windows.take_window(side, bos, bos + dropped, min(len(side.ids), dropped + length)) for side in sides)
        )


def _prompt_length(sides: Sides) -> int:
    return min(int(side.loss_mask.argmax()) for side in sides)


def _join_sides(sides: Sides) -> TokenizedExample:
    ids = np.concatenate([side.ids for side in sides])
    return TokenizedExample(ids, np.concatenate([side.loss_mask for side in sides]), len(sides.chosen.ids))


class PreferenceDataset(TokenDataset):
    """A dataset of pairs, with the reference model's log-probabilities of their answers.

    `reference` has a row for each pair. It is NaN until reference.py has computed it.
    """

    def __init__(self, cache: TokenCache, indices: np.ndarray | None = None) -> None:
        super().__init__(cache, indices)
        chosen_lengths = cache.task_values[self.indices]
        rejected_lengths = cache.lengths[self.indices] - chosen_lengths
        self.lengths = 2 * (np.maximum(chosen_lengths, rejected_lengths) - 1)  # As in `pair_length`.
        self.reference = np.full((len(self.indices), 2), np.nan, np.float32)

    def __getitem__(self, index: int) -> ExampleWithReference:
        example = super().__getitem__(index)
        return ExampleWithReference(
            example.ids, example.loss_mask, example.task_value, self.reference[index], origin=example.origin
        )

    def _count_labels(self) -> int:
        return sum(_count_answer_tokens(self[index]) for index in range(len(self)))


class PreferenceCollator(Collator):
    """Makes a batch with a row for each chosen side, followed by a row for each rejected side."""

    def __init__(self, description: str) -> None:
        self.task_description = description

    def __call__(self, examples: list[TokenizedExample]) -> Batch:
        chosen, rejected = zip(*map(split_sides, examples), strict=True)
        batch = collate([*chosen, *rejected])
        references = [example.reference for example in examples if isinstance(example, ExampleWithReference)]
        if references:
            batch[REFERENCE] = torch.from_numpy(np.stack(references, axis=1))
        return batch

    def describe(self, example: TokenizedExample, tokenizer: "PreTrainedTokenizerBase") -> str:
        lines = []
        for name, side in zip(Sides._fields, split_sides(example), strict=True):
            is_scored = [False, *side.loss_mask[1:].tolist()]
            lines.append(f"{name}: {decode_with_brackets(tokenizer, side.ids.tolist(), is_scored)}")
        return "\n".join(lines)


def count_pairs(batch: Batch) -> int:
    """Return the number of pairs in a batch. The loss is a mean over pairs, so micro-batches are weighted by this."""
    return len(batch["input_ids"]) // 2
