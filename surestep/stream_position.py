"""The records that say how far a run has read its training set, if that is a stream (an iterable dataset).

A "pass" is one iteration over the stream, which is an epoch. With the option `stream_sharding: own`, the stream shards
itself, so every DataLoader worker of every rank reads its own part and has its own position.

Checkpoints store these under "stream position", and torch loads them with `weights_only=True`. So they consist of plain
dicts and tuples, and their keys must not change.
"""

from typing import Any, NotRequired, TypedDict

from .user_types import StateDict

# The start of a pass: its epoch, the number of steps before it, and the hash of its first step's examples.
PassStart = tuple[int, int, str]

# The kind and the state of each random generator that a stream keeps for itself. See data/generators.py.
GeneratorStates = dict[str, tuple[str, Any]]

# Where one loader worker stands in its part of the current pass, under `stream_sharding: own`.
WorkerPosition = TypedDict(
    "WorkerPosition",
    {
        "shares": int,  # The number of steps that this worker has read examples for.
        "state": StateDict | None,  # The last usable `state_dict()` of its copy of the stream, if there is one.
        "state at": NotRequired[int],  # That number of steps ("shares") when "state" was taken.
        "opening": NotRequired[str],  # The hash of the first examples that it read in this pass.
        "generators": NotRequired[GeneratorStates],  # As they were when "state" was taken, or else when the pass began.
    },
)


class RankPosition(TypedDict):
    """Where one rank stands in its part of the current pass, under `stream_sharding: own`."""

    places: dict[int, WorkerPosition]  # The position of each of this rank's workers, by the worker's id.
    last_worker: int  # The worker that has read the last step, or -1 at the start of a pass.
    has_ended: NotRequired[bool]  # Whether that step was the last of its pass.
    generators: NotRequired[GeneratorStates]  # If it was: the states in which the next pass finds them.


class StreamPosition(TypedDict):
    """The position from which a resume reads a stream. It may lie before the checkpoint's step."""

    epoch: int  # The pass over the stream, counted from 0.
    drawn: int  # The number of training steps whose examples come before this position.
    state: StateDict | None  # The stream's own `state_dict()`. Without one, the position is the start of the pass.
    # Only if "state" is None: how the latest pass began. A resume checks that the stream begins the same way again.
    began: NotRequired[PassStart | None]
    generators: NotRequired[GeneratorStates]  # The states of the stream's own generators at this position.

    # The keys below exist only under `stream_sharding: own`.
    mine: NotRequired[RankPosition]  # While training: this rank's position.
    ranks: NotRequired[list[RankPosition]]  # In a checkpoint: the positions of all ranks.
    workers: NotRequired[int]  # The number of loader workers on each rank.


def start_of_pass(epoch: int, steps_before: int) -> StreamPosition:
    """Return the position at the start of the pass `epoch`, which follows `steps_before` steps of the run."""
    return {"epoch": epoch, "drawn": steps_before, "state": None}
