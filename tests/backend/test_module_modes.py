"""Training and eval modes, and flags that a forward pass sets."""

from functools import partial

import pytest
import torch
from torch import nn

import research
import toys
from conftest import layouts
from research import Net, assert_follows, plain_loop
from surestep import Callback, Trainer, seeding


class NormEval(Net):
    def train(self, mode=True):
        super().train(mode).encoder.eval()
        return self


def test_the_models_own_train_is_called(tmp_path):
    research.train(tmp_path, model=NormEval(norm=True))
    assert toys.difference(toys.weights(tmp_path), plain_loop(NormEval(norm=True).train())) < 2e-5


class RestsForAnEpoch(Callback):
    def on_epoch_start(self, trainer):
        trainer.model.encoder.train(trainer.train_state["epoch"] != 1)


def resting():
    return {"model": Net(norm=True), "batch_size": 8, "callbacks": [RestsForAnEpoch()]}


@layouts("single")
def test_a_mode_that_a_hook_has_set_comes_back(tmp_path, layout):
    model = Net(norm=True)
    expected = plain_loop(model, before=lambda done: model.encoder.train(done // 3 != 1))
    assert_follows(tmp_path, layout.run, resting, expected, stops=(4, 5, 7))


class LossHolding(nn.Module):
    """A loss with a parameter of its own, which also holds another module."""

    def __init__(self, held):
        super().__init__()
        self.held = held
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, logits, batch):
        return research.cross_entropy(logits * self.scale, batch)


def test_a_companion_that_the_loss_holds_is_in_eval_mode_after_an_evaluation(tmp_path):
    teacher = Net(norm=True, seed=1)
    loss = LossHolding(teacher)
    research.trainer(tmp_path, loss_fn=loss, companions={"teacher": teacher}).evaluate(research.pairs(7))
    assert loss.training
    assert not any(module.training for module in teacher.modules())


def test_an_evaluation_keeps_the_modes_of_a_model_that_the_loss_holds(tmp_path):
    model = Net(norm=True)
    model.encoder.eval()
    modes = [module.training for module in model.modules()]
    options = {"val_dataset": research.pairs(7), "eval_strategy": "epoch"}
    research.train(tmp_path, model=model, loss_fn=LossHolding(model), **options)
    assert model.encoder[1].num_batches_tracked == 0
    assert [module.training for module in model.modules()] == modes


def in_blocks():
    net = Net(norm=True)
    return {"model": nn.Sequential(net.encoder, nn.BatchNorm1d(7), nn.Linear(7, 3))}


@pytest.mark.parametrize("layout,batch_size", [("single", 8), ("ddp3", 3)], indirect=["layout"])
def test_recomputing_updates_the_statistics_once(tmp_path, layout, batch_size):
    options = {"batch_size": batch_size, "sync_batchnorm": True, "gradient_checkpointing": True}
    assert_follows(tmp_path, layout.run, in_blocks, plain_loop(in_blocks()["model"]), **options)


class ThawsItself(Net):
    """The middle trains in steps 3 to 5."""

    def __init__(self):
        super().__init__()
        self.register_buffer("done", torch.zeros(()))
        self.middle.requires_grad_(False)

    def forward(self, x):
        self.middle.requires_grad_(2 <= int(self.done) < 5)
        return super().forward(x)


class Counts(Callback):
    def on_step_end(self, trainer):
        trainer.model.done += 1


def thawing_itself():
    return {"model": ThawsItself(), "callbacks": [Counts()]}


@layouts("single", "ddp3")
def test_flags_that_a_forward_pass_sets_hold_at_once(tmp_path, layout):
    model = ThawsItself()
    assert_follows(tmp_path, layout.run, thawing_itself, plain_loop(model, after=model.done.fill_), stops=(3, 5))


class Duel(nn.Module):
    def __init__(self, toggles):
        super().__init__()
        torch.manual_seed(0)
        self.critic, self.generator, self.toggles = nn.Linear(5, 1), nn.Linear(5, 5), toggles

    def forward(self, x, optimizer_name):
        for name, side in self.named_children() if self.toggles else ():
            side.requires_grad_(name == optimizer_name)
        score = self.critic(self.generator(x)).sigmoid().mean()
        return {"critic_loss": score, "generator_loss": -score}


class OneLossAtATime(Trainer):
    def train_step(self, step):
        for name in ("critic", "generator"):
            for batch in self.micro_batches(step, name):
                self.backward(self.forward(batch)[f"{name}_loss"])
            self.update()


def duel(work_dir, toggles, kind=Trainer):
    optimizers = {"critic": {}, "generator": {}}
    kind(Duel(toggles), research.pairs(), optimizers=optimizers, work_dir=work_dir, **research.OPTIONS).train()


def test_a_gan_that_toggles_its_sides(tmp_path, three):
    duel(tmp_path / "plain", False)
    three.run(duel, tmp_path / "toggled", True, OneLossAtATime)
    assert toys.difference(toys.weights(tmp_path / "plain"), toys.weights(tmp_path / "toggled")) < 2e-5


@pytest.mark.slow
def test_peft_loads_what_has_changed_beside_an_adapter(tmp_path):
    import peft

    def adapted():
        model = peft.get_peft_model(Net(norm=True), peft.LoraConfig(r=2, target_modules=["middle"]))
        model.head.requires_grad_(True)
        return {"model": model, "val_dataset": research.pairs(7), "eval_strategy": "epoch"}

    figures, _ = research.train(tmp_path, adapted)
    by_peft = peft.PeftModel.from_pretrained(Net(norm=True), tmp_path / "final")
    scorer = research.trainer(tmp_path / "scorer", **adapted() | {"model": by_peft.requires_grad_(True)})
    assert scorer.evaluate()["loss"] == figures["eval/loss"]
    made = research.trainer(tmp_path, **adapted())
    made.load("final")
    assert made.evaluate()["loss"] == figures["eval/loss"]


class Wrapper(nn.Module):
    """A head on a pretrained encoder, or on its layers alone. It notes the modes in which they run."""

    def __init__(self, folder, whole=True):
        from transformers import AutoModel

        super().__init__()
        bert = AutoModel.from_pretrained(folder)
        torch.manual_seed(0)
        self.encoder = bert if whole else bert.encoder.layer
        self.embed, self.head = nn.Linear(5, 16), nn.Linear(16, 3)

    def forward(self, x):
        hidden = self.embed(x)[:, None]
        if isinstance(self.encoder, nn.ModuleList):
            return self.head(self.encoder[1](self.encoder[0](hidden))[:, 0])
        return self.head(self.encoder(inputs_embeds=hidden).pooler_output)


def wrapped(folder, whole=True, frozen=False, **given):
    model = Wrapper(folder, whole)
    model.encoder.requires_grad_(not frozen)
    return {"model": model, "optimizers": torch.optim.SGD(model.parameters(), 0.1), "batch_size": 8, **given}


def plain_wrapped(given, trains_from):
    def before(done):
        given["model"].encoder.train(done >= trains_from).requires_grad_(done >= trains_from)
        seeding.reseed(42, seeding.FORWARD, done + 1, 0)

    return plain_loop(given["model"], [given["optimizers"]], before=before)


@pytest.mark.parametrize(
    ("settings", "trains_from"),
    [({}, 0), ({"whole": False}, 0), ({"frozen": True}, 99), ({"unfreeze": {"encoder": 3}}, 3)],
)
def test_a_pretrained_part_has_dropout_while_it_trains(tmp_path, tiny_models, settings, trains_from):
    recipe = partial(wrapped, tiny_models / "bert", **settings)
    expected = plain_wrapped(recipe(), trains_from)
    assert_follows(tmp_path, lambda *arguments: [research.train(*arguments[1:])], recipe, expected, stops=(2, 3, 5))


class KeepsItsEncoderInEval(Wrapper):
    def train(self, mode=True):
        super().train(mode).encoder.eval()
        return self


def test_a_pretrained_part_that_the_user_keeps_in_eval_mode_stays_so(tmp_path, tiny_models):
    model = KeepsItsEncoderInEval(tiny_models / "bert")
    research.train(tmp_path / "whole", model=model, max_steps=1)
    assert not any(module.training for module in model.encoder.modules())
    model = Wrapper(tiny_models / "bert").train()
    model.encoder.encoder.layer[0].eval()
    research.train(tmp_path / "layer", model=model, max_steps=1)
    assert [layer.training for layer in model.encoder.encoder.layer] == [False, True]
