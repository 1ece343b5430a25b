"""Data is hashed whole, and reading the batch that stands for a dataset's code leaves no trace in the run."""

import json
import os
import random
import tarfile
import tempfile
from argparse import Namespace
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import toys
from surestep.data import fingerprint
from surestep.data.memory_hash import hash_data_in_memory
from surestep.loop.loss_probe import LossProbe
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
    probe = json.loads((tmp_path / "with/step_4/state.json").read_text())["probe"]
    assert kind == "one-shot stream" or probe["batches"]["the training data"]["losses"]["train"][0]["values"]
    monkeypatch.setattr(LossProbe, "prepare", lambda *arguments: None)
    monkeypatch.setattr(fingerprint, "_load_and_digest", lambda *arguments: {})
    monkeypatch.setattr(fingerprint, "_digest_sampler", lambda *arguments: ({}, []))
    assert difference(with_digest, train("without")) == 0


def test_noise_from_a_generator_of_its_own_is_not_other_data(tmp_path, said):
    for stop in (3, None, None):
        toys.train(tmp_path, data=OwnState(seed=None), stop=stop)
    assert not any("training data" in message for message in said)


class Holds:
    """A user's dataset, with the kind of settings that differ between two launches."""

    def __init__(self, content):
        self.content = content
        self.args = Namespace(workers=random.random(), tags=["a", str(random.random())])
        self.settings = {"job": random.random()}
        self.root, self.started = f"/scratch/{random.random()}", random.random()

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        raise AssertionError("No example is read.")


@dataclass
class Row:
    text: str
    label: int


def frame(labels):
    import pandas as pd

    return pd.DataFrame({"tokens": [[label, 1] for label in labels], "text": "a"})


def hub_dataset(labels):
    """Its chunks differ each time."""
    import datasets

    cut = random.randrange(1, 999)
    parts = [[{"ids": [1, label], "text": "a"} for label in part] for part in (labels[:cut], labels[cut:])]
    return datasets.concatenate_datasets([datasets.Dataset.from_list(part) for part in parts])


def sparse(labels):
    import scipy.sparse

    return Holds(scipy.sparse.csr_matrix(np.array([labels])))


class DotDict(dict):
    __getattr__ = dict.__getitem__


def with_parent(labels):
    parent = {"rows": []}
    parent["rows"] += [{"label": label, "parent": parent} for label in labels]
    return Holds(parent["rows"])


def mapped(labels):
    with tempfile.TemporaryFile() as file:
        array = np.memmap(file, np.int64, "w+", shape=1000)
    array[:] = labels
    return Holds(np.frombuffer(array, np.int64))


def from_closure(labels):
    class Reads(Holds):
        def __getitem__(self, index):
            return labels[index]

    return Reads(None)


HOLDERS = {
    "plain rows": lambda labels: [dict(random.sample([("ids", [1, label]), ("text", "a")], 2)) for label in labels],
    "plain pairs": lambda labels: [("a", label) for label in labels],
    "closure": from_closure,
    "set of ids": lambda labels: Holds({index for index, label in enumerate(labels) if label > 2}),
    "column of strings": lambda labels: Holds(frame(labels).tokens.astype(str).values),
    "categories": lambda labels: Holds(frame(labels).tokens.astype(str).astype("category").values),
    "groups": lambda labels: Holds(frame(labels).groupby("text")),
    "index": lambda labels: Holds(frame([0] * 1000).set_axis(labels)),
    "dict by number": lambda labels: Holds({0: torch.ones(3), 1: torch.tensor(labels)}),
    "dict with attributes": lambda labels: Holds(DotDict(labels=labels)),
    "rows that know their parent": with_parent,
    "memory-mapped": mapped,
    "large tensor": lambda labels: torch.tensor(labels)[:, None].repeat(1, 700),
    "tensor": torch.tensor,
    "bf16": lambda labels: Holds(torch.tensor(labels).bfloat16()),
    "large strided array": lambda labels: Holds(np.tile(np.array(labels, float), (700, 1)).T),
    "TensorDataset": lambda labels: TensorDataset(torch.ones(1000, 3), torch.tensor(labels)),
    "list of dicts": lambda labels: [{"label": label, "x": torch.ones(2), "tags": {"a", "b"}} for label in labels],
    "objects": lambda labels: Holds([Row("a", label) for label in labels]),
    "sets": lambda labels: Holds([{label, "a"} for label in labels]),
    "dates": lambda labels: Holds([date(2020, 1, 1) + timedelta(label) for label in labels]),
    "files that move": lambda labels: Holds([(f"/My Drive/{random.random()}/a.png", label) for label in labels]),
    "dict by id": lambda labels: Holds(dict(random.sample(list(enumerate(labels)), 1000))),
    "dict of columns": lambda labels: Holds({"labels": labels}),
    "text": lambda labels: Holds("".join(map(str, labels))),
    "wrapped": lambda labels: ConcatDataset([Subset(Holds(labels), range(500)), Tokens()]),
    "DataFrame": lambda labels: Holds(frame(labels)),
    "datasets": hub_dataset,
    "datasets' selection": lambda labels: hub_dataset(list(range(1000))).select([3 * label for label in labels]),
    "scipy": sparse,
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_one_changed_label_of_a_thousand_changes_the_digest_and_nothing_else_does(kind):
    labels = [index % 5 for index in range(1000)]
    digest = hash_data_in_memory(HOLDERS[kind](labels))
    assert hash_data_in_memory(HOLDERS[kind](list(labels))) == digest
    labels[617] += 1
    changed = hash_data_in_memory(HOLDERS[kind](labels))
    assert changed != digest and changed.keys() == digest.keys()
