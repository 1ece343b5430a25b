"""Slow work that follows each checkpoint, such as a mirror's upload. No save ever waits for it.

A copy of a checkpoint's large files in the host's memory, from which they are written while training goes on.

How much memory this process has taken, and how much it may still take.
"""

import copy
import resource
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from ..backend import Ranks
from ..backend.ranks import is_out_of_memory
from ..data.containers import map_tensors
from ..messages import WrappedLogger
from ..storage.checkpoints import Rotation

log = WrappedLogger(__name__)


OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name in cgroup v2 and v1: the limit, what is used, and the page cache within that.
_NAMES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def peak_memory(device: torch.device) -> float:
    """In GiB: the most that was allocated on a GPU, or else the process's peak resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    with suppress(OSError, IndexError):  # Linux's getrusage counts the memory of the process that started this one.
        return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split(None, 1)[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def _left_in_groups() -> Iterator[int]:
    """A limit may be set on any group above this one, and a container sees its own as the top."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents) if controller in _NAMES else ():
            folder, (limit, used, cached) = GROUPS / controller / group.relative_to("/"), _NAMES[controller]
            with suppress(OSError, ValueError):  # There is no such group here, or its limit is "max".
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                figures = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield left + sum(int(figures.get(name, 0)) for name in cached)


def available_bytes() -> int:
    """The machine's, within the limits of a container or a SLURM job."""
    return min([psutil.virtual_memory().available, *_left_in_groups()])


def _values_of(tensor: torch.Tensor) -> Hashable:
    """The same for tied weights, which a file holds once."""
    if type(tensor.detach()) is not torch.Tensor or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _copied(files: Mapping[str, Any], tensors: list[torch.Tensor]) -> dict[str, Any] | None:
    copies: dict[Hashable, torch.Tensor] = {}
    try:
        for tensor in tensors:
            if (key := _values_of(tensor)) not in copies:
                copies[key] = tensor.detach().to("cpu", copy=True)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return None
        raise
    return copy.deepcopy(dict(files), {id(tensor): copies[_values_of(tensor)].detach() for tensor in tensors})


class Stager:
    """Owns the choice between a copy and a direct write. It is made at each save, and all ranks make the same."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._has_said = False

    def _lacking(self, size: int) -> str | None:
        """Half of what a machine has left stays for the page cache, the loaders and other programs."""
        ranks = self.ranks
        # On a CPU the next steps will take back what they have let go of.
        regrowth = int(peak_memory(ranks.device) * 2**30) - psutil.Process().memory_info().rss
        machine = ranks.rank - ranks.accelerator.local_process_index
        rows = ranks.gather((machine, size, max(0, regrowth) if ranks.device.type == "cpu" else 0, available_bytes()))
        for first in {row[0] for row in rows}:
            _, sizes, regrowths, available = zip(*(row for row in rows if row[0] == first), strict=True)
            if (left := max(0, min(available) - sum(regrowths))) < 2 * sum(sizes):
                return f"a copy of {sum(sizes) / 2**30:.1f} GiB would take over half of the {left / 2**30:.1f} GiB left"
        return None

    def copy(self, files: Mapping[str, Any]) -> dict[str, Any] | None:
        """None where some machine has no room."""
        tensors: list[torch.Tensor] = []
        map_tensors(tensors.append, files)
        reason = self._lacking(sum({_values_of(each): each.numel() * each.element_size() for each in tensors}.values()))
        copies = None if reason else _copied(files, tensors)
        if all(self.ranks.gather(copies is not None)):
            return copies
        if not self._has_said:
            self._has_said = True
            log.info(f"Training waits while a checkpoint is written: {reason or 'there is no memory for a copy'}.")
        return None


class PostSaveJobs:
    """Owns the thread that hands each checkpoint to the listeners, and keeps rotation off the one that they read."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Path], None]] = []
        self._thread: ThreadPoolExecutor | None = None
        self._lock = threading.Lock()
        self._in_use: Path | None = None
        self._rotation = Rotation()
        self._newest_and_limit: tuple[Path, int | None] | None = None

    def rotate_and_announce(self, newest: Path, keep: int | None) -> None:
        with self._lock:
            self._newest_and_limit = newest, keep
            self._rotation.rotate(newest, keep, spared=self._in_use)
        if self.listeners:
            self._thread = self._thread or ThreadPoolExecutor(1, "surestep-upload")
            self._thread.submit(self._announce, newest)

    def _announce(self, folder: Path) -> None:
        with self._lock:
            if not folder.exists():  # Rotated out while it waited its turn.
                return
            self._in_use = folder
        try:
            try:
                for listener in self.listeners:
                    listener(folder)
            finally:
                with self._lock:
                    self._in_use = None
                    if self._newest_and_limit:
                        self._rotation.rotate(*self._newest_and_limit)
        except Exception as error:  # Nobody waits for this thread's result.
            log.error(f"After saving {folder}: {type(error).__name__}: {error}")

    def finish(self) -> None:
        """Wait for all that was announced."""
        if self._thread:
            self._thread.shutdown()
        self._thread = None
        self._rotation = Rotation()  # Until the next launch, others may change the folder.
