"""The callback that verifies a run's exports (best/, final/ and snapshots), and rebuilds or refuses a damaged one."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import SurestepError
from ..messages import WrappedLogger
from ..run import export_recovery
from ..storage import checkpoints, exports
from ..storage.checkpoints import EXPORT_RECORD_FILE
from ..storage.records import ExportRecord
from .base import Observer
from .monitor import BestModel

if TYPE_CHECKING:
    from ..engine import Trainer

log = WrappedLogger(__name__)

_SNAPSHOT_NAME = re.compile(r"(?:step|best)_(\d+)")


class ExportCheck(Observer):
    """Checks the exports' sizes when training starts, and the checksums of best/ and final/ when the run has finished.

    So a resume reads no exported weights. This must come before the callbacks that use an export.
    """

    def on_train_start(self, trainer: "Trainer") -> None:
        self._check(trainer, hashed=())

    def on_train_end(self, trainer: "Trainer") -> None:
        if trainer.finished:
            self._check(trainer, hashed=("best", "final"))

    def _check(self, trainer: "Trainer", hashed: tuple[str, ...]) -> None:
        """Repair every damaged export. Of those that `hashed` does not name, only the files' sizes are checked."""

        def find_damaged() -> dict[Path, str]:
            work_dir = trainer.work_dir
            snapshots = [path for path in sorted(work_dir.glob("snapshots/*")) if _SNAPSHOT_NAME.fullmatch(path.name)]
            damaged = {}
            for export in (work_dir / "best", work_dir / "final", *snapshots):
                damage = exports.find_damage(export, quick=export.name not in hashed)
                record_file = export / EXPORT_RECORD_FILE
                if export.name == "best" and export.exists() and not record_file.exists() and _recall(trainer, export):
                    damage = f"{record_file} is missing"
                if damage:
                    damaged[export] = damage
            return damaged

        for export, damage in trainer.run.ranks.on_rank0(find_damaged).items():
            self._repair(trainer, export, damage)

    def _repair(self, trainer: "Trainer", export: Path, damage: str) -> None:
        run = trainer.run
        wanted = run.ranks.on_rank0(lambda: export_recovery.describe_damaged(export, _recall(trainer, export)))
        source = export_recovery.rebuild(run, trainer.export_writer, export, wanted)
        if source:
            log.warning(f"{damage}. {export} was rebuilt from {source}.")
        elif "step" not in wanted or wanted["step"] > trainer.train_state["step"]:
            log.warning(
                f"{damage}. The run has not reached the step of that exported model yet, and will write it again."
            )
            run.ranks.on_rank0(lambda: checkpoints.archive(export))
        else:
            outcome = (
                "best/ is then chosen among the steps from here on" if export.name == "best" else "it is then lost"
            )
            raise SurestepError(
                f"{damage}, and no checkpoint or copy has the same weights. Restore {export} from a backup. Or move it "
                f"out of {run.path} and run the same command again: {outcome}."
            )


def _recall(trainer: "Trainer", export: Path) -> ExportRecord:
    """Return what the run knows of an export without its surestep.json. It is empty if the run has not written one."""
    snapshot = _SNAPSHOT_NAME.fullmatch(export.name)
    if snapshot:
        return {"step": int(snapshot[1])}
    if export.name == "final":
        ending = trainer.run.lineage.ending
        return {"step": ending["step"]} if ending and trainer.run.lineage.owns(ending) else {}
    for callback in trainer.callbacks.all:
        if isinstance(callback, BestModel) and callback.best_so_far:
            return {"step": callback.best_so_far["step"], "best": callback.best_so_far}
    return {}
