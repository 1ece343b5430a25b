import pytest
import torch

from surestep import Config, SurestepError
from surestep.schedules import curve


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
    ours = curve(Config(lr=1e-3, lr_scheduler=name, lr_scheduler_args=arguments, warmup_ratio=0.14), 50)
    assert [ours(step) for step in range(50)] == pytest.approx([theirs(step) for step in range(50)], abs=1e-12)


def test_a_wrong_schedule_or_argument_is_named():
    with pytest.raises(SurestepError, match='Did you mean "cosine"'):
        curve(Config(lr_scheduler="cosin"), 10)
    with pytest.raises(SurestepError, match=r"cosine takes \['num_cycles'\]"):
        curve(Config(lr_scheduler="cosine", lr_scheduler_args={"cycles": 2}), 10)
