"""Switches and numbers that were written as text, among arguments that are handed on to a library."""

import pytest
from torch import nn

import toys
from surestep import SurestepError, Trainer
from surestep.tasks.models.hub import parse_model_kwargs


def optimizer_of(tmp_path, **arguments):
    return Trainer(nn.Linear(2, 1), work_dir=tmp_path, optimizer_args=arguments).optimizer


@pytest.mark.parametrize("betas", ["0.8, 0.9", "(0.8,0.9)", ["0.8", "9e-1"]])
def test_an_optimizers_are_read_as_meant(tmp_path, betas):
    group = optimizer_of(tmp_path, amsgrad="false", maximize="True", eps="1e-7", betas=betas).param_groups[0]
    assert [group[key] for key in ("amsgrad", "maximize", "eps", "betas")] == [False, True, 1e-7, (0.8, 0.9)]


@pytest.mark.parametrize(("name", "value"), [("amsgrad", "flase"), ("eps", "tiny")])
def test_a_text_that_means_nothing_is_refused(tmp_path, name, value):
    with pytest.raises(SurestepError, match=f'optimizer_args has {name}: "{value}", but that should be'):
        optimizer_of(tmp_path, **{name: value})


def test_a_schedules_are_too(tmp_path):
    for name, arguments in (("text", {"three_phase": "false", "div_factor": "5"}), ("plain", {"div_factor": 5})):
        toys.train(tmp_path / name, lr_scheduler="one_cycle", lr_scheduler_args=arguments)
    toys.assert_same(tmp_path / "text", tmp_path / "plain")


def test_a_loaders_are_too_but_for_names():
    given = {"trust_remote_code": "false", "attn_pdrop": "0.0", "revision": 1234567, "subfolder": "1e5", "a": "none"}
    assert parse_model_kwargs(given) == given | {"trust_remote_code": False, "attn_pdrop": 0, "revision": "1234567"}
