"""A model so small that the loop is the cost, in four loops.

As a script, `tiny_mlp.py SIDE` prints the time of day at which the first step was done. A side imports only its own
libraries.
"""

import itertools
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

BATCH, LR, LAPS = 8, 1e-3, 20
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Rows:
    def __init__(self, size):
        self.size, self.x, self.y = size, torch.randn(1024, 32), torch.randint(10, (1024,))

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": self.x[index % 1024], "labels": self.y[index % 1024]}


class MLP(nn.Module):
    """It tells `clock` of each step itself, so that every loop is measured alike, and none pays for a callback."""

    def __init__(self, clock):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
        self.clock = clock

    def forward(self, x, labels):
        self.clock()
        return {"loss": F.cross_entropy(self.layers(x), labels)}


def optimizer_and_schedule(model, steps):
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == kind] for kind in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], LR, fused=True)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / steps)


def bare(model, data, steps, folder):
    optimizer, schedule = optimizer_and_schedule(model.to(DEVICE), steps)
    for _, batch in zip(range(steps), DataLoader(data, BATCH, shuffle=True), strict=False):
        model(batch["x"].to(DEVICE), batch["labels"].to(DEVICE))["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def surestep(model, data, steps, folder):
    from surestep import Trainer

    Trainer(model, data, batch_size=BATCH, lr=LR, max_steps=steps, work_dir=folder).train()


def their_arguments(folder, **more):
    from transformers import TrainingArguments

    same = {"optim": "adamw_torch_fused", "weight_decay": 0.01, "max_grad_norm": 1.0, "dataloader_drop_last": True}
    spared = {
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": DEVICE.type == "cuda",
    }
    return TrainingArguments(folder, **same | spared | more)


def trainer(model, data, steps, folder):
    from transformers import Trainer

    arguments = their_arguments(folder, per_device_train_batch_size=BATCH, learning_rate=LR, max_steps=steps)
    Trainer(model, arguments, train_dataset=data).train()


def lightning(model, data, steps, folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            optimizer, schedule = optimizer_and_schedule(self.model, steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    spared = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    fitter = lightning.Trainer(max_steps=steps, gradient_clip_val=1.0, devices=1, default_root_dir=folder, **spared)
    fitter.fit(Module(), DataLoader(data, BATCH, shuffle=True))


def train(side, steps, examples, clock):
    """`clock` gets the number of each step as its forward pass begins."""
    torch.manual_seed(0)
    numbers = itertools.count(1)
    with tempfile.TemporaryDirectory() as folder:
        globals()[side](MLP(lambda: clock(next(numbers))), Rows(examples), steps, folder)


def measure(baton, side, steps, examples):
    """The first of the laps warms up, and is not timed."""
    lap = steps // LAPS

    def clock(step):
        if step == steps:
            baton.stop()
        elif step % lap == 0:
            baton.lap()

    train(side, steps, examples, clock)
    from surestep.loop.throughput import peak_memory

    return {"ms": 1e3 * baton.seconds / (steps - lap), "MiB": 1024 * peak_memory(DEVICE)}


if __name__ == "__main__":
    times = {}
    train(sys.argv[1], 10, 1000, lambda step: times.setdefault(step, time.time()))
    print(times[2])
