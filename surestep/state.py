"""The two states that every part of a run shares: how far it has come, and what it has been asked to do."""

import math
from collections.abc import Mapping
from typing import Any

# Requests. Any one rank may make them, and all ranks then act on them at the same step.
STOP, FINISH, SAVE, SAVE_FAILED, RESTORE_LOSS_SCALE = 1, 2, 4, 8, 16


def crosses(before: float, after: float, interval: float) -> bool:
    return math.floor(after / interval + 1e-9) > math.floor(before / interval + 1e-9)


class Progress:
    """Owns the step, the epoch, the place in a stream and the latest figures. Users hold on to both dicts."""

    def __init__(self) -> None:
        self.train_state: dict[str, Any] = {"step": 0, "epoch": 0.0}
        self.figures: dict[str, float] = {}
        self.stream_position: Any = None
        self.evaluated_at = -1  # The step of the eval figures.
        self.logged_at: dict[str, int] = {}  # The step of each figure that this launch has logged.
        self._previous_epoch = 0.0

    @property
    def step(self) -> int:
        return self.train_state["step"]

    @property
    def epoch(self) -> float:
        return self.train_state["epoch"]

    def advance(self, step: int, epoch: float, stream_position: Any = None) -> None:
        self._previous_epoch = self.epoch
        self.train_state.update(step=step, epoch=epoch)
        self.stream_position = stream_position

    def is_due(self, strategy: str, steps: int, epochs: float) -> bool:
        """Whether the step that was just done ends an interval of so many steps or epochs."""
        if strategy == "epoch":
            return crosses(self._previous_epoch, self.epoch, epochs)
        return strategy == "step" and self.step % steps == 0

    def is_of_these_weights(self, figure: str) -> bool:
        """An eval of an earlier step is not. A test is of the best weights."""
        if figure.startswith("eval/"):
            return self.logged_at.get(figure, self.evaluated_at) == self.step
        return not figure.startswith(("test/", "other/"))

    def state_dict(self) -> dict[str, Any]:
        """Without the place in a stream, which can hold tensors and is saved apart."""
        return {**self.train_state, "figures": dict(self.figures), "evaluated_at": self.evaluated_at}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.advance(state["step"], state["epoch"])
        for figure in [each for each in self.figures if each.startswith(("eval/", "test/"))]:
            del self.figures[figure]  # They are of other weights.
        self.figures.update(state["figures"])
        self.logged_at.clear()
        self.evaluated_at = state["evaluated_at"]


class Requests:
    """Owns what has been asked of the loop, and the reason for a stop."""

    def __init__(self) -> None:
        self.mine: set[int] = set()  # A set, so that a signal handler or a thread can add to it at any moment.
        self.agreed = 0  # The bits of all ranks, as of the last exchange.
        self.reason = ""

    def stop(self, reason: str, finished: bool = False) -> None:
        self.reason = self.reason or reason
        self.mine.update((STOP, FINISH) if finished else (STOP,))

    def clear(self) -> None:
        self.mine.clear()
        self.agreed = 0
        self.reason = ""
