"""Remembers which inputs a run has trained on, so that none of them is evaluated later.

The run directory keeps their hashes, 8 bytes for each. `--eval_only` therefore does not need the training files, and a
fork with other training files knows what its parent has trained on.
"""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from ...callbacks.base import Observer
from ...storage import trained_inputs

if TYPE_CHECKING:
    from ...engine import Trainer


class TrainedInputs(NamedTuple):
    """The sorted keys of a run's records, and of the runs whose weights it started from. See `Account.keys`."""

    trained: np.ndarray
    held_out: np.ndarray  # A run that starts from these weights holds them out too.

    @classmethod
    def read(cls, run: Path, name: str | None) -> Self | None:
        """Return what a run has stored under `name`, or None if that is missing or damaged."""
        content = trained_inputs.read(run, name)
        if content is None:
            return None
        numbers = np.frombuffer(content, "<i8")
        return cls(*np.split(numbers[1:], [numbers[0]]))

    def to_bytes(self) -> bytes:
        """Return the content of the file: the number of trained keys, those keys, and then the held-out ones."""
        return np.concatenate([[len(self.trained)], self.trained, self.held_out]).astype("<i8").tobytes()


class SaveTrainedInputs(Observer):
    """Writes the file into the run directory before the first step, and so before any checkpoint names it."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def on_train_start(self, trainer: "Trainer") -> None:
        trainer.runtime.on_rank0(lambda: trained_inputs.write(trainer.work_dir, self._content))
