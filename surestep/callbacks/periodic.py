"""Scores the test set when the run is finished.

Exports the weights every few steps. Rotation never removes them.

Calls `sample_fn` after each eval, and logs what it returns.

What goes by the clock: a time limit, and a save every few minutes. Rank 0's clock decides for all.
"""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic, time
from typing import TYPE_CHECKING, Any

import psutil

from ..data.datasets import named_sets
from ..data.hashing import fingerprint_of
from ..storage.files import finite
from .base import Observer

if TYPE_CHECKING:
    from ..engine import Trainer


def _seconds_lost_to_restarts() -> float:
    """torch's launcher outlives the ranks that it restarts, so it is as old as the job."""
    with suppress(psutil.Error):
        me = psutil.Process()
        if launcher := me.parent():
            return me.create_time() - launcher.create_time()
    return 0.0


def _seconds_left_in_slurm() -> float:
    """Up to five minutes before the job's end, or a tenth of a short job, to leave time for the save."""
    try:
        start, end = (int(os.environ[f"SLURM_JOB_{which}_TIME"]) for which in ("START", "END"))
    except (KeyError, ValueError):
        return math.inf
    return end - min(300, (end - start) / 10) - time() if end > start else math.inf


class Clock(Observer):
    def on_train_start(self, trainer: "Trainer") -> None:
        self.saved_at, self.saved = monotonic(), trainer.last_checkpoint
        self.deadline = math.inf
        if limit := trainer.config.time_limit:
            # Only the launcher on the machine where a rank died counts the restart.
            if any(trainer.run.ranks.gather(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))):
                limit -= _seconds_lost_to_restarts()
            self.deadline = min(trainer.run.launch.started_at + limit, monotonic() + _seconds_left_in_slurm())

    def on_step_end(self, trainer: "Trainer") -> None:
        config, now = trainer.config, monotonic()
        if trainer.run.ranks.rank:
            return
        if trainer.last_checkpoint != self.saved:
            self.saved_at, self.saved = now, trainer.last_checkpoint
        if now >= self.deadline:
            trainer.stop("time_limit")
        elif config.save_minutes and now - self.saved_at >= 60 * config.save_minutes:
            trainer.save()


if TYPE_CHECKING:
    from ..engine import Trainer


class Sampling(Observer):
    def __init__(self, sample_fn: Callable[["Trainer"], Mapping[str, Any] | None]) -> None:
        self.sample_fn = sample_fn

    def on_eval_end(self, trainer: "Trainer") -> None:
        # Still inside evaluating(), which puts modes, weights and generators back.
        if trainer.train_state["step"] >= trainer.config.sample_from_step:
            trainer.log(self.sample_fn(trainer) or {}, "sample")


if TYPE_CHECKING:
    from ..engine import Trainer


class Snapshots(Observer):
    def __init__(self, every: int) -> None:
        self.every = every

    def on_step_end(self, trainer: "Trainer") -> None:
        if (step := trainer.train_state["step"]) % self.every == 0:
            trainer.export(trainer.work_dir / "snapshots" / f"step_{step}")


if TYPE_CHECKING:
    from ..engine import Trainer


class FinalTest(Observer):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def on_train_end(self, trainer: "Trainer") -> None:
        if not trainer.finished:
            return
        # The figures are kept with the weights that earned them, which also says that the test is done.
        folder = trainer.run.best() or trainer.work_dir / "final"
        record = trainer.run.export_record(folder.name)
        known = {key: value for key, value in record["figures"].items() if key.startswith("test/")}
        # Only a fingerprint vouches for every example: a few would not show a corrected label.
        fingerprints = {start: fingerprint_of(each) for start, each in named_sets(self.dataset).items()}
        tested = " ".join(start + each for start, each in fingerprints.items()) if all(fingerprints.values()) else None
        if known and tested and record.get("tested") == tested:
            trainer.figures.update({key: value for key, value in known.items() if value is not None})
            return
        trainer.loggers.already_written = known
        scored = finite({f"test/{key}": value for key, value in trainer.test(self.dataset).items()})
        trainer.loggers.already_written = {}
        if scored != known or record.get("tested") != tested:
            figures = {key: value for key, value in record["figures"].items() if key not in known}
            record |= {"figures": figures | scored, "tested": tested}
            trainer.run.ranks.on_rank0(lambda: trainer.export_writer.describe(folder, record))
