import logging
import os

import pytest
import torch
from hypothesis import settings

import toys
from launching import Team
from surestep.loggers.messages import root

os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",
}
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

LAYOUTS = {"ddp": (2, 0), "zero1": (2, 1), "zero2": (2, 2), "zero3": (2, 3)}


def pytest_collection_modifyitems(items):
    for item in items:
        if {"one", "two", "four"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def team(world):
    @pytest.fixture(scope="session")
    def fixture():
        made = Team(world)
        yield made
        made.close()

    return fixture


one, two, four = team(1), team(2), team(4)


class Layout:
    """Trains toys in one layout, and asserts that this is the layout that ran."""

    def __init__(self, name, team):
        self.name, self.team = name, team
        self.world, self.stage = LAYOUTS.get(name, (1, 0))
        self.options = {"deepspeed": name} if self.stage else {}

    def run(self, function, *arguments, **options):
        options = self.options | options
        return self.team.run(function, *arguments, **options) if self.team else [function(*arguments, **options)]

    def attempt(self, function, *arguments, **options):
        if self.team:
            return self.team.attempt(function, *arguments, **self.options | options)
        try:
            return [function(*arguments, **options)]
        except Exception as error:
            return [error]

    def train(self, work_dir, **options):
        assert self.run(toys.train, work_dir, **options) == [(self.world, self.stage)] * self.world
        return work_dir


@pytest.fixture(params=["single", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp", "zero2", "zero3"))])
def layout(request):
    return Layout(request.param, request.getfixturevalue("two") if request.param in LAYOUTS else None)


@pytest.fixture
def said():
    """The messages that surestep shows during the test."""
    messages = []
    handler = logging.Handler(logging.INFO)
    handler.emit = lambda record: messages.append(record.getMessage())
    root.addHandler(handler)
    yield messages
    root.removeHandler(handler)
