"""Checks that all ranks see the same files, and not folders of the same name on each machine's own disk.

Every parallel setup needs that. Sharded ones write a part of each checkpoint on every rank, and under plain DDP every
rank reads the checkpoint that it resumes from. All ranks must call these functions together.
"""

import secrets
from pathlib import Path

from ..backend import Ranks
from ..errors import SurestepError
from ..messages import list_names
from ..storage import checkpoints, files, network_disk


def check_work_dir_is_shared(ranks: Ranks, work_dir: Path, timeout: float) -> None:
    """Raise a SurestepError unless every rank finds a file that rank 0 puts into `work_dir` for a moment.

    `timeout` is how long a rank may keep the others waiting, in seconds.
    """
    if ranks.dp_size == 1:
        return
    # It is named like a draft, so that the next launch deletes it if this one is killed.
    probe = files.temporary_path(work_dir / f"probe_{ranks.on_rank0(lambda: secrets.token_hex(8))}")

    def create_probe() -> None:
        try:
            probe.touch()
        except OSError as error:
            raise SurestepError(f"Cannot write to work_dir {work_dir}: {error.strerror}.") from None

    ranks.on_rank0(create_probe)
    try:
        cut_off = _find_ranks_without(ranks, probe, timeout)
    finally:
        if ranks.rank == 0:
            probe.unlink(missing_ok=True)
    if cut_off:
        raise SurestepError(
            f"Rank {list_names(cut_off)} cannot see what rank 0 writes to its work_dir, {work_dir.absolute()}. Every "
            "rank needs the same one, on a disk that all machines share. Give an absolute path on such a disk, with no "
            "time or process id in its name."
        )


def check_weights_are_shared(ranks: Ranks, path: Path, timeout: float) -> None:
    """Raise a SurestepError unless every rank has rank 0's checkpoint, export or weights file at `path`.

    An identical copy on each machine will do. Copies are told apart by their state.json or surestep.json, if any.
    """
    if ranks.dp_size == 1:
        return
    records = [path / checkpoints.STATE_FILE, path / checkpoints.EXPORT_RECORD_FILE]
    file = ranks.on_rank0(lambda: next(filter(Path.exists, records), path))
    cut_off = _find_ranks_without(ranks, file, timeout, compare=file != path)
    if cut_off:
        raise SurestepError(
            f"Rank {list_names(cut_off)} does not have the weights that rank 0 has at {path}. Put them on a disk that "
            "all machines share, or copy them to that path on each machine."
        )


def _find_ranks_without(ranks: Ranks, file: Path, timeout: float, compare: bool = False) -> list[str]:
    """Return the ranks that do not see rank 0's `file`. With `compare`, it must also hold the same JSON."""
    expected = ranks.on_rank0(lambda: files.read_json(file)) if compare else None

    def is_visible() -> bool:
        # Text is compared, because a NaN among the metrics would not equal itself.
        return file.exists() and (not compare or str(files.read_json(file)) == str(expected))

    # The ranks on rank 0's machine see its files at once.
    is_on_first_machine = ranks.rank == ranks.accelerator.local_process_index
    seconds = 0 if is_on_first_machine else timeout / 2
    results = ranks.on_every_rank(lambda: network_disk.wait_until(is_visible, seconds))
    return [str(rank) for rank, sees_file in enumerate(results) if not sees_file]
