"""The banner: what is about to run."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from .evaluation import named_sets
from .optim import full_shape
from .stream import is_stream

if TYPE_CHECKING:
    from .engine import Trainer


def banner(trainer: "Trainer", source: Path | None) -> str:
    feed, backend = trainer.feed, trainer.backend
    total = sum(full_shape(parameter).numel() for parameter in trainer.model.parameters())
    trained = sum(full_shape(parameter).numel() for updater in trainer.updaters for parameter in updater.parameters)
    sets: list[Any] = [
        each.dataset if isinstance(each, DataLoader) else each for each in named_sets(trainer.val_dataset).values()
    ]
    sizes = [len(dataset) for dataset in sets if not is_stream(dataset)]
    for_eval = f", {' + '.join(f'{size:,}' for size in sizes)} for eval" if sizes else ""
    rows = {
        "examples": f"{'a stream' if feed.streams else f'{feed.size:,}'} for training{for_eval}",
        "steps": f"{trainer.total_steps:,}" + (f" ({feed.steps_per_epoch:,} an epoch)" if feed.steps_per_epoch else ""),
        "global batch": f"{feed.global_batch:,} (micro-batches of up to {feed.batch_size}, {feed.accumulation} a rank)",
        "parameters": f"{total:,}" + (f" ({trained:,} trained)" if trained != total else ""),
        "precision": backend.config.mixed_precision.replace("no", "fp32"),
        "ranks": f"{backend.layout}, on {backend.device.type}",
        "start": f"resuming from {source} at step {trainer.train_state['step']:,}" if source else "a new run",
    }
    if feed.streams and backend.config.save_strategy == "epoch" and not backend.config.save_minutes:
        rows["steps"] += "; saves come only when the stream ends, so consider save_step"
    if resting := sum(not module.training for module in trainer.model.modules()):
        rows["parameters"] += f"; {resting} modules stay in eval mode"
    if (busy := -(-feed.global_batch // feed.batch_size)) < backend.world:
        rows["ranks"] += f"; only {busy} can work on a step, so lower batch_size"
    return "\n".join([f"surestep run in {trainer.work_dir}", *(f"  {name:<13} {text}" for name, text in rows.items())])
