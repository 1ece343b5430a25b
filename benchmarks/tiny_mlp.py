"""A model so small that the loop is the cost, in four loops. Each returns the seconds that a step takes.

As a script: tiny_mlp.py SIDE STEPS EXAMPLES. A side imports only its own libraries, since start-up is measured too.
"""

import json
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

BATCH, LR, WARM = 8, 1e-3, 100
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Rows:
    def __init__(self, size):
        self.size, self.x, self.y = size, torch.randn(1024, 32), torch.randint(10, (1024,))

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": self.x[index % 1024], "labels": self.y[index % 1024]}


class MLP(nn.Module):
    """It keeps the time itself, so that every loop is measured alike, and none pays for a callback."""

    def __init__(self, steps):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
        self.clock = {"calls": 0, 2: None, min(WARM, steps // 2): None, steps: None}

    def forward(self, x, labels):
        self.clock["calls"] += 1
        if self.clock["calls"] in self.clock:
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            self.clock[self.clock["calls"]] = time.time()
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


def measure(side, steps, examples):
    torch.manual_seed(0)
    model, first = MLP(steps), min(WARM, steps // 2)
    with tempfile.TemporaryDirectory() as folder:
        globals()[side](model, Rows(examples), steps, folder)
    step = (model.clock[steps] - model.clock[first]) / (steps - first)
    from surestep.speed import peak_memory

    return {"step": step, "first_step_done": model.clock[2], "memory": 1024 * peak_memory(DEVICE)}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], *map(int, sys.argv[2:]))))
