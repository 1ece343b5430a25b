"""A model so small that the loop is the cost, in four loops.

As a script, `tiny_mlp.py SIDE` prints the time of day at which the first step was done. A side imports only its own
libraries.
"""

import itertools
import sys
import tempfile
import time

import loops
import torch
import torch.nn.functional as F
from torch import nn

BATCH, LAPS = 8, 20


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


def train(side, steps, examples, clock):
    """`clock` gets the number of each step as its forward pass begins."""
    torch.manual_seed(0)
    numbers = itertools.count(1)
    with tempfile.TemporaryDirectory() as folder:
        getattr(loops, side)(MLP(lambda: clock(next(numbers))), Rows(examples), steps, folder, BATCH)


def measure(baton, side, steps, examples):
    """The first of the laps warms up, and is not timed."""
    lap = steps // LAPS
    train(side, steps, examples, baton.clock(steps, lap))
    from surestep.checkpoint.staging import peak_memory

    return {"ms": 1e3 * baton.seconds / (steps - lap), "MiB": 1024 * peak_memory(loops.DEVICE)}


def time_of_first_update(side):
    """It goes by the weights, because a loop may run forward passes of its own before the first step."""
    times = []

    def clock():
        if not torch.equal(model.layers[0].bias.cpu(), initial_bias):
            times.append(time.time())

    model = MLP(clock)
    initial_bias = model.layers[0].bias.detach().clone()
    with tempfile.TemporaryDirectory() as folder:
        getattr(loops, side)(model, Rows(1000), 10, folder, BATCH)
    return times[0]


if __name__ == "__main__":
    print(time_of_first_update(sys.argv[1]))
