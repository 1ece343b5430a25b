"""Corrections that change what is trained, and the warning for a run from before them."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import research
import toys
from surestep import Trainer
from surestep.storage import checkpoints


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


def make_older(folder):
    state = checkpoints.read_state(folder)
    del state["corrections"], state["files"], state["trained"]
    (folder / "state.json").unlink()
    checkpoints.seal(folder, state)


@pytest.mark.parametrize(
    ("holder", "is_older", "options", "warnings"),
    [
        (Batch, True, {}, 1),
        (Batch, False, {}, 0),
        (dict, True, {}, 0),
        (Batch, True, {"batch_weight": lambda batch: batch.labels.numel()}, 0),
    ],
)
def test_only_an_older_run_that_it_changes_is_warned(tmp_path, said, holder, is_older, options, warnings):
    train(tmp_path, holder, **options)
    if is_older:
        make_older(tmp_path / "step_4")
    train(tmp_path, holder, max_steps=8, **options)
    assert json.loads((tmp_path / "run.json").read_text())["launches"][-1]["resumed_from"] == "step_4"
    assert sum("weighed by their labels" in each for each in said) == warnings


class Scaled(torch.nn.Module):
    def __init__(self, trains):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(3), trains)

    def forward(self, logits, batch):
        return research.cross_entropy(logits * self.scale, batch)


def test_an_older_run_goes_on_with_its_losss_parameters_and_is_told(tmp_path):
    model, loss = research.Net(), Scaled(False)
    optimizer = torch.optim.Adam([*model.parameters(), loss.scale], 1e-2)
    expected = research.plain_loop(model, [optimizer], loss=loss, before=lambda done: loss.requires_grad_(done >= 4))
    research.train(tmp_path, stop=4, loss_fn=Scaled(False))
    make_older(tmp_path / "step_4")
    said = research.train(tmp_path, loss_fn=Scaled(True))[1]
    assert said.count("The release that wrote") == 1 and "did not train the parameters of loss_fn" in said
    assert toys.difference(toys.weights(tmp_path), expected) < 2e-5
