"""Taking things out of a run folder without deleting them."""

import os
import shutil
from pathlib import Path

from ..messages import WrappedLogger
from ..storage import checkpoint, files
from ..storage.holdings import MOVING, RUN, STATUS, export_record
from ..storage.lineage import Lineage

log = WrappedLogger(__name__)

_OURS = (
    STATUS, files.METRICS, "logs", "launches", "tensorboard", "wandb", "media", "profile", "best", "final", "snapshots",
)  # fmt: skip


def clear_the_way(work_dir: Path, lineage: Lineage, source: Path | None) -> None:
    """Set aside what does not belong to the run that goes on from `source`."""
    step = checkpoint.step_of(source) if source else 0
    abandoned = [
        folder
        for folder in checkpoint.listed(work_dir)
        if checkpoint.step_of(folder) > step or not lineage.owns(checkpoint.read_state(folder))
    ]
    if abandoned and (work_dir / files.METRICS).exists():  # Their lines are about to be withdrawn.
        shutil.copyfile(work_dir / files.METRICS, checkpoint.place_aside(work_dir / files.METRICS))
    for folder in abandoned:
        if not (source and folder.samefile(source)):
            checkpoint.set_aside(folder)
    snapshots = [*work_dir.glob("snapshots/step_*"), *work_dir.glob("snapshots/best_*")]
    for folder in (work_dir / "best", work_dir / "final", *snapshots):
        record = export_record(folder)
        # Without a source, it is from a launch that died before its first save, perhaps with another model.
        if record and (not lineage.owns(record) or (source is None and record.get("step"))):
            checkpoint.set_aside(folder)


def set_run_aside(work_dir: Path) -> None:
    """For `overwrite`. The user's own files stay where they are."""
    if (work_dir / RUN).exists() or checkpoint.listed(work_dir):
        files.tidy(work_dir)
        (work_dir / MOVING).mkdir()
        finish_moving(work_dir)


def finish_moving(work_dir: Path) -> None:
    """Once the hidden folder exists, the run counts as gone. So a later launch ends a move that a kill has cut."""
    moving = work_dir / MOVING
    if not moving.exists():
        return
    was_launched = (work_dir / RUN).exists() or (moving / RUN).exists()
    earlier = [each for each in work_dir.glob("set_aside_*") if not each.name.startswith("set_aside_run")]
    others = [work_dir / name for name in (*_OURS, RUN) if was_launched]
    checkpoints = [*checkpoint.listed(work_dir), *checkpoint.broken_links(work_dir)]
    parts = [each for each in (*checkpoints, *earlier, *others) if os.path.lexists(each)]
    for path in parts:
        target = os.readlink(path) if path.is_symlink() else "/"
        if os.path.isabs(target) or ((work_dir / target).name == target and work_dir / target in parts):
            path.rename(moving / path.name)
        else:  # A relative link would lead elsewhere from one folder further down.
            (moving / path.name).unlink(missing_ok=True)
            (moving / path.name).symlink_to(Path("..", target))
            path.unlink()
    moving.rename(place := checkpoint.place_aside(work_dir / "run"))
    log.warning(f"The run that {work_dir} held is set aside, in {place}.")
