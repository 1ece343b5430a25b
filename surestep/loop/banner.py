"""The banner: what is about to run."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from ..backend import Backend
from ..data.balance import even_batch_size, wasted_share
from ..data.datasets import named_sets
from ..data.feed import Feed
from ..data.plan import Sizes
from ..data.stream import is_stream
from ..storage.tensors import count_parameters


def _examples(feed: Feed, val_dataset: Any) -> str:
    text = "a stream for training" if feed.data.is_stream else f"{feed.size:,} for training"
    sets: list[Any] = [
        each.dataset if isinstance(each, DataLoader) else each for each in named_sets(val_dataset).values()
    ]
    if sizes := [f"{len(dataset):,}" for dataset in sets if not is_stream(dataset)]:
        text += f", {' + '.join(sizes)} for eval"
    return text


def _steps(feed: Feed) -> str:
    text = f"{feed.total_steps:,}"
    if feed.steps_per_epoch:
        text += f" ({feed.steps_per_epoch:,} an epoch)"
    if feed.data.is_stream and feed.config.save_strategy == "epoch" and not feed.config.save_minutes:
        text += "; saves come only when the stream ends, so consider save_step"
    return text


def _global_batch(sizes: Sizes) -> str:
    return f"{sizes.global_batch:,} (micro-batches of up to {sizes.batch_size}, {sizes.accumulation} a rank)"


def _parameters(backend: Backend) -> str:
    total = count_parameters(backend.model.parameters())
    trained = sum(count_parameters(updater.parameters) for updater in backend.updaters)
    text = f"{total:,}" if trained == total else f"{total:,} ({trained:,} trained)"
    if resting := sum(not module.training for module in backend.model.modules()):
        text += f"; {resting} modules stay in eval mode"
    return text


def _ranks(backend: Backend, feed: Feed) -> str:
    text = f"{backend.layout_in_words}, on {backend.ranks.device.type}"
    if (busy := math.ceil(feed.sizes.global_batch / feed.sizes.batch_size)) < feed.sizes.world:
        text += f"; only {busy} can work on a step"
    sizes = feed.sizes
    if (wasted := wasted_share(sizes)) > 0.1:
        text += f"; warning: fillers and waiting take about {wasted:.0%} of their time"
        better = replace(sizes, batch_size=even_batch_size(sizes.global_batch, sizes.batch_size, sizes.world))
        if wasted_share(better) <= 0.1:
            text += f", so set batch_size to {better.batch_size}"
        else:
            text += f", so make global_batch_size a multiple of batch_size x {sizes.world}"
    return text


def banner(backend: Backend, feed: Feed, val_dataset: Any, start: str = "a new run") -> str:
    config = backend.config
    rows = {
        "examples": _examples(feed, val_dataset),
        "steps": _steps(feed),
        "global batch": _global_batch(feed.sizes),
        "parameters": _parameters(backend),
        "precision": config.mixed_precision.replace("no", "fp32"),
        "ranks": _ranks(backend, feed),
        "start": start,
    }
    lines = [f"  {name:<13} {text}" for name, text in rows.items()]
    return "\n".join([f"surestep run in {Path(config.work_dir)}", *lines])
