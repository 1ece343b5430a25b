"""Refuses a training set if the limit on the length of examples takes too many of its answers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...errors import SurestepError
from .examples import Cut

_MAX_LOST_ANSWERS = 0.05  # The share of a training set's records whose answers may be lost to the length limit.


@dataclass(frozen=True)
class LengthLimit:
    """The option that limits the length of a task's answers."""

    option: str
    value: int
    is_given: bool  # Whether the user has chosen the limit or the truncation, and so accepts that answers are cut.
    largest: int  # The model cannot take a higher limit.
    other_way_out: str = ""  # A sentence for the error, on what to do if the limit cannot be raised.

    @property
    def reason(self) -> str:
        return f"since their answer lies beyond {self.option} {self.value}"

    def check_answers(self, name: str, records: np.ndarray, place_of_record: Callable[[int], str]) -> None:
        """Raise an error with the length that would serve. `records` is the `RECORD_TABLE` of the data `name`."""
        is_lost = records["cut"] == Cut.WHOLE_ANSWER
        problem, other_way_out = "an answer that lies beyond", self.other_way_out
        if is_lost.mean() <= _MAX_LOST_ANSWERS and not self.is_given:
            is_lost = records["cut"] >= Cut.END_OF_ANSWER
            problem = "an answer that is truncated by"
            other_way_out = f"To train on the truncated answers, give --{self.option} {self.value}."
        if is_lost.mean() <= _MAX_LOST_ANSWERS:
            return
        lengths = np.sort(np.where(records["cut"] >= Cut.END_OF_ANSWER, records["full_length"], 0))
        for_most = lengths[len(lengths) - 1 - math.floor(_MAX_LOST_ANSWERS * len(lengths))]
        if lengths[-1] <= self.largest:
            serves = f"--{self.option} {lengths[-1]} would keep all answers complete"
        else:
            serves = f"The longest record needs {lengths[-1]} tokens, but the model reads at most {self.largest}"
        if for_most < lengths[-1] and for_most <= self.largest:
            serves += f", and --{self.option} {for_most} would keep {1 - _MAX_LOST_ANSWERS:.0%} of the answers complete"
        raise SurestepError(
            f"{is_lost.sum():,} of the {len(records):,} records of {name} have {problem} {self.option} {self.value}, "
            f"the first at {place_of_record(int(is_lost.argmax()))}. {serves}. {other_way_out}".strip()
        )
