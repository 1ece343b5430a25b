"""The built-in tasks are plain functions of their options, which a user's task may call."""

import inspect
import subprocess
import sys
from importlib import import_module

import pytest

from command_lines import jsonl
from surestep import Task
from surestep.cli.task_function import BUILT_IN_TASKS
from surestep.tasks.causal_lm import causal_lm


@pytest.mark.parametrize("name", BUILT_IN_TASKS)
def test_a_task_has_a_parameter_for_each_shared_option_and_refuses_others(name):
    function = getattr(import_module(f"surestep.tasks.{name}"), name)
    parameters = inspect.signature(function).parameters
    assert function.__name__ == name
    assert {"model", "train_data", "lora_rank", "push_to_hub", "max_length", "seed"} <= parameters.keys()
    assert parameters["lora_export"].default == ("adapter" if name in ("causal_lm", "preference") else "merged")
    with pytest.raises(TypeError, match="lora_rnak"):
        function(lora_rnak=2)


def test_a_task_can_be_called_outside_the_command_line(tmp_path):
    data = jsonl(tmp_path / "a.jsonl", [{"text": f"line {number}"} for number in range(10)])
    task = causal_lm(str(data), layers=1, heads=1, width=4, val_share=0.2)
    assert isinstance(task, Task)
    assert (len(task.train_dataset), len(task.val_dataset), task.model.config.hidden_size) == (8, 2, 4)


def test_the_options_of_all_tasks_are_read_without_torch():
    imports = "; ".join(f"import surestep.tasks.{name}" for name in BUILT_IN_TASKS)
    subprocess.run([sys.executable, "-c", f"{imports}; import sys; assert 'torch' not in sys.modules"], check=True)
