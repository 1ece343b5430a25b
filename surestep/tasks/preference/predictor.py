"""`--predict` for the preference task: a pair gets the rewards of its two answers, and a prompt gets an answer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...user_types import Batch, ModelOutput
from ..generate import AnswerPredictor
from ..predict import RECORDS_PER_CHUNK, Prediction, Predictor, map_model_outputs
from ..readers.records import DataWarnings, Record
from ..readers.source import DataSource
from ..text.token_cache import TokenizedExample, chunk_records
from .data import ExampleWithReference, PreferenceEncoder, pair_length
from .losses import PreferenceLoss
from .reference import Reference

if TYPE_CHECKING:
    from ...engine import Trainer


class RewardPredictor(Predictor):
    """Predicts which answer of each pair the model prefers. A file without pairs goes to `answer_predictor`.

    There is no separate reference model: the model itself is the reference until the trained weights are loaded into
    it. `prepare` runs before that. It goes through the whole file once, in the chunks that will be predicted later, and
    keeps the reference's log-probabilities of each chunk.
    """

    def __init__(
        self,
        encoder: PreferenceEncoder,
        loss: PreferenceLoss,
        reference: Reference | None,
        answer_predictor: AnswerPredictor,
    ) -> None:
        super().__init__(answer_predictor.known_columns)
        self.encoder = encoder
        self.loss = loss
        self.reference = reference
        self.answer_predictor = answer_predictor
        self.warnings = answer_predictor.warnings
        self._has_pairs = False
        self._pending_references: list[dict[int, list[float]]] = []  # One for each chunk that is still to come.

    def prepare(self, trainer: "Trainer", source: DataSource) -> None:
        self._has_pairs = bool(source.first_record and self.encoder.read.has_answers(source.first_record))
        if not self._has_pairs:
            return
        for records in chunk_records(source, RECORDS_PER_CHUNK):
            pairs = self._encode_pairs(records, DataWarnings())
            references = {}
            if self.reference:
                batches = trainer.runtime.eval_batches([pair_length(pair) for pair in pairs])
                references = self.reference.score(trainer, pairs, batches)
            self._pending_references.append(references)

    def check_record(self, record: Record) -> None:
        if not self._has_pairs:
            self.answer_predictor.check_record(record)

    def __call__(self, trainer: "Trainer", records: Sequence[Record]) -> list[Prediction]:
        if not self._has_pairs:
            return self.answer_predictor(trainer, records)

        pairs = self._encode_pairs(records, self.warnings)
        references = self._pending_references.pop(0)
        examples = []
        for pair_number, pair in enumerate(pairs):
            reference = np.array(references.get(pair_number, (0, 0)), np.float32)  # SimPO and ORPO ignore it.
            examples.append(ExampleWithReference(pair.ids, pair.loss_mask, pair.task_value, reference))
        rewards = map_model_outputs(trainer, examples, list(map(pair_length, examples)), self._read_rewards)
        return [_compare_rewards(*rewards[pair_number]) for pair_number in range(len(pairs))]

    def _encode_pairs(self, records: Sequence[Record], warnings: DataWarnings) -> list[TokenizedExample]:
        self.encoder.warnings = warnings
        pairs = [self.encoder.example_to_score(record) for record in records]
        warnings.forget_unused()  # Unused columns are copied to the output, so they need no warning.
        return pairs

    def _read_rewards(self, output: ModelOutput, batch: Batch) -> list[list[float]]:
        _, rewards = self.loss.losses_and_rewards(output, batch)
        return rewards.T.tolist()


def _compare_rewards(chosen: float, rejected: float) -> Prediction:
    if chosen > rejected:
        preferred = "chosen"
    elif rejected > chosen:
        preferred = "rejected"
    else:
        preferred = "neither"
    return {"prediction": preferred, "chosen_reward": chosen, "rejected_reward": rejected}
