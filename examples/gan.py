"""A GAN on a ring of eight Gaussians: two optimizers, each with its own loss, and an EMA of the weights.

accelerate launch train.py --config configs/gan.yaml
"""

import math

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

from surestep import Task

ANGLES = torch.arange(8) * math.pi / 4
CENTRES, SPREAD, NOISE = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], 1), 0.05, 16


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(width, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(nn.Linear(inputs, width), nn.LeakyReLU(0.2), *hidden, nn.Linear(width, outputs))


class GAN(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.generator, self.critic = mlp(NOISE, width, 2), mlp(2, width, 1)
        self.blur = 0.0  # Noise on what the critic sees. The config lowers it over the run.

    def forward(self, real: torch.Tensor, optimizer_name: str | None = None) -> dict[str, torch.Tensor]:
        def judge(points: torch.Tensor) -> torch.Tensor:
            return self.critic(points + self.blur * torch.randn_like(points))

        fake = self.generator(torch.randn(len(real), NOISE, device=real.device))
        if optimizer_name == "generator":
            return {"generator_loss": F.softplus(-judge(fake)).mean()}
        return {"critic_loss": F.softplus(-judge(real)).mean() + F.softplus(judge(fake.detach())).mean()}


def sample(trainer) -> dict:
    points = trainer.model.generator(torch.randn(4000, NOISE, device=trainer.accelerator.device)).cpu()
    distance, nearest = torch.cdist(points, CENTRES).min(1)
    shares = nearest[distance < 3 * SPREAD].bincount(minlength=8) / len(points)
    figure = Figure(figsize=(3.2, 3.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlim": (-2.6, 2.6), "ylim": (-2.6, 2.6), "aspect": "equal"})
    axes.scatter(*points.T, s=2, alpha=0.3)
    axes.scatter(*CENTRES.T, marker="+", color="red")
    # A mode is covered when at least half of its fair share lies within three standard deviations of it.
    return {
        "modes": (shares > 1 / 16).sum(),
        "on_a_mode": shares.sum(),
        "smallest_share": shares.min(),
        "points": figure,
    }


def task(width: int = 96, points: int = 65_536) -> Task:
    data = CENTRES[torch.randint(8, (points,))] + SPREAD * torch.randn(points, 2)
    # Each name finds the submodule and the `<name>_loss` output. The rest comes from the config.
    return Task(GAN(width), data, optimizers={"critic": {"lr": 2e-3}, "generator": {}}, sample_fn=sample)
