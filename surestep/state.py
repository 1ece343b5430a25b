"""The two pieces of state that every part of a run shares: its progress, and requests to stop or save."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

from .stream_position import StreamPosition
from .user_types import StateDict

# The requests are bit flags. A single rank may set one, and every rank's training loop acts on it at the same step.
STOP = 1  # Stop after the current step, with a checkpoint.
FINISH = 2  # Together with STOP: count the run as finished, and save the final model.
SAVE = 4  # Save a checkpoint after the current step.
SAVE_FAILED = 8  # A background save has failed, and every rank must raise its error.
TIMED_SAVE = 16  # Save a checkpoint, since `save_minutes` have passed.


def crosses_multiple(before: float, after: float, interval: float) -> bool:
    """Return whether going from `before` to `after` reaches a new multiple of `interval`, allowing for rounding."""
    return math.floor(after / interval + 1e-9) > math.floor(before / interval + 1e-9)


class TrainState(TypedDict):
    """The number of steps and epochs that are done. Users see it as `trainer.train_state`."""

    step: int
    epoch: float


class Progress:
    """How far the run has come: its step and epoch, its position in a stream, and its latest metrics.

    Users keep references to the dicts of the step and of the metrics, so those are updated in place, never replaced.
    """

    def __init__(self) -> None:
        self.train_state: TrainState = {"step": 0, "epoch": 0.0}
        self.figures: dict[str, float] = {}  # The latest value of each metric.
        self.stream_position: StreamPosition | None = None  # Where a resume would start reading an iterable dataset.
        self.evaluated_at = -1  # The step of the last evaluation on the validation set.
        self.logged_at: dict[str, int] = {}  # For each metric logged since the last resume, the step of its value.
        self._previous_epoch = 0.0

    @property
    def step(self) -> int:
        """The number of steps that are done."""
        return self.train_state["step"]

    @property
    def epoch(self) -> float:
        """The number of epochs that are done, with the fraction of the current one."""
        return self.train_state["epoch"]

    def advance(self, step: int, epoch: float, stream_position: StreamPosition | None = None) -> None:
        """Record that `step` is done."""
        self._previous_epoch = self.epoch
        self.train_state["step"] = step
        self.train_state["epoch"] = epoch
        self.stream_position = stream_position

    def is_due(self, strategy: str, steps: int, epochs: float) -> bool:
        """Return whether an action that runs every `steps` steps or `epochs` epochs, as `strategy` says, is now due."""
        if strategy == "epoch":
            return crosses_multiple(self._previous_epoch, self.epoch, epochs)
        return strategy == "step" and self.step % steps == 0

    def current_metrics(self) -> dict[str, float]:
        """Return the metrics that describe the model's current weights.

        That leaves out evaluations of earlier steps, test metrics (which are measured with the best weights), and
        "other/" metrics (which are evaluations of other data or of loaded weights).
        """
        return {name: value for name, value in self.figures.items() if self._is_current(name)}

    def _is_current(self, metric: str) -> bool:
        if metric.startswith("eval/"):
            return self.logged_at.get(metric, self.evaluated_at) == self.step
        return not metric.startswith(("test/", "other/"))

    def state_dict(self) -> StateDict:
        """Return the entries for state.json. The stream position may hold tensors, so it is not among them."""
        return {**self.train_state, "figures": dict(self.figures), "evaluated_at": self.evaluated_at}

    def load_state_dict(self, state: StateDict) -> None:
        self.advance(state["step"], state["epoch"])
        # The evaluation and test metrics so far describe weights that the checkpoint replaces.
        for name in list(self.figures):
            if name.startswith(("eval/", "test/")):
                del self.figures[name]
        self.figures.update(state["figures"])
        self.logged_at.clear()
        self.evaluated_at = state["evaluated_at"]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Restore the progress exactly on exit, including what a checkpoint does not hold."""
        saved = copy.deepcopy(self)
        try:
            yield
        finally:
            self.train_state.update(saved.train_state)
            self.figures.clear()
            self.figures.update(saved.figures)
            self.stream_position = saved.stream_position
            self.evaluated_at = saved.evaluated_at
            self.logged_at = saved.logged_at
            self._previous_epoch = saved._previous_epoch


class Requests:
    """What hooks, signal handlers and background threads have asked the loop to do. Ranks exchange them each step."""

    def __init__(self) -> None:
        # This rank's own flags. It is a set, so that a signal handler or a thread can safely add to it at any moment.
        self.local: set[int] = set()
        self.agreed = 0  # The union of all ranks' flags, as of the last step's exchange.
        self.reason = ""  # The first reason that this rank was given for a stop.

    def stop(self, reason: str, finished: bool = False) -> None:
        """Ask the loop to stop after the current step, and with `finished` to count the run as finished."""
        self.reason = self.reason or reason
        # Both flags are set in one call, so that the loop never sees one without the other.
        self.local.update((STOP, FINISH) if finished else (STOP,))

    def clear(self) -> None:
        """Drop all requests."""
        self.local.clear()
        self.agreed = 0
        self.reason = ""
