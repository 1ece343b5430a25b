"""`surestep export RUN OUT`: writes any weights of a run as a whole model or as an adapter, and can upload the result.

The run's model is built again from its stored options, as for a replay, so that it has the tokens, the labels and the
adapter of the run. The weights are then loaded into it and exported. The run's own folder is only read.
"""

import os
from argparse import Namespace
from pathlib import Path

import torch

from ..errors import SurestepError
from ..messages import WrappedLogger, list_names, show_info
from ..storage import checkpoints, files
from ..storage.history import RunHistory
from ..storage.run_directory import RUN_FILE, is_inside, read_export_record
from ..storage.weights import resolve_weights_path
from ..tasks.models.push import PushToHub
from .rebuild import join_ranks_and_read_run, open_rebuilder
from .relaunch import enter_launch_directory, require_task
from .subcommands import DTYPE_NAMES
from .trained_weights import load_weights

log = WrappedLogger(__name__)


def run(arguments: Namespace) -> int:
    ranks, history = join_ranks_and_read_run(arguments.run)
    require_task(history, 'In that code, call trainer.load("best") and trainer.export(folder).')
    destination = arguments.folders[1].absolute()
    dtype = getattr(torch, DTYPE_NAMES[arguments.dtype]) if arguments.dtype else None
    ranks.on_rank0(lambda: _check_destination(destination, history.path))
    weights = ranks.on_rank0(lambda: _find_weights(history, arguments.weights, wants_exact=dtype is not None))
    step = ranks.on_rank0(lambda: _read_step(weights))

    uploader = PushToHub(arguments.push_to_hub) if arguments.push_to_hub else None
    if uploader:
        ranks.on_rank0(uploader.create_repository)  # This reports a wrong name or token before the slow part.

    with (
        enter_launch_directory(history, history.launch_of(step), arguments.flags) as flags,
        open_rebuilder(history, flags, ranks, destination) as rebuilder,
    ):
        trainer = rebuilder.trainer_for(rebuilder.segment_of(step), checkpoint=None)
        is_adapter = hasattr(trainer.model, "peft_config")
        if arguments.kind == "adapter" and not is_adapter:
            raise SurestepError(f"{history.path} trained a full model, not an adapter. Remove --as adapter.")
        load_weights(trainer, weights)
        draft = rebuilder.scratch / "export"
        with show_info():
            trainer.export(draft, dtype=dtype, merge=arguments.kind == "model" if is_adapter else None)
        local_paths = list(trainer.runtime.task_state.get("use", {}).get("local_paths", {}))
        ranks.on_rank0(lambda: _publish(draft, destination.resolve(), local_paths))

    log.info(f"The {arguments.kind} of {weights.name}/ (step {step}) is in {destination}.")
    if uploader:
        ranks.on_rank0(lambda: uploader.upload(destination, "`hf upload` can upload it from there."))
    return 0


def _check_destination(destination: Path, run_path: Path) -> None:
    """Refuse to replace anything, or to take a name that the run uses for its own results."""
    is_in_a_run = is_inside(run_path, destination) or (destination.parent / RUN_FILE).exists()
    is_snapshot = destination.parent.name == "snapshots" and (destination.parent.parent / RUN_FILE).exists()
    is_result = destination.name in ("best", "final") and is_in_a_run
    if is_result or is_snapshot or is_inside(run_path / "snapshots", destination):
        raise SurestepError(f"{destination} is reserved for a run's own exported models. Give another folder.")
    if destination.is_file() or (destination.exists() and any(destination.iterdir())):
        raise SurestepError(f"{destination} already exists. Give a new or empty folder, or delete it first.")


def _publish(draft: Path, destination: Path, local_paths: list[str]) -> None:
    """Move the export out of the scratch directory, after recording where the run's `local_paths` are.

    Each is recorded relative to the export too, so that it is still found when both have been moved together.
    """
    record = read_export_record(draft)
    if local_paths and "use" in record:
        record["use"]["local_paths"] = {
            name: [os.path.relpath(os.path.realpath(name), destination), os.path.abspath(name)] for name in local_paths
        }
        files.write_json(draft / checkpoints.EXPORT_RECORD_FILE, record)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(destination)  # This replaces an empty folder, and fails if files have appeared in it.
        files.sync(destination.parent)
    except OSError as error:
        raise SurestepError(f"Cannot write {destination}: {error.strerror}. Give another folder.") from None


def _find_weights(history: RunHistory, name: str | None, wants_exact: bool) -> Path:
    """Return the absolute path of the weights that `--from` names, or else of the first of best, final and last.

    An export may have been rounded to 16 bits. With `wants_exact`, the checkpoint of its step is taken if there is one.
    """
    choices: dict[str, Path] = {
        export: history.exports[export] for export in ("best", "final") if export in history.exports
    }
    if history.checkpoints:
        choices["last"] = history.path  # A run's folder stands for its newest intact checkpoint.
    choices |= {path.name: path for path in history.checkpoints.values()}
    choices |= {f"snapshots/{path.name}": path for path in sorted(history.path.glob("snapshots/[!.]*"))}
    if not choices:
        raise SurestepError(
            f"{history.path} has no checkpoint and no exported model yet. Let it train until it saves one."
        )

    by_path = {path.resolve(): path for path in choices.values()}
    chosen = choices.get(name or next(iter(choices))) or by_path.get(Path(name or "").resolve())
    if chosen is None:
        raise SurestepError(f'{history.path} has no "{name}" to export. It has {list_names(list(choices), 12)}.')
    if chosen == history.path:
        chosen = resolve_weights_path(chosen)
    if wants_exact:
        chosen = history.checkpoints.get(_read_step(chosen), chosen)
    return chosen.absolute()


def _read_step(weights: Path) -> int:
    return (checkpoints.read_state(weights) or read_export_record(weights)).get("step", 0)
