"""Keeps ZeRO from silently losing what the user's code does to the weights outside `trainer.full_weights()`.

Under stages 1 and 2 the model has whole weights, but each update overwrites them with the master weights. So edits are
copied to the masters first. Comparing all weights in every step would be slow, above all where the masters are
offloaded, so only those are compared that were seen to be written to.

Under stage 3 a parameter is empty or a temporary copy, so an edit is an error, and so is any use of an empty one.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode

from ..errors import SurestepError
from ..messages import list_names
from ..storage.shards import Shard
from ..storage.tensors import local_part
from .precision import copy_edits
from .ranks import Ranks
from .switchable_mode import SwitchableMode
from .weight_tracker import WeightTracker, is_gathered

USE_FULL_WEIGHTS = "Read and edit weights in a hook such as on_step_end, inside `with trainer.full_weights():`."


class ZeroEdits(WeightTracker, SwitchableMode):
    """Watches the user's hooks and step while it is enabled. `find_shard` returns a trained parameter's shard."""

    def __init__(
        self,
        names: Mapping[torch.Tensor, str],
        trained: Collection[torch.Tensor],
        find_shard: Callable[[torch.Tensor], Shard],
        stage: int,
        ranks: Ranks,
    ) -> None:
        # Below stage 3, a frozen parameter has no master, and keeps its edits by itself.
        super().__init__(names if stage == 3 else trained, are_partitioned=stage == 3)
        self.is_enabled = False
        self.lost: set[torch.Tensor] = set()  # The parameters with an edit that could not be kept, on this rank.
        self._is_ignoring = False
        self._names = names
        self._find_shard = find_shard
        self._ranks = ranks
        # Below stage 3, each parameter is a view of one of ZeRO's flat tensors.
        self._views = {} if stage == 3 else {parameter: parameter.data for parameter in trained}

    def set_enabled(self, enabled: bool) -> None:
        was_enabled, self.is_enabled = self.is_enabled, enabled
        if enabled == was_enabled:
            return
        # This mode stays below the user's, such as a FlopCounterMode, which may begin or end while it is on.
        above = []
        while _get_current_dispatch_mode() not in (None, self):
            above.append(_pop_mode())
        try:
            if enabled:
                self.__enter__()
            else:
                self.__exit__(None, None, None)
        finally:
            for mode in reversed(above):
                _push_mode(mode)

    def note_moved(self, parameters: Sequence[torch.Tensor]) -> None:
        super().note_moved(parameters)
        if self._are_partitioned:  # ZeRO-3 itself moves a parameter if a hook calls the model.
            self.lost.update(filter(self._differs_from_partition, parameters))

    def before_operation(self) -> None:
        if self._are_partitioned and (self.written or self.used_while_empty):
            misused = self.written | self.used_while_empty
            self.written, self.used_while_empty = set(), set()
            raise SurestepError(
                f"{list_names(sorted(self._names[parameter] for parameter in misused))} was used where ZeRO-3 holds "
                f"only a part or a temporary copy of it. {USE_FULL_WEIGHTS}"
            )

    @contextmanager
    def ignored(self) -> Iterator[None]:
        """Keep no edits inside this context, in which the model's weights are about to be overwritten."""
        self.keep(self._views)  # This also gives a parameter that was assigned to its own memory back.
        self._is_ignoring = True
        try:
            yield
        finally:
            self._is_ignoring = False

    def keep(self, suspects: Collection[torch.Tensor] = ()) -> None:
        """Copy to the master weights the edits that were seen, and any of `suspects`. Stage 3 has none to copy."""
        if self._is_ignoring or not (self.written or suspects):
            return
        with self.temporarily(enabled=False):
            for parameter in self._views.keys() & self.written.union(suspects):
                view = self._views[parameter]
                if parameter.data_ptr() != view.data_ptr():
                    parameter.data = view.copy_(parameter.data)
                shard = self._find_shard(parameter)
                copy_edits(shard.values, shard.cut_from(view))
            self.written.clear()

    def find_unseen_edits(self) -> None:
        """Compare all weights, to find edits that no tracker saw, such as through NumPy. This makes the host wait."""
        self.lost.update(filter(self._differs_from_partition, self._parameters))

    def _differs_from_partition(self, parameter: torch.Tensor) -> bool:
        if not self._are_partitioned:
            shard = self._find_shard(parameter)
            own, kept = shard.cut_from(parameter.data), shard.values
        elif is_gathered(parameter):
            kept = local_part(parameter)
            own = parameter.data.reshape(-1)[self._ranks.dp_rank * len(kept) :][: len(kept)]
        else:
            return parameter.ds_status.name == "NOT_AVAILABLE" and parameter.numel() > 0  # type: ignore[attr-defined]
        return not torch.equal(own.nan_to_num(), kept[: len(own)].to(own).nan_to_num())

    def refuse_lost_edits(self) -> None:
        """Raise on all ranks if one has found an edit that cannot be kept. Collective."""
        names = self._ranks.gather_union([self._names[parameter] for parameter in self.lost])
        self.lost.clear()
        if names:
            raise SurestepError(
                f"{list_names(names)} was changed in a way that ZeRO's next update would undo. {USE_FULL_WEIGHTS}"
            )
