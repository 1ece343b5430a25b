"""Finds the prompt in a language model's record, for `eval_generate` and `--predict`.

A prompt must have exactly the tokens that it would have in training. So the whole record is tokenized by the training
encoder, and split where its last trained answer begins. A record without an answer is given a dummy one first. A
`place` is the file and line of a record, for messages.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...errors import SurestepError
from ...messages import WrappedLogger
from ...storage.records import ChatDefaults
from ...user_types import Dataset
from ..generate import Prompt
from ..generation_metrics import Question
from ..readers.records import DataWarnings, Record, is_nonempty, normalize_column
from ..readers.source import DataSource
from ..text.datasets import TokenDataset, select_records
from ..text.token_cache import TokenizedExample
from ..text.turns import Chat, Turn
from ..text.windows import keep_end
from .chat_defaults import with_defaults
from .encoder import CausalLMEncoder
from .formats import INSTRUCTION_COLUMNS, PAIR_COLUMNS, CausalLMReader, RecordContent, TextSegments, match_usual_columns

log = WrappedLogger(__name__)

PLACEHOLDER_ANSWER = "x"


class PromptEncoder:
    """Turns records into prompts that leave the model room for an answer.

    Args:
        encoder: The encoder of the training examples.
        context_length: The largest number of tokens that the model reads.
        max_new_tokens: The room that a prompt must leave, if the user has limited the length of an answer.
        chat_defaults: What all training chats had in common, such as a system turn.
    """

    def __init__(
        self,
        encoder: CausalLMEncoder,
        context_length: int,
        max_new_tokens: int | None,
        chat_defaults: ChatDefaults,
    ) -> None:
        self.encoder = encoder
        self.chat_defaults = chat_defaults
        self.max_new_tokens = max_new_tokens or min(256, context_length // 2)
        self.max_prompt_length = context_length - self.max_new_tokens
        if self.max_prompt_length < 1:
            raise SurestepError(
                f"max_new_tokens is {self.max_new_tokens}, but the model's context length is {context_length} tokens, "
                "which leaves no room for a prompt. Lower max_new_tokens."
            )

    # For eval_generate

    def find_questions(self, source: DataSource, dataset: Dataset, reader: CausalLMReader) -> list[Question | None]:
        """Return a question, or None, for each example of `dataset`, which was tokenized from `source`.

        A question is a prompt with its reference answer. Where one record became several examples, the first gets the
        question. A dataset of blocks that are cut from a plain text file has no questions.
        """
        if not isinstance(dataset, TokenDataset):
            return []
        record_of_example = dataset.cache.record_of_example[dataset.indices]
        record_numbers, example_counts = np.unique(record_of_example, return_counts=True)
        records = select_records(source, record_numbers.tolist())

        warnings = DataWarnings()
        questions: list[Question | None] = []
        for record, count in zip(records, example_counts.tolist(), strict=True):
            questions.append(self._make_question(record.place, reader(record, DataWarnings()), warnings))
            questions += [None] * (count - 1)
        for warning in warnings.messages():
            log.warning(f"{source.name}: {warning}")
        return questions

    def _make_question(self, place: str, content: RecordContent, warnings: DataWarnings) -> Question | None:
        prompt, answer = self._tokenize(place, content, DataWarnings())
        if not (prompt and answer):
            warnings.note(place, "records without a prompt and an answer are left out of the generated metrics.")
            return None

        tokenizer = self.encoder.tokenizer
        if isinstance(content, TextSegments) and content.is_pair:
            completion, _ = content.parts[-1]
            reference = completion.removesuffix(tokenizer.eos_token)
        elif isinstance(content, Chat):  # Its last token ends the turn, and need not be a special one.
            reference = tokenizer.decode(answer[:-1], skip_special_tokens=True)
        else:
            reference = tokenizer.decode(answer, skip_special_tokens=True)
        return Question(place, tuple(prompt), self._truncate(place, prompt, warnings), reference.strip(), len(answer))

    # For --predict

    def encode_prompts(
        self,
        records: Sequence[Record],
        reader: CausalLMReader,
        placeholders: Mapping[str, str],
        warnings: DataWarnings,
    ) -> list[Prompt]:
        """Return the prompt of each record.

        A chat that ends with the assistant's turn has that turn generated again, and a single text is continued.
        `placeholders` has a dummy answer for each answer column of the training data. The dummy starts with a
        space if the real answers did, so that the prompt gets the same separator as in training.
        """
        prompts = []
        for record in records:
            content = reader(_with_placeholder_answer(record, reader, placeholders), DataWarnings())
            if isinstance(content, Chat):
                content = _with_trained_last_turn(content)
            prompt, answer = self._tokenize(record.place, content, warnings)
            prompt = prompt or answer  # If every token counts as the answer, the model continues all of them.
            if not prompt:
                raise SurestepError(f"{record.place}: the prompt is empty. Fill it in, or remove the row.")
            prompts.append(self._truncate(record.place, prompt, warnings))
        return prompts

    # For both

    def _tokenize(self, place: str, content: RecordContent, warnings: DataWarnings) -> tuple[list[int], list[int]]:
        """Return the tokens of the prompt and those of the last answer. A single text is all prompt."""
        if isinstance(content, Chat):
            content = with_defaults(_with_only_last_answer(content), self.chat_defaults)
        elif isinstance(content, TextSegments) and len(content.parts) == 1:
            text, _ = content.parts[0]
            return self.encoder.add_bos(self.encoder.tokenize([text])[text]), []
        return _split_at_last_answer(self.encoder.tokenize_whole(place, content, warnings)[-1])

    def _truncate(self, place: str, prompt: list[int], warnings: DataWarnings) -> Prompt:
        if len(prompt) > self.max_prompt_length:
            warnings.note(
                place,
                f"prompts are truncated to their last {self.max_prompt_length} tokens, so that the model has room for "
                f"an answer of {self.max_new_tokens} tokens. Lower max_new_tokens to keep more.",
            )
        return tuple(keep_end(prompt, self.max_prompt_length, self.encoder.tokenizer.bos_token_id))


def _split_at_last_answer(example: TokenizedExample) -> tuple[list[int], list[int]]:
    """Return the tokens before the last contiguous span of trained tokens, and the tokens of that span."""
    trained = np.flatnonzero(example.loss_mask)
    if not len(trained):
        return example.ids.tolist(), []
    last = trained[-1]
    untrained_before = np.flatnonzero(example.loss_mask[:last] == 0)
    first = untrained_before[-1] + 1 if len(untrained_before) else 0
    return example.ids[:first].tolist(), example.ids[first : last + 1].tolist()


def _with_only_last_answer(chat: Chat) -> Chat:
    """Return a copy of the chat in which only the last answer is trained, so that the others are not rendered."""
    last = max((index for index, turn in enumerate(chat.turns) if turn.trained), default=-1)
    return replace(chat, turns=[replace(turn, trained=index == last) for index, turn in enumerate(chat.turns)])


def _with_trained_last_turn(chat: Chat) -> Chat:
    """Return a copy of the chat that ends with a trained assistant turn. A dummy turn is added if it needs one."""
    turns = list(chat.turns)
    if turns[-1].role != "assistant":
        turns.append(Turn("assistant", PLACEHOLDER_ANSWER))
    turns[-1] = replace(turns[-1], trained=True)
    return replace(chat, turns=turns)


def _with_placeholder_answer(record: Record, reader: CausalLMReader, placeholders: Mapping[str, str]) -> Record:
    """Return the record with its answer column filled, so that the reader accepts one that has only a prompt."""
    column = _find_answer_column(record, reader, placeholders)
    if column is None or is_nonempty(record.values.get(column)):
        return record
    return Record(record.place, {**record.values, column: placeholders.get(column, PLACEHOLDER_ANSWER)})


def _find_answer_column(record: Record, reader: CausalLMReader, placeholders: Mapping[str, str]) -> str | None:
    """Return the column that has or would have the record's answer, or None if its format has no such column."""
    if reader.completion:
        return normalize_column(reader.completion)
    if reader.text:
        return None
    formats = match_usual_columns(tuple(record.values))
    if formats:
        candidates = list(formats[0][1:])  # A format is (prompt, answer), or a single column with no answer column.
    else:
        # The record has only a prompt. Several answer columns may go with it, and the training data's is preferred.
        candidates = [answer for prompt, answer in INSTRUCTION_COLUMNS + PAIR_COLUMNS if prompt in record.values]
        candidates = [column for column in candidates if column in placeholders] or candidates
    return candidates[0] if candidates else None
