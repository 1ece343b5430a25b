"""Datasets, collators, samplers and streams that keep random generators of their own."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, default_collate

import research
import toys
from conftest import layouts
from surestep import Callback, Mix

X, Y = research.pairs().tensors


class Jitter(torch.nn.Module):
    """None of its generators is seeded, as in some augmentation libraries."""

    def __init__(self):
        super().__init__()
        self.rngs = [random.Random(), np.random.default_rng(), np.random.RandomState(), torch.Generator()]
        self.rngs[-1].seed()

    def forward(self, x):
        return x + torch.tensor([*(rng.random() for rng in self.rngs[:3]), *torch.rand(2, generator=self.rngs[3])])


class Transformed:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.transform(X[index]), Y[index]


class LazyCollator:
    """It makes its generator when it is first called, as transformers' collators do with a `seed`."""

    def __call__(self, examples):
        if not hasattr(self, "rng"):
            self.rng = random.Random(0)
        x, y = default_collate(examples)
        return x * self.rng.random(), y


class OwnOrder:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __len__(self):
        return 24

    def __iter__(self):
        return iter(self.rng.permutation(24).tolist())


def jittered():
    train_set, val_set = (Transformed(torch.nn.Sequential(Jitter())) for _ in "ab")
    options = {"collate_fn": LazyCollator(), "sampler": OwnOrder(), "eval_strategy": "epoch"}
    return {"train_dataset": train_set, "val_dataset": val_set} | options


@layouts("ddp")
def test_the_draws_are_the_same_through_resumes_and_on_any_workers_and_ranks(tmp_path, layout):
    research.train(tmp_path / "unbroken", jittered)
    for stop, workers in ((2, 2), (4, 0), (None, 1)):
        research.train(tmp_path / "broken", jittered, stop, num_workers=workers)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")
    layout.run(research.train, tmp_path / "ranks", jittered)
    toys.assert_close(tmp_path / "unbroken", tmp_path / "ranks")


def inputs_of(work_dir, dataset, **options):
    rows = []

    class Note(Callback):
        def on_step_end(self, trainer):
            rows.extend(batch[0] for batch in trainer.runtime.step_batches())

    research.train(work_dir, train_dataset=dataset, callbacks=[Note()], **options)
    return torch.cat(rows)


def test_no_draw_comes_twice_and_generators_that_are_seeded_alike_stay_alike(tmp_path):
    rngs = [random.Random(seed) for seed in (1, 1, 2, 3, 4)]
    inputs = inputs_of(tmp_path, Transformed(lambda x: torch.tensor([rng.random() for rng in rngs])), num_workers=2)
    assert torch.equal(inputs[:, 0], inputs[:, 1]) and len(inputs[:, 1:].unique()) == 4 * 72


class ByIndex(Transformed):
    def __init__(self, is_replaced):
        self.rng, self.is_replaced = random.Random(), is_replaced

    def __getitem__(self, index):
        if self.is_replaced:
            self.rng = random.Random()
        self.rng.seed(index)
        return X[index] + self.rng.random(), Y[index]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_generator_that_is_seeded_by_the_index_gives_a_plain_loops_draws(tmp_path, is_replaced):
    research.train(tmp_path, train_dataset=ByIndex(is_replaced))
    expected = research.plain_loop(research.Net(), data=ByIndex(is_replaced))
    assert toys.difference(toys.weights(tmp_path), expected) < 2e-5


class Shuffled(IterableDataset):
    def __init__(self, seed=None):
        self.rng = np.random.RandomState(seed)

    def __iter__(self):
        for index in self.rng.permutation(24):
            yield X[index] + self.rng.rand(), Y[index]


class Stateful(IterableDataset):
    """Its state leaves its generator out."""

    at = 0

    def __init__(self, seed):
        self.rng = torch.Generator().manual_seed(seed)

    def __iter__(self):
        while self.at < 24:
            self.at += 1
            yield X[self.at - 1] + torch.rand((), generator=self.rng), Y[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def streamed(make):
    return {"train_dataset": make(0), "val_dataset": Shuffled(1), "eval_strategy": "step", "eval_step": 2}


def mixed(seed):
    return Mix({"a": Shuffled(seed), "b": Stateful(seed), "c": Transformed(lambda x: x)}, [3, 1, 1])


@pytest.mark.parametrize("make", [Shuffled, Stateful, mixed])
def test_a_streams_generators_run_on_as_in_a_plain_loop_also_through_a_resume(tmp_path, make):
    research.train(tmp_path / "unbroken", partial(streamed, make))
    for stop in (3, 4, 8, None):
        research.train(tmp_path / "broken", partial(streamed, make), stop)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")
    if make is not mixed:
        stream = make(0)
        examples = [example for _ in range(3) for example in stream]
        expected = research.plain_loop(research.Net(), data=examples, shuffle=False)
        assert toys.difference(toys.weights(tmp_path / "broken"), expected) < 2e-5


def read_unseeded(work_dir, stop):
    return inputs_of(work_dir, Shuffled(), stop=stop, max_steps=3)


@layouts("ddp")
def test_an_unseeded_stream_gives_each_example_once_on_two_ranks_through_a_resume(tmp_path, layout):
    inputs = torch.cat([rows for stop in (1, None) for rows in layout.run(read_unseeded, tmp_path, stop)])
    noiseless = (inputs[:, 0] - inputs[:, 1]).sort().values
    assert torch.allclose(noiseless, (X[:, 0] - X[:, 1]).sort().values, atol=1e-5)


def noisy_code(is_counted_late=False):
    """The model, the loss and the augmentation each draw from a generator of their own."""
    model, for_loss, for_batch = research.Net(), random.Random(1), np.random.default_rng(2)
    model.noise = torch.Generator().manual_seed(0)
    model.register_forward_hook(lambda net, _, logits: logits + torch.randn(logits.shape, generator=net.noise))

    def augment(batch):
        x, y = batch
        if is_counted_late:  # The loss's count is then known only after this function.
            y = torch.where(x[:, 0] > 0.5, -100, y)
        return x * for_batch.uniform(0.5, 1.5), y

    def loss_fn(logits, batch):
        return research.cross_entropy(logits, batch) * for_loss.uniform(0.9, 1.1)

    return {"model": model, "loss_fn": loss_fn, "train_batch_fn": augment}


@pytest.mark.parametrize("is_counted_late", [False, True])
@layouts("single", "ddp")
def test_the_generators_of_a_model_a_loss_and_a_batch_function_hold_through_evals_and_resumes(
    tmp_path, layout, is_counted_late
):
    recipe = partial(noisy_code, is_counted_late)
    research.train(tmp_path / "unbroken", recipe)
    for stop in (3, None):
        options = {"val_dataset": research.pairs(5), "eval_strategy": "step", "eval_step": 2}
        layout.run(research.train, tmp_path / "broken", recipe, stop, **options)
    assert toys.difference(toys.weights(tmp_path / "unbroken"), toys.weights(tmp_path / "broken")) < 1e-5
