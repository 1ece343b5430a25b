"""How long training waits for a 1 GB checkpoint, beside a plain `save_state` of the same model and optimizer."""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from accelerate import Accelerator

from surestep import Callback, Trainer

ROUNDS = 7


class TakeTurns(Callback):
    """A save is all that happens between one step's `on_log` and the next one's start."""

    def __init__(self, plain, folder):
        self.plain, self.folder, self.ours, self.theirs, self.since = plain, folder, [], [], None

    def on_log(self, trainer, figures):
        began = time.perf_counter()
        self.plain.save_state(self.folder)
        self.theirs.append(time.perf_counter() - began)
        os.sync()  # Each side starts with nothing waiting to be written.
        shutil.rmtree(self.folder)
        self.since = time.perf_counter()

    def on_step_start(self, trainer):
        if self.since:
            self.ours.append(time.perf_counter() - self.since)
            trainer.saver.wait()  # As after the many steps that lie between two real saves.
            os.sync()


def main():
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(20)))
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        turns = TakeTurns(None, Path(scratch) / "plain")
        trainer = Trainer(
            model, torch.randn(64, 2048), loss_fn=lambda output, batch: output.square().mean(), callbacks=[turns],
            work_dir=Path(scratch) / "run", max_steps=ROUNDS + 1, save_step=1, log_step=1,
            save_total_limit=1, progress="none",
        )  # fmt: skip
        turns.plain = Accelerator()
        turns.plain.prepare_model(model)
        turns.plain.prepare_optimizer(trainer.optimizer)
        trainer.train()
        size = sum(path.stat().st_size for path in trainer.last_checkpoint.iterdir())
    for name, times in (("surestep", turns.ours), ("save_state", turns.theirs[:ROUNDS])):
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
    print(f"{size / 1e9:.2f} GB; ratio {statistics.median(turns.ours) / statistics.median(turns.theirs[:ROUNDS]):.2f}")


if __name__ == "__main__":
    main()
