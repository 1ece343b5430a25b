"""Learning rates that the user's hooks set."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

import research
import toys
from conftest import layouts
from research import Net, assert_follows, plain_loop
from surestep import Callback, SurestepError, Trainer

# The number of steps that are done when each hook changes the rate. An epoch has 3 steps.
CHANGES = {"on_train_start": 0, "on_step_start": 1, "on_before_update": 2, "on_epoch_end": 3, "on_step_end": 4}
CHANGES |= {"on_log": 5, "on_epoch_start": 6, "on_eval_end": 7}
EVALS = {"val_dataset": research.pairs(4), "eval_strategy": "step", "eval_step": 7}


class Sets(Callback):
    """Calls `change` on the first group's rate in the given hooks, each at its step, or at every step for None."""

    def __init__(self, change, rank=None, **steps_by_hook):
        def hook(step, trainer, *_):
            if step in (None, trainer.train_state["step"]) and rank in (None, trainer.accelerator.process_index):
                group = trainer.optimizer.param_groups[0]
                group["lr"] = change(group["lr"], trainer.train_state["step"])

        for name, step in steps_by_hook.items():
            setattr(self, name, partial(hook, step))


def shrink(lr, done):
    return lr * 0.7


def shrinking_in_every_hook():
    return {"callbacks": [Sets(shrink, **CHANGES | {"on_train_start": None})], **EVALS}


def loop_with(change, schedule=None, steps=None):
    """A plain loop with one group, whose rate is changed before the `steps`, or else before all."""
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    scheduler = schedule and schedule(optimizer)

    def before(done):
        if steps is None or done in steps:
            optimizer.param_groups[0]["lr"] = change(optimizer.param_groups[0]["lr"], done)

    return plain_loop(model, [optimizer], before=before, after=scheduler and (lambda done: scheduler.step()))


def test_a_rate_from_any_hook_holds_on_every_back_end_and_through_a_resume(tmp_path, layout):
    assert_follows(tmp_path, layout.run, shrinking_in_every_hook, loop_with(shrink, steps=range(8)), stops=(4,))


def test_the_rate_outlives_a_change_of_layout_and_a_replay(tmp_path, two):
    two.run(research.train, tmp_path, shrinking_in_every_hook, 5, deepspeed="zero2")
    research.train(tmp_path, shrinking_in_every_hook)
    assert toys.difference(toys.weights(tmp_path), loop_with(shrink, steps=range(8))) < 2e-5
    trainer = research.trainer(tmp_path / "replayed", **shrinking_in_every_hook())
    trainer.train()
    before = [group["lr"] for group in trainer.optimizer.param_groups]
    assert trainer.explain(6).gap == 0
    assert [group["lr"] for group in trainer.optimizer.param_groups] == before


def by_epoch(lr, done):
    return 1e-2 * 0.1 ** (done // 3)


def test_a_rate_takes_the_place_of_the_default_decay(tmp_path):
    options = {key: value for key, value in research.OPTIONS.items() if key != "lr_scheduler"}
    for stop in (2, 4, 99):
        callbacks = [Sets(by_epoch, on_epoch_start=None), toys.StopAt(stop)]
        objects = {"loss_fn": research.cross_entropy, "callbacks": callbacks, "work_dir": tmp_path}
        Trainer(Net(), research.pairs(), **objects, **options).train()
    assert toys.difference(toys.weights(tmp_path), loop_with(by_epoch)) < 2e-5


def own(schedule=None, lr=1e-2):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr)
    return {"model": model, "optimizers": [optimizer, schedule and schedule(optimizer)]}


MILESTONES = partial(lr_scheduler.MultiStepLR, milestones=[1, 6], gamma=0.5)
LINEAR = partial(lr_scheduler.LambdaLR, lr_lambda=lambda done: 1 - done / research.STEPS)


@layouts("single")
@pytest.mark.parametrize(
    ("objects", "schedule"),
    [
        (lambda: {"lr_scheduler": "milestones", "lr_scheduler_args": {"milestones": [1, 6], "gamma": 0.5}}, MILESTONES),
        (partial(own, MILESTONES), MILESTONES),
        (lambda: own(lr=torch.tensor(1e-2)), None),
    ],
    ids=["built in", "the user's scheduler", "a tensor"],
)
def test_later_cuts_multiply_the_rate_as_in_torch(tmp_path, layout, objects, schedule):
    def recipe():
        return objects() | {"callbacks": [Sets(shrink, on_train_start=None, on_step_end=4)]}

    assert_follows(tmp_path, layout.run, recipe, loop_with(shrink, schedule, steps=(0, 4)), stops=(2, 4))


@layouts("single")
def test_a_rate_that_is_set_step_after_step_goes_on_top_of_a_chosen_schedule(tmp_path, layout):
    def warm_up(lr, done):
        return lr * (done + 1) / 5 if done < 4 else lr

    def recipe():
        return {"callbacks": [Sets(warm_up, on_step_start=None)], "lr_scheduler": "linear"}

    assert_follows(tmp_path, layout.run, recipe, loop_with(warm_up, LINEAR), stops=(1, 4))


def test_a_new_lr_or_a_new_hook_applies_at_a_resume(tmp_path):
    research.train(tmp_path, stop=2, callbacks=[Sets(shrink, on_step_end=1)])
    research.train(tmp_path, stop=4, callbacks=[Sets(shrink, on_step_end=1)], lr=0.1)
    research.train(tmp_path, stop=5, callbacks=[Sets(shrink, on_train_start=None)], lr=0.1)
    assert [lr for _, lr in toys.column(tmp_path, "train/lr")] == pytest.approx([1e-2, 7e-3, 0.1, 0.1, 0.07])


@pytest.mark.parametrize("options", [{"lr_scheduler": "cosine"}, {"warmup_steps": 8}])
def test_a_rate_that_a_chosen_schedule_would_drop_is_refused_also_after_a_resume(tmp_path, options):
    research.train(tmp_path, stop=4, callbacks=[Sets(shrink, on_epoch_end=3)], **options)
    with pytest.raises(SurestepError, match=r"set the learning rate of group 0 once.*lr_scheduler to constant"):
        research.train(tmp_path, callbacks=[Sets(shrink, on_epoch_end=3)], **options)
    assert toys.status(tmp_path)["step"] == 4


def test_a_rate_that_no_checkpoint_would_hold_is_refused(tmp_path):
    with pytest.raises(SurestepError, match="on_save has changed a learning rate"):
        research.train(tmp_path, callbacks=[Sets(shrink, on_save=None)], save_strategy="epoch")


def on_one_rank():
    return {"callbacks": [Sets(shrink, rank=0, on_step_end=2)], "log_step": 50, "save_strategy": "epoch"}


def test_a_rate_on_one_rank_alone_is_refused_before_it_is_saved(tmp_path, two):
    for error in two.attempt(research.train, tmp_path, on_one_rank):
        assert isinstance(error, SurestepError) and "but [0.01, 0.01] on rank 1" in str(error)
    assert toys.checkpoints(tmp_path) == []


class Scales(Callback):
    def on_step_start(self, trainer):
        for group in trainer.optimizer.param_groups:
            group["lr"] *= 0.1


def test_a_factor_in_every_step_needs_a_chosen_schedule(tmp_path):
    with pytest.raises(SurestepError, match=r"by 0\.1 in every step"):
        toys.train(tmp_path / "default", callbacks=[Scales()])
    toys.train(tmp_path / "scaled", callbacks=[Scales()], lr_scheduler="linear")
    toys.train(tmp_path / "plain", lr=1e-3)
    toys.assert_close(tmp_path / "plain", tmp_path / "scaled")
