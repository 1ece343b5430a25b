"""A task's parameter that is named like an engine option shares one value with the engine."""

import json
from pathlib import Path

import pytest
import torch

import toys
from command_lines import refused, surestep
from surestep import Task
from surestep.cli.build import build_trainer
from surestep.cli.flags import parse
from surestep.cli.task_function import find_task_only_options
from surestep.storage import checkpoints

received = {}  # The arguments of the latest call of a task below.


def make_task(**arguments):
    received.clear()
    received.update(arguments)
    pairs = [(torch.tensor([float(x)]), torch.tensor([2.0 * x])) for x in range(8)]
    return Task(torch.nn.Linear(1, 1), pairs, loss_fn=torch.nn.MSELoss())


def same_defaults(bitwise=False, shuffle=True, fsdp_wrap=(), lr=None):
    return make_task(bitwise=bitwise, shuffle=shuffle, fsdp_wrap=fsdp_wrap, lr=lr)


def other_default(shuffle: bool = False):
    return make_task(shuffle=shuffle)


def other_types(work_dir: Path, num_epoch: int, max_steps: int):
    return make_task(work_dir=work_dir, num_epoch=num_epoch, max_steps=max_steps)


def other_meaning(unfreeze: int = 2):
    return make_task()


def edits_in_place(optimizer_args: dict):
    optimizer_args["eps"] = 0.5
    return make_task()


def renamed(task_shuffle: bool = True):
    return make_task(task_shuffle=task_shuffle)


def flags_for(task, work_dir, *flags):
    words = ["--task", f"{__name__}:{task}", "--work_dir", work_dir, "--batch_size", 2, "--log_to", "none", *flags]
    return list(map(str, words))


def build(task, work_dir, *flags):
    return build_trainer(parse(flags_for(task, work_dir, *flags)))


@pytest.fixture(autouse=True)
def restore_determinism():
    was_enabled = torch.are_deterministic_algorithms_enabled()
    yield
    torch.use_deterministic_algorithms(was_enabled)


def test_a_flag_reaches_both_the_task_and_the_engine(tmp_path):
    config = build("same_defaults", tmp_path, "--bitwise", "--shuffle=no", "--lr", 0.5).config
    assert (config.bitwise, config.shuffle, config.lr) == (True, False, 0.5)
    assert received == {"bitwise": True, "shuffle": False, "fsdp_wrap": (), "lr": 0.5}


def test_without_a_flag_both_get_the_engines_default(tmp_path):
    build("same_defaults", tmp_path)
    assert received == {"bitwise": False, "shuffle": True, "fsdp_wrap": (), "lr": 3e-4}


def test_a_default_that_is_not_the_engines_applies_unless_a_flag_is_given(tmp_path):
    assert build("other_default", tmp_path).config.shuffle is received["shuffle"] is False
    for value in (True, False):
        assert build("other_default", tmp_path, "--shuffle", value).config.shuffle is received["shuffle"] is value


def test_the_task_gets_the_value_in_its_own_type(tmp_path):
    build("other_types", tmp_path, "--num_epoch", 3)
    assert received == {"work_dir": tmp_path, "num_epoch": 3, "max_steps": None} and type(received["num_epoch"]) is int
    with refused("parameter num_epoch .* 2.5, but for the task it should be a valid integer"):
        surestep(*flags_for("other_types", tmp_path, "--num_epoch", 2.5))


@pytest.mark.parametrize("flags", [[], ["--unfreeze", 3], ["--unfreeze"]], ids=str)
def test_a_parameter_with_another_meaning_has_to_be_renamed(tmp_path, flags):
    with refused("(?i)parameter unfreeze is named like an engine option.*rename"):
        surestep(*flags_for("other_meaning", tmp_path, *flags))


def test_a_task_can_edit_a_mapping_option(tmp_path):
    assert build("edits_in_place", tmp_path).config.optimizer_args == {"eps": 0.5}


def test_a_run_resumes_with_the_value_that_both_had(tmp_path):
    surestep(*flags_for("other_default", tmp_path, "--shuffle", "false", "--max_steps", 2))
    surestep("resume", tmp_path, "--max_steps", 4)
    assert received == {"shuffle": False} and toys.status(tmp_path)["step"] == 4
    assert not find_task_only_options(toys.record(tmp_path)["config"])


def test_a_run_that_got_the_engines_default_resumes_without_a_flag(tmp_path):
    surestep(*flags_for("other_default", tmp_path, "--shuffle", "true", "--max_steps", 2))
    surestep(*flags_for("other_default", tmp_path, "--max_steps", 4))
    assert received == {"shuffle": True} and toys.status(tmp_path)["step"] == 4


def store_as_task_option(work_dir, name, value):
    """Rewrite a run's records as they are if only the task got `name`: among the task's options, which come first."""

    def rewrite(record):
        others = {key: item for key, item in record["config"].items() if key != name}
        record["config"] = {"task": others["task"], name: value, **others}
        return record

    record = rewrite(toys.record(work_dir))
    for launch in record["launches"]:
        rewrite(launch)["asked"][name] = value
    (work_dir / "run.json").write_text(json.dumps(record))
    for checkpoint in checkpoints.list_checkpoints(work_dir):
        checkpoints.update_state(checkpoint, {"config": record["config"]})


def test_a_run_whose_task_had_a_value_of_its_own_goes_on_only_after_a_rename(tmp_path):
    work_dir = tmp_path / "run"
    surestep(*flags_for("same_defaults", work_dir, "--max_steps", 2))
    store_as_task_option(work_dir, "shuffle", False)
    for command in (
        flags_for("same_defaults", work_dir, "--shuffle", "false", "--max_steps", 4),
        ["resume", work_dir, "--max_steps", 4],
        ["verify", work_dir],
    ):
        with refused("shuffle=False for the task and shuffle=True for the engine.*--task_shuffle"):
            surestep(*command)

    with refused("gave its task shuffle=False.*--task_shuffle False"):
        surestep("resume", work_dir, "--task", f"{__name__}:renamed", "--max_steps", 4)
    surestep("resume", work_dir, "--task", f"{__name__}:renamed", "--task_shuffle", "false", "--max_steps", 4)
    assert received == {"task_shuffle": False} and toys.status(work_dir)["step"] == 4
    assert toys.record(work_dir)["config"]["shuffle"] is True
