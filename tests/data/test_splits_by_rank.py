"""Ranks that have each drawn their own split are refused before step 1: one would train on another's eval set."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset, random_split

import toys
from surestep import Mix, SurestepError, Trainer

POINTS = TensorDataset(torch.arange(120.0).view(60, 2) / 120, torch.arange(60) % 3)
SAME = Subset(POINTS, range(20))


class Opaque(torch.utils.data.Dataset):
    """Its data cannot be seen from outside, as if it came from files."""

    def __init__(self, part, fingerprint=None, noise=0.0):
        self.size = len(part)
        self.read = list(part).__getitem__
        self.fingerprint = fingerprint
        self.noise = noise

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x, y = self.read(index)
        return x + self.noise, y


class Unlabelled(torch.utils.data.Dataset):
    fingerprint = "v1"

    def __init__(self, part):
        self.part = part

    def __len__(self):
        return len(self.part)

    def __getitem__(self, index):
        return self.part[index][0], torch.full((3,), 1 / 3)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAME[index] for index in range(len(SAME)))


class UnseededSampler(torch.utils.data.Sampler):
    def __init__(self, indices):
        self.indices = indices

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(np.random.default_rng().permutation(self.indices).tolist())


def sampled(sampler):
    return DataLoader(POINTS, 4, sampler=sampler)


CASES = {
    "train": lambda part: {"train_dataset": part},
    "validation": lambda part: {"val_dataset": part},
    "test": lambda part: {"test_dataset": {"a": SAME, "b": part}},
    "unseen data": lambda part: {"train_dataset": Opaque(part)},
    "a fingerprint": lambda part: {"train_dataset": Opaque(part, "v1")},
    "a fingerprint, and only floats": lambda part: {"val_dataset": Unlabelled(part)},
    "a sampler": lambda part: {"train_dataset": sampled(SubsetRandomSampler(part.indices))},
    "a validation sampler": lambda part: {"val_dataset": sampled(SubsetRandomSampler(part.indices))},
    "a mix with a stream": lambda part: {"train_dataset": Mix({"a": part, "b": Stream()}, {"a": 0.001, "b": 1})},
    "an unseeded sampler": lambda part: {"train_dataset": sampled(UnseededSampler(part.indices))},
    "rounding": lambda part: {"train_dataset": Opaque(SAME, "v1", noise=1e-7 * int(os.environ["RANK"]))},
}


def train(work_dir, case, seeds):
    generator = torch.Generator().manual_seed(seeds[int(os.environ["RANK"])])
    part, _ = random_split(POINTS, [40, 20], generator)
    data = {"train_dataset": SAME, "val_dataset": SAME} | CASES[case](part)
    options = {"max_steps": 1, "log_to": "none", "loss_fn": torch.nn.CrossEntropyLoss()}
    Trainer(torch.nn.Linear(2, 3), **data, work_dir=work_dir, **options).train()


@pytest.mark.parametrize("case", [case for case in CASES if case != "rounding"])
def test_a_split_of_each_ranks_own_is_refused_and_a_seeded_one_trains(tmp_path, two, case):
    for error in two.attempt(train, tmp_path, case, seeds=(0, 1)):
        assert isinstance(error, SurestepError) and "The ranks differ in" in str(error)
    assert not (tmp_path / "run.json").exists()
    if case != "an unseeded sampler":
        two.run(train, tmp_path, case, seeds=(0, 0))
        assert toys.status(tmp_path)["status"] == "finished"


def test_with_a_fingerprint_the_ranks_may_round_their_examples_differently(tmp_path, two):
    two.run(train, tmp_path, "rounding", seeds=(0, 0))
    assert toys.status(tmp_path)["status"] == "finished"
