"""A regression with one example that is far off, and the plain loop that shows what each step of it does."""

import io
import json
from contextlib import redirect_stdout

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import toys
from command_lines import surestep
from research import Net
from surestep import Task, Trainer

SIZE, EXAMPLES, SPIKE = 4, 160, 27
OPTIONS = {"batch_size": 2, "global_batch_size": SIZE, "lr": 1e-2, "weight_decay": 0, "lr_scheduler": "constant"}
OPTIONS |= {"log_step": 5, "save_step": 10, "log_to": "none", "progress": "none"}


def indices_of(step):
    return np.random.RandomState([42, 1, 0]).permutation(EXAMPLES)[(step - 1) * SIZE : step * SIZE].tolist()


CULPRIT = indices_of(SPIKE)[2]


def pairs(size=EXAMPLES, fault="loud"):
    x = torch.randn(size, 5, generator=torch.Generator().manual_seed(size))
    y = x[:, :3].tanh()
    if fault == "loud":
        y[CULPRIT] += 50
    elif fault == "nan":
        x[CULPRIT, 1] = torch.nan
    return TensorDataset(x, y)


def squared(output, batch):
    return F.mse_loss(output.float(), batch[1].float())


def task(fault: str = "loud", dropout: float = 0.0):
    model = Net()
    if dropout:
        model.encoder.append(torch.nn.Dropout(dropout))
    return Task(model, pairs(fault=fault), pairs(9, None), loss_fn=squared)


def trainer(work_dir, stop=None, callbacks=(), kind=Trainer, **given):
    arguments = {"model": Net(), "train_dataset": pairs(), "val_dataset": pairs(9, None), "loss_fn": squared}
    callbacks = [*callbacks, *([toys.StopAt(stop)] if stop else [])]
    return kind(work_dir=work_dir, callbacks=callbacks, **arguments | toys.over_defaults(OPTIONS, given))


def train(work_dir, **options):
    trainer(work_dir, **options).train()


def flags(work_dir, **options):
    given = {"task": "spiky:task", **OPTIONS, "work_dir": work_dir, **options}
    return [f"--{name}={value}" for name, value in given.items() if value is not None]


def run(work_dir, **options):
    surestep(*flags(work_dir, **options))
    return work_dir


def as_json(*words):
    """Only rank 0 has an answer."""
    with redirect_stdout(io.StringIO()) as shown:
        surestep(*words, "--json")
    return json.loads(shown.getvalue() or "null")


def exit_code(*words):
    try:
        surestep(*words)
    except SystemExit as end:
        return end.code
    return 0


def plain_loop(steps=EXAMPLES // SIZE, without=(), rate=lambda step: 1e-2):
    model, data = Net(), pairs()
    optimizer = torch.optim.Adam(model.parameters())
    for step in (each for each in range(1, steps + 1) if each not in without):
        optimizer.param_groups[0]["lr"] = rate(step)
        batch = data[indices_of(step)]
        squared(model(batch[0]), batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return model


def loss_and_gradients(model, indices):
    batch = pairs()[indices]
    loss = squared(model(batch[0]), batch)
    return loss.item(), dict(
        zip(dict(model.named_parameters()), torch.autograd.grad(loss, model.parameters()), strict=True)
    )


def norm(tensors):
    return torch.cat([each.flatten() for each in tensors]).norm().item()


def assert_explains(found, step=SPIKE, **loop):
    """`found` has the fields of an explanation."""
    model = plain_loop(step - 1, **loop)
    expected = {}
    for index in indices_of(step):
        loss, gradients = loss_and_gradients(model, [index])
        expected[index] = loss, norm(gradients.values())
    assert [each["index"] for each in found["examples"]] == sorted(expected, key=expected.get, reverse=True)
    for each in found["examples"]:
        np.testing.assert_allclose((each["loss"], each["grad_norm"]), expected[each["index"]], rtol=1e-3)
    loss, gradients = loss_and_gradients(model, indices_of(step))
    np.testing.assert_allclose((found["loss"], found["grad_norm"]), (loss, norm(gradients.values())), rtol=1e-3)
    layers = {name: norm(gradients[f"{name}.{kind}"] for kind in ("weight", "bias")) for name in found["layers"]}
    assert list(found["layers"]) == sorted(("encoder.0", "middle", "head"), key=layers.get, reverse=True)
    np.testing.assert_allclose(list(found["layers"].values()), list(layers.values()), rtol=1e-3)
