"""Which parameters train: thawing, loss modules, companions and frozen statistics."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import research
import toys
from conftest import layouts
from research import Net, assert_follows, plain_loop
from surestep import Callback, SurestepError


class Thaw(Callback):
    """The encoder trains in the second epoch alone."""

    def on_train_start(self, trainer):
        trainer.model.encoder.requires_grad_(False)

    def on_epoch_start(self, trainer):
        trainer.model.encoder.requires_grad_(trainer.train_state["epoch"] == 1)


def thawed_by_a_hook(own=None):
    model = Net()
    model.encoder.requires_grad_(False)
    held = [each for each in model.parameters() if own == "all" or each.requires_grad]
    return {"model": model, "callbacks": [Thaw()], "optimizers": own and torch.optim.Adam(held, 1e-2)}


@layouts("single", "ddp3", "fsdp3")
@pytest.mark.parametrize("own", [None, "all", "the trained ones"])
def test_a_hook_thaws_and_freezes(tmp_path, layout, own):
    model = Net()
    expected = plain_loop(model, before=lambda done: model.encoder.requires_grad_(3 <= done < 6))
    said = assert_follows(tmp_path, layout.run, partial(thawed_by_a_hook, own), expected, stops=(3, 4, 7))
    assert "From step 4, 111 of 111 parameters are trainable" in said
    assert ("added to the first parameter group" in said) == (own == "the trained ones")


class AddGroup(Callback):
    def on_epoch_start(self, trainer):
        if trainer.train_state["epoch"] == 1:
            trainer.model.encoder.requires_grad_(True)
            trainer.optimizer.add_param_group({"params": trainer.model.encoder.parameters(), "lr": 1e-3})


def with_an_added_group():
    return thawed_by_a_hook("the trained ones") | {"callbacks": [AddGroup()]}


def test_a_group_that_a_hook_adds_keeps_its_rate(tmp_path):
    model = Net()
    groups = [{"params": model.encoder.parameters(), "lr": 1e-3}]
    optimizer = torch.optim.Adam([*groups, {"params": [*model.middle.parameters(), *model.head.parameters()]}], 1e-2)
    expected = plain_loop(model, [optimizer], before=lambda done: model.encoder.requires_grad_(done >= 3))
    assert_follows(tmp_path, lambda run, *given: [run(*given)], with_an_added_group, expected, stops=(3, 5))


def with_batchnorm():
    return {"model": Net(norm=True), "batch_size": 8}


@layouts("single", "ddp3")
def test_unfreeze_with_statistics_and_an_average(tmp_path, layout):
    model, average = Net(norm=True), {}

    def before(done):
        model.encoder.requires_grad_(done >= 4).train(done >= 4)

    def after(done):
        for name, parameter in model.named_parameters():
            average[name] = average[name].lerp(parameter.detach(), 0.5)

    average |= {name: each.detach().clone() for name, each in model.named_parameters()}
    expected = plain_loop(model, before=before, after=after) | average
    options = {"unfreeze": {"encoder": 4}, "freeze_statistics": True}
    options |= {"enable_ema": True, "ema_decay": 0.5, "ema_warmup": 1}
    said = assert_follows(tmp_path, layout.run, with_batchnorm, expected, stops=(2, 4, 5), **options)
    assert "encoder after step 4" in said and "are still updated" not in said


def test_a_run_with_thawed_layers_changes_its_layout(tmp_path, two):
    research.train(tmp_path / "unbroken", unfreeze={"encoder": 2})
    two.run(research.train, tmp_path / "moved", stop=4, unfreeze={"encoder": 2})
    research.train(tmp_path / "moved", unfreeze={"encoder": 2})
    toys.assert_close(tmp_path / "unbroken", tmp_path / "moved")


def test_freezing_does_not_outlive_its_trainer(tmp_path, said):
    model = Net(norm=True)
    first = copy.deepcopy(model.state_dict())
    made = research.trainer(tmp_path / "head", model=model, train_only="head")
    made.train()
    assert made.get_model_param_count(trainable_only=True) == 21
    assert "running statistics of frozen encoder.1 are still updated; set freeze_statistics" in "".join(said)
    assert model.middle.weight.equal(first["middle.weight"]) and all(p.requires_grad for p in model.parameters())
    research.trainer(tmp_path / "all", model=model).train()
    assert not model.middle.weight.equal(first["middle.weight"])


def test_flags_that_change_between_two_calls_of_train_hold(tmp_path):
    model = Net()
    expected = plain_loop(model, before=lambda done: model.middle.requires_grad_(done < 4))
    made = research.trainer(tmp_path, stop=4)
    made.train()
    made.model.middle.requires_grad_(False)
    made.train()
    assert toys.difference(toys.weights(tmp_path), expected) < 2e-5


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))
        self.register_buffer("steps", torch.zeros(()))
        self.inner = nn.CrossEntropyLoss(torch.ones(3))

    def forward(self, logits, batch):
        return self.inner(logits * self.scale, batch[1])


class CountSteps(Callback):
    def on_step_end(self, trainer):
        trainer.objective.loss_fn.steps += 1


def tempered():
    return {"loss_fn": Tempered(), "callbacks": [CountSteps()]}


@layouts("single", "ddp3", "fsdp3")
def test_a_loss_module_is_trained_and_saved(tmp_path, layout):
    model, loss = Net(), Tempered()
    expected = plain_loop(model, [torch.optim.Adam([*model.parameters(), loss.scale], 1e-2)], loss=loss)
    said = assert_follows(tmp_path, layout.run, tempered, expected)
    assert "trains 3 parameters of its own: loss_fn.scale" in said
    saved = load_file(tmp_path / "broken/final/loss_fn.safetensors")
    assert toys.difference(saved, {"loss_fn.scale": loss.scale, "loss_fn.steps": torch.tensor(9.0)}) < 2e-5
    made = research.trainer(tmp_path / "broken", loss_fn=(fresh := Tempered()))
    made.load("final")
    assert fresh.scale.equal(saved["loss_fn.scale"])


def distilled(seed=1):
    teacher = nn.Sequential(Net(norm=True, seed=seed), nn.Dropout(0.5))

    def loss(logits, batch):
        return F.kl_div(logits.log_softmax(-1), teacher(batch[0]).softmax(-1), reduction="batchmean")

    return {"loss_fn": loss, "companions": {"teacher": teacher}}


@layouts("single", "ddp3", "zero3", "fsdp3")
def test_a_companion_is_frozen_in_eval_mode_and_not_saved(tmp_path, layout):
    given = distilled()
    given["companions"]["teacher"].eval()
    said = assert_follows(tmp_path, layout.run, distilled, plain_loop(Net(), loss=given["loss_fn"]))
    assert "teacher (118)" in said and "not trained or saved" not in said


def test_a_changed_or_shared_companion_is_named(tmp_path):
    research.train(tmp_path, distilled, stop=2)
    assert "different weights" not in research.train(tmp_path, distilled, stop=4)[1]
    with pytest.raises(SurestepError, match='companion "teacher" has different weights'):
        research.train(tmp_path, partial(distilled, 2))
    with pytest.raises(SurestepError, match=r"shares head\.weight with the model"):
        research.trainer(tmp_path, model=(model := Net()), companions={"teacher": model.head})


def test_zero_refuses_what_it_cannot_follow(tmp_path, two):
    for name, (recipe, options, words) in enumerate(
        [
            (dict, {"unfreeze": {"encoder": 2}}, "unfreeze changes which parameters train"),
            (tempered, {}, "and not loss_fn.scale"),
            (thawed_by_a_hook, {}, "requires_grad of encoder.0.weight, encoder.0.bias changed"),
            (dict, {"optimizer": "schedulefree.AdamWScheduleFree"}, "changes the weights for eval"),
        ]
    ):
        errors = two.attempt(research.train, tmp_path / str(name), recipe, deepspeed="zero2", **options)
        assert all(isinstance(error, SurestepError) and words in str(error) for error in errors)


def frozen_in_its_own_optimizer():
    return thawed_by_a_hook("all") | {"callbacks": []}


@layouts("zero2")
def test_zero_takes_an_optimizer_that_holds_frozen_parameters(tmp_path, layout):
    model = Net()
    model.encoder.requires_grad_(False)
    assert_follows(tmp_path, layout.run, frozen_in_its_own_optimizer, plain_loop(model))
