"""Scores the test set when the run is finished."""

from typing import TYPE_CHECKING, Any

from ..data.datasets import named_sets
from ..data.digest import fingerprint_of
from ..storage.files import finite
from .base import Bystander

if TYPE_CHECKING:
    from ..engine import Trainer


class FinalTest(Bystander):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def on_train_end(self, trainer: "Trainer") -> None:
        if not trainer.finished:
            return
        # The figures are kept with the weights that earned them, which also says that the test is done.
        folder = trainer.run.best() or trainer.work_dir / "final"
        record = trainer.run.export_record(folder.name)
        known = {key: value for key, value in record["figures"].items() if key.startswith("test/")}
        # Only a fingerprint vouches for every example: a few would not show a corrected label.
        fingerprints = {start: fingerprint_of(each) for start, each in named_sets(self.dataset).items()}
        tested = " ".join(start + each for start, each in fingerprints.items()) if all(fingerprints.values()) else None
        if known and tested and record.get("tested") == tested:
            trainer.figures.update({key: value for key, value in known.items() if value is not None})
            return
        trainer.loggers.already_written = known
        scored = finite({f"test/{key}": value for key, value in trainer.test(self.dataset).items()})
        trainer.loggers.already_written = {}
        if scored != known or record.get("tested") != tested:
            figures = {key: value for key, value in record["figures"].items() if key not in known}
            record |= {"figures": figures | scored, "tested": tested}
            trainer.run.ranks.on_rank0(lambda: trainer.export_writer.describe(folder, record))
