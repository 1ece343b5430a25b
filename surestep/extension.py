"""The parts of the engine that tasks and commands may use without a Trainer.

tasks/, cli/ and replay/ import these names from here, and never from the engine's own packages. What needs a Trainer
is on `trainer.runtime`. This module imports torch, so code that `--help` runs imports it inside a function.
"""

from pathlib import Path

from .backend import Ranks
from .backend.launcher_config import ConfigConflict
from .backend.ranks import free_port, leave_together
from .data.batches import IGNORED, with_brackets
from .data.containers import attributes, has_attributes, map_tensors, to_device
from .data.datasets import named_sets
from .data.hashing import content_hash
from .data.mix import Mix, weights_by_name
from .data.plan import DUMMY, MicroBatch, SkippedSteps, Step, Weights
from .data.stream import is_stream
from .optim.schedules import plateau_arguments
from .run.folder import RunFolder
from .run.launch import Launch
from .run.mirror import MirroredRun
from .run.resume import TRAINED_WITH
from .state import Progress
from .storage.remote import Remote
from .storage.run_directory import Record, RunDirectory

__all__ = [
    "DUMMY",
    "IGNORED",
    "TRAINED_WITH",
    "ConfigConflict",
    "Launch",
    "MicroBatch",
    "Mix",
    "Ranks",
    "SkippedSteps",
    "Step",
    "Weights",
    "attributes",
    "content_hash",
    "free_port",
    "has_attributes",
    "is_stream",
    "leave_together",
    "map_tensors",
    "named_sets",
    "plateau_arguments",
    "read_stored_run",
    "to_device",
    "weights_by_name",
    "with_brackets",
]


def read_stored_run(launch: Launch, trains: bool) -> tuple[Record, Record]:
    """Look up the run that `launch` would resume, in its work_dir and its mirror. All ranks call this together.

    A launch that `trains` must be allowed to write to the mirror. Returns the state.json of the checkpoint, and the
    run's run.json, of which only rank 0 gets the content. Both are empty for a new run.
    """
    config = launch.options.config
    folder = RunFolder(launch, Progress())
    records: list[Record] = []

    def check_mirror() -> None:
        directory = RunDirectory(Path(config.work_dir))
        if config.mirror:
            mirror = MirroredRun(Remote(config.mirror), config)
            folder.mirrors.append(mirror)
            mirror.check(directory, config.resume, folder.overwrites, trains=trains)
            records.append(mirror.record)
        records.append(directory.record)

    launch.ranks.on_rank0(check_mirror)
    state = folder.stored_state(config.resume)
    return state, next((record for record in records if record), {})
