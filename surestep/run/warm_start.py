"""`init_from`: starting a new run from other weights, and saying what came of it."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backend import Backend, Ranks
from ..backend.convert import load_moments
from ..data.feed import Feed
from ..errors import SurestepError
from ..messages import WrappedLogger, some
from ..state import Progress
from ..storage import checkpoint
from ..storage.holdings import export_record
from ..storage.shards import SavedTensors
from ..storage.tensors import bare_name, full_shape, matches
from ..storage.weights import locate, read_weights
from .identity import optimizer_kinds

log = WrappedLogger(__name__)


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


def warm_start(backend: Backend, feed: Feed, progress: Progress, resumes: bool) -> None:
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
        record = checkpoint.read_state(path) or export_record(path)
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
        if not 0 <= (step := record.get("step", -1)) < feed.total_steps:
            raise SurestepError(
                f"init_step needs a checkpoint or export from before this run's last step, {feed.total_steps}, but "
                f"{source} has {f'step {step}' if step >= 0 else 'no step'}. Make the run longer, or drop init_step."
            )
        per_epoch = feed.steps_per_epoch
        progress.advance(step, step / per_epoch if per_epoch else 0.0)
        for updater in backend.updaters:
            for done in range(step):
                updater.advance(done < int(progress.epoch))
