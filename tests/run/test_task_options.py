"""A new value of a task's option may change the loss, but does not excuse a change of the task's code."""

import sys

from command_lines import refused, surestep

TASK = """
import research
from surestep import Task

def task(scale: float = 1.0):
    def loss(output, batch):
        return scale * research.cross_entropy(output, batch) + {}
    return Task(research.Net(), research.pairs(), loss_fn=loss)
"""


def test_a_new_option_applies_unless_the_code_has_changed_the_loss_too(tmp_path):
    def train(added, scale, steps):
        (tmp_path / "scaled.py").write_text(TASK.format(added))
        sys.modules.pop("scaled", None)
        flags = ["--scale", scale, "--max_steps", steps, "--log_to", "none", "--work_dir", tmp_path / "run"]
        surestep("--task", f"{tmp_path}/scaled.py:task", *flags)

    train("0", 1, 1)
    train("0", 2, 2)
    with refused("the code or the data has changed"):
        train("output.square().mean()", 3, 3)
