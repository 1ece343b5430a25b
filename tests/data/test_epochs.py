"""A dataset that changes between epochs."""

from functools import partial

import pytest
import torch

import research
import toys
from conftest import layouts
from research import Net, assert_follows, plain_loop
from surestep import Callback, SurestepError


class Scaled:
    scale = 1

    def __init__(self):
        self.pairs = research.pairs()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        x, y = self.pairs[index]
        return x * self.scale, y


class ScaledStream(torch.utils.data.IterableDataset):
    scale = 1

    def __iter__(self):
        return iter([(x * self.scale, y) for x, y in research.pairs()])


class Grow(Callback):
    scale = 1

    def __init__(self, hook):
        setattr(self, hook, self.grow)

    def on_train_start(self, trainer):
        trainer.train_dataset.scale = self.scale

    def grow(self, trainer):
        trainer.train_dataset.scale = self.scale = self.scale + 1

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


def growing(kind, hook):
    return {"train_dataset": kind(), "callbacks": [Grow(hook)], "shuffle": False}


@pytest.mark.parametrize(
    "layout,kind,hook,workers",
    [
        ("single", Scaled, "on_epoch_start", 0),
        ("single", Scaled, "on_epoch_end", 2),
        ("single", ScaledStream, "on_epoch_start", 2),
        ("single", ScaledStream, "on_epoch_end", 0),
        ("ddp3", Scaled, "on_epoch_start", 1),
    ],
    indirect=["layout"],
)
def test_an_attribute_holds_from_the_epochs_first_step(tmp_path, layout, kind, hook, workers):
    data, first = Scaled(), 2 if hook == "on_epoch_start" else 1
    expected = plain_loop(
        Net(), data=data, before=lambda done: setattr(data, "scale", first + done // 3), shuffle=False
    )
    assert_follows(tmp_path, layout.run, partial(growing, kind, hook), expected, stops=(3, 4), num_workers=workers)


class GrowsInMidEpoch(Callback):
    def on_step_end(self, trainer):
        if trainer.train_state["step"] % 2 == 0:
            trainer.train_dataset.scale += 1


def growing_in_mid_epoch():
    return {"train_dataset": Scaled(), "callbacks": [GrowsInMidEpoch()]}


@pytest.mark.parametrize("workers", [0, 2])
@layouts("single")
def test_an_attribute_that_another_hook_sets_holds_from_the_next_step(tmp_path, layout, workers):
    data = Scaled()
    expected = plain_loop(Net(), data=data, before=lambda done: setattr(data, "scale", 1 + done // 2))
    assert_follows(tmp_path, layout.run, growing_in_mid_epoch, expected, num_workers=workers)


class StopsAtItsStart(Grow):
    def grow(self, trainer):
        super().grow(trainer)
        if self.scale == 3:
            trainer.stop()


def test_a_hook_that_stops_the_run_does_not_fire_twice(tmp_path):
    for _ in range(2):
        research.train(tmp_path, train_dataset=Scaled(), callbacks=[hook := StopsAtItsStart("on_epoch_start")])
    assert hook.scale == 4 and toys.status(tmp_path)["status"] == "finished"


class Longer(Scaled):
    size = 8

    def set_epoch(self, epoch):
        self.size = 8 * (epoch + 1)

    def __len__(self):
        return self.size


def test_a_length_that_changes_is_refused(tmp_path):
    with pytest.raises(SurestepError, match="had 8 examples at the start, but has 16 in epoch 2"):
        research.train(tmp_path, train_dataset=Longer(), num_workers=1)


def test_the_order_cannot_change_on_a_resume_or_be_given_twice(tmp_path):
    research.train(tmp_path, stop=2)
    with pytest.raises(SurestepError, match="shuffle was absent and is now False"):
        research.train(tmp_path, shuffle=False)
    with pytest.raises(SurestepError, match="your DataLoader shuffles"):
        research.trainer(tmp_path, train_dataset=torch.utils.data.DataLoader(Scaled(), 2, True), shuffle=False)


def own_half():
    return {"train_dataset": torch.utils.data.Subset(Scaled(), range(torch.distributed.get_rank(), 24, 2))}


def evaluate_own_half(work_dir):
    research.trainer(work_dir).evaluate(own_half()["train_dataset"])


@layouts("ddp")
def test_a_dataset_that_differs_by_rank_is_refused(tmp_path, layout):
    for error in layout.attempt(research.train, tmp_path / "halves", own_half):
        assert isinstance(error, SurestepError) and "ranks differ in the training data" in str(error)
    for error in layout.attempt(evaluate_own_half, tmp_path / "eval"):
        assert isinstance(error, SurestepError) and "ranks differ in an evaluation dataset" in str(error)


class ByEpoch(Scaled):
    def set_epoch(self, epoch):
        self.scale = epoch + 1


def test_set_epoch_is_found_inside_torchs_wrappers(tmp_path):
    data = ByEpoch()
    expected = plain_loop(Net(), data=data, before=lambda done: data.set_epoch(done // 3))
    parts = [torch.utils.data.Subset(ByEpoch(), indices) for indices in (range(10), range(10, 24))]
    research.train(tmp_path, train_dataset=torch.utils.data.ConcatDataset(parts))
    assert toys.difference(toys.weights(tmp_path), expected) < 2e-5
