"""What the user's code does to weights holds on every back end, or is an error."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import research
import toys
from conftest import layouts
from research import Net, assert_follows, cross_entropy, partitioning_all, plain_loop
from surestep import Callback, SurestepError, Trainer


def assert_refused(errors, words):
    for error in errors:
        assert isinstance(error, SurestepError) and words in str(error), error


class WithTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = Net()
        self.teacher = Net(seed=1).requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(0.8))

    def forward(self, x):
        return (self.student(x) + self.teacher(x)) * self.scale


def edit(model, companion, momentum=0.5):
    for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
        slow.data = momentum * slow.data + (1 - momentum) * fast.data
    torch._foreach_lerp_(list(companion.parameters()), list(model.student.parameters()), 0.5)
    model.scale.data.clamp_(max=0.25)
    model.student.middle.weight.data[:3].zero_()


class Edits(Callback):
    def __init__(self, companion, momentum):
        self.companion, self.momentum = companion, momentum

    def on_step_end(self, trainer):
        with trainer.full_weights():
            edit(trainer.model, self.companion, self.momentum)

    def state_dict(self):
        return self.companion.state_dict()

    def load_state_dict(self, state):
        self.companion.load_state_dict(state)


def edited(momentum=0.5):
    companion = Net(seed=2)

    def loss(logits, batch):
        return cross_entropy(logits, batch) + F.mse_loss(logits, companion(batch[0]).detach())

    callbacks = [Edits(companion, momentum)]
    return {"model": WithTeacher(), "companions": {"slow": companion}, "loss_fn": loss, "callbacks": callbacks}


def plain_edited():
    given = edited()
    after = torch.no_grad()(lambda _: edit(given["model"], given["companions"]["slow"]))
    return plain_loop(given["model"], loss=given["loss_fn"], after=after)


@layouts("single", "ddp3", "zero2", "zero3", "fsdp3")
def test_edits_inside_full_weights_give_the_plain_loops_result(tmp_path, layout):
    assert_follows(tmp_path, layout.run, edited, plain_edited(), **partitioning_all(tmp_path, layout))


@pytest.mark.parametrize("deepspeed", ["zero2_offload", "zero3"])
def test_they_reach_the_master_weights_of_16_bit_zero_on_three_ranks(tmp_path, three, deepspeed):
    options = {"deepspeed": deepspeed, "mixed_precision": "bf16"}
    assert_follows(tmp_path, three.run, edited, plain_edited(), tolerance=0.03, **options)
    weights = toys.weights(tmp_path / "unbroken")
    assert weights["scale"] <= 0.25 and not weights["student.middle.weight"][:3].any()


def test_an_edit_that_16_bits_would_round_away_is_refused(tmp_path, two):
    recipe = partial(edited, momentum=0.9999)
    errors = two.attempt(research.train, tmp_path, recipe, deepspeed="zero2", mixed_precision="bf16")
    assert_refused(errors, "lost to rounding")


class Reads(Callback):
    def on_step_end(self, trainer):
        with trainer.full_weights(trainer.model.head, trainer.model.middle.bias):
            trainer.log({"norm": trainer.model.head.weight.norm(), "rows": len(trainer.model.head.weight)})

    on_eval_end = on_step_end


def in_bf16(callbacks=()):
    def loss(logits, batch):
        return cross_entropy(logits.float(), batch)

    x, y = research.pairs().tensors
    data = torch.utils.data.TensorDataset(x.bfloat16(), y)
    given = {"train_dataset": data, "val_dataset": data, "eval_strategy": "epoch", "enable_ema": True}
    return {"model": Net().bfloat16(), "loss_fn": loss, "callbacks": list(callbacks), **given}


def test_reading_leaves_the_master_weights_of_a_16_bit_model_as_they_are(tmp_path, layout):
    options = {"mixed_precision": "bf16"} if layout.name.startswith("zero") else {}
    layout.run(research.train, tmp_path / "plain", in_bf16, **options)
    layout.run(research.train, tmp_path / "read", partial(in_bf16, [Reads()]), **options)
    toys.assert_same(tmp_path / "plain", tmp_path / "read")
    assert {rows for _, rows in toys.column(tmp_path / "read", "train/rows")} == {3}


def clamp(model, how):
    bias = model.head.bias
    if how == "in place":
        with torch.no_grad():
            bias.clamp_(max=-0.2)
    elif how == "data":
        bias.data.clamp_(max=-0.2)
    elif how == "assigned":
        bias.data = bias.data.clamp(max=-0.2)
    else:
        bias.detach().numpy().clip(max=-0.2, out=bias.detach().numpy())


class Clamps(Callback):
    def __init__(self, how, hook="on_step_end", in_block=False):
        self.how, self.in_block = how, in_block
        setattr(self, hook, self.clamp)

    def clamp(self, trainer):
        with trainer.full_weights(trainer.model.head.bias) if self.in_block else nullcontext():
            clamp(trainer.model, self.how)


def plain_clamped():
    model = Net()
    return plain_loop(model, after=lambda _: clamp(model, "data"))


@pytest.mark.parametrize("how", ["in place", "data", "assigned"])
def test_zero2_keeps_a_hooks_edit_without_full_weights_and_zero3_refuses_it(tmp_path, three, how):
    three.run(research.train, tmp_path / "2", callbacks=[Clamps(how)], deepspeed="zero2")
    assert toys.difference(toys.weights(tmp_path / "2"), plain_clamped()) < 2e-5
    three.run(research.train, tmp_path / "16", callbacks=[Clamps(how)], deepspeed="zero2", mixed_precision="bf16")
    assert toys.difference(toys.weights(tmp_path / "16"), plain_clamped()) < 0.02
    errors = three.attempt(research.train, tmp_path / "3", callbacks=[Clamps(how)], deepspeed="zero3")
    assert_refused(errors, "full_weights")


@layouts("single", "zero2", "zero3", "fsdp")
def test_an_edit_of_a_16_bit_model_reaches_its_master_weights(tmp_path, layout):
    options = {"mixed_precision": "bf16"} if layout.name.startswith("zero") else {}
    recipe = partial(in_bf16, [Clamps("data", in_block=True)])
    layout.run(research.train, tmp_path, recipe, enable_ema=False, **options)
    assert toys.difference(toys.weights(tmp_path), plain_clamped()) < 0.02


class ClampsInItsStep(Trainer):
    def train_step(self, step):
        super().train_step(step)
        clamp(self.model, "data")


def clamp_in_step(work_dir, **options):
    given = {"loss_fn": cross_entropy, "work_dir": work_dir, **research.OPTIONS}
    ClampsInItsStep(Net(), research.pairs(), **given, **options).train()


def test_the_same_holds_for_the_users_own_step(tmp_path, two):
    two.run(clamp_in_step, tmp_path / "2", deepspeed="zero2")
    assert toys.difference(toys.weights(tmp_path / "2"), plain_clamped()) < 2e-5
    assert_refused(two.attempt(clamp_in_step, tmp_path / "3", deepspeed="zero3"), "head.bias was used")


def edit_before_training(work_dir, **options):
    trainer = research.trainer(work_dir, **options)
    with trainer.full_weights():
        trainer.model.load_state_dict(Net(seed=3).state_dict())
    trainer.train()


@layouts("zero2", "zero3", "fsdp")
def test_full_weights_works_outside_train(tmp_path, layout):
    layout.run(edit_before_training, tmp_path)
    assert toys.difference(toys.weights(tmp_path), plain_loop(Net(seed=3))) < 2e-5


class Follows(Callback):
    def on_step_end(self, trainer):
        for slow, fast in zip(trainer.model.teacher.parameters(), trainer.model.student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.5)


class CallsInside(Callback):
    def on_step_end(self, trainer):
        with trainer.full_weights():
            trainer.model(trainer.batch[0])


def penalized():
    model = Net()
    return {"model": model, "loss_fn": lambda out, batch: cross_entropy(out, batch) + model.head.weight.square().sum()}


@pytest.mark.parametrize(
    ("layout", "given", "words"),
    [
        ("zero3", {"model": WithTeacher(), "callbacks": [Follows()]}, "teacher.encoder.0.weight was used"),
        ("zero3", {"recipe": penalized}, "uses head.weight outside the forward"),
        ("zero2", {"callbacks": [Clamps("numpy")]}, "head.bias was changed in a way"),
        ("fsdp", {"callbacks": [Clamps("data", "on_eval_end")], "eval_on_start": True}, "temporary copy"),
        ("single", {"callbacks": [CallsInside()]}, "after the with block"),
    ],
    indirect=["layout"],
)
def test_what_would_be_lost_is_an_error(tmp_path, layout, given, words):
    options = {"val_dataset": research.pairs(4), **partitioning_all(tmp_path, layout)}
    assert_refused(layout.attempt(research.train, tmp_path / "run", **given, **options), words)


class UsesTheModel(Callback):
    def on_before_update(self, trainer):
        import deepspeed

        deepspeed.utils.safe_get_full_grad(trainer.model.head.weight).norm()

    def on_step_end(self, trainer):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
            trainer.log({"norm": trainer.model.head.weight.norm()})
        with torch.no_grad():
            trainer.model(trainer.batch[0])
        if trainer.train_state["step"] == 4:
            trainer.evaluate(research.pairs(4))
            trainer.export(trainer.work_dir / "early")


@layouts("zero2", "zero3")
def test_a_hook_may_still_call_the_model_the_trainer_and_deepspeed(tmp_path, layout):
    layout.run(research.train, tmp_path / "run", callbacks=[UsesTheModel()], **partitioning_all(tmp_path, layout))
    assert toys.difference(toys.weights(tmp_path / "run"), plain_loop(Net())) < 2e-5


class ClampsItself(Net):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        clamp(self, self.how)
        return super().forward(x)


@pytest.mark.parametrize("how", ["data", "assigned"])
def test_a_forward_pass_that_edits_a_weight_holds_under_zero2_and_is_refused_under_zero3(tmp_path, two, how):
    two.run(research.train, tmp_path / "2", model=ClampsItself(how), deepspeed="zero2")
    assert toys.difference(toys.weights(tmp_path / "2"), plain_loop(ClampsItself(how))) < 2e-5
    errors = two.attempt(research.train, tmp_path / "3", model=ClampsItself(how), deepspeed="zero3")
    assert_refused(errors, "full_weights")


class KeepsACentre(Net):
    """Its forward pass writes to a parameter, as a codebook's or DINO's moving average does."""

    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(5), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.centre.data.lerp_(x.mean(0), 0.5)
        return super().forward(x - self.centre)


class Poisons(Callback):
    step = 0

    def on_step_start(self, trainer):
        self.step = trainer.train_state["step"] + 1
        self.before = copy.deepcopy(trainer.model.centre)

    def __call__(self, batch):
        return (batch[0] * torch.nan, batch[1]) if self.step in (1, 6) else batch

    def on_step_end(self, trainer):
        centres = trainer.runtime.gather(trainer.model.centre.tolist())
        assert centres == [centres[0]] * len(centres)
        assert (centres[0] == self.before.tolist()) == (self.step in (1, 6))


def poisoned():
    return {"model": KeepsACentre(), "callbacks": [(poisons := Poisons())], "train_batch_fn": poisons}


@layouts("single", "ddp3", "zero2")
def test_a_weight_that_the_forward_pass_changes_is_equal_on_all_ranks_and_restored_by_a_skip(tmp_path, layout):
    layout.run(research.train, tmp_path, poisoned, max_bad_steps=50)
    assert all(weight.isfinite().all() for weight in toys.weights(tmp_path).values())
