"""Everyday research code: (x, y) pairs, a small network, and the plain torch loop that a researcher would write."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import toys
from surestep import Trainer

STEPS, SIZE = 9, 8  # Three steps an epoch. On three ranks, one or two of them run a filler.
OPTIONS = {"batch_size": 2, "global_batch_size": SIZE, "max_steps": STEPS, "lr": 1e-2, "weight_decay": 0, "log_step": 1}
OPTIONS |= {"lr_scheduler": "constant", "log_to": "none", "progress": "none", "eval_strategy": "none"}
OPTIONS |= {"save_strategy": "none"}


def pairs(size=24):
    generator = torch.Generator().manual_seed(size)
    return TensorDataset(torch.randn(size, 5, generator=generator), torch.randint(3, (size,), generator=generator))


class Net(nn.Module):
    def __init__(self, norm=False, outputs=3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.encoder = nn.Sequential(nn.Linear(5, 7, not norm), *[nn.BatchNorm1d(7)] * norm, nn.Tanh())
        self.middle, self.head = nn.Linear(7, 6), nn.Linear(6, outputs)

    def forward(self, x):
        return self.head(self.middle(self.encoder(x)).tanh())


def cross_entropy(logits, batch):
    return F.cross_entropy(logits, batch[1])


def trainer(work_dir, stop=None, **given):
    arguments = {"model": Net(), "train_dataset": pairs(), "loss_fn": cross_entropy}
    arguments |= toys.over_defaults(OPTIONS, given)
    arguments["callbacks"] = [*given.get("callbacks", ()), *([toys.StopAt(stop)] if stop else [])]
    return Trainer(work_dir=work_dir, **arguments)


def train(work_dir, recipe=dict, stop=None, **options):
    """`recipe` makes the Trainer's objects anew, as a new process would. Returns the figures and what was said."""
    before = len(toys.messages())
    figures = trainer(work_dir, stop, **recipe() | options).train()
    return figures, "\n".join(toys.messages()[before:])


def plain_loop(model, optimizers=None, data=None, loss=cross_entropy, before=None, after=None, shuffle=True):
    """Whole steps as one batch, in seed 42's order. `before` and `after` get the number of steps done."""
    data, optimizers = data or pairs(), optimizers or [torch.optim.Adam(model.parameters(), 1e-2)]
    per_epoch = len(data) // SIZE
    for done in range(STEPS):
        before and before(done)
        epoch, index = divmod(done, per_epoch)
        order = np.random.RandomState([42, 1, epoch]).permutation(len(data)) if shuffle else range(len(data))
        batch = torch.utils.data.default_collate([data[int(i)] for i in order[index * SIZE : (index + 1) * SIZE]])
        loss(model(batch[0]), batch).backward()
        held = [each for it in optimizers for group in it.param_groups for each in group["params"]]
        gradients = [each.grad for each in held if each.grad is not None]
        norm = torch.stack([each.to_dense().norm() for each in gradients]).norm()
        for gradient in gradients:
            gradient.mul_(min(1, 1 / (norm.item() + 1e-6)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        after and after(done + 1)
    return model.state_dict()


def partitioning_all(folder, layout):
    """Returns the options with which ZeRO-3 keeps no parameter gathered between steps, as in a large model."""
    (folder / "zero3.json").write_text('{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}')
    return {"deepspeed": str(folder / "zero3.json")} if layout.name == "zero3" else {}


def assert_follows(folder, run, recipe, expected, stops=(4,), tolerance=2e-5, **options):
    """The run gives the plain loop's weights, and the same bits if it is stopped. Returns what it said."""
    said = run(train, folder / "unbroken", recipe, **options)[0][1]
    assert toys.difference(toys.weights(folder / "unbroken"), expected) < tolerance
    for stop in (*stops, None):
        run(train, folder / "broken", recipe, stop, **options)
    toys.assert_same(folder / "unbroken", folder / "broken")
    return said
