"""Prepares a language model to generate answers, for `eval_generate` and `--predict`.

A model answers best when it is prompted as it was trained, but `--predict` may run without the training data. So a
training run records the format of its prompts and its stop tokens, and `--predict` reads them back.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from ...storage.records import ChatDefaults
from ...user_types import StateDict
from ..base import GenerationOptions
from ..context import TaskContext
from ..generate import AnswerPredictor, Prompt, TextGenerator
from ..models import hub
from ..readers.records import DataWarnings, Record, normalize_column
from ..readers.source import DataSource
from .encoder import CHAT_COUNT_KEY, PAIR_COUNT_KEY, CausalLMEncoder
from .formats import CausalLMReader
from .prompts import PLACEHOLDER_ANSWER, PromptEncoder
from .vocabulary import stop_token_ids

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The keys of the stored prompt format.
_ONLY_CHATS = "only chats"  # True if the training data had chats, and no plain prompts with completions.
# For each completion column, a dummy answer. `--predict` puts it into a record that has only a prompt, so that the
# record is tokenized like a training record. It starts with a space if the first real answer did.
_PLACEHOLDERS = "like"


class AnswerSetup:
    """Creates a language model's text generator, and the predictor that `--predict` calls.

    Call the methods only after the stop tokens have been added to the model's generation config. Call
    `record_for_inference` before `create_predictor`.
    """

    def __init__(
        self,
        context: TaskContext,
        model: "PreTrainedModel",
        encoder: CausalLMEncoder,
        options: GenerationOptions,
        chat_defaults: ChatDefaults,
    ) -> None:
        self.chat_defaults = chat_defaults
        self.context = context
        self.model = model
        self.encoder = encoder
        self.options = options
        self.context_length = hub.context_length(model, encoder.tokenizer)
        self._prompt_format: StateDict = {}

    @cached_property
    def prompt_encoder(self) -> PromptEncoder:
        """The encoder of prompts. It is made on demand, so that `max_new_tokens` is only checked where it is used."""
        return PromptEncoder(self.encoder, self.context_length, self.options.max_new_tokens, self.chat_defaults)

    def create_generator(self) -> TextGenerator:
        """Return a generator that stops at the end of a turn or a text, even if the model's config lacks that token."""
        tokenizer = self.encoder.tokenizer
        end_tokens = [tokenizer.eos_token]
        if self.encoder.has_own_template:
            end_tokens.insert(0, self.encoder.template.ending.token)
        trained_stops = self.context.inference_config.get("stops", [])
        stop_ids = [*stop_token_ids(self.model), *trained_stops, *tokenizer.convert_tokens_to_ids(end_tokens)]
        max_new_tokens = self.prompt_encoder.max_new_tokens
        if self.context.is_predict and not self.options.max_new_tokens:
            max_new_tokens = max(max_new_tokens, self.encoder.max_length)  # It may have learned answers of that length.
        return TextGenerator(
            self.model,
            tokenizer,
            max_new_tokens,
            self.options.generation_kwargs,
            list(dict.fromkeys(stop_ids)),
        )

    def record_for_inference(
        self, train_counts: Mapping[DataSource, Counter[str]], readers: Mapping[DataSource, CausalLMReader]
    ) -> None:
        """Store the prompt format and the stop tokens, so that they are saved with the trained model.

        Without training data, the format that was stored with the loaded model is kept.

        Args:
            train_counts: For each training source, how many chats, prompts with completions and so on it has.
            readers: The readers of those sources that may have prompts with completions.
        """
        if train_counts:
            self._prompt_format = _describe_prompt_format(train_counts, readers)
        else:
            self._prompt_format = self.context.inference_config.get("answers", {})
        self.context.record_for_inference("answers", self._prompt_format)
        self.context.record_for_inference("stops", stop_token_ids(self.model))

    def create_predictor(self, known_columns: Collection[str]) -> AnswerPredictor | None:
        """Return the task's `predict_fn`, or None if the command is not `--predict`."""
        if not self.context.is_predict:
            return None
        return AnswerPredictor(known_columns, self.create_generator(), self._encode_prompts)

    def _encode_prompts(self, records: Sequence[Record], warnings: DataWarnings) -> list[Prompt]:
        reader = self.encoder.read
        only_chats = self._prompt_format.get(_ONLY_CHATS, False)
        if only_chats and not reader.text:  # A plain prompt then becomes a user's turn.
            reader = replace(reader, as_chat=True, separator=None)
        if reader.text and normalize_column(reader.text) not in records[0].values:
            # The input lacks the `text_column` of the training data, so look for the default column names instead.
            reader = replace(reader, text=None, as_chat=only_chats, separator=None)
        placeholders = self._prompt_format.get(_PLACEHOLDERS, {})
        return self.prompt_encoder.encode_prompts(records, reader, placeholders, warnings)


def _describe_prompt_format(
    train_counts: Mapping[DataSource, Counter[str]], readers: Mapping[DataSource, CausalLMReader]
) -> StateDict:
    # What goes between a prompt and its completion depends on the name of the completion's column, and on whether the
    # completion starts with a space. The placeholders record both facts.
    placeholders = {}
    for source, counts in train_counts.items():
        if counts[PAIR_COUNT_KEY] and source.first_record and source in readers:
            column = readers[source].columns(source.first_record)[-1]
            starts_with_space = str(source.first_record.values[column])[:1].isspace()
            placeholders[str(column)] = f" {PLACEHOLDER_ANSWER}" if starts_with_space else PLACEHOLDER_ANSWER
    total = sum(train_counts.values(), Counter())
    return {_ONLY_CHATS: bool(total[CHAT_COUNT_KEY] and not total[PAIR_COUNT_KEY]), _PLACEHOLDERS: placeholders}
