"""Taking a dataset's digest leaves no trace in the run."""

import os
import random
import tarfile
from functools import partial

import numpy as np
import pytest
import torch

import toys
from surestep.data import fingerprint
from toys import Tokens, difference, weights

pytestmark = pytest.mark.slow


class OwnState(Tokens):
    def __init__(self, seed=0):
        super().__init__()
        self.generators = [np.random.default_rng(seed), random.Random(seed), torch.Generator().manual_seed(0)]
        self.reads, self.cache = 0, {}

    def __getitem__(self, index):
        numpy, python, torchs = self.generators
        self.reads += 1
        drawn = numpy.random() + python.random() + torch.rand((), generator=torchs).item()
        return super().__getitem__(index) | {
            "noise": drawn + self.reads + self.cache.setdefault(index, random.random())
        }


AT_MODULE_LEVEL = np.random.default_rng()


class DrawsElsewhere(Tokens):
    def __init__(self):
        super().__init__()
        AT_MODULE_LEVEL.bit_generator.state = np.random.default_rng(0).bit_generator.state
        enclosed = random.Random(0)
        self.draws = [lambda: enclosed.random(), partial(torch.rand, (), generator=torch.Generator().manual_seed(0))]

    def __getitem__(self, index):
        drawn = AT_MODULE_LEVEL.random() + sum(float(draw()) for draw in self.draws)
        return super().__getitem__(index) | {"noise": drawn}


class OpensLazily(Tokens):
    """As one that reads HDF5 or LMDB does. Workers must not share its file."""

    def __init__(self):
        super().__init__()
        self.opened_by, self.opaque = None, iter(())

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        return super().__getitem__(index)


class KnowsItsPlace(Tokens):
    """It seeks only when it has to."""

    def __init__(self, path):
        super().__init__()
        path.write_bytes(bytes(range(48)))
        self.file, self.at = path.open("rb"), 0

    def __getitem__(self, index):
        self.file.seek(index - self.at, os.SEEK_CUR)
        self.at = index + 1
        return super().__getitem__(self.file.read(1)[0])


class Archived(Tokens):
    """tarfile lists an archive's members when it is first asked for one."""

    def __init__(self, path):
        super().__init__()
        with tarfile.open(path, "w") as archive:
            for index in range(48):
                archive.addfile(tarfile.TarInfo(str(index)))
        self.archive = tarfile.open(path)  # noqa: SIM115

    def __getitem__(self, index):
        return super().__getitem__(int(self.archive.getmember(str(index)).name))


class CountsItsEpochs:
    def __init__(self, beside=None):
        self.epoch, self.beside = 0, beside

    def __len__(self):
        return 48

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.RandomState(self.epoch).permutation(48).tolist())


@pytest.mark.parametrize(
    "kind",
    [
        "own state",
        "draws elsewhere",
        "opens lazily",
        "knows its place",
        "archived",
        "sampler",
        "opaque sampler",
        "one-shot stream",
    ],
)
def test_the_run_trains_as_if_no_digest_had_been_taken(tmp_path, monkeypatch, kind):
    def train(name):
        data = {
            "own state": OwnState,
            "draws elsewhere": DrawsElsewhere,
            "opens lazily": OpensLazily,
            "knows its place": lambda: KnowsItsPlace(tmp_path / "file"),
            "archived": lambda: Archived(tmp_path / "file"),
            "one-shot stream": lambda: (Tokens()[index % 48] for index in range(200)),
        }.get(kind, Tokens)()
        sampler = {"sampler": CountsItsEpochs(data), "opaque sampler": CountsItsEpochs(iter(()))}.get(kind)
        toys.train(
            tmp_path / name, data=data, sampler=sampler, val=(), num_workers=int(kind == "opens lazily"), max_steps=4
        )
        return weights(tmp_path / name)

    with_digest = train("with")
    assert any(key.startswith("field") for key in toys.record(tmp_path / "with")["digests"]["the training data"])
    monkeypatch.setattr(fingerprint, "_digest_indexed", lambda *arguments: {})
    monkeypatch.setattr(fingerprint, "_digest_sampler", lambda *arguments: ({}, []))
    assert difference(with_digest, train("without")) == 0


def test_noise_from_a_generator_of_its_own_is_not_other_data(tmp_path, said):
    for stop in (3, None, None):
        toys.train(tmp_path, data=OwnState(seed=None), stop=stop)
    assert not any("training data" in message for message in said)


def test_a_dataset_with_a_fingerprint_is_not_read(tmp_path):
    data = OpensLazily()
    data.fingerprint = "one"
    made = toys.trainer(tmp_path, data=data)
    made.save()
    assert data.opened_by is None
