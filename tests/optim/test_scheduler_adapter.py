"""Schedulers that are no torch LRScheduler."""

import itertools

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR

import research
import toys
from conftest import layouts
from research import STEPS, Net, assert_follows, plain_loop
from surestep import SurestepError


class OnlyStep:
    """Its learning rate is a NumPy number, and it holds an array and a function."""

    def __init__(self, optimizer, peak=0.1):
        self.opt = optimizer
        self.peak = peak
        self.count = 0
        self.table = np.arange(100.0)
        self.shape = lambda position: 1 / np.sqrt(1 + position)

    def step(self):
        self.count += 1
        for group in self.opt.param_groups:
            group["lr"] = self.peak * self.shape(self.table[self.count])


class WithState(OnlyStep):
    def state_dict(self):
        return {"count": self.count, "peak": self.peak}

    def load_state_dict(self, state):
        vars(self).update(state)


class Wrapping:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.inner = MultiStepLR(optimizer, [2, 6], 0.5)

    def step(self):
        self.inner.step()


class LikeTimms:
    """It has no count of its own, and follows either the epochs or the steps."""

    def __init__(self, optimizer, t_in_epochs):
        self.optimizer = optimizer
        self.t_in_epochs = t_in_epochs

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + epoch)

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + num_updates)


def recipe(kind=WithState, **arguments):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    return {"model": model, "optimizers": (optimizer, kind(optimizer, **arguments))}


def plain_weights(kind=WithState):
    model, (optimizer, scheduler) = recipe(kind).values()
    return plain_loop(model, [optimizer], after=lambda done: scheduler.step())


def learning_rates(work_dir):
    return [lr for _, lr in toys.column(work_dir, "train/lr")]


def test_it_resumes_in_every_layout_and_in_another(tmp_path, layout):
    layout.run(research.train, tmp_path, recipe, 2)
    layout.run(research.train, tmp_path, recipe, 4)
    research.train(tmp_path, recipe, 6)
    layout.run(research.train, tmp_path, recipe)
    assert learning_rates(tmp_path) == [0.1 * (1 / np.sqrt(1 + done)) for done in range(STEPS)]
    assert toys.difference(toys.weights(tmp_path), plain_weights()) < 2e-5


@layouts("single")
@pytest.mark.parametrize("kind", [OnlyStep, Wrapping])
def test_without_a_state_dict_its_attributes_are_saved(tmp_path, layout, kind):
    assert_follows(tmp_path, layout.run, lambda: recipe(kind), plain_weights(kind))


@layouts("single")
def test_a_torch_scheduler_that_computes_with_numpy_resumes_too(tmp_path, layout):
    def kind(optimizer):
        return LambdaLR(optimizer, lambda done: np.cos(done / 10))

    assert_follows(tmp_path, layout.run, lambda: recipe(kind), plain_weights(kind))


@pytest.mark.parametrize(("t_in_epochs", "steps_per_count"), [(True, 3), (False, 1)])
def test_timms_interface_gets_the_epochs_and_the_steps(tmp_path, t_in_epochs, steps_per_count):
    for stop in (4, None):
        research.train(tmp_path, lambda: recipe(LikeTimms, t_in_epochs=t_in_epochs), stop)
    assert learning_rates(tmp_path) == [0.1 / (1 + done // steps_per_count) for done in range(STEPS)]


def test_in_a_list_each_drives_its_own_optimizer(tmp_path):
    def a_list():
        model = Net()
        first, second = (torch.optim.SGD(part.parameters(), 0.1) for part in (model.middle, model.head))
        model.encoder.requires_grad_(False)
        return {"model": model, "optimizers": [(first, WithState(first)), (second, OnlyStep(second, 0.3))]}

    model, pairs = a_list().values()
    optimizers, schedulers = zip(*pairs, strict=True)
    expected = plain_loop(model, optimizers, after=lambda done: [scheduler.step() for scheduler in schedulers])
    for stop in (4, None):
        research.train(tmp_path, a_list, stop)
    assert toys.difference(toys.weights(tmp_path), expected) < 2e-5


def test_a_changed_setting_applies_and_a_second_trainer_may_have_the_same_objects(tmp_path):
    research.train(tmp_path, recipe, 3)
    given = recipe(peak=0.2)
    research.train(tmp_path, stop=6, **given)
    research.train(tmp_path, **given)
    assert learning_rates(tmp_path)[3:] == pytest.approx([0.2 / np.sqrt(1 + done) for done in range(3, STEPS)])


def test_a_checkpoint_that_has_left_it_out_resumes_on_its_curve(tmp_path):
    earlier = research.trainer(tmp_path, 4, **recipe())
    earlier.accelerator._schedulers.clear()  # Accelerate did not know of such a scheduler.
    earlier.train()
    assert not (tmp_path / "step_4/scheduler.bin").exists()
    research.train(tmp_path, recipe)
    assert toys.difference(toys.weights(tmp_path), plain_weights()) < 2e-5


@pytest.mark.parametrize(
    ("name", "make_value", "words"),
    [
        ("count", lambda optimizer: itertools.count(), r"state\['count'\] has a count. Give it load_state_dict"),
        ("groups", lambda optimizer: optimizer.param_groups, "keeps the optimizer's param_groups in groups"),
        ("step", lambda optimizer: lambda val_loss: None, r"step\(\) needs val_loss"),
    ],
)
def test_one_that_could_not_resume_or_be_stepped_is_refused(tmp_path, name, make_value, words):
    given = recipe(OnlyStep)
    optimizer, scheduler = given["optimizers"]
    setattr(scheduler, name, make_value(optimizer))
    with pytest.raises(SurestepError, match=words):
        research.trainer(tmp_path, **given)
