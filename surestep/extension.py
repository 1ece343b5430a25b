"""The parts of the engine that tasks and commands may use without a Trainer.

tasks/, cli/ and replay/ import these names from here, and never from the engine's own packages. What needs a Trainer
is on `trainer.runtime`. This module imports torch, so code that `--help` runs imports it inside a function.
"""

from pathlib import Path

from .backend import Ranks
from .backend.launcher_config import ConfigConflict
from .backend.ranks import free_port, leave_together
from .data.containers import get_fields, is_dataclass_like, map_tensors, to_device
from .data.datasets import named_sets
from .data.hashing import content_hash
from .data.loss_weights import IGNORE_INDEX
from .data.mix import Mix, weights_by_name
from .data.plan import DUMMY, LossWeights, MicroBatch, Step
from .data.preview import decode_with_brackets
from .data.skipped_steps import SkippedSteps
from .data.stream import is_stream
from .loop.meter import GRAD_NORM
from .loop.objective import SKIP_UPDATE
from .optim.schedules import plateau_arguments
from .replay_loop import AfterStep, Replay
from .run.folder import RunFolder
from .run.launch import Launch
from .run.mirror import MirroredRun
from .run.provenance import versions
from .run.resume import TRAINED_WITH
from .run.spec import COMPUTING, device_name
from .state import Progress
from .storage.remote import Remote
from .storage.run_directory import Record, RunDirectory

__all__ = [
    "COMPUTING",
    "DUMMY",
    "GRAD_NORM",
    "IGNORE_INDEX",
    "SKIP_UPDATE",
    "TRAINED_WITH",
    "AfterStep",
    "ConfigConflict",
    "Launch",
    "MicroBatch",
    "Mix",
    "Ranks",
    "Replay",
    "SkippedSteps",
    "Step",
    "LossWeights",
    "get_fields",
    "content_hash",
    "device_name",
    "free_port",
    "is_dataclass_like",
    "is_stream",
    "leave_together",
    "map_tensors",
    "named_sets",
    "plateau_arguments",
    "read_stored_run",
    "to_device",
    "versions",
    "weights_by_name",
    "decode_with_brackets",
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


IGNORED = IGNORE_INDEX  # SHIM
Weights = LossWeights  # SHIM
attributes = get_fields  # SHIM
has_attributes = is_dataclass_like  # SHIM
with_brackets = decode_with_brackets  # SHIM
