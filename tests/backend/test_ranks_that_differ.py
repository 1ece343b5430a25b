"""Programs whose ranks take different paths must still meet in every collective."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import research
import toys
from research import Net
from surestep import Callback, gather_rows

SGD = {"optimizer": "sgd", "lr": 0.1, "max_steps": 3, "batch_size": 4, "max_grad_norm": 0}


class Branches(nn.Module):
    """Rank 0 alone uses `rare`, after a collective. The layers are large enough for DDP to have several buckets."""

    def __init__(self, gathers, is_always_used):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.wide = nn.Linear(5, 600), nn.BatchNorm1d(600), nn.Linear(600, 600)
        self.head, self.rare = nn.Linear(600, 3), nn.Linear(600, 3)
        self.gathers, self.is_always_used = gathers, is_always_used

    def forward(self, x):
        hidden, start = gather_rows(self.first(x)) if self.gathers else (self.first(x), 0)
        hidden = self.wide(self.norm(hidden))[start : start + len(x)]
        is_used = dist.get_rank() == 0
        return self.head(hidden) + (is_used * self.rare(hidden) if is_used or self.is_always_used else 0)


def branches(gathers, is_always_used):
    return {"model": Branches(gathers, is_always_used), "batch_weight": len}


@pytest.mark.parametrize("option", ["sync_batchnorm", "find_unused_parameters"])
def test_a_parameter_that_one_rank_uses_after_a_collective(tmp_path, two, option):
    for name, is_always_used in (("some", False), ("all", True)):
        recipe = partial(branches, option == "find_unused_parameters", is_always_used)
        two.run(research.train, tmp_path / name, recipe, **SGD, **{option: True})
    toys.assert_close(tmp_path / "some", tmp_path / "all")


class Idle(Callback):
    def on_step_start(self, trainer):
        pass


def with_a_callback_on_rank_0():
    return {
        "callbacks": [Idle()] if os.environ["RANK"] == "0" else [],
        "val_dataset": research.pairs(5),
        "monitor": "loss",
    }


def test_a_callback_for_rank_0_alone(tmp_path, two):
    two.run(research.train, tmp_path / "plain", eval_strategy="epoch")
    two.run(research.train, tmp_path / "one", with_a_callback_on_rank_0, eval_strategy="epoch")
    assert toys.difference(toys.weights(tmp_path / "plain"), toys.weights(tmp_path / "one")) == 0


def pseudo_labels():
    model = Net()

    @torch.no_grad()
    def label(batch):
        return batch[0], torch.where(batch[0][:, 0] > 0.5, -1, model(batch[0]).argmin(-1))

    def loss_fn(logits, batch):
        return F.cross_entropy(logits, batch[1], ignore_index=-1)

    return {"model": model, "train_batch_fn": label, "loss_fn": loss_fn}


def test_a_batch_function_that_calls_the_sharded_model_where_one_rank_has_fewer_batches(tmp_path, two):
    options = SGD | {"batch_size": 3}
    research.train(tmp_path / "one", pseudo_labels, **options)
    two.run(research.train, tmp_path / "zero", pseudo_labels, deepspeed="zero3", **options)
    toys.assert_close(tmp_path / "one", tmp_path / "zero")


class Resets(Callback):
    def on_step_end(self, trainer):
        if trainer.train_state["step"] == 1:
            with trainer.evaluating():
                trainer.model.head.bias.data.fill_(5.0)


def test_an_edit_inside_evaluating_holds_under_zero(tmp_path, two):
    research.train(tmp_path / "one", callbacks=[Resets()], **SGD)
    two.run(research.train, tmp_path / "zero", callbacks=[Resets()], deepspeed="zero2", **SGD)
    toys.assert_close(tmp_path / "one", tmp_path / "zero")
