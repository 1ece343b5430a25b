"""`init_from`: starting a new run from other weights, and saying what came of it.

Running the model with other weights for a while: the EMA's, or those of an export.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..backend import Backend, Ranks
from ..backend.model import loss_names
from ..data.pipeline import DataPipeline
from ..errors import SurestepError
from ..messages import WrappedLogger, some
from ..state import Progress
from ..storage import checkpoints
from ..storage.run_directory import export_record
from ..storage.shards import SavedTensors
from ..storage.tensors import bare_name, full_shape, is_of_loss, local_part, matches
from ..storage.weights import locate, read_weights
from .reshard import load_moments

log = WrappedLogger(__name__)


@contextmanager
def swapped_shards(backend: Backend, others: Sequence[torch.Tensor]) -> Iterator[None]:
    """Run with one other tensor for each shard, and then put the real ones back."""
    live = [shard.values for shard in backend.shards()]
    real = [values.to("cpu", copy=True) for values in live]

    def fill(sources: Sequence[torch.Tensor]) -> None:
        with backend.changing_shards():
            for values, source in zip(live, sources, strict=True):
                values.copy_(source)

    try:
        fill(others)
        yield
    finally:
        fill(real)


@contextmanager
def exchanged_shards(backend: Backend, others: Sequence[torch.Tensor]) -> Iterator[None]:
    """The same without a copy of the model: meanwhile, `others` hold the real weights."""
    live = [shard.values for shard in backend.shards()]
    if any(values.dtype != other.dtype for values, other in zip(live, others, strict=True)):
        with swapped_shards(backend, others):  # 16-bit weights would round what they hold.
            yield
        return

    def exchange() -> None:
        with backend.changing_shards():
            for values, other in zip(live, others, strict=True):
                held = values.clone()
                values.copy_(other)
                other.copy_(held)

    exchange()
    try:
        yield
    finally:
        exchange()


def holds_weights_of(backend: Backend, source: Path) -> bool:
    """Whether the model's trained weights are those of `source`, on every rank."""
    try:
        weights = matched_weights(backend, source, warns=False)
    except SurestepError:
        return False
    pairs = ((shard.values, shard.cut_from(weights[shard.name])) for shard in backend.shards())
    return all(backend.ranks.gather(all(torch.equal(mine, theirs.to(mine)) for mine, theirs in pairs)))


def matched_weights(backend: Backend, source: Path, warns: bool = True) -> dict[str, Any]:
    """The weights that `source` holds for this very model, under its live names. All trained ones must be there."""
    found = read_weights(source, adapter=not backend.format.saves_frozen, averaged=True)
    theirs = {bare_name(name): name for name in found}
    live = backend.live_tensors()
    # By the tensor, because tied weights may be stored under one of their names.
    by_tensor = {id(live[name]): found[theirs[bare_name(name)]] for name in live if bare_name(name) in theirs}
    weights = {name: by_tensor[id(tensor)] for name, tensor in live.items() if id(tensor) in by_tensor}
    # The model is of use without the loss's tensors, and the other way round they need no place.
    weights = {name: live[name].detach() for name in loss_names(backend.whole) if name in live} | weights
    wrong = [shard.name for shard in backend.shards() if getattr(weights.get(shard.name), "shape", None) != shard.shape]
    wrong += [
        name
        for name, tensor in live.items()
        if name in weights
        and name not in wrong
        and torch.is_tensor(tensor)
        and weights[name].shape != full_shape(tensor)
    ]
    if wrong:
        raise SurestepError(
            f"{source} does not fit the model: {', '.join(wrong[:3])} ({len(wrong)} in all) is missing or has another "
            "shape. Give the options that built the model then."
        )
    extra = sorted(name for name in theirs.keys() - set(map(bare_name, live)) if not is_of_loss(name))
    if warns:
        backend.format.warn_of_other_settings(source)
    if extra and warns:
        log.warning(
            f"{source} holds tensors that the model has no place for: {', '.join(extra[:3])} ({len(extra)} in all)."
        )
    return weights


@contextmanager
def weights_from(backend: Backend, source: Path) -> Iterator[None]:
    """Run with the weights and buffers of `source`, and then put the model's own back."""
    weights, shards = matched_weights(backend, source), backend.shards()
    trained = set(map(id, backend.trained.ever))
    others = {
        name: local_part(tensor).data
        for name, tensor in backend.live_tensors().items()
        if name in weights and torch.is_tensor(tensor) and id(tensor) not in trained
    }
    own = {name: values.to("cpu", copy=True) for name, values in others.items()}
    try:
        backend.load_weights({name: weights[name] for name in others})
        with swapped_shards(backend, [shard.cut_from(weights[shard.name]) for shard in shards]):
            yield
    finally:
        with backend.changing_shards():
            for name, values in others.items():
                values.copy_(own[name])


def _fetch(source: str, scratch: Path) -> Path:
    import fsspec

    target = scratch / (Path(source.partition("?")[0]).name or "weights")
    try:
        store, path = fsspec.url_to_fs(source)
        if target.suffix in (".pt", ".pth", ".bin", ".ckpt", ".safetensors") or not store.isdir(path):
            store.get_file(path, str(target))
        else:
            store.get(path.rstrip("/") + "/", str(target), recursive=True)
    except Exception as error:  # Each back end has errors of its own.
        raise SurestepError(f'Cannot fetch init_from "{source}": {type(error).__name__}: {error}') from None
    return target


@contextmanager
def _on_disk(source: str, ranks: Ranks) -> Iterator[Path]:
    """The weights' file or folder. One rank of each machine fetches and verifies it, and all of them map it."""

    def find() -> Path:
        if "://" in source:
            return locate(_fetch(source, Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        if not Path(source).exists():
            raise SurestepError(f'init_from is "{source}", but there is no such file or folder. Check the path.')
        return locate(Path(source))

    with ExitStack() as stack:
        yield ranks.on_each_machine(find)
        ranks.gather(None)  # A fetched copy stays until every rank has read it.


def _renamed(name: str, prefixes: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)


def _load_weights(backend: Backend, found: Mapping[str, Any]) -> dict[str, str]:
    """Returns the source's name of each tensor that was loaded."""
    config, live = backend.config, backend.live_tensors()
    offered = {_renamed(bare_name(name), config.init_rename): name for name in found}
    for pattern in config.init_ignore:
        if not any(matches(name, [pattern]) for name in (*offered, *map(bare_name, live))):
            raise SurestepError(
                f'init_ignore has "{pattern}", which matches nothing. The names are like {some(list(offered), 8)}.'
            )
    loaded, weights = {}, {}
    report: dict[str, list[str]] = {"ignored": [], "skipped for their shape": [], "missing there": []}
    for name, tensor in live.items():
        theirs = offered.get(bare_name(name))
        if matches(bare_name(name), config.init_ignore):
            report["ignored"].append(name)
        elif theirs is None:
            report["missing there"].append(name)
        elif hasattr(value := found[theirs], "shape") and value.shape != full_shape(tensor):
            report["skipped for their shape"].append(
                f"{name} ({list(value.shape)} there, {list(full_shape(tensor))} here)"
            )
        else:
            loaded[name], weights[name] = theirs, value
    tied = {id(live[name]) for name in loaded}
    report["missing there"] = [name for name in report["missing there"] if id(live[name]) not in tied]
    report["not in this model"] = sorted(offered.keys() - set(map(bare_name, live)))
    lines = "".join(f"\n  {len(names)} {what}: {some(names, 8)}" for what, names in report.items() if names)
    if not loaded:
        raise SurestepError(
            f"init_from {config.init_from} would load nothing:{lines}\nUse init_rename to match the names."
        )
    backend.load_weights(weights)
    log.info(f"init_from {config.init_from}: loaded {len(loaded)} of the model's {len(live)} tensors.{lines}")
    return loaded


def load_starting_weights(backend: Backend) -> None:
    """Those of init_from, for a launch that needs them although it resumes."""
    if backend.config.init_from and backend.format.saves_frozen:
        with _on_disk(backend.config.init_from, backend.ranks) as path:
            _load_weights(backend, read_weights(path, adapter=False))


def optimizer_kinds(backend: Backend) -> dict[str, str]:
    return {f"optimizer {each.name}".strip(): each.kind for each in backend.updaters}


def warm_start(backend: Backend, data_pipeline: DataPipeline, progress: Progress, resumes: bool) -> None:
    config, source = backend.config, backend.config.init_from
    # A resume needs init_from again only for what checkpoints leave out: an adapter's base weights.
    if not source or (resumes and backend.format.saves_frozen):
        return
    with _on_disk(source, backend.ranks) as path:
        found = read_weights(path, adapter=not backend.format.saves_frozen)
        loaded = _load_weights(backend, found)
        if resumes:
            return
        backend.format.warn_of_other_settings(path)
        record = checkpoints.read_state(path) or export_record(path)
        if config.init_optimizer:
            kinds = optimizer_kinds(backend)
            if not isinstance(found, SavedTensors) or any(
                record["identity"].get(key) != kind for key, kind in kinds.items()
            ):
                raise SurestepError(
                    f"init_optimizer needs a checkpoint of the same kind of optimizer, and {source} is none."
                )
            shards = [replace(shard, name=loaded[shard.name]) for shard in backend.shards() if shard.name in loaded]
            with backend.masters.in_optimizers(backend.updaters):
                load_moments(found, shards, backend.updaters)
    if config.init_step:
        if not 0 <= (step := record.get("step", -1)) < data_pipeline.total_steps:
            raise SurestepError(
                f"init_step needs a checkpoint or export from before this run's last step, "
                f"{data_pipeline.total_steps}, but "
                f"{source} has {f'step {step}' if step >= 0 else 'no step'}. Make the run longer, or drop init_step."
            )
        per_epoch = data_pipeline.steps_per_epoch
        progress.advance(step, step / per_epoch if per_epoch else 0.0)
        for updater in backend.updaters:
            for done in range(step):
                updater.advance(done < int(progress.epoch))
