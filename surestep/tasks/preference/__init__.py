"""The `preference` task, which trains a language model on pairs of a better and a worse answer.

Its options are in options.py. The set-up is in task.py, which is imported late so that `--help` does not load torch.
"""

from .. import Task
from ..base import task_function
from ..defaults import TaskDefaults
from .options import PreferenceOptions


@task_function(PreferenceOptions, TaskDefaults(lr=1e-6, lora_lr=1e-5))
def preference(options: PreferenceOptions) -> Task:
    """Return the task for DPO, IPO, SimPO or ORPO. Each field of `PreferenceOptions` is a keyword argument."""
    from .task import PreferenceBuilder

    return PreferenceBuilder.build_from_options(options)
