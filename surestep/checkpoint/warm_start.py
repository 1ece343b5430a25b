"""The `init_from` option: starts a new run from other weights, and reports which tensors were loaded.

Tensors are matched by name, after `init_rename`. Every tensor of the model and of the stored weights must have a match,
unless `init_ignore` names it or it belongs to a new head or a new adapter. `init_optimizer` also takes a checkpoint's
optimizer state, and `init_step` its step. All ranks must call the public functions that load together.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ..backend import Backend, Ranks
from ..data.pipeline import DataPipeline
from ..errors import SurestepError
from ..messages import WrappedLogger, list_names
from ..state import Progress
from ..storage import checkpoints
from ..storage.records import CheckpointState
from ..storage.run_directory import read_export_record
from ..storage.scratch import scratch_folder
from ..storage.shards import CheckpointTensors
from ..storage.tensors import full_shape, is_loss_tensor, matches_any, strip_wrappers
from ..storage.weights import resolve_weights_path
from .reshard import load_optimizer_state

log = WrappedLogger(__name__)

_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")


def warm_start(backend: Backend, data_pipeline: DataPipeline, progress: Progress, resumes: bool) -> None:
    """Load what the `init_*` options ask for. `resumes` says that the Trainer will load a checkpoint afterwards."""
    config = backend.config
    # A resume needs init_from again only for what checkpoints leave out, which is an adapter's base.
    if not config.init_from or (resumes and backend.model_format.saves_frozen):
        return
    with _fetch_to_disk(config.init_from, backend.ranks) as path:
        saved = backend.model_format.read_for_new_run(path)
        loaded_names = _load_matching(backend, saved, is_new_run=not resumes)
        if resumes:
            return
        other_settings = backend.model_format.describe_other_settings(path)
        if other_settings:  # The adapter is only a starting point, and the new run trains and exports with its own.
            log.warning(other_settings)
        state = checkpoints.read_state(path)
        step = (state or read_export_record(path)).get("step")
        if config.init_optimizer:
            _load_optimizer(backend, saved, state, loaded_names)
    if config.init_step:
        _advance_to(step, backend, data_pipeline, progress)


def load_starting_weights(backend: Backend) -> None:
    """Load the weights of `init_from` that `warm_start` has skipped because the Trainer was going to resume."""
    if backend.config.init_from and backend.model_format.saves_frozen:
        with _fetch_to_disk(backend.config.init_from, backend.ranks) as path:
            _load_matching(backend, backend.model_format.read_for_new_run(path), is_new_run=False)


def describe_optimizers(backend: Backend) -> dict[str, str]:
    """Return the class of each optimizer, under its key in a checkpoint's identity."""
    return {f"optimizer {updater.name}".strip(): updater.class_name for updater in backend.updaters}


@contextmanager
def _fetch_to_disk(source: str, ranks: Ranks) -> Iterator[Path]:
    """Yield the local path of the weights at a path or URL. One rank of each machine downloads and verifies them."""

    def fetch() -> Path:
        if "://" in source:
            scratch = stack.enter_context(scratch_folder())
            return resolve_weights_path(_download(source, scratch))
        if not Path(source).exists():
            raise SurestepError(f'init_from is "{source}", but there is no such file or folder. Check the path.')
        return resolve_weights_path(Path(source))

    with ExitStack() as stack:
        yield ranks.on_each_machine(fetch)
        ranks.gather(None)  # A download is deleted only after every rank has read it.


def _download(url: str, scratch: Path) -> Path:
    import fsspec

    target = scratch / (Path(url.partition("?")[0]).name or "weights")
    try:
        file_system, path = fsspec.url_to_fs(url)
        if target.suffix in _FILE_SUFFIXES or not file_system.isdir(path):
            file_system.get_file(path, str(target))
        else:
            file_system.get(path.rstrip("/") + "/", str(target), recursive=True)
    except Exception as error:  # Each of fsspec's file systems has exceptions of its own.
        raise SurestepError(f'Cannot fetch init_from "{url}": {type(error).__name__}: {error}') from None
    return target


def _load_matching(backend: Backend, saved: Mapping[str, torch.Tensor], is_new_run: bool) -> dict[str, str]:
    """Load each tensor that has a match in the model. Return their names in `saved`, by their names in the model.

    A new run is refused if a tensor of the model or of `saved` is left over, and nothing says that this is meant.
    """
    config = backend.config
    live = backend.live_state_dict()
    live_names = {strip_wrappers(name) for name in live}
    saved_names = {_rename_prefix(strip_wrappers(name), config.init_rename): name for name in saved}
    for pattern in config.init_ignore:
        if not any(matches_any(name, [pattern]) for name in (*saved_names, *live_names)):
            raise SurestepError(
                f'init_ignore has "{pattern}", which matches nothing. The saved tensors have names such as '
                f"{list_names(list(saved_names), 8)}."
            )

    loaded_names = {}
    weights = {}
    ignored, missing = [], []
    misshapen = {}  # The two shapes of each such tensor.
    for name, tensor in live.items():
        plain_name = strip_wrappers(name)
        if matches_any(plain_name, config.init_ignore):
            ignored.append(plain_name)
        elif plain_name not in saved_names:
            missing.append(name)
        else:
            value = saved[saved_names[plain_name]]
            if hasattr(value, "shape") and value.shape != full_shape(tensor):  # A module's extra state has no shape.
                misshapen[plain_name] = f"{list(value.shape)} there, {list(full_shape(tensor))} here"
            else:
                loaded_names[name] = saved_names[plain_name]
                weights[name] = value

    # A tied weight may be loaded, or ignored, under another of its names.
    handled_ids = {id(tensor) for name, tensor in live.items() if name in weights or strip_wrappers(name) in ignored}
    unused = sorted(saved_names.keys() - live_names)
    left_over = {
        "with a different shape": list(misshapen),
        "missing there": [strip_wrappers(name) for name in missing if id(live[name]) not in handled_ids],
        "not in this model": [name for name in unused if not backend.model_format.may_stay_unused(name)],
    }
    if not weights:
        raise SurestepError(
            f"init_from {config.init_from} would load nothing:{_format_report(left_over, misshapen)}\n"
            "Use init_rename to match the names."
        )

    def may_be_left_over(name: str) -> bool:
        is_ignored = is_loss_tensor(name) or matches_any(name, config.init_ignore)
        return is_ignored or backend.model_format.may_be_unmatched(name, saved_names.keys())

    unexplained = {
        reason: [name for name in names if not may_be_left_over(name)] for reason, names in left_over.items()
    }
    if is_new_run and any(unexplained.values()):
        raise SurestepError(
            f"init_from {config.init_from} matches only part of the model:{_format_report(unexplained, misshapen)}\n"
            "If that is intended, list these tensors or their modules in init_ignore. If they only have different "
            "names there, map the names with init_rename."
        )
    backend.load_weights(weights)
    if not backend.model_format.saves_frozen and not unexplained["missing there"]:
        del left_over["missing there"]  # Stored weights are either an adapter or a base, and rightly lack the other.
    report = _format_report({"ignored": ignored, **left_over}, misshapen)
    log.info(f"init_from {config.init_from}: loaded {len(weights)} of the model's {len(live)} tensors.{report}")
    return loaded_names


def _format_report(names_by_reason: Mapping[str, list[str]], shapes: Mapping[str, str]) -> str:
    """Return a line for each reason why some tensors are not loaded. Each line starts with a line break."""
    report = ""
    for reason, names in names_by_reason.items():
        if names:
            described = [f"{name} ({shapes[name]})" if name in shapes else name for name in names]
            report += f"\n  {len(names)} {reason}: {list_names(described, 8)}"
    return report


def _rename_prefix(name: str, new_prefixes: Mapping[str, str]) -> str:
    for old, new in new_prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def _load_optimizer(
    backend: Backend, saved: Mapping[str, torch.Tensor], state: CheckpointState, loaded_names: Mapping[str, str]
) -> None:
    """Load the optimizer state of the parameters whose weights were loaded."""
    identity = state.get("identity", {})
    has_same_optimizers = all(identity.get(key) == name for key, name in describe_optimizers(backend).items())
    if not isinstance(saved, CheckpointTensors) or not has_same_optimizers:
        raise SurestepError(
            f"init_optimizer needs a checkpoint of the same kind of optimizer, and {backend.config.init_from} is not "
            "one."
        )
    shards = [replace(shard, name=loaded_names[shard.name]) for shard in backend.shards() if shard.name in loaded_names]
    with backend.master_weights.in_optimizers(backend.updaters):
        load_optimizer_state(saved, shards, backend.updaters)


def _advance_to(step: int | None, backend: Backend, pipeline: DataPipeline, progress: Progress) -> None:
    """Begin the run after `step`, with the schedulers where they would be by then."""
    if step is None or step >= pipeline.total_steps:
        found = "no step" if step is None else f"step {step}"
        raise SurestepError(
            "init_step needs a checkpoint or an exported model from before this run's last step, "
            f"{pipeline.total_steps}, but {backend.config.init_from} has {found}. Make the run longer, or remove "
            "init_step."
        )
    progress.advance(step, step / pipeline.steps_per_epoch if pipeline.steps_per_epoch else 0.0)
    for updater in backend.updaters:
        for done in range(step):
            ends_epoch = done < int(progress.epoch)  # A scheduler that goes by epochs advances once for each.
            updater.advance(ends_epoch)
