"""Numbers that hooks set come back in a resume."""

import argparse
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import research
import toys
from conftest import layouts
from research import Net
from surestep import Callback

SMOOTHING = 0.0


class Tempered(Net):
    def __init__(self, temperature=1.0):
        super().__init__()
        self.temperature = temperature
        self.register_buffer("shift", torch.zeros(5), persistent=False)

    def set_temperature(self, temperature):
        self.temperature = temperature

    def forward(self, x):
        self.last_input = x
        return super().forward(x + self.shift) / self.temperature * getattr(self, "gain", 1.0)


class Scaled:
    scale = 1

    def __init__(self):
        self.pairs = research.pairs()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.pairs[index][0] * self.scale, self.pairs[index][1]


def annealed():
    """The hook keeps no state, and changes a number in each of the places where people keep them."""
    global SMOOTHING
    SMOOTHING, model, data, penalty = 0.0, Tempered(), Scaled(), 0.0
    args, terms = argparse.Namespace(weight=None), {"main": 1.0}

    def loss(output, batch):
        main = F.cross_entropy(output, batch[1], label_smoothing=SMOOTHING)
        return terms["main"] * main + (penalty + (args.weight or 0)) * output.square().mean()

    class Anneal(Callback):
        def on_epoch_start(self, trainer):
            global SMOOTHING
            nonlocal penalty
            model.set_temperature(model.temperature * 0.7)
            model.shift += 0.1
            model.gain = np.float64(1 + penalty)
            SMOOTHING += 0.1
            penalty += 0.2
            terms["main"] *= 2
            args.weight = penalty / 2
            data.scale += 1

    return {"model": model, "train_dataset": data, "loss_fn": loss, "callbacks": [Anneal()]}


@layouts("single", "zero3", "fsdp")
def test_what_an_epoch_hook_anneals_is_a_plain_loops_through_a_resume_in_mid_epoch(tmp_path, layout):
    plain = annealed()
    expected = research.plain_loop(
        plain["model"],
        data=plain["train_dataset"],
        loss=plain["loss_fn"],
        before=lambda done: done % 3 or plain["callbacks"][0].on_epoch_start(None),
    )
    research.assert_follows(tmp_path, layout.run, annealed, expected, stops=(4, 5), compare_loss=layout.name != "fsdp")


class Cool(Callback):
    def on_step_end(self, trainer):
        trainer.model.temperature *= 0.5


def train(work_dir, model, *callbacks, **options):
    research.train(work_dir, model=model, callbacks=[*callbacks, Cool()], **options)
    return model.temperature


def test_a_new_starting_value_replaces_the_checkpoints(tmp_path, said):
    assert train(tmp_path, Tempered(), stop=2) == 1 / 4
    assert train(tmp_path, Tempered(8.0), stop=3) == 4
    assert any("not restored from the checkpoint: model.temperature" in message for message in said)
    assert train(tmp_path, Tempered(8.0), stop=4) == 2


def test_on_train_start_may_set_the_starting_value(tmp_path):
    class Begin(Callback):
        def on_train_start(self, trainer):
            trainer.model.temperature *= 16

    assert [train(tmp_path, Tempered(), Begin(), stop=stop) for stop in (2, 3)] == [4, 2]


def test_a_model_that_a_crash_has_left_further_on_gets_the_checkpoints_value(tmp_path):
    model = Tempered()
    with pytest.raises(toys.Crash):
        train(tmp_path, model, toys.CrashAt(4), save_strategy="step", save_step=2)
    assert train(tmp_path, model, stop=3) == 1 / 8
    assert train(tmp_path, Tempered(), stop=4) == 1 / 16


def test_explain_replays_with_the_numbers_of_that_time(tmp_path):
    trainer = research.trainer(tmp_path, save_strategy="step", save_step=4, **annealed())
    trainer.train()
    temperature = trainer.model.temperature
    assert all(trainer.explain(step).is_exact for step in (2, 6))
    assert trainer.model.temperature == temperature


class Grows(Tempered):
    """Its forward pass keeps a number that is only right together with a table."""

    size = 0

    def grow(self, size):
        self.size, self.table = size, torch.ones(size, 5, requires_grad=True)

    def forward(self, x):
        if len(x) > self.size:
            self.grow(len(x))
        return super().forward(x * self.table)


def test_the_size_of_a_table_that_is_not_saved_is_not_restored(tmp_path):
    train(tmp_path / "unbroken", Grows())
    for stop in (4, None):
        train(tmp_path / "broken", Grows(), stop=stop)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")


class Drifting:
    """Its examples depend on a range, a dict of settings, an order that each epoch shuffles again, and a lazy table."""

    def __init__(self):
        self.pairs, self.order = research.pairs(), list(range(24))
        self.scale, self.settings = (1.0, 1.5), {"shift": 0.0}
        self.rng, self.table = np.random.default_rng(0), None

    def set_epoch(self, epoch):
        random.shuffle(self.order)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if self.table is None:
            self.table = self.rng.normal(size=24)
        x, y = self.pairs[self.order[index]]
        return x * random.uniform(*self.scale) + self.settings["shift"] + self.table[index], y


def collate_scaled(examples, factor):
    x, y = torch.utils.data.default_collate(examples)
    return x * factor, y


class Drifts(Callback):
    def __init__(self, sampler, collate):
        self.sampler, self.collate, self.rng = sampler, collate, random.Random(0)

    def on_epoch_start(self, trainer):
        data = trainer.train_dataset
        data.scale = (1.0, data.scale[1] + self.rng.random())
        data.settings["shift"] += 0.3
        self.collate.keywords["factor"] *= 0.8
        self.sampler.weights[:12] *= 3


def drifting():
    sampler, collate = torch.utils.data.WeightedRandomSampler([1.0] * 24, 24), partial(collate_scaled, factor=1.0)
    given = {"train_dataset": Drifting(), "sampler": sampler, "collate_fn": collate}
    return given | {"callbacks": [Drifts(sampler, collate)]}


def test_what_hooks_and_set_epoch_do_to_the_data_holds_through_a_resume_with_workers(tmp_path):
    research.train(tmp_path / "unbroken", drifting, max_steps=10)
    for stop, workers in ((4, 0), (8, 2), (None, 0)):
        research.train(tmp_path / "broken", drifting, stop, max_steps=10, num_workers=workers)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")
