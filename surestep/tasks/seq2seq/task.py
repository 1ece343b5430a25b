"""Sets up the `seq2seq` task.

Besides its weights, an encoder-decoder needs the prefix of its sources, its two languages and its generation
settings. They are written into the tokenizer's config and the generation config, so that exports (the model folders
that a run writes, such as best/ and final/) keep them. A source is an example's input text, whereas a `DataSource` is a
file or a dataset.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ...errors import SurestepError, did_you_mean
from ...extension import TokenLoss
from ...messages import WrappedLogger, list_names
from ...user_types import Dataset
from .. import Task
from ..base import TaskBuilder, column_names
from ..context import TaskContext
from ..generate import AnswerPredictor, TextGenerator
from ..generation_metrics import QUESTION_IDS, create_generated_eval
from ..models import auto_classes, hub
from ..readers.source import DataSource
from ..text.accounts import Account, is_scored
from ..text.datasets import TokenDataset
from ..text.length_limit import LengthLimit
from ..text.splits import Groups
from . import data
from .characters import CharacterCheck, add_tokens
from .data import Seq2SeqCollator, Seq2SeqDataset, Seq2SeqEncoder, Seq2SeqReader
from .options import Seq2SeqOptions

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

log = WrappedLogger(__name__)


class Seq2SeqBuilder(TaskBuilder[Seq2SeqOptions]):
    """Builds the `seq2seq` task. `TaskBuilder.build` calls the methods below as its steps.

    Each data source gets a reader, which picks the source and the target out of a row, and an encoder, which tokenizes
    them. That encoder is a preprocessor, and not a part of the model.
    """

    peft_task_type = "SEQ_2_SEQ_LM"

    def __init__(self, options: Seq2SeqOptions, context: TaskContext) -> None:
        super().__init__(options, context)
        allow_unused = tuple(sorted(column_names(options.allow_unused or [])))
        self.reader = Seq2SeqReader(options.source_column, options.target_column, options.list_targets, allow_unused)
        self.generated_eval = create_generated_eval(options, context.is_predict)

    def known_columns(self) -> set[str]:
        return data.SEQ2SEQ_COLUMNS | column_names([self.options.source_column, self.options.target_column])

    def create_readers(self) -> None:
        # A run of an older surestep goes on with the targets that it began with.
        reader = replace(self.reader, list_targets=True) if self.context.began_in_format_1 else self.reader
        self.readers = {source: reader.for_source(source, self.sources) for source in self.sources.all}
        for source, reader in self.readers.items():
            if not source.is_strict and source.first_record:  # Such a run has trained without its other columns.
                self.readers[source] = replace(reader, allow_unused=(*reader.allow_unused, *source.first_record.values))

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        tokenizer = super().load_tokenizer()
        self.added_tokens += add_tokens(tokenizer, self.options.add_tokens or [])
        return tokenizer

    def load_model(self) -> "PreTrainedModel":
        config = self.loader.config()
        auto_class = auto_classes.get_auto_class(auto_classes.choose_for_seq2seq(config, self.loader.name))
        if getattr(config, "output_router_logits", False) and self.context.checks_training_data:
            raise SurestepError(
                "The model has output_router_logits, but seq2seq does not train the routers' auxiliary loss. To train "
                "without it, give --model_kwargs output_router_logits=false."
            )
        model = self.loader.load(auto_class)

        options, tokenizer = self.options, self.tokenizer
        self.prefix = _resolve_tokenizer_setting(tokenizer, "source_prefix", options.prefix) or ""
        self.languages = _set_languages(tokenizer, model, options.source_lang, options.target_lang)
        self.decoder_start_id = data.probe_decoder_start(model)
        self.target_fix = data.find_target_fix(model, tokenizer, self.decoder_start_id)
        if self.target_fix.changes_targets:
            self.context.task_state["corrects data"] = True
        if self.target_fix.end_id is not None and model.generation_config.eos_token_id is None:
            model.generation_config.eos_token_id = self.target_fix.end_id
            self.loader.base_changes.append("an end token")
        source_length = hub.resolve_length(options.max_length, model, tokenizer, default=1024)
        target_length = hub.resolve_length(options.max_target_length, model, tokenizer, 256, "max_target_length")
        self.max_lengths = (source_length, target_length)
        self.context_length = hub.context_length(model, tokenizer)

        default = options.max_target_length or model.generation_config.max_new_tokens or target_length
        max_new_tokens = hub.resolve_length(options.max_new_tokens, model, tokenizer, default, "max_new_tokens")
        self.generator = TextGenerator(model, tokenizer, max_new_tokens, options.generation_kwargs)
        _store_generation_settings(model, self.generator)
        return model

    def create_encoders(self) -> None:
        training_readers = {source: self.readers[source] for source in self.sources.train.values()}
        check = CharacterCheck(self.tokenizer, training_readers, self.options.streaming, self.options.add_tokens or [])
        is_checked = self.context.checks_training_data
        self.encoders = {
            source: self._create_encoder(reader, check if is_checked and source in training_readers else None)
            for source, reader in self.readers.items()
        }

    def _create_encoder(self, reader: Seq2SeqReader, check: CharacterCheck | None = None) -> Seq2SeqEncoder:
        return Seq2SeqEncoder(
            self.tokenizer,
            reader,
            self.prefix,
            self.max_lengths,
            self.options.truncation,
            self.languages,
            self.target_fix,
            self.context_length,
            check,
        )

    def encoder_for(self, source: DataSource) -> Seq2SeqEncoder:
        return self.encoders[source]

    def answer_limit(self) -> LengthLimit:
        is_given = self.options.max_target_length is not None
        return LengthLimit("max_target_length", self.max_lengths[1], is_given, self.context_length)

    def hold_out(self, groups: Groups, share: float) -> np.ndarray:
        return data.hold_out_by_hash(groups, share)

    def make_dataset(self, account: Account, use: str) -> Dataset:
        dataset = Seq2SeqDataset(account.cache, account.example_indices(use))
        return self._with_questions(account.source, dataset) if is_scored(use) else dataset

    def _with_questions(self, source: DataSource, dataset: TokenDataset) -> TokenDataset:
        """With `eval_generate`, attach each example's prompt and reference answer to a validation or test set."""
        if not self.generated_eval:
            return dataset
        questions = data.read_questions(source, dataset, self.readers[source])
        return self.generated_eval.add_questions(source, dataset, questions)

    def prepare_model(self) -> None:
        self.collator = Seq2SeqCollator(self.tokenizer, self.decoder_start_id)
        if self.languages:
            # A LoRA adapter cannot store the language in the generation config, so exports hold the merged model.
            self.loader.base_changes.append("the target's language")

    def complete_task(self, task: Task) -> None:
        hub.hide_batch_key(self.model, QUESTION_IDS)
        task.collate_fn = self.collator
        task.loss_fn = TokenLoss(self.options.label_smoothing)
        task.lengths = data.example_length if self.options.streaming else None
        task.predict_fn = AnswerPredictor(self.columns, self.generator, self._create_encoder(self.reader).prompts)
        if self.generated_eval:
            self.generated_eval.set_generator(self.generator, [self.val, self.test])
            # The references may have raised the limit. An export is to write the answers that were scored.
            self.model.generation_config.max_new_tokens = self.generator.max_new_tokens
            task.metrics = {"generated": (self.generated_eval.collect, self.generated_eval.compute)}
            task.callbacks = [self.generated_eval]


def _resolve_tokenizer_setting(tokenizer: "PreTrainedTokenizerBase", name: str, user_value: str | None) -> str | None:
    """Return the user's value of a setting, or else the one that the model was trained with.

    The setting is kept in the tokenizer's config, since every kind of export has that file.
    """
    if user_value is not None:
        tokenizer.init_kwargs[name] = user_value
        return user_value
    stored_value = tokenizer.init_kwargs.get(name)
    if stored_value:
        log.info(f"The model was trained with the {name.replace('_', ' ')} {stored_value!r}, which is used here too.")
    return stored_value


def _set_languages(
    tokenizer: "PreTrainedTokenizerBase", model: "PreTrainedModel", source_lang: str | None, target_lang: str | None
) -> tuple[str, ...]:
    """Tell a multilingual model its two languages, and return their codes. Other models get an empty tuple.

    mBART and NLLB have a token for each language, and would otherwise take every text for English.
    """
    if not hasattr(tokenizer, "set_tgt_lang_special_tokens"):
        if source_lang or target_lang:
            raise SurestepError("This model has no tokens for languages. Drop source_lang and target_lang.")
        return ()
    tokenizer.src_lang = _resolve_language(tokenizer, "source_lang", source_lang)
    tokenizer.tgt_lang = _resolve_language(tokenizer, "target_lang", target_lang)
    tokenizer.init_kwargs |= {"src_lang": tokenizer.src_lang, "tgt_lang": tokenizer.tgt_lang}

    # Some models write the language's token first. The others have it last in a target, and start decoding from it.
    language_id = tokenizer.convert_tokens_to_ids(tokenizer.tgt_lang)
    if tokenizer(text_target="").input_ids[0] == language_id:
        model.generation_config.forced_bos_token_id = language_id
    else:
        model.generation_config.decoder_start_token_id = language_id
    return tokenizer.src_lang, tokenizer.tgt_lang


def _resolve_language(tokenizer: "PreTrainedTokenizerBase", option: str, user_value: str | None) -> str:
    codes = [token for token in tokenizer.get_added_vocab() if "_" in token]  # They look like en_XX or eng_Latn.
    code = _resolve_tokenizer_setting(tokenizer, option, user_value) or ""
    if code not in codes:
        raise SurestepError(
            f"{option} is {code or 'not given'}, but this model needs one of {list_names(codes, 5)}."
            f"{did_you_mean(code, codes)}"
        )
    return code


def _store_generation_settings(model: "PreTrainedModel", generator: TextGenerator) -> None:
    """Copy the evaluation's generation settings into the model's generation config.

    `generate` on an exported model then gives the same texts that were scored. By default it stops after 20 tokens.
    """
    config = model.generation_config
    defaults = type(config)()
    for name, value in generator.settings.items():
        setattr(config, name, value)
    config.max_new_tokens = generator.max_new_tokens
    config.max_length = defaults.max_length
    if (config.num_beams or 1) == 1:  # transformers refuses to save these two without beam search.
        config.length_penalty = defaults.length_penalty
        config.early_stopping = defaults.early_stopping
    config._from_model_config = False  # Otherwise transformers may rebuild these settings from the model's config.
