"""Makes the scratch directory that a replay writes to, and copies ("borrows") the run's checkpoints into it.

A replay trains some of a run's steps again. The run may still be training, and delete old checkpoints at any moment. So
a replay works on its own copy of a checkpoint. The large files of that copy are hard links, which cost neither time nor
space.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import SurestepError
from ..extension import Ranks
from ..messages import WrappedLogger
from ..runtime import Runtime
from ..storage import checkpoints, files
from ..storage.history import RunHistory
from ..storage.scratch import scratch_folder

log = WrappedLogger(__name__)

_MAX_COPIED_BYTES = 1 << 20  # A smaller file is copied and not linked, since it may be rewritten, as a model card is.


@contextmanager
def scratch_directory(work_dir: Path, ranks: Ranks | Runtime) -> Iterator[Path]:
    """Make a hidden directory beside `work_dir`, and delete it on exit. All ranks must call this together."""
    with ExitStack() as stack:
        yield ranks.on_rank0(lambda: stack.enter_context(scratch_folder(choose_scratch_place(work_dir))))
        ranks.gather(None)  # Rank 0 waits until no other rank reads from the directory.


def choose_scratch_place(work_dir: Path) -> Path | None:
    """Return the nearest existing folder above `work_dir`, or None for the temporary directory if that is read-only.

    Beside the run, all ranks can reach a scratch directory, and it can hold hard links to the run's files.
    """
    parent = work_dir.resolve().parent
    existing_parent = next(folder for folder in (parent, *parent.parents) if folder.exists())
    return existing_parent if os.access(existing_parent, os.W_OK) else None


def copy_with_links(source: Path, destination: Path) -> None:
    """Replace `destination` with a writable copy of the folder `source`, in which large files are hard links.

    Sharing them is safe, because surestep never writes into an existing file of tensors.
    """
    files.delete(destination)
    shutil.copytree(source, destination, copy_function=_link_or_copy)
    for folder in [destination, *filter(Path.is_dir, destination.rglob("*"))]:
        folder.chmod(0o755)  # The run's own folders may be read-only.


def _link_or_copy(source: str, destination: str) -> None:
    if os.path.getsize(source) > _MAX_COPIED_BYTES:
        with suppress(OSError):  # The two are on different disks, or the disk has no hard links.
            os.link(os.path.realpath(source), destination)
            return
    shutil.copyfile(source, destination)


def borrow_checkpoint(checkpoint: Path, directory: Path) -> Path:
    """Copy `checkpoint` into `directory`, verify the copy, and return its path."""
    copy = directory / checkpoint.name
    try:
        copy_with_links(checkpoint, copy)
        damage = checkpoints.find_damage(copy)
    except OSError as error:
        damage = f"{checkpoint} cannot be read: {error}"
    if damage:
        files.delete(copy)
        raise SurestepError(damage.replace(str(copy), str(checkpoint)))
    return copy


def copy_latest_checkpoint(history: RunHistory, up_to: int, directory: Path) -> Path | None:
    """Borrow the run's latest intact checkpoint of step `up_to` or earlier.

    Returns None if there is none, in which case a replay starts from the run's beginning.
    """
    candidates = [checkpoint for step, checkpoint in history.checkpoints.items() if step <= up_to]
    first_segment = history.segments[0]  # The earliest range of steps that was trained without a restart.
    resumed_from = first_segment.launch["config"]["resume"]
    if 0 < first_segment.start <= up_to and isinstance(resumed_from, str):
        candidates.insert(0, Path(resumed_from))  # The run began from another run's checkpoint.

    for checkpoint in reversed(candidates):
        try:
            return borrow_checkpoint(checkpoint, directory)
        except SurestepError as error:
            log.warning(f"{error}. The replay starts from an earlier point.")
    if first_segment.start:
        raise SurestepError(
            f"{history.path} began at step {first_segment.start}, from another run's checkpoint, and has no checkpoint "
            f"at or before step {up_to}. Use that other run, or choose a later step."
        )
    return None


def step_of_checkpoint(checkpoint: Path | None) -> int:
    """Return the step that a replay from `checkpoint` starts after. None stands for the run's beginning."""
    return checkpoints.read_state(checkpoint)["step"] if checkpoint else 0
