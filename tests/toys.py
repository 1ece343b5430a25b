"""Small models and datasets that the tests share, and a plain torch loop to compare with."""

import json
import logging
import os
import random
import resource
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from surestep import Callback, Task, Trainer


class Tokens:
    """Sequences of uneven length, with uneven numbers of labels."""

    def __init__(self, size=48, noisy=False, unlabelled=()):
        rng = np.random.RandomState(size)
        self.rows = [rng.randint(1, 300, rng.randint(3, 12)) for _ in range(size)]
        self.noisy, self.unlabelled = noisy, unlabelled

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        ids = torch.tensor(self.rows[index])
        labels = ids % 7
        labels[: len(ids) if index in self.unlabelled else index % len(ids)] = -100
        noise = random.random() + np.random.rand() + torch.rand(()).item() if self.noisy else 0.0
        return {"input_ids": ids, "labels": labels, "noise": noise, "index": index}


def pad(examples):
    def padded(key, value):
        return nn.utils.rnn.pad_sequence([example[key] for example in examples], True, value)

    noise = torch.tensor([example["noise"] for example in examples])
    if noise.any():
        noise = noise + random.random() * np.random.rand() * torch.rand(())
    index = torch.tensor([example["index"] for example in examples])
    return {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100), "noise": noise, "index": index}


class Tagger(nn.Module):
    """Sizes are odd, so that no number of ranks divides them."""

    def __init__(self, dropout=0.0, width=13):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.hidden, self.scale = nn.Embedding(301, width), nn.Linear(width, 17), nn.LayerNorm(17)
        self.drop, self.head = nn.Dropout(dropout), nn.Linear(17, 7)

    def forward(self, input_ids, labels, noise, index):
        hidden = self.embed(input_ids) + 0.1 * noise[:, None, None]
        logits = self.head(self.drop(self.scale(self.hidden(hidden).tanh())))
        return {"loss": F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), "logits": logits}


class Echo(nn.Module):
    """Its loss is the mean of its inputs."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return x.float().mean() + 0 * self.weight.sum()


class StopAt(Callback):
    def __init__(self, step, rank=0):
        self.step, self.rank = step, rank

    def on_step_end(self, trainer):
        if trainer.train_state["step"] == self.step and trainer.accelerator.process_index == self.rank:
            trainer.stop()


class FinishAt(Callback):
    def __init__(self, step, hook="on_step_end"):
        self.step = step
        setattr(self, hook, self.finish)

    def finish(self, trainer):
        if trainer.train_state["step"] == self.step and trainer.accelerator.is_last_process:
            trainer.stop("good enough", finished=True)


class Crash(Exception):
    pass


class CrashAt(StopAt):
    def on_step_end(self, trainer):
        if trainer.train_state["step"] == self.step:
            raise Crash


def over_defaults(defaults, options):
    """Leaves out the defaults that an optimizer or a scheduler among the options would overrule."""
    given = torch.utils._pytree.tree_leaves(options.get("optimizers"))
    stepped = [each for each in given if hasattr(each, "step")]
    overruled = set()
    if stepped and len(stepped) == len(given):
        overruled |= {"lr", "weight_decay"}
    if stepped and 2 * sum(isinstance(each, torch.optim.Optimizer) for each in stepped) == len(stepped):
        overruled |= {"lr_scheduler", "warmup_steps"}
    return {name: value for name, value in defaults.items() if name not in overruled} | options


def trainer(work_dir, *, model=None, data=None, val=None, noisy=True, stop=None, callbacks=(), **options):
    """48 examples, 8 a step, 6 steps an epoch. With `noisy`, dataset, collator and dropout all draw numbers."""
    defaults = {"batch_size": 2, "global_batch_size": 8, "max_steps": 12, "lr": 1e-2, "log_step": 1, "collate_fn": pad}
    defaults |= {"log_to": "none", "progress": "none", "warmup_steps": 2}
    return Trainer(
        Tagger(0.2 if noisy else 0.0) if model is None else model,
        Tokens(noisy=noisy) if data is None else data,
        Tokens(11, noisy) if val is None else None if val == () else val,
        work_dir=work_dir,
        callbacks=[*callbacks, *([StopAt(stop)] if stop else [])],
        **over_defaults(defaults, options),
    )


def train(work_dir, **options):
    """Train, and return the process count and the ZeRO stage or "fsdp" that really ran."""
    made = trainer(work_dir, **options)
    made.train()
    return layout_of(made)


def layout_of(made):
    """FSDP counts only if each rank holds no more than its share of every matrix's rows."""
    world, matrices = made.accelerator.num_processes, [each for each in made.model.parameters() if each.ndim > 1]
    if matrices and all(hasattr(p, "to_local") and len(p.to_local()) <= -(-len(p) // world) for p in matrices):
        return world, "fsdp"
    return world, int(getattr(made.model_wrapped, "zero_optimization_stage", lambda: 0)())


class Mishap(Callback):
    """Brings about one kind of trouble on the last rank, after step 5."""

    def __init__(self, kind):
        self.kind = kind

    def on_step_end(self, trainer):
        if self.kind == "slow":
            time.sleep(0.05)
        if trainer.train_state["step"] != 5 or not trainer.accelerator.is_last_process:
            return
        if self.kind == "raise":
            raise KeyError("only on this rank")
        if self.kind == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        if self.kind == "die once" and len(trainer.run.record["launches"]) == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_before_update(self, trainer):
        if self.kind == "hang" and trainer.train_state["step"] == 5 and trainer.accelerator.is_last_process:
            (trainer.work_dir / "hanging").touch()
            time.sleep(100)


def task(size: int = 48, dropout: float = 0.2, mishap: str = ""):
    return Task(Tagger(dropout), Tokens(size, True), Tokens(11, True), collate_fn=pad, callbacks=[Mishap(mishap)])


def weights(work_dir, name="final"):
    return load_file(Path(work_dir) / name / "model.safetensors")


def lines(work_dir):
    return [json.loads(line) for line in (Path(work_dir) / "metrics.jsonl").read_text().splitlines()]


def column(work_dir, key="train/loss"):
    return [(line["step"], line[key]) for line in lines(work_dir) if key in line]


def status(work_dir):
    return json.loads((Path(work_dir) / "status.json").read_text())


def checkpoints(work_dir):
    return sorted(path.name for path in Path(work_dir).iterdir() if path.name.startswith(("step_", "epoch_")))


def record(work_dir, name=None):
    """run.json, or an export's own record."""
    return json.loads((Path(work_dir) / (f"{name}/surestep.json" if name else "run.json")).read_text())


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def difference(one, other):
    assert one.keys() == other.keys()
    return max((one[key].double() - other[key].double()).abs().max().item() for key in one)


def assert_same(one, other):
    """Equal bits in the final weights, and equal logged losses."""
    assert difference(weights(one), weights(other)) == 0
    for key in ("train/loss", "train/lr", "eval/loss"):
        assert column(one, key) == column(other, key)


def assert_close(one, other, tolerance=1e-5):
    assert difference(weights(one), weights(other)) < tolerance
    for key in ("train/loss", "train/lr", "train/grad_norm", "eval/loss"):
        np.testing.assert_allclose(column(one, key), column(other, key), atol=tolerance, rtol=0)


def plain_loop(model, data, steps, size, lr=1e-2, clip=1.0, factor=lambda step: 1.0, after_step=lambda: None):
    """What a person would write: whole batches, in the order that docs/architecture.md gives for seed 42."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim < 2]
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    orders = (np.random.RandomState([42, 1, epoch]).permutation(len(data)) for epoch in range(steps))
    batches = [order[start : start + size] for order in orders for start in range(0, len(data), size)]
    losses = []
    for indices in batches[:steps]:
        loss = model(**pad([data[int(index)] for index in indices]))["loss"]
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(matrices + vectors, clip)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        after_step()
    return losses


CONSTANT = {"lr_scheduler": "constant", "warmup_steps": 0}

_MESSAGES = []


def messages():
    """What surestep has shown in this process since the first call."""
    if not _MESSAGES:
        handler = logging.Handler(logging.INFO)
        handler.emit = lambda record: _MESSAGES.append(record.getMessage())
        logging.getLogger("surestep").addHandler(handler)
        _MESSAGES.append("")
    return list(_MESSAGES)
