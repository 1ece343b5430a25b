"""The user's own optimizer and scheduler across a resume."""

import pytest
import torch
from torch.optim import lr_scheduler

import toys
from surestep import Callback
from toys import Tagger, column

pytestmark = pytest.mark.slow

SCHEDULERS = {
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps + 1),
    "cyclic": lambda optimizer, steps: lr_scheduler.CyclicLR(optimizer, 0.01, 0.05, step_size_up=3),
    "chained": lambda optimizer, steps: lr_scheduler.ChainedScheduler(
        [SCHEDULERS["one cycle"](optimizer, steps), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    ),
    "step": lambda optimizer, steps: lr_scheduler.StepLR(optimizer, 3, 0.5),
}


class RaisesDecay(Callback):
    def on_epoch_start(self, trainer):
        trainer.optimizer.param_groups[0]["weight_decay"] += 0.5


def train(work_dir, schedule, lr=0.01, max_steps=12, **options):
    model = Tagger()
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    optimizers = optimizer, SCHEDULERS[schedule](optimizer, max_steps)
    toys.train(work_dir, model=model, optimizers=optimizers, max_steps=max_steps, callbacks=[RaisesDecay()], **options)


@pytest.mark.parametrize(
    ("layout", "schedule"),
    [("single", "one cycle"), ("single", "cyclic"), ("single", "chained"), ("zero2", "one cycle")],
    indirect=["layout"],
)
def test_settings_that_training_has_moved_go_on_from_there(tmp_path, layout, schedule):
    layout.run(train, tmp_path / "unbroken", schedule)
    for stop in (2, 8, None):
        layout.run(train, tmp_path / "broken", schedule, stop=stop)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")


@pytest.mark.parametrize(
    ("schedule", "new"), [("one cycle", {"max_steps": 20}), ("step", {"lr": 0.3}), ("chained", {"max_steps": 20})]
)
def test_a_scheduler_that_was_given_a_new_length_or_lr_follows_it(tmp_path, schedule, new):
    train(tmp_path / "from the start", schedule, **new)
    train(tmp_path / "changed", schedule, stop=5)
    train(tmp_path / "changed", schedule, **new)
    assert column(tmp_path / "changed", "train/lr")[5:] == column(tmp_path / "from the start", "train/lr")[5:]


@pytest.mark.parametrize("schedule", [None, "one cycle"])
def test_a_second_trainer_may_be_given_the_same_objects(tmp_path, schedule):
    for name, stops in (("unbroken", [None]), ("broken", [5, None, None])):
        model = Tagger()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        optimizers = (optimizer, SCHEDULERS[schedule](optimizer, 12)) if schedule else optimizer
        for stop in stops:
            toys.train(tmp_path / name, model=model, optimizers=optimizers, stop=stop)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")
