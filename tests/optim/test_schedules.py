import pytest
import torch

import toys
from conftest import layouts
from surestep import SurestepError
from surestep.config import Config
from surestep.optim.schedules import make_lr_curve


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("cosine_with_restarts", {"num_cycles": 3}),
        ("polynomial", {"power": 2}),
        ("constant_with_warmup", {}),
        ("inverse_sqrt", {}),
        ("cosine_with_min_lr", {"min_lr": 1e-4}),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1}),
        ("warmup_stable_decay", {"num_decay_steps": 20, "decay_type": "1-sqrt"}),
    ],
)
def test_schedules_have_transformers_values(name, arguments):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    (theirs,) = get_scheduler(name, optimizer, 7, 50, dict(arguments)).lr_lambdas
    ours = make_lr_curve(Config(lr=1e-3, lr_scheduler=name, lr_scheduler_args=arguments, warmup_ratio=0.14), 50)
    assert [ours(step) for step in range(50)] == pytest.approx([theirs(step) for step in range(50)], abs=1e-12)


def test_a_wrong_schedule_or_argument_is_named():
    with pytest.raises(SurestepError, match='Did you mean "cosine"'):
        make_lr_curve(Config(lr_scheduler="cosin"), 10)
    with pytest.raises(SurestepError, match=r"cosine takes \['num_cycles'\]"):
        make_lr_curve(Config(lr_scheduler="cosine", lr_scheduler_args={"cycles": 2}), 10)


def values(name, total, per_epoch=0, **options):
    factor = make_lr_curve(Config(lr=1, lr_scheduler=name, **options), total, per_epoch)
    return [factor(step) for step in range(total + 1)]


def test_our_own_shapes_worked_out_on_paper():
    two = values("two_cosine", 10, warmup_steps=2, lr_scheduler_args={"middle_ratio": 0.2})
    assert two[::2] == pytest.approx([0, 1, 0.6, 0.2, 0.1, 0])
    assert values("linear", 4, final_lr=0.2) == pytest.approx([1, 0.8, 0.6, 0.4, 0.2])
    assert values("linear", 6, 2, lr_interval="epoch") == pytest.approx([1, 1, 2 / 3, 2 / 3, 1 / 3, 1 / 3, 0])
    halving = {"milestones": [1, 2], "gamma": 0.5}
    assert values("milestones", 3, lr_scheduler_args=halving) == [1, 0.5, 0.25, 0.25]
    assert values("milestones", 4, 2, lr_interval="epoch", lr_scheduler_args=halving) == [1, 1, 0.5, 0.5, 0.25]


@layouts("single", "zero2")
def test_a_plateau_lowers_the_learning_rate_as_torchs_scheduler_does_across_a_resume(tmp_path, layout):
    options = {
        "lr_scheduler": "reduce_on_plateau",
        "lr_scheduler_args": {"factor": 0.5, "patience": 1},
        "final_lr": 0.02,
    }
    for stop in (5, None):
        layout.train(tmp_path, lr=0.1, warmup_steps=0, eval_step=1, stop=stop, **options)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    theirs, expected = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 1, 0, min_lr=0.02), []
    for _, loss in toys.column(tmp_path, "eval/loss"):
        expected.append(optimizer.param_groups[0]["lr"])
        theirs.step(loss)
    assert [lr for _, lr in toys.column(tmp_path, "train/lr")] == pytest.approx(expected) and expected[-1] < 0.05


class Dials(toys.Tagger):
    def forward(self, input_ids, labels, noise, index):
        loss = super().forward(input_ids, labels, noise, index)["loss"]
        return {"a_loss": loss, "b_loss": loss * 0 + 1, "seen": self.drop.p}


@layouts("single", "zero2")
def test_any_other_number_follows_a_schedule(tmp_path, layout):
    schedules = {
        "loss_weights.b_loss": {0: 0, 4: 2},
        "model.dr*.p": {"by": "epoch", "shape": "constant", "points": {0: 0.5, 1: 0.1}},
        "optimizer.weight_decay": {0: 0, 12: 1},
    }
    for name, stop in (("unbroken", None), ("broken", 3), ("broken", None)):
        layout.train(tmp_path / name, model=Dials(), schedules=schedules, stop=stop)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")
    lines = [line for line in toys.lines(tmp_path / "broken") if "train/loss" in line]
    assert [line["train/loss"] - line["train/a_loss"] for line in lines[:6]] == pytest.approx(
        [0, 0.5, 1, 1.5, 2, 2], abs=1e-6
    )
    assert (
        [line["train/seen"] for line in lines]
        == pytest.approx([line["train/model.dr*.p"] for line in lines])
        == [0.5] * 6 + [0.1] * 6
    )


def test_a_scheduled_name_that_is_no_number_is_an_error(tmp_path):
    with pytest.raises(SurestepError, match="no numeric setting or attribute"):
        toys.train(tmp_path, schedules={"model.drop.q": {0: 1}})
