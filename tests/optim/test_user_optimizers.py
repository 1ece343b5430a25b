"""The user's own optimizers and schedulers, and several optimizers on one loss."""

import pytest
import schedulefree
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, StepLR
from torch.utils.data import TensorDataset

import research
import toys
from conftest import layouts
from research import Net, assert_follows, plain_loop
from surestep import SurestepError, Trainer
from surestep.errors import did_you_mean


def split(model):
    return [[each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1)]


def a_list():
    matrices, vectors = split(model := Net())
    sgd = torch.optim.SGD(matrices, 0.1, momentum=0.9)
    return {"model": model, "optimizers": [(sgd, StepLR(sgd, 1, 0.5)), torch.optim.Adam(vectors, 1e-2)]}


@layouts("single", "ddp3")
def test_a_list_is_clipped_together_and_a_scheduler_steps_by_epoch(tmp_path, layout):
    given = a_list()
    (sgd, halving), adam = given["optimizers"]
    expected = plain_loop(given["model"], [sgd, adam], after=lambda done: done % 3 or halving.step())
    said = assert_follows(tmp_path, layout.run, a_list, expected, stops=(3, 4), lr_interval="epoch")
    assert "your SGD at lr 0.1 + Adam at lr 0.01" in said and "your StepLR, stepped once per epoch + constant" in said


@layouts("single")
def test_muon_leaves_the_vectors_to_adamw(tmp_path, layout):
    matrices, vectors = split(model := Net())
    optimizers = [torch.optim.Muon(matrices, 1e-2, weight_decay=0), torch.optim.Adam(vectors, 1e-2)]
    expected = plain_loop(model, optimizers, before=lambda done: model.encoder.requires_grad_(done >= 2))
    # Muon works in bf16, which would turn the rounding of accumulation into a visible gap.
    options = {"optimizer": "muon", "unfreeze": {"encoder": 2}, "batch_size": 8, "tolerance": 1e-3}
    assert_follows(tmp_path, layout.run, dict, expected, **options)


def with_a_table():
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(200, 4, sparse=True), nn.Linear(4, 3))
    return {"model": model, "train_dataset": TensorDataset(torch.randint(200, (24, 2)), torch.randint(3, (24,)))}


@layouts("single", "ddp3")
@pytest.mark.parametrize("batch_size", [2, 8])
def test_sparse_beside_dense(tmp_path, layout, batch_size):
    model, data = with_a_table().values()
    optimizers = [torch.optim.SparseAdam(model[0].parameters(), 1e-2), torch.optim.Adam(model[1].parameters(), 1e-2)]
    expected = plain_loop(model, optimizers, data)
    assert_follows(tmp_path, layout.run, with_a_table, expected, optimizer="sparseadam", batch_size=batch_size)


def test_a_sparse_table_that_trains_late(tmp_path):
    model, data = with_a_table().values()
    optimizers = [torch.optim.SparseAdam(model[0].parameters(), 1e-2), torch.optim.Adam(model[1].parameters(), 1e-2)]
    expected = plain_loop(model, optimizers, data, before=lambda done: model[0].requires_grad_(done >= 2))
    research.train(tmp_path, with_a_table, optimizer="sparseadam", unfreeze={"0": 2})
    assert toys.difference(toys.weights(tmp_path), expected) < 2e-5


def schedule_free():
    model = Net()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 1e-2)
    return {"model": model, "optimizers": optimizer, "val_dataset": research.pairs(7)}


@layouts("single", "ddp", "fsdp")
def test_a_schedule_free_optimizer_is_switched_for_eval_and_export(tmp_path, layout):
    model, optimizer, val = schedule_free().values()
    optimizer.train()
    plain_loop(model, [optimizer])
    optimizer.eval()
    assert_follows(tmp_path, layout.run, schedule_free, model.state_dict(), eval_strategy="step", eval_step=2)
    loss = research.cross_entropy(model(val.tensors[0]), val.tensors).item()
    assert toys.column(tmp_path / "broken", "eval/loss")[-1][1] == pytest.approx(loss, abs=1e-5)
    layout.run(research.train, tmp_path / "no evals", schedule_free)
    assert toys.difference(toys.weights(tmp_path / "no evals"), toys.weights(tmp_path / "broken")) == 0
    made = research.trainer(tmp_path / "broken", **schedule_free())
    made.load("last")
    assert made.evaluate()["loss"] == pytest.approx(loss, abs=1e-5)


def test_onecycle_is_torchs(tmp_path):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = OneCycleLR(optimizer, 1e-2, research.STEPS, cycle_momentum=False)
    expected = plain_loop(model, [optimizer], after=lambda done: schedule.step())
    research.train(tmp_path, lr_scheduler="onecycle")
    assert toys.difference(toys.weights(tmp_path), expected) < 2e-5


def test_the_banner_says_what_a_bare_optimizer_gets(tmp_path):
    model = Net()
    said = research.train(
        tmp_path, model=model, optimizers=torch.optim.SGD(model.parameters(), 0.3), lr_scheduler="linear"
    )[1]
    assert all(part in said for part in ("your SGD at lr 0.3", "linear decay to 0; set lr_scheduler", "norm of 1"))


def test_what_people_try_first_is_told_what_to_write(tmp_path):
    optimizer = torch.optim.SGD(Net().parameters())
    for given, words in (
        ({"optimizer": optimizer}, "Write optimizers=optimizer"),
        ({"optimizer": torch.optim.SGD}, 'Write optimizer="torch.optim.sgd.SGD"'),
        ({"lr_scheduler": StepLR(optimizer, 1)}, r"Write optimizers=\(optimizer, scheduler\)"),
        (with_a_table(), "Set optimizer to sparseadam"),
    ):
        with pytest.raises(SurestepError, match=words):
            research.trainer(tmp_path, **given)
    assert did_you_mean("plot_loss", ["log_flops"]) == "" and "log_flops" in did_you_mean("log_flop", ["log_flops"])


@pytest.mark.parametrize("setting", ["amsgrad", "maximize"])
def test_fused_adam_follows_a_setting_that_only_one_group_has(tmp_path, setting):
    def recipe():
        matrices, vectors = split(model := Net())
        groups = [{"params": matrices}, {"params": vectors, setting: True}]
        return {"model": model, "optimizers": torch.optim.Adam(groups, 1e-2, betas=(0.9, 0.5), fused=True)}

    given = recipe()
    expected = plain_loop(given["model"], [given["optimizers"]])
    research.train(tmp_path, recipe)
    assert toys.difference(toys.weights(tmp_path), expected) < 2e-5


@pytest.mark.parametrize("kind", ["option", "object", "beside Adam"])
def test_a_schedule_free_optimizer_is_spared_the_default_decay(tmp_path, kind):
    def make(model):
        if kind != "beside Adam":
            return [schedulefree.AdamWScheduleFree(model.parameters(), 1e-2)]
        body = [*model.encoder.parameters(), *model.middle.parameters()]
        return [schedulefree.AdamWScheduleFree(body, 1e-2), torch.optim.Adam(model.head.parameters(), 1e-2)]

    def decay_adam(done):
        for adam in optimizers[1:]:
            adam.param_groups[0]["lr"] = 1e-2 * (1 - done / research.STEPS)

    optimizers = make(expected := Net())
    optimizers[0].train()
    plain_loop(expected, optimizers, before=decay_adam)
    optimizers[0].eval()
    options = {key: value for key, value in research.OPTIONS.items() if key != "lr_scheduler"}
    for stop in (4, 99):
        model = Net()
        given = {"optimizer": "schedulefree.AdamWScheduleFree"} if kind == "option" else {"optimizers": make(model)}
        given |= {"loss_fn": research.cross_entropy, "callbacks": [toys.StopAt(stop)], "work_dir": tmp_path}
        Trainer(model, research.pairs(), **given, **options).train()
    assert toys.difference(toys.weights(tmp_path), expected.state_dict()) < 2e-5
