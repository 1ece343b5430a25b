"""What a person is told about a run besides its losses: the banner, speed and memory."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

import torch

from .backend import Backend
from .evaluation import named_sets
from .optim import full_shape
from .plan import Step
from .stream import is_stream

if TYPE_CHECKING:
    from .engine import Trainer


def banner(trainer: "Trainer", source: Path | None) -> str:
    feed, backend = trainer.feed, trainer.backend
    total = sum(full_shape(parameter).numel() for parameter in trainer.model.parameters())
    trained = sum(full_shape(parameter).numel() for updater in trainer.updaters for parameter in updater.parameters)
    sizes = [len(dataset) for dataset in named_sets(trainer.val_dataset).values() if not is_stream(dataset)]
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


def peak_memory(device: torch.device) -> float:
    """In GiB: the most that was allocated on a GPU, or else the process's peak resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class Speedometer:
    """Throughput since the last log line, without the time spent on eval and saving."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._since, self._pauses = perf_counter(), 0
        self.examples = self.tokens = self.padded = 0

    def count(self, step: Step) -> None:
        self.examples += step.examples
        self.tokens += step.tokens
        self.padded += step.padded

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = perf_counter()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._since += perf_counter() - began

    def take(self) -> dict[str, float]:
        now = perf_counter()
        seconds = max(now - self._since, 1e-9)
        figures = {"examples_per_second": self.examples / seconds}
        if self.padded:
            figures |= {"tokens_per_second": self.tokens / seconds, "padding": 1 - self.tokens / self.padded}
        self._since, self.examples, self.tokens, self.padded = now, 0, 0, 0
        return figures | {"memory_gb": peak_memory(self.backend.device)}
