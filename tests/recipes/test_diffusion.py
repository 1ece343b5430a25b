"""examples/diffusion.py against a plain loop with its own EMA."""

import copy
import runpy

import numpy as np
import pytest
import torch

import toys
from command_lines import surestep
from launching import ROOT
from surestep import seeding

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/diffusion.py"
FLAGS = ["--task", f"{EXAMPLE}:task", "--width", 8, "--timesteps", 4, "--images", 18, "--batch_size", 4]
FLAGS += ["--max_steps", 4, "--optimizer", "sgd", "--lr", 0.1, "--lr_scheduler", "constant", "--weight_decay", 0]
FLAGS += ["--max_grad_norm", 0, "--enable_ema", "--ema_decay", 0.4, "--ema_warmup", 1, "--log_to", "none"]


def test_the_export_is_the_plain_loops_ema_and_opens_in_diffusers(tmp_path):
    from diffusers import UNet2DModel

    surestep(*FLAGS, "--work_dir", tmp_path, "--optimizer_args", "momentum=0.0")

    seeding.reseed(42, seeding.START)
    task = runpy.run_path(str(EXAMPLE))["task"](width=8, timesteps=4, images=18)
    average = copy.deepcopy(task.model).requires_grad_(False)
    optimizer = torch.optim.SGD(task.model.parameters(), 0.1)
    for step, indices in enumerate(np.random.RandomState([42, 1, 0]).permutation(16).reshape(4, 4), 1):
        seeding.reseed(42, seeding.FORWARD, step, 0)
        batch = task.batch_fn(torch.stack([task.train_dataset[index] for index in indices]))
        task.loss_fn(task.model(batch["sample"], batch["timestep"]), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        for slow, fast in zip(average.parameters(), task.model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.6)

    exported = UNet2DModel.from_pretrained(tmp_path / "final").state_dict()
    assert toys.difference(exported, average.state_dict()) < 1e-5
    assert toys.difference(exported, task.model.state_dict()) > 1e-3
    assert (tmp_path / "media/sample/digits/step_4.png").exists()
