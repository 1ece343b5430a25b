"""What `--predict` needs of a built-in task."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from ..readers.columns import EmptyCell
from ..readers.findings import Findings
from ..readers.records import Record
from ..readers.source import Source

if TYPE_CHECKING:
    from ...engine import Trainer

CHUNK = 4096  # The records that are held, sorted by length and predicted together.


class Predictor(ABC):
    """A `predict_fn` that reads records with their places, so that its errors can name them."""

    def __init__(self, known: Collection[str]) -> None:
        self.known = known  # The columns by which a file's header is found.
        self.findings = Findings()

    def prepare(self, trainer: "Trainer", source: Source) -> None:  # noqa: B027
        """While the model is as the task built it, before a run's weights are loaded."""

    @abstractmethod
    def look_at(self, record: Record) -> None:
        """Raise EmptyCell if there is nothing to predict."""

    def has_input(self, record: Record) -> bool:
        try:
            self.look_at(record)
        except EmptyCell as empty:
            self.findings.note(record[0], f'"{empty.column}" is empty in some rows, which get no prediction.')
            return False
        return True

    @abstractmethod
    def __call__(self, trainer: "Trainer", records: Sequence[Record]) -> list[dict[str, Any]]:
        """Each record's new columns. All ranks call it together, inside `trainer.evaluating()`."""
