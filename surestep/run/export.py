"""Weights to use: a folder that the plain model, or from_pretrained, opens."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..backend import Backend
from ..errors import SurestepError
from ..state import Progress
from ..storage import checkpoint, files
from ..storage.checkpoint import RECORD
from .card import Card


@dataclass(frozen=True)
class Exporter:
    """Writes exports, each in one move. With EMA one holds the average, and raw/ inside it the weights as trained."""

    backend: Backend
    progress: Progress
    card: Card
    tokenizer: Any
    evaluating: Callable[[], AbstractContextManager[None]]  # Puts the weights to use into the model.
    has_raw_weights: Callable[[], bool]  # Whether the model holds other weights outside of that.

    def export(self, folder: Path, **facts: Any) -> None:
        """`facts` go into the export's record."""
        ranks, draft = self.backend.ranks, files.draft_of(folder)
        ranks.on_rank0(lambda: self._make_room(folder))
        with self.evaluating():
            self._write_weights(folder, draft)
        if self.has_raw_weights():
            self._write_weights(folder, draft / "raw")
        ranks.on_rank0(lambda: self._publish(folder, facts))

    def describe(self, folder: Path, record: dict[str, Any]) -> None:
        self.card.write(folder, record)
        files.write_json(folder / RECORD, record)

    def _make_room(self, folder: Path) -> None:
        if folder.exists() and not (folder / RECORD).exists() and any(folder.iterdir()):
            if folder.parent != Path(self.backend.config.work_dir):
                raise SurestepError(f"{folder} holds files that are not an export. Export to a new or empty folder.")
            checkpoint.set_aside(folder)
        shutil.rmtree(files.draft_of(folder), ignore_errors=True)

    def _write_weights(self, folder: Path, target: Path) -> None:
        model_format = self.backend.format
        weights = self.backend.whole_weights(model_format.exports_frozen)

        def write() -> None:
            with files.explaining_failure(folder):
                target.mkdir(parents=True)
                model_format.write(target, weights)
                if hasattr(self.tokenizer, "save_pretrained"):
                    self.tokenizer.save_pretrained(target)

        self.backend.ranks.on_rank0(write)

    def _publish(self, folder: Path, facts: dict[str, Any]) -> None:
        progress, draft = self.progress, files.draft_of(folder)
        # Eval figures of an earlier step are not these weights'.
        stale = ("test/",) if progress.evaluated_at == progress.step else ("test/", "eval/")
        figures = {key: value for key, value in progress.figures.items() if not key.startswith(stale)}
        record = {"format": checkpoint.FORMAT, **progress.train_state, "figures": files.finite(figures), **facts}
        with files.explaining_failure(folder):
            self.describe(draft, record)
            for path in draft.rglob("*"):
                files.sync(path)
            files.publish(draft, folder)
