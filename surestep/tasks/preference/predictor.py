"""`--predict`: a pair gets the rewards of its sides, and a bare prompt an answer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..generation_metrics import AnswerPredictor
from ..predict import CHUNK, Predictor, from_outputs
from ..readers.records import DataWarnings, Record
from ..readers.source import Source
from ..text.token_cache import Encoded, chunks
from .data import PairEncoder, WithReference, length_of
from .losses import PreferenceLoss
from .reference import Reference

if TYPE_CHECKING:
    from ...engine import Trainer


class RewardPredictor(Predictor):
    def __init__(
        self, encoder: PairEncoder, loss: PreferenceLoss, reference: Reference | None, answers: AnswerPredictor
    ) -> None:
        super().__init__(answers.known)
        self.encoder, self.loss, self.reference, self.answers = encoder, loss, reference, answers
        self.findings = answers.findings
        self._has_pairs = False
        self._references: list[dict[int, Any]] = []  # For each chunk of records that is still to come.

    def _pairs(self, records: Sequence[Record], findings: DataWarnings) -> dict[int, Encoded]:
        """By their places among the records."""
        self.encoder.findings = findings
        pairs = {index: pair for index, pair in enumerate(map(self.encoder.pair, records)) if pair}
        findings.forget_unused()
        return pairs

    def prepare(self, trainer: "Trainer", source: Source) -> None:
        self._has_pairs = bool(source.first and self.encoder.read.has_sides(source.first))
        for records in chunks(source, CHUNK) if self._has_pairs else ():
            pairs = list(self._pairs(records, DataWarnings()).values())
            found = self.reference and self.reference.of(trainer, pairs, list(map(length_of, pairs)), None)
            self._references.append(found or {})

    def look_at(self, record: Record) -> None:
        if not self._has_pairs:
            self.answers.look_at(record)

    def _rewards(self, output: Any, batch: dict[str, Any]) -> list[list[float]]:
        return self.loss.by_pair(output, batch)[1].T.tolist()

    def __call__(self, trainer: "Trainer", records: Sequence[Record]) -> list[dict[str, Any]]:
        if not self._has_pairs:
            return self.answers(trainer, records)
        pairs, references = self._pairs(records, self.findings), self._references.pop(0)
        examples = [
            WithReference(pair.ids, pair.marks, pair.label, np.array(references.get(number, (0, 0)), np.float32))
            for number, pair in enumerate(pairs.values())
        ]
        rewards = from_outputs(trainer, examples, list(map(length_of, examples)), self._rewards)
        rows = [dict.fromkeys(("prediction", "chosen_reward", "rejected_reward")) for _ in records]
        for number, index in enumerate(pairs):
            chosen, rejected = rewards[number]
            better = "chosen" if chosen > rejected else "rejected" if rejected > chosen else "neither"
            rows[index] = {"prediction": better, "chosen_reward": chosen, "rejected_reward": rejected}
        return rows
