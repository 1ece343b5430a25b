"""What a label is: one class, a number, or several classes. Each has its own loss, figures and predictions.

Figures of a whole set, as scikit-learn and SciPy define them.
"""

import math
import re
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...errors import SurestepError, did_you_mean
from ...messages import some
from ..models.heads import Numbering
from ..readers.records import as_list
from ..readers.source import Source
from ..text.datasets import LabelledTokenDataset, TokenDataset
from ..text.token_cache import Encoded
from .records import NO_LABEL, LabelledTextReader, label_text, no_label


def of_classes(guessed: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
    """Macro-F1 is over the labels that are true or guessed at least once."""
    size = int(max(guessed.max(), true.max())) + 1
    hits, seen = (
        true[guessed == true].bincount(minlength=size).double(),
        torch.cat([guessed, true]).bincount(minlength=size),
    )
    return {"accuracy": hits.sum().item() / len(true), "macro_f1": (2 * hits / seen)[seen > 0].mean().item()}


def of_sets(guessed: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
    """Macro-F1 is over all labels. A row is right for the accuracy only if all its labels are."""
    hits, seen = (guessed & true).sum(0).double(), guessed.sum(0) + true.sum(0)
    return {
        "accuracy": (guessed == true).all(1).double().mean().item(),
        "micro_f1": 2 * hits.sum().item() / max(1, int(seen.sum())),
        "macro_f1": (2 * hits / seen.clamp(min=1)).mean().item(),
    }


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of theirs."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[which]


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    one, other = one - one.mean(), other - other.mean()
    spread = math.sqrt((one * one).sum() * (other * other).sum())
    return (one * other).sum() / spread if spread else math.nan


def of_numbers(guessed: np.ndarray, true: np.ndarray) -> dict[str, float]:
    return {
        "mse": ((guessed - true) ** 2).mean(),
        "pearson": _correlation(guessed, true),
        "spearman": _correlation(_ranks(guessed), _ranks(true)) if np.isfinite(guessed).all() else math.nan,
    }


SINGLE, REGRESSION, MULTI = "single_label", "regression", "multi_label"
PROBLEM_TYPES = {SINGLE: "single_label_classification", REGRESSION: "regression", MULTI: "multi_label_classification"}
NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?")
SEPARATORS = re.compile(r"[,;|] ?")
_SWITCHES = {"0": False, "0.": False, "0.0": False, "false": False, "1": True, "1.": True, "1.0": True, "true": True}


def number_in(place: str, column: str, value: Any) -> float:
    text = label_text(place, column, value)
    if not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):  # That may be a thousand, or one.
        text = text.replace(",", ".", 1)
    if not NUMBER.fullmatch(text) or not abs(float(text)) < 1e18:
        raise SurestepError(
            f'{place}: "{column}" is {str(value)[:60]!r}, but a regression needs a number such as 1250.5. Correct it, '
            "or set problem to single_label if these are classes."
        )
    return float(text)


def switches_in(source: Source, read: LabelledTextReader) -> int:
    """The number of labels, if every record has a 0 or a 1 for each, as in [0, 1, 0]. Else 0."""
    width = 0
    for record in source:
        items = as_list(read.label_cell(record)[2]) or []
        if len(items) < 2 or width not in (0, len(items)) or any(str(each).lower() not in _SWITCHES for each in items):
            return 0
        width = len(items)
    return width


def labels_in(place: str, column: str, value: Any, are_switches: bool) -> list[str]:
    if (items := as_list(value)) is None:
        if value is None or value != value:
            raise no_label(place, f'"{column}" is empty, and not []')
        text = label_text(place, column, value) if str(value).strip() else ""
        if text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        items = [part for part in SEPARATORS.split(text) if part.strip()]
    if are_switches:
        return [str(number) for number, each in enumerate(items) if _SWITCHES[str(each).lower()]]
    names = [label_text(place, column, each) for each in items]
    are_numbers = all(map(NUMBER.fullmatch, names))
    if are_numbers and (len(set(names)) < len(names) or any(name.startswith("0.") for name in names)):
        raise SurestepError(
            f'{place}: "{column}" is {str(value)[:60]}. Give each row the names of its labels, or give all rows a 0 '
            "or a 1 for every label, in brackets, as in [0, 1, 0]. Several scores for one text are not supported."
        )
    return list(dict.fromkeys(names))


class Problem(ABC):
    """Owns the labels' numbers and weights."""

    rows: type[TokenDataset] = TokenDataset
    key: tuple[str, ...] = ()  # What tells its tokens from those of the others.

    def __init__(self, numbering: Numbering, smoothing: float = 0.0) -> None:
        self.names, self.exported, self.others = numbering
        self.numbers, self.smoothing = numbering.numbers, smoothing
        self.weights: torch.Tensor | None = None
        self._placed: dict[torch.device, torch.Tensor] = {}

    def weights_on(self, device: torch.device) -> torch.Tensor | None:
        if self.weights is not None and device not in self._placed:
            self._placed[device] = self.weights.to(device)
        return self._placed.get(device)

    def number_of(self, place: str, label: str) -> int:
        if label in self.numbers:
            return self.numbers[label]
        if NO_LABEL.fullmatch(label):
            raise no_label(place, f"the label is {label}")
        is_word = not re.fullmatch(r"[-+\d.]+", label)  # A number that looks like another is no slip.
        raise SurestepError(
            f'{place}: the label "{label[:100]}" is not among the {len(self.names)} labels of train_data or the model.'
            + (
                (is_word and did_you_mean(label[:100], self.numbers))
                or f" Those are {some(self.names, 10)}. Correct it, or train on examples of it."
            )
        )

    def inputs(self, example: Encoded) -> Encoded:
        return example

    def length(self, example: Encoded) -> int:
        return len(self.inputs(example).ids)

    @abstractmethod
    def read(self, place: str, column: str, value: Any, are_switches: bool) -> Any: ...

    def labelled(self, ids: list[int], types: list[int], label: Any) -> Encoded:
        """`label` is what `read` gave, or None for a text to predict."""
        return Encoded(ids, types, label or 0)

    @abstractmethod
    def targets(self, examples: list[Encoded]) -> np.ndarray: ...

    @abstractmethod
    def loss(self, output: Any, batch: dict[str, Any]) -> torch.Tensor: ...

    @abstractmethod
    def guesses(self, output: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]: ...

    @abstractmethod
    def figures(self, guessed: torch.Tensor, true: torch.Tensor) -> dict[str, float]: ...

    @abstractmethod
    def predictions(self, output: Any, batch: dict[str, Any]) -> list[dict[str, Any]]: ...

    @abstractmethod
    def shown(self, target: Any) -> str: ...

    @abstractmethod
    def in_words(self) -> str: ...


class SingleLabel(Problem):
    def read(self, place: str, column: str, value: Any, are_switches: bool) -> int:
        return self.number_of(place, label_text(place, column, value))

    def targets(self, examples: list[Encoded]) -> np.ndarray:
        return np.array([example.label for example in examples])

    def loss(self, output: Any, batch: dict[str, Any]) -> torch.Tensor:
        logits, labels = output.logits.float(), batch["labels"]
        return F.cross_entropy(logits, labels, self.weights_on(logits.device), label_smoothing=self.smoothing)

    def weigh(self, batch: dict[str, Any]) -> float:
        """With class weights, the loss is a mean over those of the labels."""
        assert self.weights is not None
        return self.weights[batch["labels"]].double().sum().item()

    def guesses(self, output: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        return output.logits.argmax(-1), batch["labels"]

    def figures(self, guessed: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
        return of_classes(guessed, true)

    def predictions(self, output: Any, batch: dict[str, Any]) -> list[dict[str, Any]]:
        logits = output.logits.float().cpu()
        pairs = zip(logits.argmax(-1).tolist(), logits.softmax(-1).amax(-1).tolist(), strict=True)
        return [{"prediction": self.exported[number], "probability": chance} for number, chance in pairs]

    def shown(self, target: Any) -> str:
        return self.exported[target]

    def in_words(self) -> str:
        return f"one of {len(self.names):,} classes"


class Regression(Problem):
    """The store holds a number's 64 bits as the label."""

    key = (REGRESSION,)

    def read(self, place: str, column: str, value: Any, are_switches: bool) -> int:
        return int(np.float64(number_in(place, column, value)).view(np.int64))

    def targets(self, examples: list[Encoded]) -> np.ndarray:
        return np.array([example.label for example in examples], np.int64).view(np.float64).astype(np.float32)

    def loss(self, output: Any, batch: dict[str, Any]) -> torch.Tensor:
        return F.mse_loss(*self.guesses(output, batch))

    def guesses(self, output: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        return output.logits[:, 0].float(), batch["labels"]

    def figures(self, guessed: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
        return of_numbers(guessed.double().numpy(), true.double().numpy())

    def predictions(self, output: Any, batch: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"prediction": each if math.isfinite(each) else None} for each in output.logits[:, 0].tolist()]

    def shown(self, target: Any) -> str:
        return f"{target:.7g}"

    def in_words(self) -> str:
        return "a regression"


class MultiLabel(Problem):
    rows = LabelledTokenDataset
    key = (MULTI,)

    def read(self, place: str, column: str, value: Any, are_switches: bool) -> list[int]:
        names = labels_in(place, column, value, are_switches)
        return [int(name) if are_switches else self.number_of(place, name) for name in names]

    def labelled(self, ids: list[int], types: list[int], label: Any) -> Encoded:
        numbers = label or []
        return Encoded(ids + numbers, types + [0] * len(numbers), len(ids))

    def inputs(self, example: Encoded) -> Encoded:
        return Encoded(example.ids[: example.label], example.marks[: example.label])

    def targets(self, examples: list[Encoded]) -> np.ndarray:
        targets = np.zeros((len(examples), len(self.names)), np.float32)
        for row, example in zip(targets, examples, strict=True):
            row[list(example.ids[example.label :])] = 1
        return targets

    def loss(self, output: Any, batch: dict[str, Any]) -> torch.Tensor:
        logits = output.logits.float()
        return F.binary_cross_entropy_with_logits(logits, batch["labels"], pos_weight=self.weights_on(logits.device))

    def guesses(self, output: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        return output.logits > 0, batch["labels"] > 0

    def figures(self, guessed: torch.Tensor, true: torch.Tensor) -> dict[str, float]:
        return of_sets(guessed, true)

    def predictions(self, output: Any, batch: dict[str, Any]) -> list[dict[str, Any]]:
        return [
            {
                "prediction": [self.exported[number] for number in (row > 0).nonzero()[:, 0].tolist()],
                "probabilities": dict(zip(self.exported, row.sigmoid().tolist(), strict=True)),
            }
            for row in output.logits.float().cpu()
        ]

    def shown(self, target: Any) -> str:
        return ", ".join(self.exported[number] for number in np.flatnonzero(target))

    def in_words(self) -> str:
        return f"any of {len(self.names):,} labels"


PROBLEMS: dict[str, type[Problem]] = {SINGLE: SingleLabel, REGRESSION: Regression, MULTI: MultiLabel}
