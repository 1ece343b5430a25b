"""Follows the learning rates that the user's code writes into an optimizer's groups under a built-in schedule.

A schedule writes a new object into each group in every step, so any other object there is one that the user's code has
assigned, even if its value is the same. Reading that costs no sync with the device.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..errors import SurestepError
from ..user_types import StateDict

LearningRate = float | torch.Tensor


class UserRate(NamedTuple):
    """A learning rate that the user's code has set."""

    lr: float
    factor: float  # The schedule's factor at that moment.


class UserRates:
    """The rates that the user's code has set, in `by_group`, by the index of their group."""

    def __init__(self) -> None:
        self.by_group: dict[int, UserRate] = {}
        self._steps_replaced: Counter[int] = Counter()  # For how many steps in a row a group's rate was replaced.
        self._ratios: dict[int, tuple[int, float]] = {}  # When each rate was last set, and by what that multiplied it.

    def collect(self, groups: Sequence[StateDict], written: list[LearningRate], factors: Sequence[float]) -> None:
        """Note each group whose rate is not the one in `written`, and update that list."""
        edited = [index for index, lr in enumerate(written) if is_edited(groups[index]["lr"], lr)]
        rates = {index: float(groups[index]["lr"]) for index in edited}
        for index in edited:
            # surestep has split the biases and norm weights off only to spare them the weight decay. Code that sets
            # `param_groups[0]["lr"]` means them too.
            following = index + 1
            is_split = following < len(written) and groups[following].get("undecayed")
            if is_split and groups[index].get("undecayed") is False and written[following] == written[index]:
                rates.setdefault(following, rates[index])
        for index, lr in rates.items():
            self.by_group[index] = UserRate(lr, factors[index])
            groups[index]["lr"] = written[index] = make_rate(lr, like=written[index])

    def refuse_scaling(self, groups: Sequence[StateDict], written: Sequence[LearningRate], step: int) -> None:
        """Raise if a rate is multiplied by the same number in two steps in a row. Call it before `collect`.

        That is for a run without a chosen schedule, where the user may mean the factors to compound, or not.
        """
        for index, (group, old) in enumerate(zip(groups, written, strict=False)):
            if is_edited(group["lr"], old) and old and group["lr"] != old:
                ratio = float(group["lr"]) / float(old)
                last_step, last_ratio = self._ratios.get(index, (step, 0.0))
                if step == last_step + 1 and math.isclose(ratio, last_ratio, rel_tol=1e-12):
                    raise SurestepError(
                        f"Your code multiplies the learning rate of group {index} by {ratio:g} in every step. Set "
                        "lr_scheduler to constant if the factors should compound, or to linear if each should scale "
                        "the learning rate that the default linear decay gives for that step."
                    )
                self._ratios[index] = step, ratio

    def replace_by_schedule(self) -> None:
        """Forget the rates, since the schedule now writes its own."""
        self._steps_replaced.update(self.by_group.keys())
        self.by_group = {}

    def check_before_update(self) -> None:
        """Raise if the schedule has replaced a rate that was set once, and so was meant to last.

        Code that sets the rate step after step, as a warm-up of its own does, may leave it to the schedule later.
        """
        for index in [index for index in self._steps_replaced if index not in self.by_group]:
            if self._steps_replaced[index] == 1:
                raise SurestepError(
                    f"Your code has set the learning rate of group {index} once, but the schedule computes a new one "
                    "for every step, and would overwrite yours. Set lr_scheduler to constant, without a warm-up, to "
                    "keep yours. Or set the learning rate in every on_step_start."
                )
            del self._steps_replaced[index]

    def state_dict(self, peak_lrs: Sequence[LearningRate]) -> StateDict:
        """Return the entries for the schedule's state. There are none if the user's code has set no rate."""
        if not (self.by_group or self._steps_replaced):
            return {}
        rates = {index: [*rate, float(peak_lrs[index])] for index, rate in self.by_group.items()}
        return {"user_rates": rates, "steps_replaced": dict(self._steps_replaced)}

    def load_state_dict(self, state: StateDict, peak_lrs: Sequence[LearningRate]) -> None:
        """Restore the rates, except of a group whose peak rate the user has changed since: the new one applies."""
        self._steps_replaced = Counter(state.get("steps_replaced", {}))
        self.by_group = {
            index: UserRate(lr, factor)
            for index, (lr, factor, peak_lr) in state.get("user_rates", {}).items()
            if index < len(peak_lrs) and float(peak_lrs[index]) == peak_lr
        }


def is_edited(current: LearningRate, written: LearningRate) -> bool:
    """Return whether a group's `current` rate was assigned, or changed in place, since it was `written`."""
    if type(written) is float:
        return current is not written
    if current is written:
        return getattr(written, "_version", 0) > 0
    # Loading an optimizer's own state, as Accelerate does, copies a tensor or a NumPy number.
    return bool(current != written)


def make_rate(lr: float, like: LearningRate) -> LearningRate:
    """Return `lr` as a new object, which is a tensor if `like` is one."""
    return like * 0 + lr
