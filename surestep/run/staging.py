"""A copy of a checkpoint's large files in the host's memory, from which they are written while training goes on."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import psutil
import torch

from ..backend import Ranks
from ..backend.rehearsal import is_out_of_memory
from ..data.devices import map_tensors
from ..messages import WrappedLogger
from .memory import available_bytes, peak_memory

log = WrappedLogger(__name__)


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
