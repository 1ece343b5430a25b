"""How much memory this process has taken, and how much it may still take."""

import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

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
