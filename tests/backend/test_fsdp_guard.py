"""What hooks, steps and optimizers do to weights and gradients means the same under FSDP, or is refused."""

from functools import partial

import awkward
import pytest
import torch
from torch import nn

import research
import toys
from surestep import Callback, SurestepError, Trainer


class Edits(Callback):
    def on_train_start(self, trainer):
        self.average = getattr(self, "average", None) or {k: v.clone() for k, v in trainer.model.state_dict().items()}

    def on_before_update(self, trainer):
        model = trainer.model
        model.middle.weight.grad[:3] = 0
        model.head.bias.grad.data = model.head.bias.grad.data * 0.5
        model.head.weight.grad.add_(torch.randn_like(model.head.weight.grad), alpha=0.01)
        trainer.log({"before": nn.utils.clip_grad_norm_(model.parameters(), 0.3), "one": model.head.weight.grad.norm()})

    def on_step_end(self, trainer):
        model, step = trainer.model, trainer.train_state["step"]
        model.middle.bias.data = model.middle.bias.data * 0.9
        model.encoder[0].weight.data[1] = 0.25
        trainer.log({"weight": model.middle.weight.norm()})
        if step == 3:
            model.head.reset_parameters()
        for name, value in model.state_dict().items():
            self.average[name].lerp_(value, 0.5)
        if step == 8:
            model.head.bias.data.copy_(self.average["head.bias"])

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


class Rebinding(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each.data = each.data - group["lr"] * each.grad


def edits():
    return {"callbacks": [Edits()], "enable_ema": True}


def rebinding():
    return {"model": (model := research.Net()), "optimizers": Rebinding(model.parameters(), 0.1), "enable_ema": True}


@pytest.mark.parametrize("recipe", [edits, rebinding])
def test_edits_give_one_processs_bits_also_across_a_resume(tmp_path, two, three, recipe):
    train = partial(research.train, recipe=recipe, bitwise=True)
    train(tmp_path / "one")
    three.run(train, tmp_path / "moved", stop=4, fsdp=True)
    two.run(train, tmp_path / "moved", stop=6, fsdp=True)
    train(tmp_path / "moved")
    awkward.assert_same_bits(tmp_path / "one", tmp_path / "moved", ("final", "final/raw"))


def test_the_average_follows_a_weight_that_is_bound_anew(tmp_path):
    research.train(tmp_path, rebinding, ema_decay=0.0)
    assert toys.difference(toys.weights(tmp_path), toys.weights(tmp_path, "final/raw")) < 1e-6


def test_a_norm_is_that_of_the_whole_without_bitwise_too(tmp_path, three):
    research.train(tmp_path / "one", edits)
    three.run(research.train, tmp_path / "three", edits, fsdp=True)
    for key in ("train/before", "train/one"):
        assert dict(toys.column(tmp_path / "three", key)) == pytest.approx(
            dict(toys.column(tmp_path / "one", key)), 1e-4
        )


class TwoPasses(Trainer):
    """It changes the gradient after its first pass, and adds a second."""

    def train_step(self, step):
        for number in range(2):
            for batch in self.micro_batches(step):
                self.backward(self.forward(batch))
            for each in () if number else self.model.parameters():
                each.grad.clamp_(-0.02, 0.02)
        self.model.middle.weight.grad = None
        self.update()


def two_passes(work_dir, **options):
    given = {"loss_fn": research.cross_entropy, "work_dir": work_dir, **research.OPTIONS}
    TwoPasses(research.Net(), research.pairs(), **given, **options).train()


def test_a_step_has_the_whole_gradient_once_its_loop_is_over(tmp_path, three):
    two_passes(tmp_path / "default")
    two_passes(tmp_path / "one", bitwise=True)
    toys.assert_close(tmp_path / "default", tmp_path / "one")
    for fsdp in (False, True):
        three.run(two_passes, tmp_path / str(fsdp), bitwise=True, fsdp=fsdp)
        awkward.assert_same_bits(tmp_path / "one", tmp_path / str(fsdp))


class ZeroesRows(Callback):
    def on_before_update(self, trainer):
        trainer.model.middle.weight.grad[:3].zero_()


class HooksLate(Callback):
    def on_train_start(self, trainer):
        trainer.model.head.weight.register_hook(torch.zeros_like)


@pytest.mark.parametrize(("callback", "words"), [(ZeroesRows, "Assign to it"), (HooksLate, "has a gradient hook")])
def test_what_would_be_lost_is_refused(tmp_path, three, callback, words):
    for error in three.attempt(research.train, tmp_path, callbacks=[callback()], fsdp=True):
        assert isinstance(error, SurestepError) and words in str(error), error


def built_on_meta(work_dir, with_attribute=False):
    with torch.device("meta" if torch.distributed.get_rank() else "cpu"):
        model = research.Net(norm=True)
        model.offset = torch.zeros(1) if with_attribute else None
    research.train(work_dir, model=model, fsdp=True, bitwise=True, batch_size=4)


def test_the_other_ranks_may_build_the_model_on_the_meta_device(tmp_path, two):
    two.run(research.train, tmp_path / "whole", model=research.Net(norm=True), bitwise=True, batch_size=4)
    two.run(built_on_meta, tmp_path / "meta")
    awkward.assert_same_bits(tmp_path / "whole", tmp_path / "meta")
    assert all(
        "offset is on the meta device" in str(each) for each in two.attempt(built_on_meta, tmp_path / "no", True)
    )
