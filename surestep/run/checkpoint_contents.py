"""Lists what a checkpoint holds beside the model and the optimizers, and who saves and loads each part.

Each part is a `CheckpointPart(file, key, save, load)`. If the key is None, `save` returns a dict whose own keys go into
the file. The keys are part of the on-disk format, and `CheckpointState` in storage/records.py describes those of
state.json.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from ..checkpoint.manager import CheckpointPart
from ..checkpoint.reshard import load_sharded, save_unsharded
from ..data.sharded_stream import ShardedPlan
from ..storage.checkpoints import CALLBACKS_FILE, STATE_FILE
from ..storage.records import AdoptedOptions, MeterState, ProbeRecord
from ..stream_position import StreamPosition
from ..user_types import StateDict
from .finish import RunFinalizer
from .spec import RunSpec


class Meter(Protocol):
    """The part of the loop that accumulates the training metrics."""

    def state_dict(self) -> MeterState: ...

    def load_state_dict(self, state: MeterState, /) -> None: ...


class Stateful(Protocol):
    """A part whose state is a dict, such as the Trainer's callbacks, whose states are stored together."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict, /) -> None: ...


def build_checkpoint_parts(
    finalizer: RunFinalizer,
    spec: RunSpec,
    meter: Meter,
    callbacks: Stateful,
    adopted: AdoptedOptions,
    probe_losses: Callable[[], ProbeRecord | None],
    loss_counts: Stateful,
) -> list[CheckpointPart]:
    """Return the parts of a Trainer's checkpoints, in the order in which they are saved and loaded.

    Args:
        finalizer: It knows the run's directory and progress, and whether the run finishes at the current step.
        spec: It describes what is trained: the options, the model, the optimizers and the data.
        meter: It holds the training metrics since they were last logged.
        callbacks: The Trainer's callbacks.
        adopted: The options that came from a DeepSpeed file or from the launcher, and not from the user's flags.
        probe_losses: It computes the losses of the fixed batches, by which a resume recognizes the user's code.
        loss_counts: It knows what the user's loss is the mean of.
    """
    folder = finalizer.folder
    progress = folder.progress
    backend = spec.backend
    pipeline = spec.data_pipeline

    def save_stream_position() -> StreamPosition | None:
        """Return where a resume starts to read a streaming dataset."""
        if isinstance(pipeline.plan, ShardedPlan):  # Each rank reads its own part of the stream.
            return pipeline.plan.gather_positions(progress.stream_position)
        return progress.stream_position

    def load_stream_position(position: StreamPosition | None) -> None:
        progress.stream_position = position

    save_callbacks = partial(save_unsharded, backend, callbacks.state_dict)
    load_callbacks = partial(load_sharded, backend, callbacks.load_state_dict)
    return [
        # Which parameters train. `CheckpointManager` loads this part itself, since it must precede the optimizers.
        CheckpointPart(STATE_FILE, "trained", backend.trainable.state_dict),
        CheckpointPart(STATE_FILE, None, progress.state_dict, progress.load_state_dict),
        CheckpointPart(STATE_FILE, "meter", meter.state_dict, meter.load_state_dict),
        # The optimizers' hyperparameters that have changed during training.
        CheckpointPart(STATE_FILE, None, spec.settings.state_dict, spec.settings.load_state_dict),
        CheckpointPart(CALLBACKS_FILE, None, save_callbacks, load_callbacks),
        CheckpointPart(CALLBACKS_FILE, "stream position", save_stream_position, load_stream_position),
        CheckpointPart(STATE_FILE, None, spec.state_dict, spec.load_state_dict),
        CheckpointPart(STATE_FILE, None, loss_counts.state_dict, loss_counts.load_state_dict),
        # The device, thread count and so on, which the `bitwise` option's bit-identical results depend on.
        CheckpointPart(STATE_FILE, None, spec.conditions.state_dict, spec.conditions.load_state_dict),
        # The rest have no loader. They are read while the Trainer is built, or while the resume is planned.
        CheckpointPart(STATE_FILE, None, lambda: folder.lineage.stamp()),  # Says which run wrote the checkpoint.
        CheckpointPart(STATE_FILE, "task", lambda: folder.launch.task_state),  # Such as a classifier's labels.
        CheckpointPart(STATE_FILE, "ending", finalizer.ending),  # How the run finishes, if it does at this step.
        CheckpointPart(STATE_FILE, "eval_data", spec.eval_fingerprints),
        CheckpointPart(STATE_FILE, "probe", probe_losses),
        CheckpointPart(STATE_FILE, "adopted", lambda: adopted),
        CheckpointPart(STATE_FILE, "batch_size", lambda: pipeline.sizes.batch_size),
        CheckpointPart(STATE_FILE, "identity", spec.identity),  # What a resume must not change, such as tensor shapes.
        CheckpointPart(STATE_FILE, "layout", backend.layout),  # The parallel setup, such as the number of ranks.
    ]
