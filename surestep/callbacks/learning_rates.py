"""Keeps the learning rates that hooks set the same through a resume, and on all ranks.

optim/user_rates.py makes a built-in schedule respect them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..backend import Backend
from ..errors import SurestepError
from ..optim.updater import Updater
from ..user_types import StateDict
from .base import Callback

if TYPE_CHECKING:
    from ..engine import Trainer


class HookLearningRates(Callback):
    """Refuses rates that differ among the ranks, and lets an on_train_start hook change a rate only once in a run.

    That hook runs again at every resume. If it then makes the change that it made before, the checkpoint's rate is put
    back, which includes that change and all later ones. Any other change is new, and applies.
    """

    def __init__(self, backend: Backend) -> None:
        self.name = "learning rates set at the start"
        self.backend = backend
        self._changes: dict[int, list[float]] = {}  # By group: its peak rate, and its rates before and after the hooks.
        self._rates_before_hooks: list[float] = []
        backend.trainable.listeners.append(self._after_start_hooks)  # It is called once all those hooks have run.

    def on_train_start(self, trainer: "Trainer") -> None:
        self._rates_before_hooks = [group["lr"] for group in _list_groups(self.backend.updaters)]

    def _after_start_hooks(self) -> None:
        rates, self._rates_before_hooks = self._rates_before_hooks, []
        updaters = self.backend.updaters
        peaks = [float(peak) for updater in updaters for peak in updater.peak_learning_rates()]
        for index, (group, rate, peak) in enumerate(zip(_list_groups(updaters), rates, peaks, strict=False)):
            if group["lr"] is rate:
                continue
            change = [peak, float(rate), float(group["lr"])]
            if index in self._changes and _is_same_change(self._changes[index], change):
                group["lr"] = rate
            else:
                self._changes[index] = change

    def on_log(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        self._check_ranks_agree()

    def _check_ranks_agree(self) -> None:
        if self.backend.ranks.dp_size == 1:
            return
        rates_by_rank = self.backend.ranks.gather(_read_rates(self.backend.updaters))
        for rank, rates in enumerate(rates_by_rank):
            if rates != rates_by_rank[0]:
                raise SurestepError(
                    f"The learning rates are {rates_by_rank[0]} on rank 0, but {rates} on rank {rank}, so their "
                    "weights would drift apart. Set a learning rate on every rank, from values that they all share."
                )

    def state_dict(self) -> StateDict:
        self._check_ranks_agree()
        return {"changes": dict(self._changes)}

    def load_state_dict(self, state: StateDict) -> None:
        self._changes = dict(state["changes"])


def _is_same_change(old: Sequence[float], new: Sequence[float]) -> bool:
    """Return whether a hook has set the same rate twice, or has multiplied it by the same number."""
    old_peak, old_before, old_after = old
    peak, before, after = new
    is_same_ratio = bool(old_before and before) and math.isclose(old_after / old_before, after / before, rel_tol=1e-6)
    return peak == old_peak and (after == old_after or is_same_ratio)


@contextmanager
def keeping_learning_rates(updaters: Sequence[Updater]) -> Iterator[None]:
    """Raise if a learning rate is changed inside the block, which is for the on_save hooks."""
    before = _read_rates(updaters)
    yield
    if _read_rates(updaters) != before:
        raise SurestepError(
            "on_save has changed a learning rate, but the checkpoint is already written, so a resume would lose that "
            "change. Make it in on_step_end or on_epoch_end."
        )


def _list_groups(updaters: Sequence[Updater]) -> list[StateDict]:
    return [group for updater in updaters for group in updater.optimizer.param_groups]


def _read_rates(updaters: Sequence[Updater]) -> list[float]:
    """Return each group's rate. One that an optimizer chooses itself may be None, and is left out."""
    return [float(group["lr"]) for group in _list_groups(updaters) if group["lr"] is not None]
