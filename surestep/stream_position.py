"""The records that say where a run stands in its training stream.

Checkpoints store them under "stream position", and torch loads them with `weights_only=True`. So they consist of plain
dicts and tuples, and their keys must not change.
"""

from typing import NotRequired, TypedDict

from .user_types import StateDict

# The start of a pass: its epoch, the number of steps before it, and the hash of its first step's examples.
PassStart = tuple[int, int, str]

# Where one loader worker stands in its part of the current pass, under `stream_sharding: own`.
WorkerPosition = TypedDict(
    "WorkerPosition",
    {
        "shares": int,  # The number of steps that it has read examples for.
        "state": StateDict | None,  # The last usable `state_dict()` of its copy of the stream, if there is one.
        "state at": NotRequired[int],  # The value of "shares" when that state was taken.
        "opening": NotRequired[str],  # The hash of its examples for the first of those steps.
    },
)


class RankPosition(TypedDict):
    """Where one rank stands in its part of the current pass, under `stream_sharding: own`."""

    places: dict[int, WorkerPosition]  # By the worker's id.
    last_worker: int  # The worker that has read the last step, or -1 at the start of a pass.
    has_ended: NotRequired[bool]  # Whether that step was the last of its pass.


class StreamPosition(TypedDict):
    """The place from which a resume reads a stream. It may lie before the checkpoint's step."""

    epoch: int  # The pass over the stream, counted from 0.
    drawn: int  # The number of the run's steps before this place.
    state: StateDict | None  # The stream's own `state_dict()`. Without one, the place is the start of the pass.
    began: NotRequired[PassStart | None]  # Without a state, the last pass that had begun.

    # Under `stream_sharding: own`, a step carries this rank's position, and a checkpoint holds those of all ranks.
    mine: NotRequired[RankPosition]
    ranks: NotRequired[list[RankPosition]]
    workers: NotRequired[int]  # The number of loader workers on each rank.


def start_of_pass(epoch: int, steps_before: int) -> StreamPosition:
    """Return the position at the start of the pass `epoch`, which follows `steps_before` steps of the run."""
    return {"epoch": epoch, "drawn": steps_before, "state": None}
