"""How long training waits for a 1 GB checkpoint, beside a copy of its tensors and beside a plain `save_state`."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import torch
from accelerate import Accelerator

from surestep import Callback, Trainer


def _timed(work):
    began = time.perf_counter()
    _kept = work()  # Letting go of it is not timed.
    return {"s": time.perf_counter() - began}


class TakeTurns(Callback):
    """A save is all that happens between one step's `on_log` and the next one's start."""

    def __init__(self, folder):
        self.plain, self.folder, self.rounds, self.since = None, folder, [], None

    def on_log(self, trainer, figures):
        moments = (each for state in trainer.optimizer.state.values() for each in state.values())
        tensors = [*trainer.model.state_dict().values(), *moments]
        copy = _timed(lambda: [each.to("cpu", copy=True) for each in tensors])
        self.rounds.append({"copy": copy, "save_state": _timed(lambda: self.plain.save_state(self.folder))})
        os.sync()  # Each side starts with nothing waiting to be written.
        shutil.rmtree(self.folder)
        self.since = time.perf_counter()

    def on_step_start(self, trainer):
        if self.since:
            self.rounds[-1]["surestep"] = {"s": time.perf_counter() - self.since}
            trainer.saver.wait()  # As after the many steps that lie between two real saves.
            os.sync()


def measure(baton, rounds):
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(20)))
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        turns = TakeTurns(Path(scratch) / "plain")
        trainer = Trainer(
            model, torch.randn(64, 2048), loss_fn=lambda output, batch: output.square().mean(), callbacks=[turns],
            work_dir=Path(scratch) / "run", max_steps=rounds + 1, save_step=1, log_step=1,
            save_total_limit=1, progress="none",
        )  # fmt: skip
        turns.plain = Accelerator()
        turns.plain.prepare_model(model)
        turns.plain.prepare_optimizer(trainer.optimizer)
        trainer.train()
    baton.stop()
    return turns.rounds[:rounds]
