"""Builds an existing run's Trainer again in a scratch directory, so that its steps can be rerun ("replayed").

`explain`, `verify` and `fork` use this. A "launch" is one start of a run, the first or a resume, and each may have had
different options. So the run's steps are divided into "segments" with the same options, and each segment is replayed by
a Trainer with those options. A replay passes from one segment to the next through a checkpoint in the scratch
directory, just as the run did.
"""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ..config import Config
from ..config.secrets import matches_redacted, redact
from ..engine import Trainer
from ..errors import SurestepError
from ..extension import AfterStep, Ranks, Replay
from ..messages import hide_info
from ..replay.scratch import copy_latest_checkpoint, copy_with_links, step_of_checkpoint
from ..storage import checkpoints, files, trained_inputs
from ..storage.history import MetricsByStep, RunHistory, Segment
from ..storage.records import LaunchRecord
from .build import build_scratch_trainer, command_scratch_directory
from .relaunch import build_request, get_launch_options, pin_global_batch_size

# A replay leaves out the Trainer's options whose names start like this. They change no step and no logged metric.
_IRRELEVANT_PREFIXES = (
    "mirror", "log_to", "tb_logdir", "progress", "wandb_", "save_", "snapshot_step", "keep_every_best", "time_limit",
    "profile_steps", "sanity_eval",
)  # fmt: skip
# A DeepSpeed config file can change these options. A replay without DeepSpeed needs their values after that change.
_SET_BY_DEEPSPEED = ("mixed_precision", "optimizer_args", "lr_scheduler_args")


def join_ranks_and_read_run(path: Path) -> tuple[Ranks, RunHistory]:
    """Set up the process group, and read the history of the run at `path`.

    Rank 0 reads it and broadcasts it, because the run may still be training, and all ranks must see the same state.
    """
    ranks = Ranks(Config())
    return ranks, ranks.on_rank0(lambda: RunHistory(path))


class Rebuilder:
    """Builds and replays the Trainers of one run. All ranks use it together. Get one from `open_rebuilder`.

    Attributes:
        scratch: The scratch directory.
        folder: The work_dir of these Trainers, inside the scratch directory.
        segments: The run's segments. Neighbours that have the same options are merged.
        metrics_by_step: The metrics that the replays have logged, by step.
        causes: Possible causes of a difference between a replay and the run. Each says that the source file of the task
            (the function that builds the model and the datasets) has changed.
    """

    def __init__(self, history: RunHistory, flags: Sequence[str], ranks: Ranks, scratch: Path) -> None:
        self.history = history
        self.ranks = ranks
        self.scratch = scratch
        self.folder = scratch / "run" / history.path.resolve().name  # A model card shows this name.
        self.segments = _merge_segments(history.segments)
        self.metrics_by_step: MetricsByStep = {}
        self.causes: list[str] = []
        self._flags = flags
        self._trainer: Trainer | None = None
        self._trainer_options: dict[str, object] = {}
        ranks.on_rank0(self._copy_trained_inputs)

    def segment_of(self, step: int) -> Segment:
        """Return the segment that holds `step`."""
        return next(segment for segment in self.segments if step <= segment.end)

    def copy_checkpoint(self, up_to: int) -> Path | None:
        """Copy the run's newest checkpoint of step `up_to` or earlier into `folder`. Return None if there is none."""
        return self.ranks.on_rank0(lambda: copy_latest_checkpoint(self.history, up_to, self.folder))

    def trainer_for(self, segment: Segment, checkpoint: Path | None) -> Trainer:
        """Return a Trainer with the segment's options, which is to start from `checkpoint` or else from the beginning.

        The previous Trainer is reused if it has the same options, and a checkpoint is going to reset its state.
        """
        self.ranks.on_rank0(lambda: self._delete_other_checkpoints(checkpoint))
        options = _get_replay_options(segment.launch)
        torch.set_num_threads(segment.launch["threads"])  # Floating-point sums on a CPU depend on the thread count.
        if checkpoint and self._trainer is not None and self._trainer_options == options:
            return self._trainer

        self._trainer = None
        gc.collect()  # The previous Trainer may fill the GPU.
        request = build_request(options, self._flags, self.folder, segment.launch)
        if request.command.dry_run:
            raise SurestepError("--dry_run cannot be used with this command. Leave it out.")
        # The task must make the same decisions as in the original run, such as its list of labels. A launch records
        # them under "decided", but without the long entries, so those come from the newest checkpoint.
        newest_task_state = self.history.newest_state.get("task") or {}
        request.replayed_state = newest_task_state | segment.launch["decided"]
        self._trainer = build_scratch_trainer(request, self.folder)
        self._trainer_options = options
        self._check_task_file(segment.launch, self._trainer.runtime.task_file)
        return self._trainer

    @contextmanager
    def replaying(
        self, checkpoint: Path | None, step: int, after: AfterStep | None = None, **settings: bool
    ) -> Iterator[Replay]:
        """Yield a replay that is ready to run up to `step`, with the options that this step had.

        It starts from `checkpoint`, or from the beginning if that is None. Any segments with other options that lie in
        between are replayed first, with `after` called after each of their steps. `settings` are passed to `Replay`.
        """
        while True:
            segment = self.segment_of(min(step, step_of_checkpoint(checkpoint) + 1))
            replay = Replay(self.trainer_for(segment, checkpoint), self.folder, self.metrics_by_step, **settings)
            with replay.entered():
                replay.begin(checkpoint)
                if step <= segment.end:
                    yield replay
                    return
                replay.run_to(int(segment.end), after=after)
                checkpoint = replay.save()
            del replay  # Otherwise its Trainer would stay in memory while the next one is built.

    def _copy_trained_inputs(self) -> None:
        """Give the replays the run's lists of trained inputs, by which a fork has chosen what it evaluates."""
        source = self.history.path / trained_inputs.FOLDER
        if source.is_dir():
            copy_with_links(source, self.folder / trained_inputs.FOLDER)

    def _delete_other_checkpoints(self, checkpoint: Path | None) -> None:
        """Leave only `checkpoint` in `folder`, since a task and its Trainer read the newest one that they find."""
        for other in set(checkpoints.list_checkpoints(self.folder)) - {checkpoint}:
            files.delete(other)

    def _check_task_file(self, launch: LaunchRecord, task_file: str | None) -> None:
        """Add to `causes` if the task's source file differs from the copy that was saved at the launch."""
        # A forked run also lists its parent's launches. Their copies are in the parent's directory, so skip those.
        is_own_launch = any(own["time"] == launch["time"] for own in self.history.record.get("launches", []))
        stored_copy = self.history.path / (launch.get("task_file") or "")
        if not (is_own_launch and task_file and stored_copy.is_file()):
            return
        source = redact(Path(task_file).read_text("utf-8", "replace"))
        change = f"{task_file} differs from its saved copy {stored_copy}"
        if not matches_redacted(redact(stored_copy.read_text("utf-8")), source) and change not in self.causes:
            self.causes.append(change)


@contextmanager
def open_rebuilder(history: RunHistory, flags: Sequence[str], ranks: Ranks, beside: Path) -> Iterator[Rebuilder]:
    """Yield a `Rebuilder` whose scratch directory is next to `beside`. `flags` override the run's stored options.

    Informational messages are hidden inside the block, and torch's thread count is restored after it.
    """
    thread_count = torch.get_num_threads()
    try:
        with command_scratch_directory(beside, ranks) as scratch, hide_info():
            yield Rebuilder(history, flags, ranks, scratch)
    finally:
        torch.set_num_threads(thread_count)


def _merge_segments(segments: Sequence[Segment]) -> list[Segment]:
    merged: list[Segment] = []
    for segment in segments:
        if merged and _get_replay_options(segment.launch) == _get_replay_options(merged[-1].launch):
            merged[-1] = replace(merged[-1], end=segment.end)
        else:
            merged.append(segment)
    return merged


def _get_replay_options(launch: LaunchRecord) -> dict[str, object]:
    """Return the options that repeat a launch's steps with the current number of processes."""
    sizes = launch["sizes"]
    options = pin_global_batch_size(get_launch_options(launch), sizes)
    if options.get("batch_size") == "auto" and sizes:
        options["batch_size"] = sizes["batch_size"]

    is_single_process = os.environ.get("WORLD_SIZE", "1") == "1"
    # "layout" describes the launch's parallel setup in words, starting with its number of processes.
    if is_single_process and not launch["layout"].startswith("1 process"):
        # A distributed run is replayed on one process, without its sharding.
        options |= {name: launch["config"][name] for name in _SET_BY_DEEPSPEED if name in options}
        options = {name: value for name, value in options.items() if not name.startswith(("deepspeed", "fsdp"))}
    return {name: value for name, value in options.items() if not _is_irrelevant(name)}


def _is_irrelevant(option: str) -> bool:
    return option == "push_to_hub" or (option in Config.model_fields and option.startswith(_IRRELEVANT_PREFIXES))
