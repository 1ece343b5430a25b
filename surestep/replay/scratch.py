"""The folder that a replay writes to, and the checkpoints that it borrows."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..backend import Ranks
from ..errors import SurestepError
from ..messages import WrappedLogger
from ..storage import checkpoint, files
from ..storage.history import History

log = WrappedLogger(__name__)

_SMALL = 1 << 20  # Such a file is copied. It may be written into later, as a model card is.


@contextmanager
def scratch_beside(work_dir: Path, ranks: Ranks) -> Iterator[Path]:
    """Beside a run, all ranks reach it, and it can link to the run's files. One that cannot be written beside is
    replayed in the system's temporary folder."""
    parent = work_dir.resolve().parent
    place = next(each for each in (parent, *parent.parents) if each.exists())
    folder = place if os.access(place, os.W_OK) else None
    scratch = Path(ranks.on_rank0(lambda: tempfile.mkdtemp(prefix=".surestep_scratch_", dir=folder)))
    try:
        yield scratch
        ranks.gather(None)
    finally:
        if ranks.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def _link_or_copy(source: str, target: str) -> None:
    if os.path.getsize(source) > _SMALL:
        with suppress(OSError):  # Another disk, or one without links.
            return os.link(os.path.realpath(source), target)
    shutil.copyfile(source, target)


def linked_copy(folder: Path, target: Path) -> None:
    """surestep never writes into a file of tensors, so two folders may share it."""
    files.delete(target)
    shutil.copytree(folder, target, copy_function=_link_or_copy)
    target.chmod(0o755)  # The run may be read-only.
    for each in filter(Path.is_dir, target.rglob("*")):
        each.chmod(0o755)


def borrow(folder: Path, into: Path) -> Path:
    """A checkpoint, verified, and safe from the rotation of a run that is still training."""
    target = into / folder.name
    try:
        linked_copy(folder, target)
        fault = checkpoint.fault(target)
    except OSError as error:
        fault = f"{folder} cannot be read: {error}"
    if fault:
        files.delete(target)
        raise SurestepError(fault.replace(str(target), str(folder)))
    return target


def start_of(source: Path | None) -> int:
    """The step of what `borrow_newest` has returned."""
    return checkpoint.read_state(source)["step"] if source else 0


def borrow_newest(history: History, up_to: int, into: Path) -> Path | None:
    """The newest whole checkpoint of that step or an earlier one. None stands for the run's beginning."""
    candidates = [folder for step, folder in history.checkpoints.items() if step <= up_to]
    first = history.legs[0]
    if first.start and isinstance(outside := first.launch["config"]["resume"], str) and first.start <= up_to:
        candidates.insert(0, Path(outside))
    for folder in reversed(candidates):
        try:
            return borrow(folder, into)
        except SurestepError as error:
            log.warning(f"{error}. The replay starts before it.")
    if first.start:
        raise SurestepError(
            f"{history.path} began at step {first.start}, from another run's checkpoint, and has none of step {up_to} "
            "or before. Look at that run, or at a later step."
        )
    return None
