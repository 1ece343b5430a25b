"""A batch is weighted by its labels, whatever kind of object holds them."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import toys
from surestep import Trainer


@dataclass(frozen=True)
class Batch:
    input_ids: torch.Tensor
    labels: torch.Tensor
    noise: torch.Tensor
    index: torch.Tensor
    shift_labels: torch.Tensor | None = None


class OnObjects(toys.Tagger):
    def forward(self, batch):
        return super().forward(batch.input_ids, batch.labels, batch.noise, batch.index)


def train(work_dir, holder, **options):
    def collate(examples):
        return holder(**toys.pad(examples))

    model = toys.Tagger() if holder is dict else OnObjects()
    settings = {"batch_size": 2, "global_batch_size": 8, "max_steps": 4, "lr": 1e-2, "log_to": "none"} | options
    Trainer(model, toys.Tokens(48), toys.Tokens(11), collate_fn=collate, work_dir=work_dir, **settings).train()


@pytest.mark.parametrize("holder", [Batch, SimpleNamespace])
def test_labels_in_an_object_weigh_as_those_in_a_dict(tmp_path, holder):
    train(tmp_path / "dict", dict)
    train(tmp_path / "object", holder)
    toys.assert_same(tmp_path / "dict", tmp_path / "object")
