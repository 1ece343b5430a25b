"""The three kinds of classification problem: a single label, a regression, and several labels.

A `Problem` has everything in which they differ: how a label is read and stored with its example, the loss, the
metrics, and the predictions. The rest of the task is the same for all three. A label's id is the index of its logit.
"""

import math
import re
from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ...errors import SurestepError, did_you_mean
from ...messages import list_names
from ...user_types import Batch, ModelOutput
from ..models.heads import LabelMap
from ..predict import Prediction
from ..text.datasets import LabelledTokenDataset, TokenDataset
from ..text.token_cache import TokenizedExample
from .label_cells import parse_class, parse_labels
from .metrics import class_metrics, multi_label_metrics, regression_metrics
from .records import NO_LABEL, missing_label_error
from .scores import parse_score

# The values of the `problem` option.
SINGLE_LABEL = "single_label"
REGRESSION = "regression"
MULTI_LABEL = "multi_label"

StoredLabel = int | list[int]  # A parsed label, as it is cached on disk: one integer, or the ids of several labels.


class LabelFormat(NamedTuple):
    """How one source writes its labels, where a single cell does not show that."""

    multi_hot_size: int = 0  # The length of its lists if they have a 0 or a 1 for every label, as in [0, 1, 0].
    decimal_mark: str | None = None  # The mark by which a score such as 1,250 is read, or None if that is in doubt.
    is_mark_given: bool = False  # Whether the user has chosen that mark.


class Problem(ABC):
    """One kind of classification problem, with the labels of a run.

    Attributes:
        names: For each label id, the label as the data writes it.
        exported_names: For each label id, the label as the saved model's `id2label` names it.
        aliases: Further spellings that the data may use, each with the exported name that it stands for.
        ids: The label id of each spelling that the data may use.
        class_weights: The weight of each label in the loss, or None if all count equally.
    """

    transformers_name: ClassVar[str]  # The `problem_type` in the model's config.
    dataset_class: ClassVar[type[TokenDataset]] = TokenDataset
    cache_key: ClassVar[
        tuple[str, ...]
    ] = ()  # Part of the token cache's key, so that two problems never share a cache.

    def __init__(self, label_map: LabelMap, label_smoothing: float = 0.0) -> None:
        self.names = label_map.names
        self.exported_names = label_map.exported_names
        self.aliases = label_map.aliases
        self.ids = label_map.ids_by_name
        self.label_smoothing = label_smoothing
        self.class_weights: torch.Tensor | None = None
        self._weights_by_device: dict[torch.device, torch.Tensor] = {}

    # From a record to a batch

    @abstractmethod
    def parse_label(self, place: str, column: str, value: object, label_format: LabelFormat) -> StoredLabel:
        """Parse a record's label cell. `place` and `column` say where it is, for error messages."""

    def label_id(self, place: str, label: str) -> int:
        """Return the id of `label`, or refuse a label that the model's head lacks. `place` is its file and line."""
        if label in self.ids:
            return self.ids[label]
        if NO_LABEL.fullmatch(label):
            raise missing_label_error(place, f"the label is {label}")
        is_number = re.fullmatch(r"[-+\d.]+", label)  # A number that resembles another one is no typo.
        suggestion = "" if is_number else did_you_mean(label[:100], self.ids)
        advice = suggestion or (
            f" Those labels are {list_names(self.names, 10)}. Correct it, or train on examples of it."
        )
        raise SurestepError(
            f'{place}: the label "{label[:100]}" is not among the {len(self.names)} labels of train_data or the model.'
            f"{advice}"
        )

    def make_example(self, ids: list[int], token_type_ids: list[int], label: StoredLabel | None) -> TokenizedExample:
        """Return the example of a tokenized text and its parsed label, which is None for a text to predict."""
        assert not isinstance(label, list)
        return TokenizedExample(np.array(ids, np.int32), np.frombuffer(bytes(token_type_ids), np.uint8), label or 0)

    def inputs(self, example: TokenizedExample) -> TokenizedExample:
        """Return the part of an example that the model reads."""
        return example

    def input_length(self, example: TokenizedExample) -> int:
        return len(self.inputs(example).ids)

    @abstractmethod
    def targets(self, examples: list[TokenizedExample]) -> np.ndarray:
        """Return the `labels` of a batch of these examples."""

    # From the model's output

    @abstractmethod
    def loss(self, output: ModelOutput, batch: Batch) -> torch.Tensor:
        """Return the mean loss of a batch."""

    def _class_weights_on(self, device: torch.device) -> torch.Tensor | None:
        """Return the class weights on `device`. They are copied there once, and not in every step."""
        if self.class_weights is not None and device not in self._weights_by_device:
            self._weights_by_device[device] = self.class_weights.to(device)
        return self._weights_by_device.get(device)

    @abstractmethod
    def collect(self, output: ModelOutput, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the predicted and the true values of an evaluation's batch."""

    @abstractmethod
    def compute_metrics(self, predicted: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
        """Return the metrics of a whole set, from what `collect` returned for its batches."""

    @abstractmethod
    def predictions(self, output: ModelOutput, batch: Batch) -> list[Prediction]:
        """Return the columns that `--predict` writes for each example of a batch."""

    # Text for the log

    @abstractmethod
    def format_target(self, target: np.ndarray) -> str:
        """Return one row of `targets` as `--dry_run` shows it."""

    @abstractmethod
    def describe(self) -> str:
        """Return the problem as a phrase for the summary that is logged when a run starts."""


class SingleLabel(Problem):
    """Each example has one class. Its `task_value` is the id of that class."""

    transformers_name = "single_label_classification"

    def parse_label(self, place: str, column: str, value: object, label_format: LabelFormat) -> int:
        if type(value) is not str:
            return self.label_id(place, parse_class(place, column, value))
        if value not in self._ids_by_cell:
            self._ids_by_cell[value] = self.label_id(place, parse_class(place, column, value))
        return self._ids_by_cell[value]

    @cached_property
    def _ids_by_cell(self) -> dict[str, int]:
        """The cells that have been parsed. A file has few different ones, and parsing each again takes time."""
        return {}

    def targets(self, examples: list[TokenizedExample]) -> np.ndarray:
        return np.array([example.task_value for example in examples])

    def loss(self, output: ModelOutput, batch: Batch) -> torch.Tensor:
        logits = output.logits.float()
        weights = self._class_weights_on(logits.device)
        return F.cross_entropy(logits, batch["labels"], weights, label_smoothing=self.label_smoothing)

    def batch_weight(self, batch: Batch) -> float:
        """Return the sum of the class weights of a batch's labels, by which the weighted cross-entropy divides."""
        assert self.class_weights is not None
        return self.class_weights[batch["labels"]].double().sum().item()

    def collect(self, output: ModelOutput, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return output.logits.argmax(-1), batch["labels"]

    def compute_metrics(self, predicted: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
        return class_metrics(predicted, true)

    def predictions(self, output: ModelOutput, batch: Batch) -> list[Prediction]:
        logits = output.logits.float().cpu()
        label_ids = logits.argmax(-1).tolist()
        probabilities = logits.softmax(-1).amax(-1).tolist()
        return [
            {"prediction": self.exported_names[label_id], "probability": probability}
            for label_id, probability in zip(label_ids, probabilities, strict=True)
        ]

    def format_target(self, target: np.ndarray) -> str:
        return self.exported_names[int(target)]

    def describe(self) -> str:
        return f"one of {len(self.names):,} classes"


class Regression(Problem):
    """Each example has one number. The token cache stores integers, so its `task_value` holds the bits of a float64."""

    transformers_name = "regression"
    cache_key = (REGRESSION,)

    def parse_label(self, place: str, column: str, value: object, label_format: LabelFormat) -> int:
        return int(np.float64(parse_score(place, column, value, label_format.decimal_mark)).view(np.int64))

    def targets(self, examples: list[TokenizedExample]) -> np.ndarray:
        bits = np.array([example.task_value for example in examples], np.int64)
        return bits.view(np.float64).astype(np.float32)

    def loss(self, output: ModelOutput, batch: Batch) -> torch.Tensor:
        return F.mse_loss(*self.collect(output, batch))

    def collect(self, output: ModelOutput, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return output.logits[:, 0].float(), batch["labels"]

    def compute_metrics(self, predicted: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
        return regression_metrics(predicted.double().numpy(), true.double().numpy())

    def predictions(self, output: ModelOutput, batch: Batch) -> list[Prediction]:
        return [{"prediction": score if math.isfinite(score) else None} for score in output.logits[:, 0].tolist()]

    def format_target(self, target: np.ndarray) -> str:
        return f"{target:.7g}"

    def describe(self) -> str:
        return "a regression"


class MultiLabel(Problem):
    """Each example has any number of labels.

    An example's `ids` holds its tokens, followed by the ids of its labels. Its `task_value` field is the number of
    tokens.
    """

    transformers_name = "multi_label_classification"
    dataset_class = LabelledTokenDataset
    cache_key = (MULTI_LABEL,)

    def parse_label(self, place: str, column: str, value: object, label_format: LabelFormat) -> list[int]:
        is_multi_hot = bool(label_format.multi_hot_size)
        if is_multi_hot and label_format.multi_hot_size != len(self.names):
            raise SurestepError(
                f"{place}: the list has a 0 or a 1 for {label_format.multi_hot_size} labels, but there are "
                f"{len(self.names)}. Give one number for each label, or give the labels' names."
            )
        names = parse_labels(place, column, value, is_multi_hot)
        return [int(name) if is_multi_hot else self.label_id(place, name) for name in names]

    def make_example(self, ids: list[int], token_type_ids: list[int], label: StoredLabel | None) -> TokenizedExample:
        label_ids = np.array(label or [], np.int32)
        return TokenizedExample(
            np.append(ids, label_ids), np.append(token_type_ids, np.zeros_like(label_ids)), len(ids)
        )

    def inputs(self, example: TokenizedExample) -> TokenizedExample:
        return TokenizedExample(example.ids[: example.task_value], example.token_type_ids[: example.task_value])

    @staticmethod
    def label_ids_of(example: TokenizedExample) -> np.ndarray:
        """Return the ids of an example's labels."""
        return example.ids[example.task_value :]

    def targets(self, examples: list[TokenizedExample]) -> np.ndarray:
        targets = np.zeros((len(examples), len(self.names)), np.float32)
        for row, example in zip(targets, examples, strict=True):
            row[list(self.label_ids_of(example))] = 1
        return targets

    def loss(self, output: ModelOutput, batch: Batch) -> torch.Tensor:
        logits = output.logits.float()
        weights = self._class_weights_on(logits.device)
        return F.binary_cross_entropy_with_logits(logits, batch["labels"], pos_weight=weights)

    def collect(self, output: ModelOutput, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return output.logits > 0, batch["labels"] > 0

    def compute_metrics(self, predicted: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
        return multi_label_metrics(predicted, true)

    def predictions(self, output: ModelOutput, batch: Batch) -> list[Prediction]:
        predictions: list[Prediction] = []
        for logits in output.logits.float().cpu():
            labels = [self.exported_names[label_id] for label_id in (logits > 0).nonzero()[:, 0].tolist()]
            probabilities = dict(zip(self.exported_names, logits.sigmoid().tolist(), strict=True))
            predictions.append({"prediction": labels, "probabilities": probabilities})
        return predictions

    def format_target(self, target: np.ndarray) -> str:
        return ", ".join(self.exported_names[label_id] for label_id in np.flatnonzero(target))

    def describe(self) -> str:
        return f"any of {len(self.names):,} labels"


PROBLEM_CLASSES: dict[str, type[Problem]] = {SINGLE_LABEL: SingleLabel, REGRESSION: Regression, MULTI_LABEL: MultiLabel}
