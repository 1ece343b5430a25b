"""`surestep fork RUN NEW`, which starts a new run from another run's first steps, with changed options.

First the new directory is made. It gets a checkpoint of the step to fork at, and the parent's log and best model
(best/) up to that step. If the parent has no checkpoint of that step, its steps are rerun ("replayed") from an earlier
one. Then a Trainer with the parent's options and the user's flags resumes from there. If that Trainer fails to start,
the directory is removed again. Running the same command again later continues the fork.

A "launch" is one start of a run, the first or a resume, as its run.json records it. A "segment" is the range of steps
that one launch trained.
"""

import json
import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..config import Config
from ..config.secrets import HIDDEN, redact
from ..engine import Trainer
from ..errors import SurestepError
from ..extension import Ranks, SkippedSteps
from ..messages import WrappedLogger, list_names
from ..replay.causes import find_data_changes, find_environment_changes, guess_unrecorded_changes
from ..replay.compare_logs import ROUNDING_TOLERANCE, compare_logs, find_largest_difference
from ..replay.scratch import copy_with_links, step_of_checkpoint
from ..storage import checkpoints, files, trained_inputs
from ..storage.history import RunHistory
from ..storage.lineage import Lineage
from ..storage.records import FORMAT, ForkOrigin, extract_spec
from ..storage.run_directory import RUN_FILE, RunDirectory, read_export_record
from .build import build_trainer
from .flags import Request
from .rebuild import Rebuilder, join_ranks_and_read_run, open_rebuilder
from .relaunch import build_training_request, enter_launch_directory, find_last_launch, get_launch_options, require_task
from .resume import resume

log = WrappedLogger(__name__)

# With its parent's values for these options, the fork would overwrite what the parent has uploaded.
NOT_INHERITED = ("mirror", "push_to_hub", "wandb_id", "wandb_name")
# The options that a fork cannot change, each with what to do instead.
_UNCHANGEABLE = {
    "resume": "Leave it out",
    "overwrite": "Leave it out",
    "gradient_accumulation_steps": "Give --global_batch_size to change the number of examples in a step",
}


def run(arguments: Namespace) -> int:
    ranks, parent = join_ranks_and_read_run(arguments.run)
    require_task(parent, "Give its Trainer a new work_dir, and one of this run's checkpoints as resume.")
    fork_dir = arguments.folders[1]
    users_directory = Path.cwd()
    with enter_launch_directory(parent, find_last_launch(parent), arguments.flags) as flags:
        if Path.cwd() != users_directory:
            fork_dir = users_directory / fork_dir
        request = _build_request(parent, flags, fork_dir)
        step = _choose_step(parent, request, arguments.step)

        required_step = None if arguments.step is None else step
        if ranks.on_rank0(lambda: _holds_this_fork(fork_dir, parent, required_step)):
            fork = ranks.on_rank0(lambda: RunHistory(fork_dir))
            if fork.record.get("launches"):
                return resume(fork, flags)
        else:
            _create_fork(parent, ranks, step, fork_dir, _list_secret_flags(parent, request))

        try:
            trainer = build_trainer(_adapt_request_to_step(request, parent, step))
            _check_can_continue(trainer, step)
            trainer.train()
        except Exception:
            if ranks.rank == 0 and not files.read_json(fork_dir / RUN_FILE).get("launches"):
                _remove_unstarted_fork(fork_dir, step)
            raise
    return 0


# The options and the step


def _build_request(parent: RunHistory, flags: list[str], fork_dir: Path) -> Request:
    """Return the options with which the parent was last started, overridden by the user's `flags`."""
    launch = find_last_launch(parent)
    parent_options = get_launch_options(launch)
    inherited = {name: value for name, value in parent_options.items() if name not in NOT_INHERITED}
    request = build_training_request(inherited, flags, fork_dir, launch)
    for name, advice in _UNCHANGEABLE.items():
        if name in request.given_options and request.given_options[name] != parent_options.get(name):
            raise SurestepError(f"{name} cannot be changed in a fork. {advice}.")
    if request.command.dry_run:
        raise SurestepError("--dry_run cannot be used with fork. Leave it out.")
    dropped = [name for name in NOT_INHERITED if parent_options.get(name) and name not in request.given_options]
    if dropped:
        log.warning(f"The fork does not inherit its parent's {list_names(dropped, 4)}. Give it its own, if needed.")
    return request


def _choose_step(parent: RunHistory, request: Request, requested_step: int | None) -> int:
    """Return the last step that the fork shares with its parent. The default is that of the newest checkpoint.

    If the fork's `skip_steps` names a step that the parent has trained, the fork begins before that step.
    """
    if requested_step is not None and requested_step > parent.last_step:
        raise SurestepError(f"step is {requested_step}, but {parent.path} has only reached step {parent.last_step}.")
    latest_step = parent.last_step if requested_step is None else requested_step
    skipped_by_fork = SkippedSteps(request.config.skip_steps)
    for segment in parent.segments_between(0, latest_step):
        parent_config = Config.model_validate({"skip_steps": segment.launch["config"].get("skip_steps", [])})
        skipped_by_parent = SkippedSteps(parent_config.skip_steps)
        newly_skipped = skipped_by_fork.first_not_in(skipped_by_parent, segment.start)
        if newly_skipped and newly_skipped <= min(latest_step, segment.end):
            log.info(f"The fork begins after step {newly_skipped - 1}, so that step {newly_skipped} can be skipped.")
            return newly_skipped - 1
    return max(parent.checkpoints, default=0) if requested_step is None else requested_step


def _adapt_request_to_step(request: Request, parent: RunHistory, step: int) -> Request:
    """Adapt the request to the step at which the fork begins.

    A fork at step 0 has no checkpoint to take the global batch size from, so the parent's is added to its options.
    """
    launch = find_last_launch(parent)
    if step > 0:
        return request

    sizes = launch.get("sizes")
    if request.config.global_batch_size or not sizes:
        return request
    step_size = {"global_batch_size": sizes["global_batch_size"], "gradient_accumulation_steps": None}
    return replace(request, config=request.config.changed(step_size), given_options=request.given_options | step_size)


# Making the fork's directory


def _holds_this_fork(fork_dir: Path, parent: RunHistory, step: int | None) -> bool:
    """Return whether the same command has made `fork_dir` before. Raise if a new fork cannot be made there."""
    directory = RunDirectory(fork_dir)
    origin = directory.record.get("forked_from", {})
    if origin.get("id") == parent.id and step in (None, origin["step"]):
        return True
    if fork_dir.is_file():
        raise SurestepError(f"{fork_dir} is a file. Give the fork a new directory.")
    if directory.record or directory.states or (fork_dir / files.METRICS_FILE).exists():
        raise SurestepError(f"{fork_dir} already holds a run. Give the fork a new directory.")
    if parent.path.resolve() in fork_dir.resolve().parents:
        raise SurestepError(
            f"{fork_dir} lies inside {parent.path}, which a fork must not change. Give a directory outside it."
        )
    return False


def _list_secret_flags(parent: RunHistory, request: Request) -> list[str]:
    """Return the flags for the parent's options that were not written down. A replay of its steps needs them too."""
    stored = get_launch_options(find_last_launch(parent))
    return [
        f"--{name}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for name, value in request.given_options.items()
        if HIDDEN in str(stored.get(name)) and not isinstance(value, dict)
    ]


def _create_fork(parent: RunHistory, ranks: Ranks, step: int, fork_dir: Path, secret_flags: list[str]) -> None:
    """Make `fork_dir` a run directory that holds the parent's state after `step`. Call it on all ranks."""
    if step and step not in parent.checkpoints:
        log.info(f"Replaying {parent.path} up to step {step}, which has no checkpoint.")
    # The scratch directory is made inside the fork's, so that its files can be moved there by renaming them.
    with open_rebuilder(parent, secret_flags, ranks, fork_dir / RUN_FILE) as rebuilder:
        checkpoint = _obtain_checkpoint(rebuilder, step) if step else None
        ranks.on_rank0(lambda: _write_fork(parent, step, checkpoint, rebuilder.folder, fork_dir))


def _obtain_checkpoint(rebuilder: Rebuilder, step: int) -> Path | None:
    """Put a checkpoint of `step` into the scratch directory, with the best weights so far if those still exist."""
    checkpoint = rebuilder.copy_checkpoint(step)
    start = step_of_checkpoint(checkpoint)
    rebuilder.ranks.on_rank0(lambda: _copy_best_model(rebuilder.history, start, rebuilder.folder))
    if start == step:
        return checkpoint
    return _replay_to_checkpoint(rebuilder, checkpoint, step)


def _copy_best_model(parent: RunHistory, up_to: int, directory: Path) -> None:
    """Copy the parent's best model as of step `up_to` into `directory`, from best/ or from snapshots/best_N."""
    exports = list(parent.path.glob("snapshots/best_*"))
    if "best" in parent.exports:
        exports.insert(0, parent.exports["best"])
    steps = {export: read_export_record(export).get("step", up_to + 1) for export in exports}
    candidates = [export for export in exports if steps[export] <= up_to]
    if candidates:
        copy_with_links(max(candidates, key=steps.__getitem__), directory / "best")


def _replay_to_checkpoint(rebuilder: Rebuilder, checkpoint: Path | None, step: int) -> Path:
    """Replay the parent from `checkpoint`, and save `step`. Refuse a replay that is more than rounding off."""
    parent = rebuilder.history
    start = step_of_checkpoint(checkpoint)
    with rebuilder.replaying(checkpoint, step, writes_exports=True) as replay:
        trainer = replay.trainer
        if replay.step > step:
            raise SurestepError(f"step is {step}, but init_step made the run begin after step {replay.step}.")
        causes = [  # The known reasons why the replay might differ from the parent's run.
            *find_data_changes(trainer, parent, step),
            *rebuilder.causes,
            *find_environment_changes(trainer, parent.segments_between(start, step)),
        ]
        replay.run_to(step)
        replayed_checkpoint = replay.save()

        # The replay is checked by comparing its metrics with the parent's. If none of the replayed steps was logged,
        # it goes on to the next step that was, whose averages include them.
        next_logged_step = parent.first_logged_step_from(step)
        has_evidence = causes or compare_logs(parent.metrics_by_step, rebuilder.metrics_by_step)
        if not has_evidence and next_logged_step and next_logged_step <= rebuilder.segment_of(step).end:
            replay.stop_exporting()
            replay.run_to(next_logged_step)

    worst = find_largest_difference(compare_logs(parent.metrics_by_step, rebuilder.metrics_by_step))
    is_trusted = worst.relative_difference == 0 if worst else not causes
    if not is_trusted:
        if worst:
            causes.insert(0, str(worst))
        reasons = "; ".join([*causes, *guess_unrecorded_changes(trainer, start)])
        if worst and worst.relative_difference >= ROUNDING_TOLERANCE[trainer.config.mixed_precision]:
            raise SurestepError(
                f"The fork's step {step} has no checkpoint and was trained again, but the result differs from the "
                f"run's: {reasons}. Give --step {start}, which needs no replay."
            )
        log.warning(
            f"The fork's step {step} has no checkpoint and was trained again, but the result may not be exactly the "
            f"run's: {reasons}. A fork at a step that has a checkpoint is exact."
        )
    return replayed_checkpoint


def _write_fork(parent: RunHistory, step: int, checkpoint: Path | None, scratch: Path, fork_dir: Path) -> None:
    """Turn the files in the folder `scratch` into those of a new run, and move them to `fork_dir`."""
    lineage = Lineage()  # This is a new run id. Its `stamp()` marks a checkpoint or a saved model as this run's.
    origin = ForkOrigin(run=str(parent.path), id=parent.id, step=step)
    launches = [segment.launch for segment in parent.segments_between(0, step)]
    scratch.mkdir(parents=True, exist_ok=True)

    if checkpoint:
        changes = {"config": redact(launches[-1]["config"]), "ending": None, "is_timed": False, "forked_from": origin}
        checkpoints.update_state(checkpoint, {**changes, **lineage.stamp()})
        checkpoint.rename(scratch / f"step_{step}")
    best_record = read_export_record(scratch / "best")
    if best_record:
        files.write_json(scratch / "best" / checkpoints.EXPORT_RECORD_FILE, {**best_record, **lineage.stamp()})
    _copy_log(parent, step, scratch / files.METRICS_FILE)
    record = {
        "format": FORMAT,
        **lineage.for_run_json(),
        "finished": False,
        **extract_spec(parent.record),
        "forked_from": {**origin, "launches": launches},
    }
    files.write_json(scratch / RUN_FILE, redact(record))

    fork_dir.mkdir(parents=True, exist_ok=True)
    for name in _initial_file_names(step):
        if (scratch / name).exists():
            os.rename(scratch / name, fork_dir / name)


def _initial_file_names(step: int) -> list[str]:
    """Return what a new fork's directory holds. run.json comes last, because it marks the fork as complete."""
    return [f"step_{step}", "best", trained_inputs.FOLDER, files.METRICS_FILE, RUN_FILE]


def _copy_log(parent: RunHistory, last_step: int, path: Path) -> None:
    """Write the parent's log up to `last_step`.

    The "test/" and "other/" metrics are left out, because they may have been measured on other weights or data.
    """
    with path.open("w", encoding="utf-8") as file:
        for step, line in parent.metrics_by_step.items():
            if step <= last_step:
                metrics = {name: value for name, value in line.items() if not name.startswith(("test/", "other/"))}
                print(json.dumps({"step": step, **metrics}), file=file)


# Starting to train


def _check_can_continue(trainer: Trainer, step: int) -> None:
    """Refuse a fork whose Trainer has no steps left, or does not fit the parent's checkpoint."""
    if trainer.total_steps <= step:
        raise SurestepError(
            f"The fork would begin after step {step}, but has only {trainer.total_steps} steps in total. Give it a "
            "greater max_steps or num_epoch, or an earlier step."
        )
    state = checkpoints.read_state(trainer.work_dir / f"step_{step}")
    if not state:
        return
    mismatches = trainer.runtime.checkpoint_mismatches(state)
    if mismatches:
        raise SurestepError(
            f"The fork cannot continue from its parent's step {step}: "
            f"{list_names(mismatches, 8)}. Undo that change, or "
            "fork with --step 0 and give the parent's weights as --init_from."
        )


def _remove_unstarted_fork(fork_dir: Path, step: int) -> None:
    """Delete what `_write_fork` has made, so that a fork that is refused leaves nothing behind."""
    for name in [*reversed(_initial_file_names(step)), ".lock"]:
        files.delete(fork_dir / name)
    with suppress(OSError):  # The folder stays if the user has files in it.
        fork_dir.rmdir()
