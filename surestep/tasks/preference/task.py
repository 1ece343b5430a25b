"""Sets up the `preference` task.

The tokenizer and the model are prepared as for `causal_lm`. An example is a pair of a chosen and a rejected answer.
DPO and IPO compare the model with a reference, which is the same model with its starting weights. reference.py computes
the reference's log-probabilities before the first step.
"""

import copy
from dataclasses import replace

import torch

from ...errors import SurestepError
from ...messages import WrappedLogger
from ...user_types import Dataset
from .. import Task
from ..base import column_names
from ..causal_lm.loss import router_loss_coefficient
from ..causal_lm.task import LanguageModelBuilder
from ..context import TaskContext
from ..models import hub
from ..readers.source import DataSource
from ..text.accounts import Account
from .data import (
    REFERENCE,
    PreferenceCollator,
    PreferenceDataset,
    PreferenceEncoder,
    PreferenceReader,
    count_pairs,
    pair_length,
)
from .losses import PreferenceLoss
from .options import PreferenceOptions
from .predictor import RewardPredictor
from .records import PREFERENCE_COLUMNS
from .reference import Reference, TrainerWithReference

log = WrappedLogger(__name__)

_NOISE_ATTRIBUTES = ("dropout", "layerdrop", "jitter_noise")


class PreferenceBuilder(LanguageModelBuilder[PreferenceOptions]):
    """Builds the `preference` task."""

    def __init__(self, options: PreferenceOptions, context: TaskContext) -> None:
        super().__init__(options, context)
        self.loss = PreferenceLoss(options.loss_type, options.beta, options.simpo_gamma)
        if options.streaming and self.loss.has_reference:
            raise SurestepError(
                f"{options.loss_type} computes the reference model's log-probabilities for all pairs before the first "
                "step, which is not possible with streaming. Turn streaming off. The tokenized data is read from disk, "
                "so it need not fit in memory."
            )
        self.reader = PreferenceReader(
            options.prompt_column,
            options.chosen_column,
            options.rejected_column,
            options.separator,
            options.as_chat,
            self.allow_unused,
        )

    def known_columns(self) -> set[str]:
        options = self.options
        named = [options.prompt_column, options.chosen_column, options.rejected_column]
        return PREFERENCE_COLUMNS | column_names(named)

    def create_readers(self) -> None:
        self.readers = {}
        for source in self.sources.all:
            reader = replace(self.reader, allow_unused=self.allow_unused_in(source))
            self.readers[source] = reader.for_source(source, self.sources)

    def create_encoders(self) -> None:
        self.create_language_model_encoder(self.reader.for_prompts())
        self.encoders = {source: self._create_encoder(reader) for source, reader in self.readers.items()}

    def _create_encoder(self, reader: PreferenceReader) -> PreferenceEncoder:
        return PreferenceEncoder(self.encoder, reader, self.answers.context_length)

    def encoder_for(self, source: DataSource) -> PreferenceEncoder:
        return self.encoders[source]

    def make_dataset(self, account: Account, use: str) -> Dataset:
        return PreferenceDataset(account.cache, account.example_indices(use))

    def prepare_model(self) -> None:
        super().prepare_model()
        self.answers.record_for_inference(self.train_counts, readers={})
        self.answer_predictor = self.answers.create_predictor(self.columns)
        if router_loss_coefficient(self.model) and self.context.checks_training_data:
            raise SurestepError(
                "The model has output_router_logits, but preference does not train the router's auxiliary loss. To "
                "train without it, give --model_kwargs output_router_logits=false."
            )

    def complete_task(self, task: Task) -> None:
        if self.options.lora_dropout:
            log.warning("lora_dropout is not used, since preferences are trained without dropout.")
        _disable_dropout(self.model)
        hub.hide_batch_key(self.model, REFERENCE)

        reference = Reference(self.context, self.loader) if self.loss.has_reference else None
        task.collate_fn = PreferenceCollator(self.loss.describe())
        task.loss_fn = self.loss
        task.batch_weight = count_pairs
        task.lengths = pair_length if self.options.streaming else None
        task.callbacks = [reference] if reference else []
        task.trainer_class = TrainerWithReference
        if self.answer_predictor:
            encoder = self._create_encoder(self.reader)
            task.predict_fn = RewardPredictor(encoder, self.loss, reference, self.answer_predictor)


def _disable_dropout(model: torch.nn.Module) -> None:
    """Switch off all dropout, since the model would otherwise differ from its reference by noise.

    The model's config is not changed, so saved models keep their original dropout probabilities.
    """
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.p = 0.0
        # Attention layers, and some blocks and routers, keep their dropout or noise as a plain float attribute.
        vars(module).update(dict.fromkeys(_find_noise_settings(module), 0.0))
        # Other blocks, such as Falcon's, read it from the config in each pass. They get a copy of that without noise.
        config = vars(module).get("config")
        if config is not None and not hasattr(module, "save_pretrained") and _find_noise_settings(config):
            module.config = copy.copy(config)
            vars(module.config).update(dict.fromkeys(_find_noise_settings(config), 0.0))


def _find_noise_settings(owner: object) -> list[str]:
    """Return the names of the attributes of a module or a config that hold a dropout probability or a noise level."""
    return [
        name
        for name, value in vars(owner).items()
        if isinstance(value, float) and value and any(word in name for word in _NOISE_ATTRIBUTES)
    ]
