"""Scores the test set once, when the run is finished."""

from typing import TYPE_CHECKING, Any

from .. import files
from ..checkpoint import RECORD
from ..export import describe
from ..loggers.jsonl import finite
from . import Callback

if TYPE_CHECKING:
    from ..engine import Trainer


class FinalTest(Callback):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def on_train_end(self, trainer: "Trainer") -> None:
        if not trainer.finished:
            return
        # The figures are kept with the weights that earned them, which also says that the test is done.
        folder = trainer.best_folder() or trainer.work_dir / "final"
        record = trainer.backend.first(lambda: files.read_json(folder / RECORD))
        known = {key: value for key, value in record["figures"].items() if key.startswith("test/")}
        if known and record.get("tested") == _identity(self.dataset):
            trainer.figures |= {key: value for key, value in known.items() if value is not None}
            return
        record["figures"] |= finite({f"test/{key}": value for key, value in trainer.test(self.dataset).items()})
        record["tested"] = _identity(self.dataset)
        trainer.backend.first(lambda: describe(trainer, folder, record))


def _identity(dataset: Any) -> str:
    return str(getattr(dataset, "fingerprint", len(dataset) if hasattr(dataset, "__len__") else "a stream"))
