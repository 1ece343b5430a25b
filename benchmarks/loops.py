"""Four ways to train one model alike. Each imports only its own libraries."""

import torch
from torch import nn
from torch.utils.data import DataLoader

LR = 1e-3
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def optimizer_and_schedule(model, steps):
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == kind] for kind in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], LR, fused=True)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / steps)


def bare(model, data, steps, folder, batch_size, bf16=False):
    optimizer, schedule = optimizer_and_schedule(model.to(DEVICE), steps)
    forward = torch.autocast(DEVICE.type, torch.bfloat16)(model) if bf16 else model
    loader = DataLoader(data, batch_size, shuffle=True, pin_memory=DEVICE.type == "cuda")
    for _, batch in zip(range(steps), loader, strict=False):
        forward(batch["x"].to(DEVICE, non_blocking=True), batch["labels"].to(DEVICE, non_blocking=True))[
            "loss"
        ].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def surestep(model, data, steps, folder, batch_size, bf16=False):
    from surestep import Trainer

    precision = "bf16" if bf16 else "no"
    Trainer(
        model, data, batch_size=batch_size, lr=LR, max_steps=steps, mixed_precision=precision, work_dir=folder
    ).train()


def their_settings():
    same = {"optim": "adamw_torch_fused", "weight_decay": 0.01, "max_grad_norm": 1.0, "dataloader_drop_last": True}
    spared = {
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": DEVICE.type == "cuda",
    }
    return same | spared


def their_arguments(folder, **more):
    from transformers import TrainingArguments

    return TrainingArguments(folder, **their_settings() | more)


def trainer(model, data, steps, folder, batch_size, bf16=False):
    from transformers import Trainer

    arguments = their_arguments(
        folder, per_device_train_batch_size=batch_size, learning_rate=LR, max_steps=steps, bf16=bf16
    )
    Trainer(model, arguments, train_dataset=data).train()


def lightning(model, data, steps, folder, batch_size):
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
    fitter.fit(Module(), DataLoader(data, batch_size, shuffle=True))
