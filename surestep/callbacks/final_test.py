"""Scores the test set once, when the run is finished."""

from typing import TYPE_CHECKING, Any

from ..storage.files import finite
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer


class FinalTest(Callback):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def on_train_end(self, trainer: "Trainer") -> None:
        if not trainer.finished:
            return
        # The figures are kept with the weights that earned them, which also says that the test is done.
        folder = trainer.run.best() or trainer.work_dir / "final"
        record = trainer.run.export_record(folder.name)
        known = {key: value for key, value in record["figures"].items() if key.startswith("test/")}
        if known and record.get("tested") == _identity(self.dataset):
            trainer.figures.update({key: value for key, value in known.items() if value is not None})
            return
        record["figures"] |= finite({f"test/{key}": value for key, value in trainer.test(self.dataset).items()})
        record["tested"] = _identity(self.dataset)
        trainer.run.ranks.on_rank0(lambda: trainer.export_writer.describe(folder, record))


def _identity(dataset: Any) -> str:
    return str(getattr(dataset, "fingerprint", len(dataset) if hasattr(dataset, "__len__") else "a stream"))
